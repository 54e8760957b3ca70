"""What every platform's scheduler has in common, and the one for pooling models."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

from gateway.simulator.model.blocks import BlockPool
from gateway.simulator.model.request import Request, Totals
from gateway.simulator.model.spec import EngineSpec


class Step(NamedTuple):
    duration_s: float
    requests: list[Request]


class Scheduler(ABC):
    def __init__(self, spec: EngineSpec, totals: Totals) -> None:
        self.spec = spec
        self.totals = totals
        self.pool = BlockPool(spec)
        self.waiting: deque[Request] = deque()
        self.running: list[Request] = []
        self.paused: list[Request] = []
        self.prefilling: Request | None = None
        self.reserved = 0

    @abstractmethod
    def schedule(self) -> Step | None:
        """Choose the next step and allocate its blocks."""

    def steady_steps(self, limit: int) -> int:
        """How many of the next `limit` steps are sure to decode the running batch and no more."""
        return 0

    def decode(self, steps: int) -> None:
        """Allocate for this many tokens of every running request."""
        self.pool.decode(self.running, steps)

    def step_s(self, decoding: Iterable[Request]) -> float:
        """How long the step takes that brings these requests to where they now are."""
        tokens = sum([each.computed for each in decoding]) if self.spec.step_token_s else 0
        return self.spec.step_s + self.spec.step_token_s * tokens

    def remove(self, request: Request, leak: bool = False) -> None:
        if request is self.prefilling:
            self.prefilling = None
        elif request in self.running:
            self.running.remove(request)
        elif request in self.paused:
            self.paused.remove(request)
        else:
            self.waiting.remove(request)
        self.pool.release(request)

    def _queue_is_shut(self) -> bool:
        return not self.waiting or len(self.running) >= self.spec.max_batch_size

    def _record_start(self, request: Request, cached_tokens: int, hit_tokens: int) -> None:
        request.truth.queue_s = self.totals.busy_s - request.added_at_s
        request.truth.cached_tokens = cached_tokens
        if self.spec.prefix_caching and self.spec.task == "generate":
            self.totals.prefix_queries += request.truth.prompt_tokens
            self.totals.prefix_hits += hit_tokens


class PoolingScheduler(Scheduler):
    """Static batches: a batch costs one chunk however full it is, and uses no KV blocks."""

    def schedule(self) -> Step | None:
        while not self._queue_is_shut():
            request = self.waiting.popleft()
            request.computed = len(request.tokens)
            self._record_start(request, 0, 0)
            self.running.append(request)
        if not self.running:
            return None
        return Step(self.spec.chunk_s, list(self.running))
