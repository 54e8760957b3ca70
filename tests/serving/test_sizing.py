import asyncio

from tests.harness import simulated, spec, until, words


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
