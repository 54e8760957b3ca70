from contextlib import AsyncExitStack

import pytest

from gateway.simulator.faults import Faults
from gateway.simulator.server import serve
from tests.harness import BACKGROUND, attached, entry, simulated, spec, tenant, until


@pytest.mark.real
async def test_the_real_plugin_passes_and_its_totals_are_read(real_engine):
    async with attached([real_engine.entry | {"max_model_len": None}]) as site:
        verdict = await site.event("isolation")
        assert (verdict["verdict"], verdict["reused_tokens"]) == ("salted", [0, 320, 0])
        shape = site.ledger.shape
        assert (shape.rules, shape.context, shape.blocks) == ("pausing", 1024, 67)


@pytest.mark.parametrize(
    ("engine", "faults", "verdict"),
    [
        (spec(), None, "salted"),
        (spec(platform="stock"), None, "salted"),
        (spec(prefix_caching=False), None, "no cache"),
        (spec(plugin="1.10", prefix_caching=False), None, "no cache"),
        (spec(), Faults(ignore_salt=True), "leaks"),
        (spec(plugin="1.10"), None, "leaks"),
        (spec(plugin="1.10"), Faults(fail_metrics=True), "unclear"),
    ],
)
async def test_only_a_proven_engine_serves_two_tenants(engine, faults, verdict):
    async with simulated(engine, faults=faults) as site:
        event = await site.event("isolation")
        assert event["verdict"] == verdict
        replies = [await site.chat(), await site.chat(headers=BACKGROUND)]
        if verdict in ("salted", "no cache"):
            assert [each.status_code for each in replies] == [200, 200]
            return
        assert [each.status_code for each in replies] == [503, 503]
        assert "--no-enable-prefix-caching" in event["detail"]
        assert event["detail"] in replies[0].json()["error"]["message"]
        assert not site.sim.requests


@pytest.mark.parametrize(
    ("tenants", "status"),
    [
        ({"acme": tenant("acme")}, 200),
        ({"acme": tenant("acme"), "globex": tenant("globex", models=[])}, 200),
        ({name: tenant(name, shared_cache_group="one") for name in ("acme", "globex")}, 200),
        ({"acme": tenant("acme"), "globex": tenant("globex", shared_cache_group="acme")}, 503),
        ({"acme": {"keys": [tenant("acme")["keys"][0] | {"user_header": "x-user"}]}}, 503),
    ],
)
async def test_a_leaking_engine_serves_one_cache_group(tenants, status):
    async with simulated(spec(plugin="1.10"), tenants=tenants) as site:
        assert (await site.chat()).status_code == status


async def test_a_failed_engine_is_tested_again(quick_polls, monkeypatch):
    monkeypatch.setattr("gateway.engines.engine.RETEST_S", 0.05)
    async with simulated(faults=Faults(ignore_salt=True)) as site:
        site.sim.faults.ignore_salt = False
        await site.event("isolation", verdict="salted")
        assert (await site.chat()).status_code == 200


async def test_an_engine_swapped_between_two_polls_is_tested_again():
    async with AsyncExitStack() as stack:
        first_run = await stack.enter_async_context(AsyncExitStack())
        sim = await first_run.enter_async_context(serve(spec()))
        site = await stack.enter_async_context(attached([entry(sim)]))
        await first_run.aclose()
        await stack.enter_async_context(serve(spec(plugin="1.10"), port=sim.port))
        await until(lambda: site.engine.state == "unisolated")
        assert (await site.chat()).status_code == 503


async def test_an_attached_engine_may_need_a_key(monkeypatch):
    monkeypatch.setenv("ENGINE_KEY", "open sesame")
    async with serve(spec(), api_key="open sesame") as sim:
        async with attached([entry(sim)], ready=False) as site:
            assert "api_key" in (await site.event("engine_down"))["detail"]
        async with attached([entry(sim, api_key={"env": "ENGINE_KEY"})]) as site:
            assert (await site.chat()).status_code == 200
