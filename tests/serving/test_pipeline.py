"""The main job, through the official SDK: isolation, admission, lanes and the record."""

import asyncio

import openai
import pytest

from tests.harness import BACKGROUND, ask, simulated, spec, tenant, until, words


async def test_a_prompt_is_cached_for_its_own_tenant_and_no_other(site_of):
    async with site_of() as site:
        acme, globex, prompt = site.openai("acme"), site.openai("globex"), words(200)
        stolen = site.gateway.tenants.salt(site.caller("acme"), None)
        replies = [
            await ask(acme, prompt),
            await ask(acme, prompt),
            await ask(globex, prompt, extra_body={"cache_salt": stolen}),
            await ask(globex, prompt),
            await ask(acme, prompt, extra_body={"cache_salt": "a project"}),
        ]
        cached = [each.usage.prompt_tokens_details.cached_tokens for each in replies]
        assert cached[1] >= 128 and cached[:1] + cached[2:] == [0, 0, 0, 0]


async def test_forty_at_once_all_complete_with_the_engines_queue_all_but_empty(site_of):
    async with site_of() as site:
        client, link, waiting = site.openai(), site.engine.link, []
        calls = asyncio.gather(*(ask(client, f"Count from {n}.", 4) for n in range(40)))
        while not calls.done():
            await link.read()
            waiting.append(link.vitals.readings.waiting)
            await asyncio.sleep(0.02)
        assert all(each.choices[0].finish_reason for each in await calls)
        assert max(waiting) <= 2
        assert await site.metric("gateway_kv_blocks", state="reserved") == 0
        assert await site.metric("gateway_requests_total", outcome="completed") == 40


async def test_a_chat_overtakes_queued_background_work(site_of):
    async with site_of() as site:
        client = site.openai()
        bulk = [
            asyncio.create_task(ask(client, f"Job {n}.", 6, service_tier="flex")) for n in range(12)
        ]
        await until(lambda: site.gateway.fleet.pools["m"].scheduler.queued("background") >= 9)
        await ask(client, "Hello.")
        assert sum(call.done() for call in bulk) <= 4
        await asyncio.gather(*bulk)


@pytest.mark.parametrize("stream", [False, True])
async def test_an_engines_400_reaches_the_client_as_a_400(site_of, stream):
    async with site_of() as site:
        client = site.openai()
        for fields in ({"temperature": "warm"}, {"stop": 7}):
            with pytest.raises(openai.BadRequestError) as refusal:
                await ask(client, "hi", stream=stream, extra_body=fields)
            salt = site.gateway.tenants.salt(site.caller("acme"), None)
            assert not any(salt[n : n + 8] in refusal.value.message for n in range(57))
        for too_long in (ask(client, words(1500), stream=stream), ask(client, "hi", 1024)):
            with pytest.raises(openai.BadRequestError) as refusal:
                await too_long
            assert refusal.value.code == "context_length_exceeded"
        assert site.engine.state == "serving"


async def test_a_busy_responses_call_queues_and_then_gets_a_503_never_a_429():
    one_seat, lanes = spec(max_batch_size=1), {"interactive": {"max_wait_s": 1}}
    async with simulated(one_seat, lanes=lanes) as site:
        body = {"model": "m", "input": "hi", "max_output_tokens": 16}
        calls = [site.http.post("/v1/responses", json=body) for _ in range(3)]
        assert {each.status_code for each in await asyncio.gather(*calls)} == {200}
        site.sim.faults.hang = True
        hog = asyncio.create_task(site.chat())
        await until(lambda: site.ledger.seats)
        assert (await site.http.post("/v1/responses", json=body)).status_code == 503
        hog.cancel()


async def test_a_client_sets_neither_the_engines_request_id_nor_its_priority():
    async with simulated() as site:
        headers = {"x-request-id": "same", "x-vllm-priority": "-9"}
        await asyncio.gather(site.chat(headers=headers), site.chat(headers=headers))
        sent = [each.headers for each in site.sim.requests]
        assert len({each["x-request-id"] for each in sent} - {"same"}) == 2
        assert not any("x-vllm-priority" in each for each in sent)


