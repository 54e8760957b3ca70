"""Bounds on the requests, and the bytes, that the gateway holds."""

from collections import Counter
from typing import Self

from gateway.config.fields import Lane
from gateway.config.schema import MIB, Config
from gateway.errors import GatewayError, Outcome


class _Room:
    """A tenant may take as much as stays free, so there is always some left for the others."""

    def __init__(self, what: str) -> None:
        self._what = what
        self._total = 0
        self._by_tenant: Counter[str] = Counter()

    def take(self, tenant: str, amount: int, limit: int, part: float = 1) -> None:
        if self._by_tenant[tenant] + amount > (limit - self._total) * part:
            raise GatewayError(
                Outcome.QUEUE_FULL, f"The gateway holds as many {self._what} as it can for you."
            )
        self._total += amount
        self._by_tenant[tenant] += amount

    def give_back(self, tenant: str, amount: int) -> None:
        self._total -= amount
        self._by_tenant[tenant] -= amount


class Backlog:
    def __init__(self) -> None:
        self.bytes = _Room("request bytes")
        self.requests = {lane: _Room(f"{lane} requests") for lane in Lane}


class Place:
    """One request's part of the backlog, given back when it ends."""

    def __init__(self, backlog: Backlog, tenant: str, config: Config) -> None:
        self._backlog, self._tenant, self._config = backlog, tenant, config
        self._bytes = 0
        self._lane: Lane | None = None

    def __enter__(self) -> Self:
        return self

    def count_bytes(self, size: int, part: float = 1) -> None:
        limit = self._config.server.max_queued_mib * MIB
        self._backlog.bytes.take(self._tenant, size, limit, part)
        self._bytes += size

    def join(self, lane: Lane) -> None:
        if lane is Lane.BACKGROUND:
            self.count_bytes(0, part=0.5)  # leaves room for the same tenant's chats
        self._backlog.requests[lane].take(self._tenant, 1, self._config.lanes.of(lane).max_queued)
        self._lane = lane

    def __exit__(self, *error: object) -> None:
        self._backlog.bytes.give_back(self._tenant, self._bytes)
        if self._lane:
            self._backlog.requests[self._lane].give_back(self._tenant, 1)
