"""What the largest batch, and a year of usage, cost the gateway and its other callers."""

import asyncio
import random
import statistics
import subprocess
import tempfile
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, closing, contextmanager
from datetime import date, timedelta
from itertools import count
from pathlib import Path
from typing import Any

import aiohttp
import orjson

from gateway.apis.wire import Json
from gateway.lab import processes
from gateway.lab.processes import GatewayServer, memory_mb
from gateway.lab.report import Cell, Report, Table
from gateway.simulator.model import EngineSpec
from gateway.store import usage
from gateway.store.database import Database

ROWS, ROW_BYTES = 50_000, 4000
TENANTS, DAYS = 1000, 365
PHASE_S = 25
DIRECT_CALLERS = 64
CHAT = "/v1/chat/completions"
# One engine takes no time, so that 50,000 rows end in minutes. The other is the bottleneck.
INSTANT = EngineSpec(max_model_len=2048, chunk_tokens=2048)
PACED = EngineSpec(max_model_len=2048, step_s=0.005, chunk_s=0.04)


def body(number: int, max_tokens: int) -> Json:
    text = random.Random(number).randbytes(ROW_BYTES // 2 - 90).hex()
    return {
        "model": "sim",
        "messages": [{"role": "user", "content": text}],
        "max_tokens": max_tokens,
    }


@contextmanager
def input_file(max_tokens: int) -> Iterator[Path]:
    with tempfile.NamedTemporaryFile(suffix=".jsonl") as file:
        for number in range(ROWS):
            row = {"custom_id": f"{number:014}", "method": "POST", "url": CHAT}
            file.write(orjson.dumps(row | {"body": body(number, max_tokens)}) + b"\n")
        file.flush()
        yield Path(file.name)


class Visitor:
    """A tenant's calls to the gateway under test."""

    def __init__(self, gateway: GatewayServer, session: aiohttp.ClientSession) -> None:
        self.gateway, self._session = gateway, session

    async def call(self, method: str, path: str, tenant: str = "acme", **options: Any) -> Any:
        headers = {"authorization": f"Bearer {self.gateway.keys[tenant]}"}
        url = self.gateway.url + path
        async with self._session.request(method, url, headers=headers, **options) as reply:
            return await reply.json()

    async def upload(self, path: Path) -> str:
        with path.open("rb") as file:
            stored = await self.call("POST", "/v1/files", data={"purpose": "batch", "file": file})
        return str(stored["id"])

    async def create(self, file_id: str) -> str:
        order = {"input_file_id": file_id, "endpoint": CHAT, "completion_window": "24h"}
        return f"/v1/batches/{(await self.call('POST', '/v1/batches', json=order))['id']}"

    async def wait(self, batch: str, status: str) -> Any:
        async with asyncio.timeout(900):
            while (found := await self.call("GET", batch))["status"] != status:
                await asyncio.sleep(0.1)
        return found

    async def ping(self) -> None:
        async with self._session.get(f"{self.gateway.url}/health"):
            pass

    async def ask(self) -> None:
        """An interactive chat of one token, so that its whole time is its time to first token."""
        messages = [{"role": "user", "content": random.randbytes(200).hex()}]
        await self.call("POST", CHAT, "globex", json={"messages": messages, "max_tokens": 1})

    async def background_answers(self) -> float:
        async with self._session.get(f"{self.gateway.admin_url}/metrics") as reply:
            lines = (await reply.text()).splitlines()
        marks = ("gateway_requests_total", '"background"', '"completed"')
        return sum(float(line.split()[-1]) for line in lines if all(m in line for m in marks))


@asynccontextmanager
async def visiting(
    spec: EngineSpec, tenants: Sequence[str] = ("acme", "globex")
) -> AsyncIterator[Visitor]:
    with (
        processes.simulator(spec) as engine,
        processes.gateway({"engines": [processes.entry_for(spec, engine.url)]}, tenants) as gateway,
    ):
        async with aiohttp.ClientSession(raise_for_status=True) as session:
            visitor = Visitor(gateway, session)
            await visitor.ask()
            yield visitor


@asynccontextmanager
async def timing(probe: Callable[[], Awaitable[None]], gap_s: float) -> AsyncIterator[Json]:
    """Time the block, and a probe that is repeated throughout it."""
    times_ms: list[float] = []
    found: Json = {}

    async def repeat() -> None:
        while not found:
            sent = time.monotonic()
            await probe()
            times_ms.append((time.monotonic() - sent) * 1000)
            await asyncio.sleep(random.uniform(0, 2 * gap_s))

    began, probing = time.monotonic(), asyncio.create_task(repeat())
    try:
        yield found
    finally:
        found["took_s"] = round(time.monotonic() - began, 2)
        await probing
    times_ms.sort()
    found["probes"], found["p50_ms"] = len(times_ms), round(statistics.median(times_ms), 1)
    for name, share in (("p95_ms", 0.95), ("p99_ms", 0.99), ("max_ms", 1)):
        found[name] = round(times_ms[min(len(times_ms) - 1, int(len(times_ms) * share))], 1)


async def whole() -> Json:
    """Every row, for memory. The probe is `/health`, whose delay is the event loop's."""
    found: Json = {}
    with input_file(max_tokens=1) as path:
        async with visiting(INSTANT) as visitor:
            pid = visitor.gateway.pid
            found |= {"file_mb": path.stat().st_size / 1e6, "idle_mb": memory_mb(pid)}
            async with timing(visitor.ping, 0.003) as found["idle"]:
                await asyncio.sleep(3)
            async with timing(visitor.ping, 0.003) as found["upload"]:
                file_id = await visitor.upload(path)
            async with timing(visitor.ping, 0.003) as found["validation"]:
                await visitor.wait(batch := await visitor.create(file_id), "in_progress")
            async with timing(visitor.ping, 0.003) as found["cancellation"]:
                await visitor.call("POST", f"{batch}/cancel")
                await visitor.wait(batch, "cancelled")
            async with timing(visitor.ping, 0.02) as found["run"]:
                ended = await visitor.wait(await visitor.create(file_id), "completed")
            found["added_mb"] = round(memory_mb(pid, "VmHWM") - found["idle_mb"], 1)
    return found | {"request_counts": ended["request_counts"]}


async def paced() -> Json:
    """The same rows sent directly and as a batch. The probe is an interactive chat."""
    found: Json = {}
    with input_file(max_tokens=16) as path:
        async with visiting(PACED) as visitor:
            async with timing(visitor.ask, 0.02) as found["idle"]:
                await asyncio.sleep(3)
            async with timing(visitor.ask, 0.02) as found["upload"]:
                file_id = await visitor.upload(path)
            async with _direct_traffic(visitor):
                found["direct"] = await _throughput(visitor)
            await visitor.wait(await visitor.create(file_id), "in_progress")
            found["batch"] = await _throughput(visitor)
    found["busy_ratio"] = round(found["batch"]["rows_per_s"] / found["direct"]["rows_per_s"], 3)
    return found


@asynccontextmanager
async def _direct_traffic(visitor: Visitor) -> AsyncIterator[None]:
    numbers, ended = count(ROWS), asyncio.Event()

    async def send() -> None:
        while not ended.is_set():
            await visitor.call(
                "POST", CHAT, json=body(next(numbers), 16) | {"service_tier": "flex"}
            )

    async with asyncio.TaskGroup() as callers:
        for _ in range(DIRECT_CALLERS):
            callers.create_task(send())
        yield
        ended.set()


async def _throughput(visitor: Visitor) -> Json:
    await asyncio.sleep(3)  # to fill the seats
    before = await visitor.background_answers()
    async with timing(visitor.ask, 0.5) as found:
        await asyncio.sleep(PHASE_S)
        answers = await visitor.background_answers() - before
    return found | {"rows_per_s": round(answers / found["took_s"], 2)}


async def year_of_usage() -> Json:
    """The `usage` command, and a flush for every tenant, beside a running gateway."""
    found: Json = {"rows": TENANTS * DAYS}
    tenants = ["globex", *(f"tenant{number}" for number in range(1, TENANTS))]
    async with visiting(INSTANT, tenants) as visitor:
        config = visitor.gateway.config_file
        await asyncio.to_thread(_fill_year, config.parent / "state", tenants)
        async with timing(visitor.ping, 0.003) as found["traffic_from_every_tenant"]:
            for tenant in tenants * 2:
                await visitor.call("POST", CHAT, tenant, json=body(0, 1))
            await asyncio.sleep(usage.FLUSH_S)
        for options in ("", "--csv", "--json", "--by month", "--tenant globex"):
            await _time_command(visitor, found, f"usage {options}".strip())
        await _time_command(visitor, found, "tenants purge tenant1")
    return found


async def _time_command(visitor: Visitor, found: Json, words: str) -> None:
    command = [*processes.GATEWAY, *words.split(), f"--config={visitor.gateway.config_file}"]
    quiet = subprocess.DEVNULL
    async with timing(visitor.ping, 0.01) as found[words]:
        await asyncio.to_thread(subprocess.check_call, command, stdout=quiet, stderr=quiet)


def _fill_year(state_dir: Path, tenants: Sequence[str]) -> None:
    with closing(Database(state_dir)) as database:
        for age in range(2, DAYS + 2):
            day = (date.today() - timedelta(age)).isoformat()
            counts = [1200, 3, 2_400_000, 900_000, 310_000]
            database.call(usage.add, {(day, tenant, "sim"): counts for tenant in tenants})


def run() -> Report:
    parts = {"The largest batch": whole, "Beside chats": paced, "A year of usage": year_of_usage}
    tables = [
        Table(title, ("Measure", "Value"), list(_rows(asyncio.run(measure()))))
        for title, measure in parts.items()
    ]
    return Report("batch", tables)


def _rows(found: Json, prefix: str = "") -> Iterator[list[Cell]]:
    for name, value in found.items():
        if isinstance(value, dict):
            yield from _rows(value, f"{prefix}{name}: ")
        else:
            yield [prefix + name, value if isinstance(value, int | float) else str(value)]
