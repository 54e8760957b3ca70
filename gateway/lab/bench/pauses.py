"""Inferred pauses against the simulator's truth, over real sockets and with their jitter."""

import asyncio
from dataclasses import replace

from gateway.lab import processes
from gateway.lab.load import Target, gateway_headers, send_all
from gateway.lab.report import Cell, Report, Table
from gateway.lab.workload import Traffic, generate
from gateway.simulator.model import EngineSpec
from gateway.simulator.server import serve

ENGINE = EngineSpec(
    max_model_len=2048, max_batch_size=8, max_batch_tkv=6144, step_s=0.02, chunk_s=0.1
)
CHATS = Traffic(count=120, per_s=1.1, prompt_tokens=(100, 1100), output_tokens=(50, 250))


async def _measure() -> list[Cell]:
    async with serve(ENGINE) as sim:
        # The gateway would prevent every pause, so it is told that there is no volume limit.
        entry = processes.entry_for(replace(ENGINE, max_batch_tkv=None), sim.url)
        running = processes.gateway({"engines": [entry]})
        gateway = await asyncio.to_thread(running.__enter__)
        try:
            target = Target(gateway.url, "sim", gateway_headers(gateway.keys))
            await send_all(target, generate([CHATS]))
            await asyncio.sleep(0.5)  # for the log
            records = processes.records(gateway)
        finally:
            await asyncio.to_thread(running.__exit__, None, None, None)
        truths = [sim.truth(record["request_id"])[0] for record in records]
    hit = {n for n, truth in enumerate(truths) if truth.pauses}
    found = {n for n, record in enumerate(records) if record["preemptions"]["pause"]}
    stalled = sum(each["stalled_s"] for each in records) / sum(each.stalled_s for each in truths)
    agreed = len(hit & found)
    return [len(records), len(hit), agreed / len(found), agreed / len(hit), stalled]


def run() -> Report:
    columns = ("Requests", "Really paused", "Precision", "Recall", "stalled_s / truth")
    return Report("pauses", [Table("Inferred pauses", columns, [asyncio.run(_measure())])])
