"""A request that ends early leaves nothing behind."""

import asyncio
import gc
import random
import weakref

import openai
import pytest

from tests.harness import BACKGROUND, ask, attached, simulated, spec, until, words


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
