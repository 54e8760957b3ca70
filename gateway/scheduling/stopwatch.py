"""Reads an engine's step and chunk times off the moments at which its tokens arrive."""

import math

from gateway.scheduling.job import Reservation, held_tokens
from gateway.scheduling.stalls import StepClock
from gateway.scheduling.timing import Timing

SAMPLE_S = 0.05


class Stopwatch:
    def __init__(self, timing: Timing, spyre: bool) -> None:
        self._timing = timing
        self._spyre = spyre  # which runs a decode step between any two chunks
        self._steps = StepClock(timing, rotates=spyre)
        self._prefilled_at = self._token_at = self._sampled_at = -math.inf
        self._prefill_seen = False

    def prefilled(self, reservation: Reservation, now: float, observed: bool) -> None:
        if observed and reservation.chunks >= 0.5:
            self._timing.observe_chunk(self._chunk_s(reservation, now))
        self._prefilled_at, self._prefill_seen = now, observed

    def progressed(self, reservation: Reservation, generated: int, now: float) -> None:
        """Learn the step time from a stream, and look for steps that it missed."""
        tokens, stalls = generated - reservation.generated, reservation.stalls
        reservation.generated = generated
        if stalls is None:
            if reservation.seats == 1 and reservation.job.streamed:
                reservation.stalls = self._steps.join(now)
            return
        since, self._token_at = stalls.token_at, now
        missed = self._steps.advance(stalls, tokens, reservation.length, now)
        if not missed and now - self._sampled_at >= SAMPLE_S:
            self._time_step(reservation, since, tokens, now)

    def _chunk_s(self, reservation: Reservation, now: float) -> float:
        began = max(reservation.prefill_from, self._prefilled_at)
        last_chunk_s = now - self._token_at
        if self._spyre and self._token_at > began and last_chunk_s > self._timing.step_s / 2:
            return last_chunk_s
        return (now - began) / reservation.chunks

    def _time_step(self, reservation: Reservation, since: float, tokens: int, now: float) -> None:
        """Tokens show the step time, unless a chunk of unknown length came between them."""
        ledger = reservation.ledger
        if self._prefilled_at >= since:
            if not (self._spyre and self._prefill_seen and tokens == 1):
                return
            since = self._prefilled_at
        elif ledger.prefilling:
            return
        self._sampled_at = now
        decoding = (each for each in ledger.running if each.decoding_from is not None)
        self._timing.observe_step((now - since) / tokens, held_tokens(decoding))