async def test_no_prompt_key_or_salt_is_logged_and_no_label_comes_from_a_client():
    async with simulated() as site:
        await site.chat("a secret plan")
        await site.chat("a secret plan", temperature="a secret plan")
        for n in range(20):
            assert (await site.chat(model=f"typo-{n}")).status_code == 404
        salt = site.sim.requests[0].body["cache_salt"]
        await until(lambda: site.output.getvalue().count(b"request_id") == 22)
        seen = site.output.getvalue().decode() + (await site.admin.get("/metrics")).text
        assert not any(each in seen for each in ("secret", "key-acme", salt, "typo"))


@pytest.mark.parametrize(
    ("options", "lane"),
    [
        ({}, "interactive"),
        ({"service_tier": "flex"}, "background"),
        ({"headers": BACKGROUND}, "background"),
        ({"name": "bulk", "headers": {"x-gateway-lane": "interactive"}}, "background"),
    ],
)
async def test_the_lane(options, lane):
    pinned = tenant("bulk")
    pinned["keys"][0]["lane"] = "background"
    async with simulated(tenants={"acme": tenant("acme"), "bulk": pinned}) as site:
        assert (await site.chat(**options)).headers["x-gateway-lane"] == lane


async def test_no_room_in_time_is_a_503_that_names_the_limit():
    async with simulated(
        spec(max_batch_size=1), lanes={"interactive": {"max_wait_s": 0.05}}
    ) as site:
        first = asyncio.create_task(site.chat(max_tokens=500, ignore_eos=True))
        await until(lambda: site.sim.model.gauges.decoding)
        late = await site.chat(stream=True)
        assert late.status_code == 503 and 1 <= int(late.headers["retry-after"]) <= 60
        assert "seats" in late.json()["error"]["message"]
        assert site.record(late)["waited_for"] == "seats"
        first.cancel()


async def test_one_tenant_cannot_fill_the_queue_for_the_others():
    async with simulated(spec(max_batch_size=1), lanes={"interactive": {"max_queued": 10}}) as site:
        calls = [asyncio.create_task(site.chat(max_tokens=60, ignore_eos=True)) for _ in range(20)]
        await until(lambda: sum(call.done() for call in calls) >= 10)
        assert (await site.chat(name="globex")).status_code == 200
        assert {reply.status_code for reply in await asyncio.gather(*calls)} == {200, 503}


@pytest.mark.parametrize("fault", ["freeze_metrics", "fail_metrics"])
async def test_stale_metrics_are_flagged_and_stop_nothing(fault, quick_polls):
    async with simulated() as site:
        busy = asyncio.gather(*(site.chat(max_tokens=100, ignore_eos=True) for _ in range(4)))
        await until(lambda: site.engine.link.vitals.readings.running == 4)
        setattr(site.sim.faults, fault, True)
        await busy
        while not await site.metric("gateway_engine_metrics_stale"):
            assert (await site.chat(max_tokens=20)).status_code == 200


async def test_load_that_the_gateway_did_not_send_is_noticed(quick_polls):
    async with simulated() as site:
        body = {"model": "sim", "prompt": "x", "max_tokens": 900, "ignore_eos": True}
        direct = site.client(site.sim.url)
        foreign = [asyncio.create_task(direct.post("/v1/completions", json=body)) for _ in range(4)]
        await until(lambda: site.ledger.foreign.seats == 4)
        chat = asyncio.create_task(site.chat())
        await until(lambda: site.gateway.fleet.pools["m"].scheduler.queued("interactive"))
        assert site.sim.model.gauges.waiting == 0
        for call in foreign:
            call.cancel()
        assert site.record(await chat)["waited_for"] == "seats"


async def test_plugin_1_is_paced_and_never_aborted():
    async with simulated(spec(plugin="1.10", prefix_caching=False)) as site:
        fields = {"max_tokens": 60, "ignore_eos": True}
        bulk = asyncio.gather(
            *(site.chat(words(300), headers=BACKGROUND, **fields) for _ in range(8))
        )
        await until(lambda: site.ledger.seats == 3)
        await asyncio.gather(*(site.chat() for _ in range(3)), bulk)
        assert site.sim.model.totals.finished["abort"] == 0
        schema = {"type": "json_schema", "json_schema": {"name": "a", "schema": {"type": "object"}}}
        refused = await site.chat(response_format=schema)
        assert refused.status_code == 400 and "plugin 1.x" in refused.text
