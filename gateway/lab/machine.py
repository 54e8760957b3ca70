"""A simulated engine that steps in virtual time, and the gateway's ledger of it."""

from array import array
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

from gateway.lab.timeline import Timeline
from gateway.lab.workload import Result
from gateway.scheduling.job import Job, Reservation
from gateway.scheduling.ledger import Ledger
from gateway.scheduling.shape import Rules, Shape
from gateway.scheduling.timing import MIN_SAMPLES
from gateway.simulator.model import EngineModel, EngineSpec, Output, Truth

MAX_COAST_STEPS = 64  # bounds how far the scheduler's view of an answer's length lags
_RULES = {"2.6": Rules.PAUSING, "2.0": Rules.WORST_CASE, "1.10": Rules.ALIGNED, None: Rules.STOCK}


def shape_of(spec: EngineSpec) -> Shape:
    """What the gateway's probe would find."""
    return Shape(
        rules=_RULES[spec.generation],
        context=spec.max_model_len,
        seats=spec.max_batch_size,
        blocks=spec.total_blocks - 1,
        block_tokens=spec.block_size,
        chunk_tokens=spec.chunk_tokens,
        volume=spec.volume_limit if spec.generation else 0,
        prefix_caching=spec.prefix_caching,
        host_blocks=spec.host_blocks,
    )


def ledger_of(name: str, spec: EngineSpec) -> Ledger:
    """As it stands once the gateway has timed an empty batch and a full one."""
    ledger = Ledger(name, shape_of(spec), can_abort=spec.generation != "1.10")
    for tokens in [1, spec.total_blocks * spec.block_size] * MIN_SAMPLES:
        ledger.timing.observe_step(spec.step_s + spec.step_token_s * tokens, tokens)
    ledger.timing.observe_chunk(spec.chunk_s)
    return ledger


@dataclass(eq=False, slots=True)
class Flight:
    """One arrival on its way through."""

    result: Result
    job: Job
    prompt: "array[int]"
    output: "array[int]" = field(default_factory=lambda: array("I"))
    reservation: Reservation | None = None
    machine: "Machine | None" = None
    call_id: str | None = None
    sliced: bool = False
    ended: bool = False


class Listener(Protocol):
    """The first two return whether there is something to decide."""

    def take(self, flight: Flight, output: Output) -> bool: ...
    def note_length(self, flight: Flight) -> bool: ...
    def decide(self) -> None: ...


class Machine:
    """With `coasting`, a run of plain decode steps is left uncomputed until something depends on
    it. The listener then hears of the lengths reached, not of each token."""

    def __init__(
        self, name: str, spec: EngineSpec, timeline: Timeline, listener: Listener, coasting: bool
    ) -> None:
        self.model = EngineModel(spec)
        self.ledger = ledger_of(name, spec)
        self.flights: dict[str, Flight] = {}
        self.alive = True
        self._timeline, self._listener, self._coasting = timeline, listener, coasting
        self._numbers = count()
        self._stepping = False
        self._coasting_from: float | None = None

    def open(self, flight: Flight) -> None:
        """Start the flight's next call: a slice of its prompt, or the rest of its answer."""
        self._catch_up()
        job, reservation, ids = flight.job, flight.reservation, flight.prompt + flight.output
        flight.call_id = call_id = str(next(self._numbers))
        self.flights[call_id] = flight
        if reservation and reservation.is_slice:
            self.model.add(call_id, ids[: reservation.prompt_tokens], 1, job.tenant)
        else:
            left = flight.result.arrival.output_tokens - len(flight.output)
            stop_after = left if left != job.max_tokens else None
            self.model.add(call_id, ids, job.max_tokens, job.tenant, stop_after)
        if not self._stepping:
            self._step()

    def close(self, call_id: str) -> Truth:
        """Abort the call if it is still running. Returns the engine's own account of it."""
        self._catch_up()
        self.model.abort(call_id)
        del self.flights[call_id]
        return self.model.truths.pop(call_id)

    def _step(self) -> None:
        duration_s = self.model.begin_step()
        self._stepping = duration_s is not None
        if duration_s is not None:
            self._timeline.at(self._timeline.now + duration_s, self._finish_step)

    def _finish_step(self) -> None:
        outputs = self.model.finish_step()
        if not self.alive:
            return
        coasts = self._coasting and self._only_decodes()
        if not coasts:
            self._step()  # the engine does not wait for the gateway
        due = False
        for output in outputs:
            if flight := self.flights.get(output.id):
                due |= self._listener.take(flight, output)
        if coasts:
            self._coast()
        if due:
            self._listener.decide()

    def _only_decodes(self) -> bool:
        now = self.model.gauges
        return bool(now.running == now.decoding > 0 and not (now.waiting or now.paused))

    def _coast(self) -> None:
        """Sleep through the steps before the next one that can end an answer."""
        model, now, steps = self.model, self._timeline.now, MAX_COAST_STEPS
        for call_id, flight in self.flights.items():
            truth = model.truths[call_id]
            wanted = flight.result.arrival.output_tokens - flight.job.earlier_tokens
            left = min(wanted, truth.max_tokens) - truth.output_tokens
            steps = min(steps, left - 1 if truth.output_tokens else 0)
        if steps < 2 or not model.decode_s(1):
            self._step()
            return
        self._coasting_from = now
        self._timeline.at(now + model.decode_s(steps + 0.5), self._wake, now)

    def _wake(self, coasting_from: float) -> None:
        if self._coasting_from == coasting_from and self._catch_up():
            self._listener.decide()

    def _catch_up(self) -> bool:
        """Run the steps that have passed, and begin the present one. Returns whether any answer
        has outgrown its forecast."""
        if self._coasting_from is None:
            return False
        model, now = self.model, self._timeline.now
        at_s, self._coasting_from = self._coasting_from, None
        while True:
            skipped = model.skip_steps(now - at_s)
            for call_id, tokens in skipped.tokens.items():
                self.flights[call_id].output.extend(tokens)
            duration_s = model.begin_step()
            at_s += skipped.duration_s + (duration_s or 0)
            if duration_s is None or at_s >= now:
                break
            for output in model.finish_step():  # a pause or a preemption cut the run short
                self.flights[output.id].output.append(output.token)
        self._stepping = duration_s is not None
        if self._stepping:
            self._timeline.at(at_s, self._finish_step)
        return sum(map(self._listener.note_length, self.flights.values())) > 0
