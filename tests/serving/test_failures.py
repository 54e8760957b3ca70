"""Engines die, hang, leak and lie. Answers survive, or end with an error that says so."""

import asyncio
import socket
import time
from contextlib import AsyncExitStack

import openai
import pytest

from gateway.simulator.faults import Faults
from gateway.simulator.server import serve
from tests.harness import (
    BACKGROUND,
    attached,
    entry,
    events,
    say,
    simulated,
    spec,
    streamed_text,
    until,
    words,
)

pytestmark = pytest.mark.usefixtures("quick_polls")
LONG = {"max_tokens": 120, "ignore_eos": True}


def text_of(reply):
    if reply.headers["content-type"] == "application/json":
        return reply.json()["choices"][0]["message"]["content"]
    assert "error" not in events(reply.text)[-1]
    return streamed_text(reply.text)


async def test_killing_one_of_three_engines_loses_no_answer():
    async with AsyncExitStack() as stack:
        doomed = await stack.enter_async_context(AsyncExitStack())
        sims = [await each.enter_async_context(serve(spec())) for each in (doomed, stack, stack)]
        engines = [entry(sim, f"sim{n}") for n, sim in enumerate(sims)]
        site = await stack.enter_async_context(attached(engines))
        asks = [{"content": f"job {n}", "stream": n % 2 == 0} for n in range(24)]
        calls = asyncio.gather(*(site.chat(**each, **LONG) for each in asks))
        await until(lambda: sims[0].model.totals.output_tokens > 150)
        await doomed.aclose()
        replies = await calls
        assert sum(site.record(each)["failovers"] for each in replies) >= 3
        calm = await asyncio.gather(*(site.chat(**each, **LONG) for each in asks))
        assert list(map(text_of, replies)) == list(map(text_of, calm))


async def test_background_work_waits_out_a_restart_and_a_person_is_told_at_once():
    async with AsyncExitStack() as stack:
        first_run = await stack.enter_async_context(AsyncExitStack())
        sim = await first_run.enter_async_context(serve(spec()))
        site = await stack.enter_async_context(attached([entry(sim)]))
        fields = {"headers": BACKGROUND, "max_tokens": None, "ignore_eos": True, "temperature": 1}
        begun = asyncio.create_task(site.chat(stream=True, **fields))
        await until(lambda: any(each.generated > 20 for each in site.ledger.running))
        await first_run.aclose()
        await until(lambda: site.engine.state == "down")
        later = asyncio.create_task(site.chat(words(400), headers=BACKGROUND))
        refused = await site.chat()
        assert (refused.status_code, refused.json()["error"]["code"]) == (503, "no_engine")
        assert (await site.admin.get("/readyz")).status_code == 503

        await stack.enter_async_context(serve(spec(step_s=0), port=sim.port))
        assert (await later).status_code == 200
        assert text_of(await begun) and site.record(begun.result())["completion_tokens"] == 960


async def test_background_work_outlasts_twenty_minutes_without_an_engine(monkeypatch):
    async with AsyncExitStack() as stack:
        first_run = await stack.enter_async_context(AsyncExitStack())
        sim = await first_run.enter_async_context(serve(spec()))
        site = await stack.enter_async_context(attached([entry(sim)]))
        site.http.timeout = None
        begun = asyncio.create_task(site.chat(stream=True, headers=BACKGROUND, **LONG))
        await until(lambda: any(each.generated > 20 for each in site.ledger.running))
        await first_run.aclose()
        later = asyncio.create_task(site.chat(words(400), headers=BACKGROUND))
        await until(lambda: site.gateway.fleet.pools["m"].scheduler.queued("background") == 2)

        # The event loop reads this clock too, so every timer of those minutes goes off.
        clock = time.monotonic
        for skipped_s in range(5, 1205, 5):
            monkeypatch.setattr(time, "monotonic", lambda ahead=skipped_s: clock() + ahead)
            await asyncio.sleep(0.002)
        await stack.enter_async_context(serve(spec(), port=sim.port))
        assert text_of(await begun) == text_of(await site.chat(**LONG))
        assert site.record(await later)["queue_s"] >= 1200
        assert (await later).status_code == 200


@pytest.mark.parametrize(
    "fault", ["reset_after_tokens", "close_after_tokens", "abort_after_tokens"]
)
async def test_a_cut_stream_goes_on_or_ends_with_an_error_never_silently(fault):
    async with simulated() as site:
        expected = text_of(await site.chat(max_tokens=12))
        setattr(site.sim.faults, fault, 5)
        assert text_of(await site.chat(max_tokens=12, stream=True)) == expected

        stream = await site.openai().chat.completions.create(
            model="m", messages=say("hi"), max_tokens=12, stop=["never"], stream=True
        )
        with pytest.raises(openai.APIError, match="cannot be continued"):
            async for chunk in stream:
                assert chunk.choices[0].finish_reason is None
        assert (await site.chat(max_tokens=12, stop=["never"])).status_code == 502


