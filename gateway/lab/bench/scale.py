"""Each kind of call, small and ten times larger: its time, and how long it stalls others."""

import asyncio
import base64
import os
import signal
import socket
import time
from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, ExitStack, contextmanager
from dataclasses import replace
from multiprocessing import get_context
from multiprocessing.connection import Connection

import aiohttp
import httpx
import orjson

from gateway.apis.wire import Json
from gateway.lab import processes
from gateway.lab.bench.cost import NO_UVLOOP
from gateway.lab.processes import GatewayServer, memory_mb
from gateway.lab.report import Cell, Report, Table
from gateway.lab.workload import random_text
from gateway.simulator.model import EngineSpec
from gateway.simulator.server import serve

LONG = EngineSpec(max_model_len=32768, max_batch_size=32, blocks=8192)
EMBED = EngineSpec(task="embed", max_model_len=512, max_batch_size=64)
CHAT = "/v1/chat/completions"
Row = list[Cell]


def _ping(port: int, pipe: Connection) -> None:
    """Runs in its own process. The slowest answer to a probe is the event loop's longest stall."""
    with socket.create_connection(("127.0.0.1", port)) as probe:
        while True:
            longest_s = 0.0
            while not pipe.poll(0.001):
                began = time.perf_counter()
                probe.sendall(b"GET /healthz HTTP/1.1\r\nhost: a\r\n\r\n")
                while not probe.recv(4096).endswith(b"ok\n"):
                    pass
                longest_s = max(longest_s, time.perf_counter() - began)
            pipe.recv()
            pipe.send(longest_s)


class Meter:
    def __init__(self, gateway: GatewayServer, pipe: Connection, http: httpx.Client) -> None:
        self.gateway, self.http, self._pipe = gateway, http, pipe

    def time(self, name: str, work: Callable[[], object], repeats: int = 1) -> Row:
        self._longest_stall_s()
        began = time.perf_counter()
        for _ in range(repeats):
            work()
        taken_s = time.perf_counter() - began
        return [name, taken_s / repeats * 1000, self._longest_stall_s() * 1000]

    def post(self, name: str, path: str, body: Callable[[], Json], repeats: int = 5) -> Row:
        bodies = [orjson.dumps(body()) for _ in range(repeats + 1)]
        self.http.post(path, content=bodies.pop()).raise_for_status()
        return self.time(
            name, lambda: self.http.post(path, content=bodies.pop()).raise_for_status(), repeats
        )

    def _longest_stall_s(self) -> float:
        self._pipe.send(None)
        return float(self._pipe.recv())


@contextmanager
def _metered(engines: list[Json], tenants: int, program: tuple[str, ...]) -> Iterator[Meter]:
    names = ["acme", *(f"tenant{n}" for n in range(1, tenants))]
    settings = {"engines": engines, "lanes": {"background": {"max_queued": 40_000}}}
    with processes.gateway(settings, names, program) as gateway:
        ours, theirs = get_context("spawn").Pipe()
        port = httpx.URL(gateway.admin_url).port
        pinger = get_context("spawn").Process(target=_ping, args=(port, theirs), daemon=True)
        pinger.start()
        headers = {"x-api-key": gateway.keys["acme"]}
        try:
            with httpx.Client(
                base_url=gateway.url, headers=headers, trust_env=False, timeout=120
            ) as http:
                while gateway.output.read_text().count('"engine_up"') < len(engines):
                    time.sleep(0.1)
                yield Meter(gateway, ours, http)
        finally:
            pinger.kill()


def _say(tokens: int) -> list[Json]:
    return [{"role": "user", "content": random_text(tokens)}]


def _picture(megabytes: int) -> list[Json]:
    url = "data:image/png;base64," + base64.b64encode(os.urandom(megabytes * 750_000)).decode()
    return [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}]


def _calls(meter: Meter) -> Iterator[Row]:
    short: Json = {"model": "sim", "max_tokens": 32}
    apis: dict[str, Json] = {
        CHAT: short | {"messages": _say(50)},
        "/v1/completions": short | {"prompt": "Once"},
        "/v1/messages": short | {"messages": _say(50)},
        "/v1/responses": {"model": "sim", "input": "Once", "max_output_tokens": 32},
    }
    for path, body in apis.items():
        for stream in (False, True):
            name = f"{path}, 32 tokens{', streamed' * stream}"
            yield meter.post(name, path, (body | {"stream": stream}).copy, repeats=100)
    for tokens in (3000, 30_000):
        for tier in ("default", "flex"):

            def long(tokens: int = tokens, tier: str = tier) -> Json:
                return short | {"messages": _say(tokens), "service_tier": tier}

            yield meter.post(f"{tokens:,}-token prompt, tier {tier}", CHAT, long)
    for megabytes in (1, 10):
        yield meter.post(
            f"{megabytes} MB image", CHAT, (short | {"messages": _picture(megabytes)}).copy
        )
    for count in (204, 2048):
        body = {"model": "embed", "input": [f"passage {n}" for n in range(count)]}
        yield meter.post(f"{count:,} embedding inputs", "/v1/embeddings", body.copy)


