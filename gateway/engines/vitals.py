"""Compares an engine's metrics with its ledger, to find what `/health` misses."""

import math

from gateway.engines.readings import Readings
from gateway.scheduling.job import Reservation
from gateway.scheduling.ledger import ForeignLoad, Ledger
from gateway.scheduling.shape import Rules

# Gauges change only when the engine steps, so they are trusted this long after its counters moved.
FRESH_S = 3
FROZEN_READS = 3
LEAK_S = 3
PATIENCE = 3  # times the expected duration


class Vitals:
    def __init__(self, ledger: Ledger, hang_timeout_s: float, now: float) -> None:
        self.readings = Readings()
        self.read_at = -math.inf
        self.heard_at = now  # the relay sets this at every token
        self._ledger = ledger
        self._hang_timeout_s = hang_timeout_s
        self._moved_at = -math.inf
        self._checked_at = now
        self._silent_s = 0.0
        self._stuck_since = math.inf
        self._surplus = 0
        self._frozen_reads = 0

    def restarted(self, readings: Readings) -> bool:
        """Whether another process now answers, whose isolation nobody has tested."""
        last = self.readings
        new_process = last.started_at and abs(readings.started_at - last.started_at) > 2
        return bool(new_process) or readings.tokens < last.tokens

    def update(self, readings: Readings, now: float) -> None:
        if readings.tokens > self.readings.tokens:
            self._moved_at, self._frozen_reads = now, 0
        elif self.heard_at > self.read_at:
            self._frozen_reads += 1
        if not self._looks_stuck(readings) or readings.prompt_tokens > self.readings.prompt_tokens:
            self._stuck_since = math.inf
        else:
            self._stuck_since = min(self._stuck_since, now)
        self.readings, self.read_at = readings, now

    def stale(self, now: float) -> bool:
        """Whether the metrics fail, or stand still while tokens arrive."""
        return now - self.read_at > FRESH_S or self._frozen_reads >= FROZEN_READS

    def foreign_load(self, own_seats: int, now: float) -> ForeignLoad:
        """What the engine holds beyond the most that the gateway had there since the last look."""
        ledger, readings = self._ledger, self.readings
        held = int(readings.running + readings.waiting + readings.paused)
        # A request that we have just aborted lingers for a step, so one look is not enough.
        surplus, self._surplus = min(self._surplus, held - own_seats), held - own_seats
        fresh = now - self._moved_at < FRESH_S + PATIENCE * ledger.timing.chunk_s
        if surplus <= 0 or not fresh or ledger.shape.rules is Rules.POOLING:
            return ForeignLoad()
        blocks = int(self.used_blocks * surplus / held)
        waiting = max(0, min(surplus, int(readings.waiting) - len(ledger.prefilling)))
        return ForeignLoad(surplus, blocks, waiting)

    @property
    def used_blocks(self) -> int:
        return round(self.readings.kv_usage * self._ledger.shape.blocks)

    def hung(self, now: float) -> bool:
        """Whether it has had work and shown no progress for longer than that work could take."""
        ledger, since, self._checked_at = self._ledger, self._checked_at, now
        if max(self.heard_at, self._moved_at) >= since:
            self._silent_s = 0
        elif ledger.running:
            self._silent_s += now - since
        if self._silent_s <= self._hang_timeout_s:
            return False
        expected_s = max([self._silence_s(each, now) for each in ledger.running], default=0)
        return self._silent_s > self._hang_timeout_s + PATIENCE * expected_s

    def _silence_s(self, reservation: Reservation, now: float) -> float:
        """The longest that a healthy engine could show nothing of this request."""
        ledger, silence_s = self._ledger, 0.0
        if reservation.generated == 0:
            chunks = ledger.shape.chunks(reservation.prompt_tokens, 0) * max(1, reservation.seats)
            silence_s += chunks * ledger.timing.chunk_s
        if not reservation.job.streamed and now - self.read_at > FRESH_S:
            silence_s += reservation.max_tokens * ledger.timing.step_s
        return silence_s

    def stuck_by_leak(self, now: float) -> list[Reservation]:
        """Requests that the engine keeps waiting, though the ledger says that they fit.

        That is the only sign of a reservation which the plugin has leaked on an abort.
        """
        ledger = self._ledger
        if now - self._stuck_since < LEAK_S + PATIENCE * ledger.prefill_s(1):
            return []
        self._stuck_since = math.inf
        stuck = [each for each in ledger.running if not each.generated]
        stuck = stuck[-int(self.readings.waiting) :]
        unsure_tokens = sum(each.prompt_tokens for each in ledger.running if not each.job.exact)
        spare_blocks = ledger.total_blocks - ledger.reserved_blocks
        # A grammar that is compiling, or a low estimate, would look the same.
        compiling = any(each.job.needs_schema for each in stuck)
        tight = self.readings.running and ledger.shape.blocks_for(unsure_tokens) > spare_blocks
        return [] if compiling or tight else stuck

    def _looks_stuck(self, readings: Readings) -> bool:
        ledger = self._ledger
        return (
            ledger.shape.rules is Rules.PAUSING
            and readings.waiting > 0
            and readings.paused == 0
            and readings.running == readings.decoding
            and readings.running + readings.waiting <= ledger.seats
        )