async def test_a_request_that_kills_engines_leaves_the_pool_standing():
    async with AsyncExitStack() as stack:
        sims = [
            await stack.enter_async_context(serve(spec(), faults=Faults(die_on_text="poison")))
            for _ in range(3)
        ]
        site = await stack.enter_async_context(
            attached([entry(s, f"s{n}") for n, s in enumerate(sims)])
        )
        with pytest.raises(openai.InternalServerError):
            client = site.openai().with_options(max_retries=2)
            await client.chat.completions.create(model="m", messages=say("poison"))
        assert len(site.records()) == 1
        assert (await site.chat(name="globex")).status_code == 200


async def test_a_clients_400s_never_count_against_an_engine():
    async with simulated() as site:
        link = site.engine.link
        replies = await asyncio.gather(*(site.chat(temperature="x") for _ in range(50)))
        assert {each.status_code for each in replies} == {400}
        assert site.engine.link is link and site.engine.state == "serving"


async def test_a_hung_engine_is_found_and_its_work_moves_on():
    async with simulated(spec(), spec(), engine={"hang_timeout_s": 0.5}) as site:
        calls = asyncio.gather(*(site.chat(f"job {n}", stream=True, **LONG) for n in range(4)))
        await until(lambda: site.sim.model.gauges.decoding)
        site.sim.faults.hang = True
        assert all(map(text_of, await calls))
        await site.event("engine_down", engine="sim0")
        assert (await site.admin.get("/engines/sim0/healthz")).text == "hung\n"
        assert (await site.admin.get("/engines/sim1/healthz")).status_code == 200
        site.sim.faults.hang = False
        await until(lambda: site.engine.state == "serving")


async def test_an_engine_that_is_hung_from_the_start_is_reported_so():
    async with (
        serve(spec(), faults=Faults(hang=True)) as sim,
        attached([entry(sim, hang_timeout_s=0.1)], ready=False) as site,
    ):
        await site.event("engine_down")
        assert (await site.admin.get("/engines/sim/healthz")).text == "hung\n"


async def test_a_long_prefill_is_not_a_hang():
    slow = spec(chunk_s=0.25, prefix_caching=False)
    async with simulated(slow, engine={"hang_timeout_s": 0.3}) as site:
        assert site.record(await site.chat(words(900)))["failovers"] == 0


async def test_leaked_blocks_lower_the_ledger_and_fail_the_health_check():
    async with simulated(spec(blocks=33), faults=Faults(leak_on_abort=True)) as site:
        for _ in range(2):
            call = asyncio.create_task(site.chat(max_tokens=850, ignore_eos=True))
            await until(lambda: site.sim.model.gauges.decoding)
            call.cancel()
            await until(lambda: not site.sim.model.gauges.running)
        assert (await site.admin.get("/engines/sim0/healthz")).status_code == 200
        stuck = asyncio.create_task(site.chat(max_tokens=550))
        await site.event("engine_leaking")
        assert site.ledger.total_blocks < 10
        assert (await site.admin.get("/engines/sim0/healthz")).text == "leaking\n"
        assert await site.metric("gateway_engine_leaking") == 1
        assert (await site.chat()).status_code == 200
        stuck.cancel()


async def test_an_engine_that_dies_on_an_abort_is_not_asked_to_yield_again():
    async with AsyncExitStack() as stack:
        first_run = await stack.enter_async_context(AsyncExitStack())
        one_seat = spec(max_batch_size=1)
        sim = await first_run.enter_async_context(serve(one_seat, faults=Faults(die_on_abort=True)))
        site = await stack.enter_async_context(attached([entry(sim)]))
        bulk = asyncio.create_task(site.chat(headers=BACKGROUND, **LONG))
        await until(lambda: any(each.generated > 5 for each in site.ledger.running))
        chat = asyncio.create_task(site.chat())
        await site.event("yielding_disabled")
        await first_run.aclose()
        await stack.enter_async_context(serve(one_seat, port=sim.port))
        assert [each.status_code for each in await asyncio.gather(bulk, chat)] == [200, 200]
        assert not site.ledger.can_abort


async def test_engines_come_and_go_with_their_dns_name(monkeypatch):
    addresses, resolve = ["127.0.0.1"], socket.getaddrinfo

    def fake_dns(host, *args, **options):
        found = addresses if host == "engines.test" else [host]
        return [row for each in found for row in resolve(each, *args, **options)]

    monkeypatch.setattr(socket, "getaddrinfo", fake_dns)
    monkeypatch.setattr("gateway.serving.fleet.DISCOVERY_S", 0.02)
    async with serve(spec()) as sim:
        headless = entry(sim, url=f"http://engines.test:{sim.port}", discover=True)
        async with attached([headless], ready=False) as site:
            await site.event("engine_up", engine="sim-127.0.0.1")
            running = asyncio.create_task(site.chat(max_tokens=300, ignore_eos=True))
            await until(lambda: sim.model.gauges.decoding)
            addresses[:] = ["127.0.0.2"]
            await until(lambda: list(site.gateway.fleet.engines) == ["sim-127.0.0.2"])
            assert site.record(await running)["failovers"] == 0
