"""One engine's life: started or found, tested, watched, and tried again when it fails."""

import asyncio
import math
import time
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from dataclasses import replace
from enum import StrEnum
from typing import Protocol

from gateway.apis.wire import EngineRefusalError
from gateway.config.engine import EngineConfig
from gateway.engines.client import NEVER_ARRIVED, UNREACHABLE, Access, EngineClient
from gateway.engines.launch import LaunchPlan
from gateway.engines.link import Link
from gateway.engines.probe import EngineDownError, Findings, examine
from gateway.engines.process import EngineProcess, run_engine
from gateway.scheduling.job import Reservation

POLL_S = 1.0
KNOCK_S = 0.25
MAX_BACKOFF_S = 60
STABLE_S = 120  # a run this long resets the backoff
RETEST_S = 30
ABORT_BLAME_S = 2
HUNG = "it is hung: it answers `/health` but produces nothing"
_NOT_VLLM = (LookupError, TypeError, ValueError, AttributeError)  # from replies of another shape


class State(StrEnum):
    STARTING = "starting"
    TESTING = "testing"
    SERVING = "serving"
    DRAINING = "draining"
    UNISOLATED = "unisolated"
    DOWN = "down"


class Owner(Protocol):
    def engines_changed(self) -> None: ...
    def requeue(self, reservation: Reservation) -> None: ...


