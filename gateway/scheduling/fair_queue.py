"""One lane's waiting requests. The tenant with the least weighted service goes first.

These are virtual token counters (Sheng et al., OSDI 2024), counted in seconds of engine time.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from itertools import count, islice, takewhile

from gateway.scheduling.job import Job


class FairQueue:
    def __init__(self) -> None:
        self._waiting: dict[str, OrderedDict[Job, None]] = {}
        self._service: dict[str, float] = {}
        self._order: list[tuple[float, str]] = []
        self._floor = 0.0
        self._length = 0
        self._numbers = count(1)

    def __len__(self) -> int:
        return self._length

    def __contains__(self, job: Job) -> bool:
        return job in self._waiting.get(job.tenant, ())

    def push(self, job: Job) -> None:
        """Work that has begun goes back to the front of its tenant's line, oldest first."""
        line = self._waiting.get(job.tenant)
        if line is None:
            line = self._waiting[job.tenant] = OrderedDict()
            # Time spent idle earns no credit.
            floor = self._order[0][0] if self._order else self._floor
            service = self._service[job.tenant] = max(self._service.get(job.tenant, 0), floor)
            insort(self._order, (service, job.tenant))
        job.number = job.number or next(self._numbers)
        begun = [job, *takewhile(lambda each: each.started, line)] if job.started else []
        line[job] = None
        for each in sorted(begun, key=lambda each: each.number, reverse=True):
            line.move_to_end(each, last=False)
        self._length += 1

    def remove(self, job: Job) -> None:
        line = self._waiting[job.tenant]
        del line[job]
        self._length -= 1
        if not line:
            self._floor = self._order[0][0]
            del self._waiting[job.tenant]
            self._unlist(job.tenant)

    def charge(self, job: Job, service_s: float) -> None:
        waiting = job.tenant in self._waiting
        if waiting:
            self._unlist(job.tenant)
        service = self._service[job.tenant] = self._service[job.tenant] + service_s / job.share
        if waiting:
            insort(self._order, (service, job.tenant))

    def head(self, tenants: int, each: int) -> list[Job]:
        """The first few jobs of the first few tenants, in the order they should run."""
        return [
            job
            for _, tenant in self._order[:tenants]
            for job in islice(self._waiting[tenant], each)
        ]

    def _unlist(self, tenant: str) -> None:
        del self._order[bisect_left(self._order, (self._service[tenant], tenant))]
