"""Runs traffic in virtual time, through the real scheduler and simulated engines."""

import heapq
import math
from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

from gateway.config.schema import Lanes
from gateway.lab.workload import Arrival, Result
from gateway.scheduling.job import Expire, Job, Redo, Reservation, Start
from gateway.scheduling.ledger import Ledger, misfit
from gateway.scheduling.prefixes import digest_prefixes
from gateway.scheduling.scheduler import Scheduler
from gateway.scheduling.shape import Rules, Shape
from gateway.scheduling.timing import MIN_SAMPLES
from gateway.simulator.model import EngineModel, EngineSpec, Output, Truth

ROUND_TRIP_S = 0.004  # from a decision to the engine's queue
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


@dataclass(eq=False, slots=True)
class Coast:
    """A run of plain decode steps, left uncomputed until something depends on them."""

    from_s: float


class Machine:
    """A simulated engine, and the gateway's ledger of it."""

    def __init__(self, name: str, spec: EngineSpec) -> None:
        self.model = EngineModel(spec)
        self.ledger = Ledger(name, shape_of(spec), can_abort=spec.generation != "1.10")
        # The gateway is taken to have seen an empty batch and a full one.
        for tokens in [1, spec.total_blocks * spec.block_size] * MIN_SAMPLES:
            self.ledger.timing.observe_step(spec.step_s + spec.step_token_s * tokens, tokens)
        self.ledger.timing.observe_chunk(spec.chunk_s)
        self.flights: dict[str, Flight] = {}
        self.stepping = False
        self.coast: Coast | None = None


