"""Runs the model against the wall clock and hands each output to the call that waits for it."""

import asyncio
import itertools
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from gateway.simulator.faults import Faults
from gateway.simulator.model import EngineModel, EngineSpec, Output, Sampling, Truth
from gateway.simulator.tokenizer import decode

TRUTHS_KEPT = 50_000
_HANG_POLL_S = 0.01

Listener = Callable[[Output | None], None]
"""Called with each output of one sequence, or with None when the engine dies."""


@dataclass(frozen=True)
class Serving:
    """The flags of `vllm serve` that do not change the schedule."""

    names: Sequence[str] = ("sim",)
    root: str = "/models/sim"
    api_key: str | None = None
    prompt_tokens_details: bool = True
    per_request_metrics: bool = True
    priority_scheduling: bool = False


class Engine:
    def __init__(self, spec: EngineSpec, serving: Serving, faults: Faults) -> None:
        self.spec = spec
        self.serving = serving
        self.faults = faults
        self.model = EngineModel(spec)
        self.started_at = time.time()
        self.gauges = self.model.gauges
        """As of the last step's end: vLLM's gauges stand still during a step."""
        self.truths: OrderedDict[str, list[Truth]] = OrderedDict()
        self.dead = asyncio.Event()
        self.cause_of_death = ""
        self._listeners: dict[str, Listener] = {}
        self._ids = itertools.count()
        self._has_work = asyncio.Event()

        # Plugin 1.10 comes with a vLLM that has neither of these fields.
        current = spec.generation != "1.10"
        self.version = "0.28.0" if current else "0.18.0"
        self.reports_cached_tokens = current and serving.prompt_tokens_details
        self.reports_timing = current and serving.per_request_metrics

    def add(
        self,
        request_id: str,
        prompt: Sequence[int],
        max_tokens: int,
        salt: str | None,
        sampling: Sampling,
        listener: Listener,
    ) -> tuple[str, Truth]:
        """Start one sequence of a call, and return the id to abort it by."""
        id = str(next(self._ids))
        salt = None if self.faults.ignore_salt else salt
        self.model.add(id, prompt, max_tokens, salt, sampling=sampling)
        truth = self.model.truths.pop(id)
        self.truths.setdefault(request_id, []).append(truth)
        if len(self.truths) > TRUTHS_KEPT:
            self.truths.popitem(last=False)
        self._listeners[id] = listener
        self._has_work.set()
        if cause := self._fatal_cause(prompt):
            self.die(cause)
        return id, truth

    def abort(self, id: str) -> None:
        """End a sequence whose caller has gone."""
        if self._listeners.pop(id, None) is None:
            return
        self.model.abort(id, leak=self.faults.leak_on_abort)
        self._has_work.set()
        if self.faults.die_on_abort:
            self.die("a request was aborted")

    def stop(self, id: str, reason: str) -> None:
        """End a sequence on the server's own account, as for a stop string."""
        self._listeners.pop(id, None)
        self.model.abort(id, reason=reason)

    def die(self, cause: str) -> None:
        self.cause_of_death = cause
        self.dead.set()
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener(None)

    async def run(self) -> None:
        try:
            while not self.dead.is_set():
                await self._has_work.wait()
                await self._run_until_idle()
                self._has_work.clear()
        except Exception as error:
            # Callers would otherwise wait for ever on a bug in the model.
            self.die(repr(error))
            raise

    async def _run_until_idle(self) -> None:
        # Each step is due a fixed time after the last was due, so lateness does not add up.
        due = time.monotonic()
        while not self.dead.is_set() and (duration_s := self.model.begin_step()) is not None:
            due += duration_s
            await asyncio.sleep(due - time.monotonic())
            while self.faults.hang:
                await asyncio.sleep(_HANG_POLL_S)
                due = time.monotonic()
            for output in self.model.finish_step():
                self._deliver(output)
            self.gauges = self.model.gauges
        self.gauges = self.model.gauges

    def _deliver(self, output: Output) -> None:
        if listener := self._listeners.get(output.id):
            if output.finish_reason:
                del self._listeners[output.id]
            listener(output)

    def _fatal_cause(self, prompt: Sequence[int]) -> str | None:
        if self.serving.priority_scheduling and self.spec.platform == "spyre":
            return "AttributeError: 'PriorityRequestQueue' object has no attribute 'popleft'"
        if self.faults.die_on_text and self.faults.die_on_text in decode(prompt):
            return "a prompt held the fatal text"
        return None
