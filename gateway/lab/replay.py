"""Runs traffic in virtual time, through the real scheduler and simulated engines."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence

from gateway.config.schema import Lanes
from gateway.lab.machine import Flight, Machine
from gateway.lab.timeline import Timeline
from gateway.lab.workload import Arrival, Result
from gateway.scheduling.job import Expire, Job, Redo, Reservation, Start
from gateway.scheduling.ledger import misfit
from gateway.scheduling.prefixes import digest_prefixes
from gateway.scheduling.scheduler import Scheduler
from gateway.simulator.model import EngineSpec, Output, Truth

ROUND_TRIP_S = 0.004  # from a decision to the engine's queue


class Replay(Timeline):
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
        super().__init__()
        self._shares, self._coasting = shares or {}, coasting
        self.results: list[Result] = []
        self.machines = [self._machine(str(index), spec) for index, spec in enumerate(specs)]
        self.scheduler = Scheduler(lanes) if lanes else None
        # Called as each engine call ends, with the engine's own account of it.
        self.on_call_end: Callable[[Reservation | None, Truth], None] | None = None
        self._shapes = {machine.ledger.shape for machine in self.machines}
        self._flights: dict[Job, Flight] = {}
        self._alarm_at = math.inf
        self._set_engines()

    def run(self, arrivals: Iterable[Arrival]) -> list[Result]:
        for arrival in arrivals:
            self.at(arrival.at_s, self._arrive, arrival)
        self.play()
        return self.results

    def crash(self, machine_name: str, down_s: float) -> None:
        """Kill an engine, and bring it back empty."""
        for machine in [each for each in self.machines if each.ledger.name == machine_name]:
            self.machines.remove(machine)
            machine.alive = False
            self._set_engines()
            for flight in [each for each in self._flights.values() if each.machine is machine]:
                self._interrupt(flight)
            self.at(self.now + down_s, self._boot, self._machine(machine_name, machine.model.spec))
        self.decide()

    def _machine(self, name: str, spec: EngineSpec) -> Machine:
        return Machine(name, spec, self, self, self._coasting)

    def _boot(self, machine: Machine) -> None:
        self.machines.append(machine)
        self._set_engines()
        self.decide()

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
            self.decide()
        else:
            flight.machine = self.machines[0]
            self._send(flight, None)

    def _describe(self, flight: Flight) -> None:
        job, ids = flight.job, flight.prompt + flight.output
        job.prompt_tokens, job.earlier_tokens = len(ids), len(flight.output)
        job.digests = digest_prefixes(job.tenant[:16], ids.tobytes())

    def decide(self) -> None:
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
            self.decide()

    def _ring(self, at: float) -> None:
        if at == self._alarm_at:
            self._alarm_at = math.inf
            self.decide()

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
            truth = flight.machine.close(flight.call_id)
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
            self.decide()

    def _send(self, flight: Flight, reservation: Reservation | None) -> None:
        if flight.machine and flight.reservation is reservation:  # not stopped on the way
            flight.machine.open(flight)

    # What the engines send back

    def take(self, flight: Flight, output: Output) -> bool:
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

    def note_length(self, flight: Flight) -> bool:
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
