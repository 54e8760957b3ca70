"""Finds the requests that an engine paused or preempted.

vLLM tells no client of either. But all running sequences get a token each step, so one that
misses steps while its neighbours advance was set aside. These are suspicions: the caller keeps
them only if the engine's own counter moved.
"""

from dataclasses import dataclass

from gateway.scheduling.timing import Timing


@dataclass(slots=True)
class Stalls:
    """One sequence's place in the engine's steps, and what it has missed."""

    step: int
    token_at: float
    episodes: int = 0
    stalled_s: float = 0
    missed_at: float = 0
    missed_lengths: int = 0  # summed over episodes: what preemption would have to recompute
    spell: int = -1


class StepClock:
    def __init__(self, timing: Timing, rotates: bool) -> None:
        self._timing = timing
        # Spyre rotates its paused requests, so a single missed step counts, and every sequence may
        # miss some. A stock engine keeps a victim out for several, and its oldest misses none.
        self._rotates = rotates
        self._step = 0
        self._token_at = 0.0
        self._spell = 0
        self._last_missed_step = -2

    def join(self, now: float) -> Stalls:
        """Note a sequence's first token, which comes from its prefill and not from a step."""
        return Stalls(self._step, now)

    def advance(self, stalls: Stalls, tokens: int, length: int, now: float) -> int:
        """Note `tokens` more from a sequence. Returns how many steps it missed before them."""
        step_s = self._timing.step_s
        if self._rotates and now - self._token_at > step_s / 2:
            self._step += 1
        self._token_at = now
        self._step = max(self._step, stalls.step + tokens)
        missed = self._step - stalls.step - tokens
        silent_s = now - stalls.token_at
        # Tokens that merely arrived out of order leave no gap in time.
        if missed >= (1 if self._rotates else 2) and silent_s > (1 + missed / 2) * step_s:
            self._record(stalls, missed, silent_s - step_s * tokens, length, now)
        stalls.step, stalls.token_at = self._step, now
        return missed

    def _record(self, stalls: Stalls, missed: int, lost_s: float, length: int, now: float) -> None:
        if not self._rotates or stalls.step > self._last_missed_step:
            self._spell += 1
        self._last_missed_step = self._step - 1
        if stalls.spell != self._spell:
            stalls.spell = self._spell
            stalls.episodes += 1
            stalls.missed_lengths += length
        # Spyre runs no prefill during a pause, so a chunk in the gap came before it.
        stalls.stalled_s += min(lost_s, missed * self._timing.step_s) if self._rotates else lost_s
        stalls.missed_at = now
