"""How long answers will be, judged by recent ones."""

import math
from bisect import bisect_left, bisect_right, insort
from collections import deque
from collections.abc import Iterable

_HISTORY = 256
_MIN_HISTORY = 4
_LIKELY_QUANTILE = 0.8
# The odds are worked out again once this part of the history is new.
_STALE_PART = 1 / 32


class OutputLengths:
    """Recent answer lengths. One that `max_tokens` cut off counts as endless."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []
        self._ends: list[float] = []
        self._odds = [1.0]  # of running past none of `_ends`, the first, the first two, ...
        self._unweighed = 0

    def observe(self, tokens: int, cut_off: bool) -> None:
        length = math.inf if cut_off else tokens
        self._recent.append(length)
        insort(self._sorted, length)
        if len(self._recent) > _HISTORY:
            self._sorted.remove(self._recent.popleft())
        self._unweighed += 1

    def expect(self, so_far: int, most: int, unfinished: int) -> int:
        """A length that an answer which has reached `so_far` tokens is unlikely to pass."""
        lengths = self._sorted
        if len(lengths) < _MIN_HISTORY:
            return most
        longer = bisect_right(lengths, so_far)
        # Short answers finish first, so those still running count as longer than any seen.
        quantile = _LIKELY_QUANTILE * (1 + unfinished / len(lengths))
        rank = longer + int((len(lengths) - longer) * quantile)
        if rank >= len(lengths):
            margin = 1 + 2 * unfinished / len(lengths)
            return int(min(most, max(lengths[-1] * margin, 1.5 * so_far + 1)))
        return int(min(most, lengths[rank]))

    def weigh(self, unfinished: Iterable[int]) -> None:
        """Bring the odds up to date: a Kaplan-Meier estimate, given the answers still running."""
        if self._unweighed <= _STALE_PART * len(self._sorted):
            return
        lengths, running = self._sorted, sorted(unfinished)
        self._ends, self._odds, self._unweighed = [n for n in lengths if n < math.inf], [1.0], 0
        for rank, end in enumerate(self._ends):
            reached = len(lengths) - rank + len(running) - bisect_left(running, end)
            # One more, never seen, leaves a chance of passing the longest so far.
            self._odds.append(self._odds[-1] * reached / (reached + 1))

    def odds(self, so_far: int, steps: Iterable[int]) -> list[float]:
        """That an answer of `so_far` tokens is still running after each number of steps."""
        ends, odds = self._ends, self._odds
        now = odds[bisect_right(ends, so_far)]
        return [odds[bisect_right(ends, so_far + each)] / now for each in steps]
