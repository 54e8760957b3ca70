"""The engine as its caller sees it: add requests, begin a step, let its time pass, finish it."""

import math
from array import array
from bisect import bisect_right
from collections.abc import Sequence
from typing import NamedTuple

from gateway.simulator.model.request import Request, Totals, Truth
from gateway.simulator.model.scheduler import PoolingScheduler, Scheduler, Step
from gateway.simulator.model.spec import EngineSpec
from gateway.simulator.model.spyre import SpyreScheduler
from gateway.simulator.model.stock import StockScheduler
from gateway.simulator.model.writer import Sampling, Writer
from gateway.simulator.tokenizer import EOS

_GREEDY = Sampling()


class Output(NamedTuple):
    id: str
    token: int
    finish_reason: str | None
    cached_tokens: int


class Skipped(NamedTuple):
    steps: int
    duration_s: float
    tokens: dict[str, Sequence[int]]


class Gauges(NamedTuple):
    waiting: int
    running: int
    """Decoding or prefilling. Paused requests are neither waiting nor running."""
    decoding: int
    paused: int
    blocks_used: int
    blocks_reserved: int
    """Promised but not yet allocated, leaks included. No real engine reports it."""


class EngineModel:
    def __init__(self, spec: EngineSpec) -> None:
        self.spec = spec
        self.totals = Totals()
        self.truths: dict[str, Truth] = {}
        """By request id, kept until the caller removes them."""
        self._scheduler = _scheduler_for(spec, self.totals)
        self._reserves = spec.generation == "2.6"
        self._requests: dict[str, Request] = {}
        self._step: Step | None = None
        self._arrivals: list[Request] = []
        self._aborts: list[tuple[Request, str, bool]] = []

    @property
    def gauges(self) -> Gauges:
        scheduler = self._scheduler
        decoding = len(scheduler.running)
        return Gauges(
            len(scheduler.waiting),
            decoding + (scheduler.prefilling is not None),
            decoding,
            len(scheduler.paused),
            scheduler.pool.used,
            scheduler.reserved if self._reserves else 0,
        )

    def add(
        self,
        id: str,
        prompt: Sequence[int],
        max_tokens: int | None,
        salt: str | None = None,
        stop_after: int | None = None,
        sampling: Sampling = _GREEDY,
    ) -> Truth:
        """Queue a request. Token number `stop_after`, if it gets that far, is EOS.

        `max_tokens` is lowered to the room left in the context, and None asks for all of it.
        An `array("I")` is the cheapest form of prompt.
        """
        if id in self._requests:
            raise ValueError(f"request {id!r} is already in the engine")
        if stop_after is not None and stop_after < 1:
            raise ValueError("stop_after must be at least 1")
        truth = Truth(len(prompt), self._allowed_tokens(len(prompt), max_tokens))
        tokens = array("I", prompt)
        salt = None if self.spec.generation == "1.10" else salt
        stop_after = stop_after if self.spec.task == "generate" else 1
        writer = Writer(tokens, sampling)
        request = Request(id, tokens, salt, writer, truth, stop_after, self.totals.busy_s)
        self._requests[id] = request
        self.truths[id] = truth
        (self._arrivals if self._step else self._scheduler.waiting).append(request)
        return truth

    def abort(self, id: str, *, leak: bool = False, reason: str = "abort") -> None:
        """End a request if it is still here. It gives no more output, even from the current step.

        With `leak`, plugin 2.6 never gets back the blocks it had reserved but not yet allocated.
        """
        if request := self._requests.pop(id, None):
            self._aborts.append((request, reason, leak))
            if self._step is None:
                self._apply_aborts()

    def begin_step(self) -> float | None:
        """Schedule a step and return how long it takes, or None if nothing can run."""
        if self._step is not None:
            raise RuntimeError("a step is already under way")
        self._step = self._scheduler.schedule()
        self._record_peaks()
        if self._step is None:
            return None
        self.totals.steps += 1
        self.totals.busy_s += self._step.duration_s
        return self._step.duration_s

    def finish_step(self) -> list[Output]:
        if self._step is None:
            raise RuntimeError("no step is under way")
        step, self._step = self._step, None
        self._scheduler.waiting.extend(self._arrivals)
        self._arrivals.clear()
        self._apply_aborts()
        # An aborted request has nothing computed, so this leaves it out as well.
        outputs = [self._emit(r) for r in step.requests if r.computed == len(r.tokens)]
        self.totals.output_tokens += len(outputs)
        return outputs

    def skip_steps(self, within_s: float = math.inf) -> Skipped:
        """Between steps, run at once the plain decode steps that end within `within_s`.

        It stops short of any finish, admission, pause or preemption, so it may run none.
        """
        if self._step is not None:
            raise RuntimeError("a step is already under way")
        steps = self._steady_steps(within_s)
        if steps < 1:
            return Skipped(0, 0.0, {})
        batch, duration_s = self._scheduler.running, self.decode_s(steps)
        for request in batch:
            request.writer.write_prose(steps)
            request.truth.output_tokens += steps
        self._scheduler.decode(steps)
        self._record_peaks()
        self.totals.steps += steps
        self.totals.busy_s += duration_s
        self.totals.output_tokens += steps * len(batch)
        return Skipped(steps, duration_s, {r.id: r.tokens[-steps:] for r in batch})

    def decode_s(self, steps: float) -> float:
        """How long the next steps would take, if they only decoded the running batch."""
        batch = self._scheduler.running
        growth_s = self.spec.step_token_s * len(batch) * (steps + 1) / 2
        return steps * (self._scheduler.step_s(batch) + growth_s)

    def _steady_steps(self, within_s: float) -> int:
        batch = self._scheduler.running
        if not batch or any(request.writer.may_end for request in batch):
            return 0
        limit = min(request.tokens_left for request in batch) - 1
        if self.decode_s(limit) > within_s:
            limit = bisect_right(range(1, limit), within_s, key=self.decode_s)
        return self._scheduler.steady_steps(limit)

    def _allowed_tokens(self, prompt_tokens: int, max_tokens: int | None) -> int:
        if not 0 < prompt_tokens <= self.spec.max_model_len:
            raise ValueError(f"a prompt needs 1 to {self.spec.max_model_len} tokens")
        if self.spec.task != "generate":
            return 1
        room = self.spec.output_room(prompt_tokens)
        allowed = room if max_tokens is None else min(max_tokens, room)
        if allowed < 1:
            raise ValueError(f"max_tokens must be at least 1, got {allowed}")
        return allowed

    def _emit(self, request: Request) -> Output:
        truth = request.truth
        if not truth.output_tokens:
            self.totals.prompt_tokens += truth.prompt_tokens
            self.totals.cached_tokens += truth.cached_tokens
            self.totals.host_tokens += truth.host_tokens
        truth.output_tokens += 1
        token = EOS if truth.output_tokens == request.stop_after else request.writer.write()
        if token == EOS or truth.output_tokens == truth.max_tokens:
            del self._requests[request.id]
            self._end(request, "stop" if token == EOS else "length")
        return Output(request.id, token, truth.finish_reason, truth.cached_tokens)

    def _apply_aborts(self) -> None:
        for request, reason, leak in self._aborts:
            self._end(request, reason, leak)
        self._aborts.clear()

    def _end(self, request: Request, reason: str, leak: bool = False) -> None:
        self._scheduler.remove(request, leak)
        request.truth.finish_reason = reason
        self.totals.finished[reason] += 1

    def _record_peaks(self) -> None:
        totals, now = self.totals, self.gauges
        totals.peak_waiting = max(totals.peak_waiting, now.waiting)
        totals.peak_running = max(totals.peak_running, now.running)
        totals.peak_blocks_used = max(totals.peak_blocks_used, now.blocks_used)
        totals.peak_blocks_reserved = max(totals.peak_blocks_reserved, now.blocks_reserved)


def _scheduler_for(spec: EngineSpec, totals: Totals) -> Scheduler:
    if spec.task != "generate":
        return PoolingScheduler(spec, totals)
    return (SpyreScheduler if spec.platform == "spyre" else StockScheduler)(spec, totals)
