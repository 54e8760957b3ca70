"""Fifteen minutes of hang-ups, slow readers, engine kills and reloads. What is left afterwards?"""

import asyncio
import os
import random
import signal
import sys
import time
from collections import Counter
from pathlib import Path

import aiohttp
import httpx
from prometheus_client.parser import text_string_to_metric_families

from gateway.lab import processes
from gateway.lab.bench.scenarios import documents
from gateway.lab.load import chat_body
from gateway.lab.processes import GatewayServer, memory_mb
from gateway.lab.report import Cell, Report, Table
from gateway.lab.workload import generate

SOAK_S = 900
SAMPLES = 6
CALLERS = 24
KILL_EVERY_S = 45
_TRAFFIC = documents(2000, (10, 700), (5, 60), open_ended=0.1, prefix_tokens=8)


def _engine(name: str) -> dict[str, object]:
    command = [sys.executable, "-m", "gateway.simulator", "serve"]
    launch = {"model_path": "sim", "command": command, "args": "--step-s 0.01 --chunk-s 0.02"}
    return {
        "name": name,
        "model": "sim",
        "max_model_len": 3072,
        "max_batch_size": 8,
        "launch": launch,
    }


def _children(pid: int) -> list[int]:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return [int(child) for task in tasks for child in (task / "children").read_text().split()]


def _descriptors(pid: int) -> int:
    return len(list(Path(f"/proc/{pid}/fd").iterdir()))


class Soak:
    def __init__(self, gateway: GatewayServer) -> None:
        self.gateway = gateway
        self.endings: Counter[str] = Counter()
        self.memory_mb: list[float] = []
        self._draws = random.Random(0)
        self._arrivals = generate([_TRAFFIC])
        self._until = time.monotonic() + SOAK_S

    async def run(self) -> None:
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            callers = [self._keep_calling(session) for _ in range(CALLERS)]
            await asyncio.gather(self._disturb(), self._sample(), *callers)

    async def _keep_calling(self, session: aiohttp.ClientSession) -> None:
        while time.monotonic() < self._until:
            patience_s = self._draws.uniform(0, 0.5) if self._draws.random() < 0.2 else 120
            try:
                self.endings[await asyncio.wait_for(self._call(session), patience_s)] += 1
            except TimeoutError:
                self.endings["hung up" if patience_s < 1 else "no answer"] += 1

    async def _call(self, session: aiohttp.ClientSession) -> str:
        draws = self._draws
        body = chat_body(draws.choice(self._arrivals)) | {"model": "sim"}
        body |= {"stream": draws.random() < 0.6, "service_tier": draws.choice(["flex", "default"])}
        headers = {"x-api-key": draws.choice(list(self.gateway.keys.values()))}
        url = f"{self.gateway.url}/v1/chat/completions"
        async with session.post(url, json=body, headers=headers) as reply:
            if draws.random() < 0.02:
                await asyncio.sleep(3)  # a slow reader
            whole = reply.status == 200 and b'{"error"' not in await reply.read()
        return "answered" if whole else f"failed with HTTP {reply.status}"

    async def _disturb(self) -> None:
        while time.monotonic() + 2 * KILL_EVERY_S < self._until:
            await asyncio.sleep(KILL_EVERY_S)
            children = _children(self.gateway.pid)
            engines = [
                pid for pid in children if b"simulator" in Path(f"/proc/{pid}/cmdline").read_bytes()
            ]
            os.kill(self._draws.choice(engines), signal.SIGKILL)
            os.kill(self.gateway.pid, signal.SIGHUP)
            self.endings["engine kills and reloads"] += 1

    async def _sample(self) -> None:
        for _ in range(SAMPLES):
            await asyncio.sleep(SOAK_S / SAMPLES)
            self.memory_mb.append(memory_mb(self.gateway.pid))


def _held(gateway: GatewayServer) -> list[Cell]:
    time.sleep(6)  # idle connections to the engines close
    page = httpx.get(f"{gateway.admin_url}/metrics", trust_env=False).text
    samples = [each for family in text_string_to_metric_families(page) for each in family.samples]
    reserved = sum(each.value for each in samples if each.labels.get("state") == "reserved")
    queued = sum(each.value for each in samples if each.name == "gateway_queued_requests")
    return [reserved, queued, _descriptors(gateway.pid), len(_children(gateway.pid))]


def run() -> Report:
    with processes.gateway({"engines": [_engine(name) for name in "abc"]}) as gateway:
        before, soak = _held(gateway), Soak(gateway)
        asyncio.run(soak.run())
        after, family = _held(gateway), _children(gateway.pid)
    held = ("When", "Blocks and seats reserved", "Queued", "Open descriptors", "Child processes")
    memory: list[list[Cell]] = [
        [(n + 1) * SOAK_S / SAMPLES / 60, mb] for n, mb in enumerate(soak.memory_mb)
    ]
    survivors = sum(Path(f"/proc/{pid}").exists() for pid in family)
    tables = [
        Table("Soak: what happened", ("Event", "Count"), sorted(soak.endings.items())),
        Table("Soak: memory", ("Minute", "MB"), memory),
        Table("Soak: what is held", held, [["before", *before], ["after", *after]]),
    ]
    return Report("soak", [*tables, f"Processes left after the gateway stopped: {survivors}."])
