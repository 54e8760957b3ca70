"""Two real engines under load: one is killed, and then the gateway is told to stop."""

import asyncio
import os
import signal
import time
from collections import Counter
from collections.abc import Callable

from gateway.lab import processes
from gateway.lab.bench import real
from gateway.lab.bench.scenarios import REAL, documents
from gateway.lab.load import Target, gateway_headers, send_all
from gateway.lab.processes import GatewayServer
from gateway.lab.report import Cell, Report, Table
from gateway.lab.workload import Traffic, generate

DISTURB_AFTER_S = 6
_SIZES = ((20, 200), (40, 60))


def _disturb(gateway: GatewayServer, name: str, seed: int, act: Callable[[], None]) -> list[Cell]:
    chats = Traffic(count=4, prompt_tokens=_SIZES[0], output_tokens=_SIZES[1], unstreamed=0.5)
    arrivals = generate([chats, documents(6, *_SIZES, unstreamed=0.5)], seed)
    target = Target(gateway.url, real.MODEL, gateway_headers(gateway.keys))
    earlier = len(processes.records(gateway))

    async def load() -> Counter[bool]:
        asyncio.get_running_loop().call_later(DISTURB_AFTER_S, act)
        results = await send_all(target, arrivals)
        return Counter(
            each.outcome == "completed" and each.output_tokens == each.arrival.output_tokens
            for each in results
        )

    whole = asyncio.run(load())
    time.sleep(0.2)  # for the log
    moved = sum(bool(record["failovers"]) for record in processes.records(gateway)[earlier:])
    return [name, len(arrivals), moved, whole[False]]


def run() -> Report:
    one_thread = {"SENDNN_INFERENCE_NUM_CPUS": "1"}
    with real.engine(env=one_thread) as first, real.engine(env=one_thread) as second:
        engines = [
            processes.entry_for(REAL.spec, each.url, name, real.MODEL)
            for name, each in (("first", first), ("second", second))
        ]
        settings = {"engines": engines, "lanes": {"interactive": {"max_wait_s": 120}}}
        with processes.gateway(settings) as gateway:
            while gateway.output.read_text().count('"engine_up"') < 2:
                time.sleep(0.2)
            rows = [
                _disturb(
                    gateway,
                    "SIGKILL of one engine",
                    0,
                    lambda: os.killpg(first.pid, signal.SIGKILL),
                ),
                _disturb(
                    gateway,
                    "SIGTERM of the gateway",
                    1,
                    lambda: os.kill(gateway.pid, signal.SIGTERM),
                ),
            ]
    columns = ("Event", "Requests", "Moved to the other engine", "Lost or cut short")
    return Report("fleet", [Table("Failures on two real engines", columns, rows)])
