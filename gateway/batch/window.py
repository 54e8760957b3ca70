"""Bounds the rows in flight. Each tenant keeps some queued, so the scheduler can share fairly."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field

from gateway.config.schema import MIB
from gateway.serving.fleet import Fleet
from gateway.tenants.tenants import Tenants

MAX_BYTES = 64 * MIB
MAX_ROWS = 4096
# Rows beyond the seats are ready when one frees, and can be prefilled ahead.
ROWS_PER_SEAT = 2
SPARE_ROWS = 8


@dataclass
class _Line:
    """One tenant's rows for one model. Its batches take turns, as the lock is first come."""

    rows: int = 0
    bytes: int = 0
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    freed: asyncio.Event = field(default_factory=asyncio.Event)


class Window:
    def __init__(self, tenants: Tenants, fleet: Fleet) -> None:
        self._tenants, self._fleet = tenants, fleet
        self._lines: defaultdict[tuple[str, str | None], _Line] = defaultdict(_Line)
        self._rows = self._bytes = 0

    async def enter(self, tenant: str, model: str | None, size: int) -> Callable[[], None]:
        """Wait for room for a row. Returns the call that gives it back."""
        line = self._lines[tenant, model]
        async with line.turn:
            # A line may always have one row, so no tenant waits on another's.
            while line.rows and not self._has_room(line, size, self._wanted_rows(tenant, model)):
                line.freed.clear()
                await line.freed.wait()
            self._count(line, 1, size)

        def leave() -> None:
            self._count(line, -1, -size)
            line.freed.set()

        return leave

    def _has_room(self, line: _Line, size: int, wanted_rows: int) -> bool:
        """A line may take as much as stays free, which leaves room for the next."""
        fits = line.bytes + size <= MAX_BYTES - self._bytes
        return fits and line.rows < min(wanted_rows, MAX_ROWS - self._rows)

    def _wanted_rows(self, tenant: str, model: str | None) -> int:
        pool = self._fleet.pools.get(model or "")
        engines = pool.engines if pool else self._fleet.engines.values()
        rows = ROWS_PER_SEAT * sum(each.config.max_batch_size for each in engines) + SPARE_ROWS
        # Rows over this limit would only wait for their quota.
        settings = self._tenants.config.tenants.get(tenant)
        return min(rows, (settings and settings.limits.background.max_concurrent_requests) or rows)

    def _count(self, line: _Line, rows: int, size: int) -> None:
        line.rows, line.bytes = line.rows + rows, line.bytes + size
        self._rows, self._bytes = self._rows + rows, self._bytes + size