async def _flood(gateway: GatewayServer, count: int, body: Json, then: Callable[[], None]) -> None:
    """Send `count` requests at once, spread over the tenants. Those unanswered are dropped."""
    keys = list(gateway.keys.values())
    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:

        async def send(key: str) -> None:
            async with session.post(
                gateway.url + CHAT, json=body, headers={"x-api-key": key}
            ) as reply:
                await reply.read()

        calls = []
        for n in range(count):
            calls.append(asyncio.create_task(send(keys[n % len(keys)])))
            if n % 20 == 0:
                await asyncio.sleep(0.02)
        await asyncio.wait(calls, timeout=3)
        await asyncio.to_thread(then)
        for n, call in enumerate(calls):
            call.cancel()
            if n % 20 == 0:
                await asyncio.sleep(0.01)
        await asyncio.gather(*calls, return_exceptions=True)


def _site(meter: Meter, size: str, queued: int) -> list[Row]:
    gateway, rows = meter.gateway, []
    chat: Json = {"model": "sim", "messages": _say(50), "max_tokens": 4}
    for tier in ("default", "flex"):  # gives every tenant its series in both lanes
        asyncio.run(_flood(gateway, len(gateway.keys), chat | {"service_tier": tier}, lambda: None))

    def reload() -> None:
        os.kill(gateway.pid, signal.SIGHUP)
        while '"reloaded"' not in gateway.output.read_text()[-2000:]:
            time.sleep(0.05)

    def with_queue_full() -> None:
        label = f"{size}, {queued:,} queued, {memory_mb(gateway.pid):.0f} MB"
        rows.append(meter.post(f"{label}: a chat", CHAT, chat.copy, repeats=100))
        rows.append(
            meter.time(
                f"{label}: /metrics", lambda: meter.http.get(f"{gateway.admin_url}/metrics"), 2
            )
        )
        rows.append(meter.time(f"{label}: reload", reload))

    waiting = chat | {
        "model": "slow",
        "service_tier": "flex",
        "max_tokens": 900,
        "ignore_eos": True,
    }
    asyncio.run(_flood(gateway, queued, waiting, with_queue_full))
    return rows


def _measure(program: tuple[str, ...]) -> list[Row]:
    slow_spec = replace(LONG, step_s=0.1, chunk_s=0.01)
    with ExitStack() as stack:
        long, embed, slow = (
            stack.enter_context(processes.simulator(s)) for s in (LONG, EMBED, slow_spec)
        )
        engines = [
            processes.entry_for(LONG, long.url),
            processes.entry_for(EMBED, embed.url, "e", "embed"),
        ]
        with _metered(engines, 2, program) as meter:
            rows = list(_calls(meter))
        for tenants, count, queued in ((100, 6, 1000), (1000, 64, 10_000)):
            with _many_engines(count) as urls:
                pool = [processes.entry_for(LONG, url, f"sim{n}") for n, url in enumerate(urls)]
                pool.append(processes.entry_for(slow_spec, slow.url, "slow", "slow"))
                with _metered(pool, tenants, program) as meter:
                    rows += _site(meter, f"{tenants:,} tenants, {count} engines", queued)
        return rows


def _serve_many(count: int, pipe: Connection) -> None:
    async def main() -> None:
        async with AsyncExitStack() as stack:
            pipe.send([(await stack.enter_async_context(serve(LONG))).url for _ in range(count)])
            await asyncio.to_thread(pipe.recv)

    asyncio.run(main())


@contextmanager
def _many_engines(count: int) -> Iterator[list[str]]:
    ours, theirs = get_context("spawn").Pipe()
    process = get_context("spawn").Process(target=_serve_many, args=(count, theirs), daemon=True)
    process.start()
    try:
        yield ours.recv()
    finally:
        process.kill()


def run() -> Report:
    with_uvloop, without = _measure(processes.GATEWAY), _measure(NO_UVLOOP)
    columns = ("Call", "Time, ms", "Longest stall, ms", "No uvloop: time", "No uvloop: stall")
    rows = [[*first[:3], *second[1:3]] for first, second in zip(with_uvloop, without, strict=True)]
    note = "Times are the client's, and include an instant simulated engine's own work."
    return Report("scale", [Table("Large inputs and large sites", columns, rows, note)])