class Replay:
    """With `lanes` of None there is no gateway: arrivals go straight to the first engine.

    With `coasting`, the scheduler hears of a token only if it is the first, the last or past the
    forecast. That is several times faster, but it then finds no stalls.
    """

    def __init__(
        self,
        specs: Sequence[EngineSpec],
        lanes: Lanes | None,
        shares: Mapping[str, float] | None = None,
        coasting: bool = False,
    ) -> None:
        self.now = 0.0
        self._shares, self._coasting = shares or {}, coasting
        self.results: list[Result] = []
        self.machines = [Machine(str(index), spec) for index, spec in enumerate(specs)]
        self.scheduler = Scheduler(lanes) if lanes else None
        # Called as each engine call ends, with the engine's own account of it.
        self.on_call_end: Callable[[Reservation | None, Truth], None] | None = None
        self._shapes = {machine.ledger.shape for machine in self.machines}
        self._events: list[tuple[float, int, Callable[..., None], tuple[Any, ...]]] = []
        self._numbers = count()
        self._flights: dict[Job, Flight] = {}
        self._alarm_at = math.inf
        self._set_engines()

    def run(self, arrivals: Iterable[Arrival]) -> list[Result]:
        for arrival in arrivals:
            self.at(arrival.at_s, self._arrive, arrival)
        while self._events:
            self.now, _, action, arguments = heapq.heappop(self._events)
            action(*arguments)
        return self.results

    def at(self, when: float, action: Callable[..., None], *arguments: Any) -> None:
        heapq.heappush(self._events, (when, next(self._numbers), action, arguments))

    def stop(self) -> None:
        """Make `run` return the results so far."""
        self._events.clear()

    def crash(self, machine_name: str, down_s: float) -> None:
        """Kill an engine, and bring it back empty."""
        for machine in [each for each in self.machines if each.ledger.name == machine_name]:
            self.machines.remove(machine)
            self._set_engines()
            for flight in [each for each in self._flights.values() if each.machine is machine]:
                self._interrupt(flight)
            self.at(self.now + down_s, self._boot, Machine(machine_name, machine.model.spec))
        self._decide()

    def _boot(self, machine: Machine) -> None:
        self.machines.append(machine)
        self._set_engines()
        self._decide()

    def _set_engines(self) -> None:
        if self.scheduler:
            self.scheduler.set_engines([machine.ledger for machine in self.machines])

    # The gateway's part

    def _arrive(self, arrival: Arrival) -> None:
        job = Job(arrival.tenant, arrival.lane, 0, arrival.max_tokens, exact=True, sliceable=True)
        job.share = self._shares.get(arrival.tenant, 1)
        job.streamed = arrival.stream or not arrival.tools
        flight = self._flights[job] = Flight(Result(arrival), job, arrival.ids())
        self._describe(flight)
        if arrival.hang_up_s is not None:
            self.at(self.now + arrival.hang_up_s, self._end, flight, "client_gone")
        if all(misfit(shape, job, shape.blocks) for shape in self._shapes):
            self._end(flight, "too_large")
        elif self.scheduler:
            self.scheduler.submit(job, self.now)
            self._decide()
        else:
            flight.machine = self.machines[0]
            self._send(flight, None)

    def _describe(self, flight: Flight) -> None:
        job, ids = flight.job, flight.prompt + flight.output
        job.prompt_tokens, job.earlier_tokens = len(ids), len(flight.output)
        job.digests = digest_prefixes(job.tenant[:16], ids.tobytes())

    def _decide(self) -> None:
        if not self.scheduler:
            return
        stopped = []
        for decision in self.scheduler.decide(self.now):
            if isinstance(decision, Start):
                self._start(decision.reservation)
            elif isinstance(decision, Expire):
                stopped.append((self._flights[decision.job], "queue_timeout"))
            else:
                stopped.append((self._flights[decision.reservation.job], ""))
        if self.scheduler.wake_at < self._alarm_at:
            self._alarm_at = self.scheduler.wake_at
            self.at(self._alarm_at, self._ring, self._alarm_at)
        for flight, outcome in stopped:
            if outcome:
                self._end(flight, outcome, decide=False)
            else:
                flight.result.yields += 1
                self._interrupt(flight)
        if stopped:
            self._decide()

    def _ring(self, at: float) -> None:
        if at == self._alarm_at:
            self._alarm_at = math.inf
            self._decide()

    def _start(self, reservation: Reservation) -> None:
        flight = self._flights[reservation.job]
        if flight.result.ttft_s is None and not flight.result.queue_s:
            flight.result.queue_s = self.now - flight.result.arrival.at_s
        flight.reservation = reservation
        flight.machine = next(each for each in self.machines if each.ledger is reservation.ledger)
        self.at(self.now + ROUND_TRIP_S, self._send, flight, reservation)

    def _interrupt(self, flight: Flight) -> None:
        """Stop its engine call, and queue it again to continue or restart."""
        assert self.scheduler and flight.reservation
        job, reservation = flight.job, flight.reservation
        self._close_call(flight)
        if job.redo is Redo.NEVER:
            self._end(flight, "engine_error", decide=False)
            return
        if job.redo is Redo.RESTART:
            del flight.output[:]
        elif not reservation.is_slice:
            job.max_tokens = reservation.max_tokens - reservation.generated
            self._describe(flight)
            reservation.ledger.prefixes.touch(job.digests, job.digest_tokens)
        self.scheduler.submit(job, self.now)

    def _close_call(self, flight: Flight, finished: bool = False) -> None:
        if flight.machine and flight.call_id:
            self._catch_up(flight.machine)
            flight.machine.model.abort(flight.call_id)
            del flight.machine.flights[flight.call_id]
            truth = flight.machine.model.truths.pop(flight.call_id)
            if self.on_call_end:
                self.on_call_end(flight.reservation, truth)
        if self.scheduler and flight.reservation:
            self.scheduler.release(flight.reservation, finished)
        flight.reservation = flight.machine = flight.call_id = None

    def _end(self, flight: Flight, outcome: str, decide: bool = True) -> None:
        if flight.ended:
            return
        self._close_call(flight, finished=outcome == "completed")
        flight.ended, result = True, flight.result
        result.outcome, result.total_s = outcome, self.now - result.arrival.at_s
        result.output_tokens, result.fingerprint = len(flight.output), hash(flight.output.tobytes())
        self.results.append(result)
        del self._flights[flight.job]
        if self.scheduler:
            self.scheduler.withdraw(flight.job)
        if decide:
            self._decide()

    # The engine's part

    def _send(self, flight: Flight, reservation: Reservation | None) -> None:
        machine, job = flight.machine, flight.job
        if machine is None or flight.reservation is not reservation:
            return  # stopped on the way
        self._catch_up(machine)
        flight.call_id = call_id = str(next(self._numbers))
        machine.flights[call_id] = flight
        ids = flight.prompt + flight.output
        if reservation and reservation.is_slice:
            machine.model.add(call_id, ids[: reservation.prompt_tokens], 1, job.tenant)
        else:
            left = flight.result.arrival.output_tokens - len(flight.output)
            stop_after = left if left != job.max_tokens else None
            machine.model.add(call_id, ids, job.max_tokens, job.tenant, stop_after)
        if not machine.stepping:
            self._step(machine)

    def _step(self, machine: Machine) -> None:
        duration_s = machine.model.begin_step()
        machine.stepping = duration_s is not None
        if duration_s is not None:
            self.at(self.now + duration_s, self._finish_step, machine)

    def _finish_step(self, machine: Machine) -> None:
        outputs = machine.model.finish_step()
        if machine not in self.machines:
            return
        coasts = self._coasting and self._may_coast(machine)
        if not coasts:
            self._step(machine)  # the engine does not wait for the gateway
        due = False
        for output in outputs:
            if flight := machine.flights.get(output.id):
                due |= self._take(flight, output)
        if coasts:
            self._coast(machine)
        if due:
            self._decide()

    def _may_coast(self, machine: Machine) -> bool:
        now = machine.model.gauges
        return bool(now.running == now.decoding > 0 and not (now.waiting or now.paused))

    def _coast(self, machine: Machine) -> None:
        """Sleep through the steps before the next one that can end an answer."""
        model, steps = machine.model, MAX_COAST_STEPS
        for call_id, flight in machine.flights.items():
            truth = model.truths[call_id]
            most = min(
                flight.result.arrival.output_tokens - flight.job.earlier_tokens, truth.max_tokens
            )
            steps = min(steps, most - truth.output_tokens - 1 if truth.output_tokens else 0)
        if steps < 2 or not model.decode_s(1):
            self._step(machine)
            return
        machine.coast = Coast(self.now)
        self.at(self.now + model.decode_s(steps + 0.5), self._wake, machine, machine.coast)

    def _wake(self, machine: Machine, coast: Coast) -> None:
        if machine.coast is coast and self._catch_up(machine):
            self._decide()

    def _catch_up(self, machine: Machine) -> bool:
        """Run the steps that have passed, and begin the present one. Returns whether any answer
        has outgrown its forecast."""
        if machine.coast is None:
            return False
        model, at_s, machine.coast = machine.model, machine.coast.from_s, None
        while True:
            skipped = model.skip_steps(self.now - at_s)
            for call_id, tokens in skipped.tokens.items():
                machine.flights[call_id].output.extend(tokens)
            duration_s = model.begin_step()
            at_s += skipped.duration_s + (duration_s or 0)
            if duration_s is None or at_s >= self.now:
                break
            for output in model.finish_step():  # a pause or a preemption cut the run short
                machine.flights[output.id].output.append(output.token)
        machine.stepping = duration_s is not None
        if machine.stepping:
            self.at(at_s, self._finish_step, machine)
        return any([self._report_length(flight) for flight in machine.flights.values()])  # noqa: C419

    def _take(self, flight: Flight, output: Output) -> bool:
        """Take one token. Returns whether the scheduler has something to decide."""
        result, reservation, scheduler = flight.result, flight.reservation, self.scheduler
        if reservation and scheduler and reservation.is_slice:
            if not flight.sliced and result.ttft_s is None:
                result.cached_tokens = output.cached_tokens
            scheduler.prefilled(reservation, self.now)
            self._close_call(flight)
            scheduler.submit(flight.job, self.now)
            flight.sliced = True
            return True
        if result.ttft_s is None:
            result.ttft_s = self.now - result.arrival.at_s
            result.cached_tokens = result.cached_tokens if flight.sliced else output.cached_tokens
        flight.output.append(output.token)
        due = bool(reservation and scheduler) and self._follow(flight, bool(output.finish_reason))
        if output.finish_reason:
            self._end(flight, "completed", decide=False)
        return due or bool(output.finish_reason)

    def _follow(self, flight: Flight, last: bool) -> bool:
        assert self.scheduler and flight.reservation
        job, reservation, arrival = flight.job, flight.reservation, flight.result.arrival
        if not (job.streamed or last):
            return False
        first = reservation.decoding_from is None
        if first:
            self.scheduler.prefilled(reservation, self.now, observed=job.streamed)
            if job.streamed:
                job.redo = Redo.NEVER if arrival.tools else Redo.CONTINUE
        generated = len(flight.output) - job.earlier_tokens
        return self._progress(reservation, generated) or first

    def _report_length(self, flight: Flight) -> bool:
        job, reservation = flight.job, flight.reservation
        if reservation is None or reservation.is_slice or not job.streamed:
            return False
        return self._progress(reservation, len(flight.output) - job.earlier_tokens)

    def _progress(self, reservation: Reservation, generated: int) -> bool:
        assert self.scheduler
        if self._coasting:
            reservation.generated, reservation.stalls = generated, None
            if generated < reservation.expected_tokens:
                return False
        return self.scheduler.progressed(reservation, generated, self.now)
