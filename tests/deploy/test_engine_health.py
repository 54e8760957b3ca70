"""The engine containers' health check, against a running gateway."""

import asyncio
import sys
from subprocess import PIPE

from gateway.simulator.server import serve
from tests.deploy.programs import DEPLOY
from tests.harness import attached, entry, free_port, simulated, spec, until


async def check(engine_url, admin_url, *arguments, name="sim0"):
    """Why the container is unhealthy, if it is."""
    urls = {
        "ENGINE_HEALTH_URL": f"{engine_url}/health",
        "ENGINE_VERDICT_URL": f"{admin_url}/engines/{name}/healthz",
    }
    script = DEPLOY / "engine-health/engine_health.py"
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-S", script, *arguments, env=urls, stderr=PIPE
    )
    complaint = (await process.communicate())[1].decode().strip()
    assert bool(complaint) == bool(process.returncode)
    return complaint


async def test_a_hung_engine_fails_until_it_works_again():
    async with simulated(engine={"hang_timeout_s": 0.5}) as site:
        urls = site.sim.url, site.gateway.admin_url
        assert await check(*urls) == ""
        site.sim.faults.hang = True
        chat = asyncio.create_task(site.chat())
        await until(lambda: site.engine.hung)
        assert await check(*urls) == "the gateway finds the engine hung"
        assert await check(*urls, "--starting") == ""
        site.sim.faults.hang = False
        await until(lambda: not site.engine.hung)
        assert await check(*urls) == ""
        await chat


async def test_a_leaking_engine_fails():
    async with simulated() as site:
        site.engine.leaking = True
        complaint = await check(site.sim.url, site.gateway.admin_url)
    assert complaint == "the gateway finds the engine leaking"


async def test_a_gateway_that_is_starting_misled_or_gone_restarts_nothing():
    async with serve(spec()) as sim:
        sim.faults.hang = True  # which keeps the gateway in its first test of the engine
        async with attached([entry(sim, "sim0")], ready=False) as site:
            admin_url = site.gateway.admin_url
            assert (await site.admin.get("/engines/sim0/healthz")).status_code == 503
            assert await check(sim.url, admin_url) == ""
            assert await check(sim.url, admin_url, name="unlisted") == ""
        assert await check(sim.url, admin_url) == ""


async def test_an_engine_that_does_not_answer_fails():
    nobody = f"http://127.0.0.1:{free_port()}"
    assert await check(nobody, nobody) == "the engine does not answer"
    assert await check(nobody, nobody, "--starting") == "the engine does not answer"
