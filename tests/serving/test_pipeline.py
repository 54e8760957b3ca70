"""The main job, through the official SDK: isolation, admission, lanes and the record."""

import asyncio
import gc
import json
import random
import weakref

import openai
import pytest

from gateway.simulator.faults import Faults
from tests.harness import BACKGROUND, attached, say, simulated, spec, tenant, until, words

PATIENT = {"lanes": {"interactive": {"max_wait_s": 600}}}


def ask(client, content, max_tokens=1, **options):
    return client.chat.completions.create(
        model="m", messages=say(content), max_tokens=max_tokens, **options
    )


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


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("phase", ["queued", "prefilling", "decoding"])
async def test_a_hang_up_frees_everything(phase, stream):
    slow = spec(max_batch_size=1, chunk_s=0.1, step_s=0.01)
    async with simulated(slow) as site:
        long = {"max_tokens": 400, "ignore_eos": True, "stream": stream}
        calls = [asyncio.create_task(site.chat(words(400 if phase == "prefilling" else 5), **long))]
        if phase == "prefilling":
            await until(lambda: site.sim.model.gauges.running)
        else:
            await until(lambda: site.sim.model.gauges.decoding)
        if phase == "queued":
            calls.append(asyncio.create_task(site.chat(**long)))
            await until(lambda: site.gateway.fleet.pools["m"].scheduler.queued("interactive"))
        for call in reversed(calls):
            before = len(site.records())
            call.cancel()
            await until(lambda before=before: len(site.records()) > before)
        await until(lambda: not any(site.sim.model.gauges))
        assert {each["outcome"] for each in site.records()} == {"client_gone"}
        assert site.sim.model.totals.finished["abort"] == 1
        assert (await site.chat(name="globex")).status_code == 200


async def test_staggered_hang_ups_under_contention_leave_full_capacity():
    async with simulated(spec(max_batch_size=10)) as site:
        long, draws = {"max_tokens": 900, "ignore_eos": True}, random.Random(0)
        for _ in range(3):
            calls = [
                asyncio.create_task(site.chat(words(n * 5), stream=n % 2 == 0, **long))
                for n in range(20)
            ]
            for call in draws.sample(calls, len(calls)):
                await asyncio.sleep(draws.uniform(0, 0.01))
                call.cancel()
        await site.settled()
        await until(lambda: not any(site.sim.model.gauges))
        await until(lambda: not site.engine.link.client._session.connector._acquired)
        calls = asyncio.gather(*(site.chat(max_tokens=200, ignore_eos=True) for _ in range(10)))
        await until(lambda: site.sim.model.gauges.decoding == 10)
        assert {each.status_code for each in await calls} == {200}


async def test_attempts_that_an_sdk_gave_up_on_never_reach_the_engine():
    async with simulated(spec(max_batch_size=1, step_s=0.05)) as site:
        hog = asyncio.create_task(site.chat(max_tokens=900, ignore_eos=True))
        await until(lambda: site.sim.model.gauges.decoding)
        client = site.openai().with_options(timeout=0.3, max_retries=1)
        with pytest.raises(openai.APITimeoutError):
            await ask(client, "hi", service_tier="flex")
        await until(lambda: len(site.records()) == 2)
        hog.cancel()
        await site.settled()
        assert {each["outcome"] for each in site.records()} == {"client_gone"}
        assert len(site.sim.requests) == 1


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


async def test_a_slow_tokenizer_holds_up_neither_probes_nor_other_tenants():
    async with simulated(spec(max_model_len=32768, chunk_tokens=8192)) as site:
        (method, tokenize), may_answer = site.sim._routes["/tokenize"], asyncio.Event()

        async def slowly(call):
            await may_answer.wait()
            return await tokenize(call)

        site.sim._routes["/tokenize"] = method, slowly
        long = asyncio.create_task(site.chat(words(30_000)))
        await until(lambda: site.sim.requests)
        assert (await site.chat(name="globex", stream=True)).status_code == 200
        assert (await site.admin.get("/readyz")).status_code == 200 and not long.done()
        may_answer.set()
        assert (await long).status_code == 200


async def test_a_request_is_freed_however_it_ends_with_no_help_from_the_collector():
    bodies = weakref.WeakSet()
    one_seat, lanes = spec(max_batch_size=1), {"interactive": {"max_wait_s": 0.2}}
    async with simulated(one_seat, lanes=lanes) as site:

        async def started(**fields):
            call = asyncio.create_task(site.chat(max_tokens=600, ignore_eos=True, **fields))
            running = site.ledger.background if fields else site.ledger.interactive
            await until(lambda: any(each.generated for each in running))
            bodies.update(each.answer.call for each in site.gateway.pipeline.active)
            return call

        gc.disable()
        try:
            yielded, hung_up = await started(headers=BACKGROUND), await started()
            late = asyncio.create_task(site.chat())
            await until(lambda: site.gateway.fleet.pools["m"].scheduler.queued("interactive"))
            bodies.update(each.answer.call for each in site.gateway.pipeline.active)
            assert len(bodies) == 3 and (await late).status_code == 503
            hung_up.cancel()
            assert site.record(await yielded)["preemptions"]["yield"] == 1
            await until(lambda: not bodies, timeout_s=5)
        finally:
            gc.enable()