class Engine:
    def __init__(
        self,
        config: EngineConfig,
        owner: Owner,
        report: Callable[..., None],
        access: Access,
        plan: LaunchPlan | None = None,
    ) -> None:
        self.config = plan.engine if plan else config
        self.name = config.name
        self.plan = plan
        self.draining = False
        self.problem = "it is starting"
        self.hung = self.leaking = False
        self.restarts = 0
        self.process: EngineProcess | None = None
        self.findings: Findings | None = None  # kept while it is down, to size what waits for it
        self.link: Link | None = None
        self._last_link: Link | None = None
        self._phase = State.STARTING
        self._owner, self._report = owner, report
        self._access = access
        self._outdated = False
        self._audience: frozenset[str] = frozenset()
        self._earlier_audience: frozenset[str] = frozenset()  # whose prompts it may still hold
        self._can_abort = True
        self._aborted_at = -math.inf
        self._suspected = asyncio.Event()

    @property
    def state(self) -> State:
        if self.link is None:
            return self._phase
        if self._suspected.is_set() or self._outdated:
            return State.TESTING
        shared = len(self._audience | self._earlier_audience) > 1
        if shared and self.findings and not self.findings.verdict.isolates:
            return State.UNISOLATED
        return State.DRAINING if self.draining or (self.leaking and self.plan) else State.SERVING

    @property
    def sickness(self) -> str | None:
        """For whoever supervises an attached engine: `hung` and `leaking` call for a restart."""
        if self.hung:
            return "hung"
        return "down" if self.link is None else "leaking" if self.leaking else None

    @property
    def busy(self) -> bool:
        return self._last_link is not None and not self._last_link.idle

    @property
    def due_soon(self) -> bool:
        """Whether a person might as well wait for it: it is only being tested."""
        return self.state is State.TESTING or (self.state is State.STARTING and not self.plan)

    def why_not_serving(self) -> str | None:
        if self.state is State.UNISOLATED and self.findings:
            return self.findings.verdict.explanation
        return self.problem if self.state in (State.DOWN, State.STARTING) else None

    def open_to(self, audience: frozenset[str]) -> None:
        """Set the cache groups that may use it. If it cannot isolate, it serves one per run."""
        if self.link and self.state is not State.UNISOLATED:
            self._earlier_audience |= self._audience
        self._audience = audience

    def suspect(self) -> None:
        """A call has failed. The engine gets no more until it has been looked at."""
        if self.link and not self._suspected.is_set():
            self._suspected.set()
            self._owner.engines_changed()

    def reconfigure(self, config: EngineConfig, access: Access) -> None:
        """Take new settings for an attached engine. It rejoins once its answers have finished."""
        names = {"aliases": config.aliases}
        self._outdated |= (self.config.model_copy(update=names), self._access) != (config, access)
        self.config, self._access = config, access

    def note_abort(self) -> None:
        self._aborted_at = time.monotonic()

    async def run(self) -> None:
        backoff_s = KNOCK_S
        while True:
            began = time.monotonic()
            try:
                async with AsyncExitStack() as stack:
                    await self._run_once(stack)
            except EngineDownError as down:
                problem = str(down)
            except (*UNREACHABLE, EngineRefusalError, OSError, *_NOT_VLLM) as error:
                problem = _describe(error)
                # One that refuses connections is restarting, and must be left to load.
                self.hung &= not isinstance(error, NEVER_ARRIVED)
            backoff_s = KNOCK_S if time.monotonic() - began > STABLE_S else backoff_s
            self._note_failure(problem, backoff_s)
            await asyncio.sleep(backoff_s)
            backoff_s = min(2 * backoff_s, MAX_BACKOFF_S if self.plan else 4 * KNOCK_S)

    async def _run_once(self, stack: AsyncExitStack) -> None:
        client = await self._connect(stack)
        stack.callback(self._leave)
        await self._join(client)
        assert self.link
        try:
            await self._watch(self.link)
        except (*UNREACHABLE, EngineRefusalError):
            link = self.link
            self._leave()
            await self._let_finish(link)
            raise

    async def _connect(self, stack: AsyncExitStack) -> EngineClient:
        if self.plan is None:
            self._outdated = False
            client = EngineClient(str(self.config.url), self._access)
            stack.push_async_callback(client.close)
            await client.get("/health")
            return client
        self._phase, self.process, self.hung = State.STARTING, None, False
        self._report("engine_starting", engine=self.name, restarts=self.restarts)
        self.process = await stack.enter_async_context(run_engine(self.plan))
        client = EngineClient(self.process.url, Access(self.process.api_key))
        stack.push_async_callback(client.close)
        deadline = time.monotonic() + self.plan.startup_s
        while time.monotonic() < deadline:
            self._check_process()
            with suppress(*UNREACHABLE, EngineRefusalError):
                await client.get("/health")
                return client
            await asyncio.sleep(KNOCK_S)
        raise EngineDownError(f"it was not ready after {self.plan.startup_s:g} s")

    async def _join(self, client: EngineClient) -> None:
        self._phase = State.DOWN if self.hung else State.TESTING
        # An engine that was hung must show that it no longer is, and soon.
        try:
            async with asyncio.timeout(self.config.hang_timeout_s * (1 if self.hung else 3)):
                findings = await examine(client, self.config)
        except TimeoutError:
            self.hung = True
            raise EngineDownError(HUNG) from None
        self.findings = replace(findings, can_abort=findings.can_abort and self._can_abort)
        link = Link(client, self.name, self.findings, self.config.hang_timeout_s)
        await link.read()
        if self._last_link and self._last_link.vitals.restarted(link.vitals.readings):
            self._earlier_audience = frozenset()
        self.link = self._last_link = link
        self.hung = self.leaking = False
        self.problem = ""
        self._suspected.clear()
        verdict = findings.verdict
        self._report(
            "isolation",
            engine=self.name,
            verdict=verdict.isolation,
            reused_tokens=verdict.reused_tokens,
            detail=verdict.explanation,
            serving=self.state is not State.UNISOLATED,
        )
        self._report("engine_up", engine=self.name, version=findings.version, shape=findings.shape)
        self._owner.engines_changed()

    async def _watch(self, link: Link) -> None:
        tested_at = time.monotonic()
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._suspected.wait(), POLL_S)
            self._check_process()
            answers = await _answers(link.client)
            await link.read()
            if link.replaced:
                raise EngineDownError("it has restarted")
            now = time.monotonic()
            # A silent server may only be busy, so it keeps its work but gets no more.
            (self._suspected.clear if answers else self._suspected.set)()
            self._check_vitals(link, now)
            self._owner.engines_changed()
            if self.state is State.UNISOLATED and now - tested_at > RETEST_S and link.idle:
                self._leave()
                await self._join(link.client)
                link, tested_at = self.link or link, time.monotonic()

    def _check_process(self) -> None:
        if self.process and self.process.exit_status is not None:
            raise EngineDownError(f"it exited with status {self.process.exit_status}")

    def _check_vitals(self, link: Link, now: float) -> None:
        ledger, vitals = link.ledger, link.vitals
        if vitals.hung(now):
            self.hung = True
            raise EngineDownError(HUNG)
        ledger.foreign = vitals.foreign_load(ledger.take_peak_seats(), now)
        if stuck := vitals.stuck_by_leak(now):
            self.leaking = True
            ledger.total_blocks = max(0, min(ledger.total_blocks, ledger.reserved_blocks) - 1)
            self._report("engine_leaking", engine=self.name, usable_blocks=ledger.total_blocks)
            self._owner.engines_changed()
            for reservation in stuck:
                self._owner.requeue(reservation)
        if self.leaking and self.plan and link.idle:
            raise EngineDownError("it has leaked KV blocks")
        if self._outdated and link.idle:
            raise EngineDownError("its settings have changed")

    async def _let_finish(self, link: Link) -> None:
        """An engine that is shutting down refuses connections, but may finish its answers."""
        while not (self.plan or link.idle or link.vitals.hung(time.monotonic())):
            await asyncio.sleep(KNOCK_S)

    def _leave(self) -> None:
        link, self.link, self._phase = self.link, None, State.DOWN
        if link is None:
            return
        if time.monotonic() - self._aborted_at < ABORT_BLAME_S + link.ledger.timing.chunk_s:
            self._can_abort = False
            self._report("yielding_disabled", engine=self.name, detail="it died after an abort")
        self._owner.engines_changed()

    def _note_failure(self, problem: str, backoff_s: float) -> None:
        self._phase = State.DOWN
        if self.plan or problem != self.problem:
            output = self.process.own_error() if self.process else None
            self._report(
                "engine_down", engine=self.name, detail=problem, output=output, retry_s=backoff_s
            )
        self.restarts += self.plan is not None
        self.problem = problem
        self._owner.engines_changed()


async def _answers(client: EngineClient) -> bool:
    """False if `/health` is silent. Raises if it is refused or fails."""
    try:
        await client.get("/health")
    except TimeoutError:
        return False
    return True


def _describe(error: Exception) -> str:
    if isinstance(error, EngineRefusalError):
        hint = "; check `api_key`" if error.status == 401 else ""
        return f"it answered HTTP {error.status}{hint}"
    if isinstance(error, _NOT_VLLM) and not isinstance(error, UNREACHABLE):
        return "its replies are not vLLM's"
    return str(error) or "it did not answer in time"
