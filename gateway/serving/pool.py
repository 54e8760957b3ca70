"""The engines of one model. Drives their scheduler with the real clock."""

import asyncio
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

import aiohttp

from gateway.apis.answer import Upstream
from gateway.apis.wire import EngineRefusalError
from gateway.config.engine import Task
from gateway.config.fields import Lane
from gateway.config.schema import Lanes
from gateway.engines.client import UNREACHABLE
from gateway.engines.engine import Engine, State
from gateway.engines.link import Link
from gateway.errors import GatewayError, Outcome
from gateway.scheduling.job import Expire, Job, Reservation, Start, Wait
from gateway.scheduling.ledger import Ledger, misfit
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.shape import Shape


class StoppedError(Exception):
    """The gateway has stopped this engine call, and the request will be sent again."""


class NoEngineError(Exception):
    """None of the pool's engines is serving."""


class Pool:
    def __init__(self, model: str, task: Task, lanes: Lanes) -> None:
        self.model = model
        self.task = task
        self.engines: list[Engine] = []
        self.serving: dict[Ledger, tuple[Engine, Link]] = {}
        self.shapes: list[Shape] = []  # of every engine that has joined, up or not
        self.scheduler = Scheduler(lanes)
        self.tickets: dict[Job, Ticket] = {}
        self.bytes_per_token = 4.0
        # An engine has one tokenizer thread. Each tenant and lane gets one call to it at a time.
        self.tokenizer_turns: defaultdict[tuple[str, Lane], asyncio.Lock] = defaultdict(
            asyncio.Lock
        )
        self._alarm: asyncio.TimerHandle | None = None
        self._alarm_at = math.inf

    def engines_changed(self) -> None:
        self.serving = {
            engine.link.ledger: (engine, engine.link)
            for engine in self.engines
            if engine.link and engine.state is State.SERVING
        }
        self.shapes = list({each.findings.shape for each in self.engines if each.findings})
        self.scheduler.set_engines(list(self.serving))
        self.decide()

    def requeue(self, reservation: Reservation) -> None:
        self.scheduler.release(reservation)
        self.tickets[reservation.job].stop()

    @contextmanager
    def least_busy(self) -> Iterator[Link]:
        """An engine for calls that need no admission. If one fails, the engine is looked at."""
        if not self.serving:
            raise NoEngineError
        engine, link = self.serving[min(self.serving, key=lambda each: each.seats)]
        try:
            yield link
        except (*UNREACHABLE, EngineRefusalError) as error:
            if not isinstance(error, EngineRefusalError) or error.status >= 500:
                engine.suspect()
            raise

    def require_engine(self, lane: Lane) -> None:
        """Background work waits out a restart. A person is told at once."""
        if self.serving or any(engine.due_soon for engine in self.engines):
            return
        unisolated = [engine.state is State.UNISOLATED for engine in self.engines]
        if lane is Lane.INTERACTIVE or (unisolated and all(unisolated)):
            raise self.no_engine()

    def no_engine(self) -> GatewayError:
        # An engine's own problem may name hosts and paths, so clients get only its state.
        states = [
            f"`{each.name}` serves nobody, because {each.why_not_serving()}"
            if each.state is State.UNISOLATED
            else f"`{each.name}` is {each.state}"
            for each in self.engines[:8]
        ]
        detail = "; ".join(states) or "none was found"
        message = f"No engine can serve this request for `{self.model}` now: {detail}."
        return GatewayError(Outcome.NO_ENGINE, message, retry_after_s=10)

    def require_fit(self, job: Job) -> None:
        """Refuse what no engine of this model could ever run."""
        tokens = job.prompt_tokens + (job.max_tokens or 1)
        unknown = [each.config for each in self.engines if not each.findings]
        if not self.shapes or any((each.max_model_len or tokens) >= tokens for each in unknown):
            return
        shapes = [each for each in self.shapes if each.follows_schema or not job.needs_schema]
        if not shapes:
            raise GatewayError(
                Outcome.INVALID,
                "This model runs on Spyre plugin 1.x, which would silently ignore the output "
                "schema or forced tool call. Leave it out, or ask the operator for plugin 2.x.",
            )
        shapes.sort(key=lambda shape: shape.context)
        if all(reasons := [misfit(shape, job, shape.blocks) for shape in shapes]):
            raise GatewayError(Outcome.TOO_LARGE, f"The request is too large: {reasons[-1]}.")

    def decide(self, now: float | None = None) -> None:
        for decision in self.scheduler.decide(now or time.monotonic()):
            if isinstance(decision, Start):
                self.tickets[decision.reservation.job].grant(decision.reservation)
            elif isinstance(decision, Expire):
                self.tickets[decision.job].refuse(self._timeout(decision.job))
            else:
                self.tickets[decision.reservation.job].stop()
        # An alarm that rings early costs less than moving it at every event.
        if self.scheduler.wake_at < self._alarm_at:
            self._set_alarm(self.scheduler.wake_at)

    def _set_alarm(self, at: float) -> None:
        if self._alarm:
            self._alarm.cancel()
        self._alarm_at = at
        self._alarm = asyncio.get_running_loop().call_later(at - time.monotonic(), self._ring)

    def _ring(self) -> None:
        self._alarm, self._alarm_at = None, math.inf
        self.decide()

    def _timeout(self, job: Job) -> GatewayError:
        if job.waited_for is Wait.ENGINE:
            return self.no_engine()
        max_wait_s = self.scheduler.lanes.of(job.lane).max_wait_s
        return GatewayError(
            Outcome.QUEUE_TIMEOUT,
            f"The engine had no room within {max_wait_s:g} s (waiting for: {job.waited_for}).",
        )