@pytest.mark.real
async def test_a_hang_up_stops_the_real_engine(real_engine):
    async with attached([real_engine.entry]) as site:
        link = site.engine.link
        stream = await ask(
            site.openai(), "Go on.", 900, stream=True, extra_body={"ignore_eos": True}
        )
        await anext(stream)
        await stream.close()
        await site.settled()
        await site.chat(max_tokens=2)
        await link.read()
        assert link.vitals.readings.running == 0


async def test_the_record_the_headers_and_the_metrics_agree():
    async with simulated() as site:
        reply = await site.chat(words(100), max_tokens=9, user="ana")
        record, usage = site.record(reply), reply.json()["usage"]
        expected = {
            "tenant": "acme",
            "key_name": "main",
            "user": "ana",
            "client_address": "127.0.0.1",
            "route": "/v1/chat/completions",
            "model": "m",
            "engine": "sim0",
            "lane": "interactive",
            "status": 200,
            "outcome": "completed",
            "waited_for": None,
            "prompt_tokens": usage["prompt_tokens"],
            "cached_tokens": 0,
            "completion_tokens": 9,
            "reserved_blocks": -(-(usage["prompt_tokens"] + 9) // 64),
            "preemptions": {"yield": 0, "preempt": 0, "pause": 0},
            "stalled_s": 0,
            "recomputed_tokens": 0,
        }
        assert {key: record[key] for key in expected} == expected
        assert 0 < record["queue_s"] < record["ttft_s"] < record["total_s"]
        assert reply.headers["x-gateway-ttft-ms"] == str(round(record["ttft_s"] * 1000))
        assert reply.headers["x-gateway-queue-ms"] == str(round(record["queue_s"] * 1000))
        assert reply.headers["x-gateway-preemptions"] == "0"
        assert reply.headers["x-gateway-lane"] == "interactive"

        labels = {"tenant": "acme", "model": "m", "lane": "interactive"}
        assert (
            await site.metric("gateway_time_to_first_token_seconds_sum", **labels)
            == record["ttft_s"]
        )
        assert await site.metric("gateway_tokens_total", type="completion", **labels) == 9
        assert await site.metric("gateway_engine_up", engine="sim0") == 1

        path = f"/gateway/requests/{record['request_id']}"
        assert (await site.http.get(path)).json() == record
        assert (await site.client(site.url, "key-globex").get(path)).status_code == 404
        await until(lambda: record in map(json.loads, site.output.getvalue().splitlines()))


async def test_ttft_of_an_unstreamed_call_is_the_engines_or_null():
    async with simulated() as site:
        timed = await site.chat(logprobs=True)
        assert 0 < site.record(timed)["ttft_s"] < site.record(timed)["total_s"]
        body = {"model": "m", "messages": say("hi"), "max_tokens": 4}
        untimed = await site.http.post("/v1/messages", json=body)
        assert site.record(untimed)["ttft_s"] is None
        assert "x-gateway-ttft-ms" not in untimed.headers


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


async def test_what_can_never_fit_is_refused_at_once_and_an_estimate_refuses_nothing():
    async with simulated(spec(blocks=17)) as site:
        for fields in ({"n": 5}, {"n": 2, "max_tokens": 600}):
            reply = await site.chat(**fields)
            assert (reply.status_code, "retry-after" in reply.headers) == (400, False)
        site.gateway.fleet.pools[
            "m"
        ].bytes_per_token = 1  # makes every estimate four times too high
        assert (await site.chat(words(900))).status_code == 200
        huge = await site.chat("x" * 5_000_000)
        assert huge.json()["error"]["code"] == "context_length_exceeded"
        assert max(len(str(each.body)) for each in site.sim.requests) < 50_000


async def test_short_prompts_cost_no_call_to_the_tokenizer():
    async with simulated() as site:
        await site.chat("hello")
        assert [each.path for each in site.sim.requests] == ["/v1/chat/completions"]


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


async def test_pauses_are_attributed_when_the_engines_counter_agrees():
    tight = spec(max_batch_tkv=1024, step_s=0.03, chunk_s=0.03)
    async with simulated(tight, engine={"max_batch_tkv": 4096}) as site:
        fields = {"max_tokens": 30, "ignore_eos": True}
        replies = await asyncio.gather(*(site.chat(words(380), **fields) for _ in range(3)))
        truths = [site.sim.truth(each.headers["x-request-id"])[0] for each in replies]
        assert any(truth.pauses for truth in truths)
        for reply, truth in zip(replies, truths, strict=True):
            episodes = site.record(reply)["preemptions"]["pause"]
            assert reply.headers["x-gateway-preemptions"] == str(episodes)
            assert episodes >= 1 or not truth.pauses
        assert await site.metric("gateway_engine_preemptions_total", kind="pause") >= 1


async def test_an_uneven_stream_alone_is_no_pause():
    async with simulated(faults=Faults(split_writes=True)) as site:
        replies = await asyncio.gather(*(site.chat(max_tokens=30) for _ in range(4)))
        assert [each.headers["x-gateway-preemptions"] for each in replies] == ["0"] * 4
