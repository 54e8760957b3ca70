"""Launched engines, with the simulator standing in for `vllm`."""

import asyncio
import os
import shlex
import signal
import sys

import psutil
import pytest

from gateway.lab import processes
from tests.harness import BACKGROUND, FAKE_VLLM, attached, until

pytestmark = pytest.mark.usefixtures("quick_polls")
SHAPE = {"name": "own", "model": "m", "max_model_len": 1024, "max_batch_size": 4}
QUICK = ["--step-s", "0.002", "--chunk-s", "0.004"]
# Like vLLM's workers, `sleep` would outlive the server.
WITH_A_WORKER = ["sh", "-c", f'sleep 600 & exec {shlex.join(FAKE_VLLM)} "$@"', "serve"]


def launched(command=FAKE_VLLM, args=(), **settings):
    launch = {"model_path": "some/model", "command": command, "args": [*QUICK, *args]}
    return SHAPE | {"launch": launch | settings.pop("launch", {})} | settings


def alive(found):
    return [each for each in found if each.is_running() and each.status() != psutil.STATUS_ZOMBIE]


def group_of(engine):
    server = psutil.Process(engine.process._process.pid)
    return [server, *server.children(recursive=True)]


async def test_it_listens_behind_a_key_and_is_restarted_with_its_workers_reaped():
    async with attached([launched(WITH_A_WORKER)]) as site:
        process, group = site.engine.process, group_of(site.engine)
        assert (await site.client(process.url).get("/v1/models")).status_code == 401
        assert process.api_key not in " ".join(group[0].cmdline()) and len(group) == 2

        bulk = asyncio.create_task(site.chat(headers=BACKGROUND, max_tokens=400, ignore_eos=True))
        await until(lambda: any(each.generated > 10 for each in site.ledger.running))
        group[0].kill()
        assert site.record(await bulk)["completion_tokens"] == 400
        assert not alive(group)
        assert await site.metric("gateway_engine_restarts_total") == 1
        group = group_of(site.engine)
    assert not alive(group)


def test_engines_die_with_a_killed_gateway():
    with processes.gateway({"engines": [launched(WITH_A_WORKER)]}) as gateway:
        family = psutil.Process(gateway.pid).children(recursive=True)
        assert len(family) == 3
        os.kill(gateway.pid, signal.SIGKILL)
        asyncio.run(until(lambda: not alive(family)))


@pytest.mark.parametrize(
    ("script", "detail", "output"),
    [
        ("raise OSError('no such card')", "exited with status 1", "OSError: no such card"),
        ("print('all done')", "exited with status 0", "all done"),
        ("import time; time.sleep(600)", "not ready after 1 s", ""),
    ],
)
async def test_a_failed_start_shows_the_engines_own_error_and_backs_off(script, detail, output):
    engine = launched([sys.executable, "-c", script], launch={"startup_timeout_s": 1})
    async with attached([engine], ready=False) as site:
        down = await site.event("engine_down")
        assert detail in down["detail"] and output in down["output"]
        await site.event("engine_down", retry_s=2 * down["retry_s"])
        assert (await site.chat()).status_code == 503


async def test_a_missing_program_is_named():
    async with attached([launched(["/no/such/vllm", "serve"])], ready=False) as site:
        assert "cannot run `/no/such/vllm`" in (await site.event("engine_down"))["detail"]


async def test_a_leaking_engine_is_drained_and_restarted():
    engine = launched(args=["--fault", "leak-on-abort", "--num-gpu-blocks-override", "24"])
    async with attached([engine]) as site:
        call = asyncio.create_task(site.chat(max_tokens=850, ignore_eos=True))
        await until(lambda: any(each.generated for each in site.ledger.running))
        call.cancel()
        await site.settled()
        assert (await site.chat(max_tokens=850, stop=[" "])).status_code == 200
        assert "leaked" in (await site.event("engine_down"))["detail"]
        assert site.ledger.total_blocks == 23