class Ticket:
    """Owns a request's place in line, its reservation and its engine call, to the last byte."""

    engine: Engine
    link: Link

    def __init__(self, pool: Pool, job: Job) -> None:
        self.job = job
        self.reservation: Reservation | None = None
        self.stopped = False
        self._pool = pool
        self._granted: asyncio.Future[Reservation] | None = None
        self._sending: asyncio.Timeout | None = None
        self._response: aiohttp.ClientResponse | None = None

    def __enter__(self) -> Self:
        self._pool.tickets[self.job] = self
        return self

    def __exit__(self, *error: object) -> None:
        self.release()
        self._pool.scheduler.withdraw(self.job)
        del self._pool.tickets[self.job]
        self._pool.decide()

    async def admit(self) -> Reservation:
        """Wait for room. The last reservation goes in the same move, so its turn is not lost."""
        self.release()
        self.stopped = False
        self._granted = asyncio.get_running_loop().create_future()
        now = time.monotonic()
        self._pool.scheduler.submit(self.job, now)
        self._pool.decide(now)
        return await self._granted

    def release(self, finished: bool = False) -> None:
        """Closing an unfinished response is what aborts the request in the engine."""
        if self._response:
            self._response.close()
            self._response = None
        if self.reservation:
            self._pool.scheduler.release(self.reservation, finished)
            self.reservation = None

    async def send(self, upstream: Upstream, call_id: str) -> aiohttp.StreamReader:
        try:
            async with asyncio.timeout(None) as self._sending:
                self.check()
                self._response = await self.link.client.send(upstream, call_id)
        finally:
            self._sending = None
        self.check()
        return self._response.content

    def check(self) -> None:
        if self.stopped:
            raise StoppedError

    # The scheduler's decisions

    def grant(self, reservation: Reservation) -> None:
        self.reservation = reservation
        self.engine, self.link = self._pool.serving[reservation.ledger]
        if self._granted and not self._granted.done():
            self._granted.set_result(reservation)

    def refuse(self, error: GatewayError) -> None:
        if self._granted and not self._granted.done():
            self._granted.set_exception(error)

    def stop(self) -> None:
        self.stopped = True
        if self._response:
            self._response.close()
        elif self._sending:
            self._sending.reschedule(0)
        else:
            return
        self.engine.note_abort()
