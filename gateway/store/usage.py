"""Usage by day, tenant and model: summed in memory, and written now and then."""

import asyncio
from collections.abc import Iterable, Sequence
from datetime import date
from typing import Any

from sqlalchemy import BigInteger, Connection, bindparam, cast, func, select

from gateway.errors import GatewayError, Outcome
from gateway.store.database import Database
from gateway.store.schema import usage
from gateway.telemetry.log import Log
from gateway.telemetry.record import Record

FLUSH_S = 2
KEYS = ("day", "tenant", "model")
COUNTS = ("requests", "failed", "prompt_tokens", "cached_tokens", "completion_tokens")

Sums = dict[tuple[str, str, str], list[int]]


class Meter:
    def __init__(self, database: Database, log: Log) -> None:
        self._database, self._log = database, log
        self._sums: Sums = {}
        self._flushing = asyncio.Lock()

    def observe(self, record: Record) -> None:
        # Both names come from the configuration, so a client cannot make the table grow.
        if record.tenant and record.model:
            key = record.time.date().isoformat(), record.tenant, record.model
            failed = record.outcome is not Outcome.COMPLETED
            prompt, cached = record.prompt_tokens or 0, record.cached_tokens or 0
            self._count(key, (1, failed, prompt, cached, record.completion_tokens))

    async def flush_regularly(self) -> None:
        while True:
            await asyncio.sleep(FLUSH_S)
            await asyncio.shield(self.flush())

    async def flush(self) -> None:
        """What cannot be written is kept for the next time."""
        async with self._flushing:
            sums, self._sums = self._sums, {}
            try:
                if sums:
                    await self._database.run(add, sums)
            except GatewayError as error:
                self._log.event("usage_not_saved", detail=error.message)
                for key, counts in sums.items():
                    self._count(key, counts)

    async def forget(self, tenant: str) -> None:
        """Drop what has not been written. A failing flush could bring some back, so wait for it."""
        async with self._flushing:
            self._sums = {key: counts for key, counts in self._sums.items() if key[1] != tenant}

    def _count(self, key: tuple[str, str, str], counts: Iterable[int]) -> None:
        sums = self._sums.setdefault(key, [0] * len(COUNTS))
        for index, count in enumerate(counts):
            sums[index] += count


def add(connection: Connection, sums: Sums) -> None:
    """There is one writer, so this needs no upsert, which each database spells differently."""
    days = {day for day, _, _ in sums}
    stored = connection.execute(select(*usage.c[KEYS]).where(usage.c.day.in_(days)))
    if new := sums.keys() - set(map(tuple, stored)):
        zeros = dict.fromkeys(COUNTS, 0)
        connection.execute(
            usage.insert(), [dict(zip(KEYS, key, strict=True), **zeros) for key in new]
        )
    increase = (
        usage.update()
        .where(*(usage.c[name] == bindparam(f"new_{name}") for name in KEYS))
        .values({name: usage.c[name] + bindparam(f"new_{name}") for name in COUNTS})
    )
    names = [f"new_{name}" for name in KEYS + COUNTS]
    rows = [dict(zip(names, (*key, *counts), strict=True)) for key, counts in sums.items()]
    connection.execute(increase, rows)


def report(
    connection: Connection,
    period: str = "day",
    tenants: Sequence[str] = (),
    models: Sequence[str] = (),
    since: date = date.min,
    until: date = date.max,
) -> list[tuple[Any, ...]]:
    """Rows of period, tenant, model and `COUNTS`. The period is a day, a month or a year."""
    chosen = [usage.c.day.between(since.isoformat(), until.isoformat())]
    chosen += [usage.c.tenant.in_(tenants)] if tenants else []
    chosen += [usage.c.model.in_(models)] if models else []
    when = (
        usage.c.day
        if period == "day"
        else func.substr(usage.c.day, 1, 7 if period == "month" else 4)
    )
    keys = when.label("period"), usage.c.tenant, usage.c.model
    totals = [cast(func.sum(usage.c[name]), BigInteger).label(name) for name in COUNTS]
    query = select(*keys, *totals).where(*chosen).group_by(*keys).order_by(*keys)
    return list(map(tuple, connection.execute(query)))
