"""What a proxy itself costs: latency, CPU and memory, on one core, beside its peers."""

import asyncio
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Awaitable, Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path

import aiohttp
import orjson

from gateway.lab import processes
from gateway.lab.bench import peers
from gateway.lab.processes import Server, memory_mb
from gateway.lab.report import Cell, Table
from gateway.simulator.model import EngineSpec

INSTANT = EngineSpec(platform="stock", max_model_len=2048, max_batch_size=2048, chunk_tokens=65536)
PACED = replace(INSTANT, step_s=0.04)
SLOW = replace(INSTANT, step_s=0.5)  # so that two cores can keep 2,000 streams going
STREAMS, MOST_STREAMS = 128, 2000
MEASURE_S = 2
REPEATS = 3
NO_UVLOOP = (
    sys.executable,
    "-c",
    "import sys; sys.modules['uvloop'] = None; import gateway.__main__",
)

Front = Callable[[str], AbstractContextManager[Server]]


def _gateway(program: tuple[str, ...]) -> Front:
    return lambda url: processes.gateway(
        {"engines": [processes.entry_for(INSTANT, url)]}, program=program
    )


FRONTS: dict[str, Front] = {
    "vllm-router": lambda url: peers.vllm_router(url, "sim"),
    "SMG": lambda url: peers.smg(url, "sim", INSTANT.max_batch_size),
    "spyre-gateway": _gateway(processes.GATEWAY),
    "spyre-gateway, no uvloop": _gateway(NO_UVLOOP),
    "LiteLLM": lambda url: peers.litellm(url, "sim"),
}


def cpu_s(pid: int) -> float:
    tasks = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


class Caller:
    """Chats to one server, counting the requests and tokens that come back."""

    def __init__(self, session: aiohttp.ClientSession, server: Server) -> None:
        self.requests = self.tokens = self.streams = 0
        self._session, self._url = session, f"{server.url}/v1/chat/completions"
        key = server.keys["acme"] if isinstance(server, processes.GatewayServer) else peers.KEY
        self._headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}

    def _post(self, **fields: object) -> "aiohttp.client._RequestContextManager":
        body = {"model": "sim", "messages": [{"role": "user", "content": "Say something."}]}
        data = orjson.dumps(body | fields)
        return self._session.post(
            self._url, data=data, headers=self._headers, raise_for_status=True
        )

    async def ask(self) -> float:
        began = time.perf_counter()
        async with self._post(max_tokens=1) as reply:
            await reply.read()
        self.requests += 1
        return time.perf_counter() - began

    async def keep_asking(self) -> None:
        while True:
            await self.ask()

    async def until_open(self, streams: int) -> None:
        async with asyncio.timeout(60):
            while self.streams < streams:
                await asyncio.sleep(0.1)

    async def stream(self) -> None:
        async with self._post(max_tokens=2000, ignore_eos=True, stream=True) as reply:
            self.streams += 1
            async for received in reply.content.iter_any():
                self.tokens += received.count(b"data: ")


@contextmanager
def _in_background(count: int, work: Callable[[], Awaitable[None]]) -> Iterator[None]:
    tasks = [asyncio.ensure_future(work()) for _ in range(count)]
    try:
        yield
    finally:
        failures = [task.exception() for task in tasks if not task.cancel()]
    for failure in filter(None, failures):
        raise failure


async def _cpu_us_each(pid: int, counted: Callable[[], int]) -> float:
    await asyncio.sleep(1)
    samples = []
    for _ in range(REPEATS):
        cpu_before, before = cpu_s(pid), counted()
        await asyncio.sleep(MEASURE_S)
        samples.append((cpu_s(pid) - cpu_before) / (counted() - before) * 1e6)
    return statistics.median(samples)


def _session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))


async def _per_request(engine: Server, front: Server) -> list[Cell]:
    async with _session() as session:
        direct, caller = Caller(session, engine), Caller(session, front)
        added = [await caller.ask() - await direct.ask() for _ in range(600)]
        with _in_background(64, caller.keep_asking):
            cpu_us = await _cpu_us_each(front.pid, lambda: caller.requests)
    return [statistics.median(added[100:]) * 1000, cpu_us]


async def _per_token(front: Server) -> list[Cell]:
    async with _session() as session:
        caller = Caller(session, front)
        with _in_background(STREAMS, caller.stream):
            await caller.until_open(STREAMS)
            return [await _cpu_us_each(front.pid, lambda: caller.tokens), memory_mb(front.pid)]


async def _kb_per_stream(front: Server) -> float:
    async with _session() as session:
        caller = Caller(session, front)
        with _in_background(STREAMS, caller.stream):
            await caller.until_open(STREAMS)
            before_mb = memory_mb(front.pid)
            with _in_background(MOST_STREAMS - STREAMS, caller.stream):
                await caller.until_open(MOST_STREAMS)
                await asyncio.sleep(2 * SLOW.step_s)
                return (memory_mb(front.pid) - before_mb) * 1000 / (MOST_STREAMS - STREAMS)


@contextmanager
def _apart(spec: EngineSpec, front: Front) -> Iterator[tuple[Server, Server]]:
    """The proxy gets the first core. The engine and the callers share the others."""
    cores = sorted(os.sched_getaffinity(0))
    try:
        os.sched_setaffinity(0, cores[1:] or cores)
        with processes.simulator(spec) as engine:
            os.sched_setaffinity(0, cores[:1])
            with front(engine.url) as proxy:
                os.sched_setaffinity(0, cores[1:] or cores)
                yield engine, proxy
    finally:
        os.sched_setaffinity(0, cores)


def measure(name: str) -> list[Cell]:
    with _apart(INSTANT, FRONTS[name]) as (engine, front):
        per_request, started_in_s = asyncio.run(_per_request(engine, front)), front.started_in_s
    with _apart(PACED, FRONTS[name]) as (_, front):
        per_token = asyncio.run(_per_token(front))
    per_stream = None
    if name.startswith("spyre-gateway"):
        with _apart(SLOW, FRONTS[name]) as (_, front):
            per_stream = asyncio.run(_kb_per_stream(front))
    return [name, *per_request, *per_token, per_stream, started_in_s]


def _help_s() -> float:
    began = time.perf_counter()
    subprocess.run([*processes.GATEWAY, "--help"], capture_output=True, check=True)
    return time.perf_counter() - began


def run() -> Table:
    columns = (
        "Proxy",
        "Added latency, ms",
        "CPU per request, us",
        "CPU per token, us",
        "Memory at 128 streams, MB",
        "Per further stream, KB",
        "Start to ready, s",
    )
    rows = [measure(name) for name in FRONTS]
    note = f"`spyre-gateway --help` takes {statistics.median(_help_s() for _ in range(5)):.2f} s."
    return Table("A proxy's own cost", columns, rows, note)
