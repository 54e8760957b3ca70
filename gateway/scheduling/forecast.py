"""How long answers will be, and how much memory a batch will need at its peak.

After the Past-Future scheduler (Gong et al., arXiv 2507.10150).
"""

import math
from bisect import bisect_right, insort
from collections import deque
from collections.abc import Iterable

_HISTORY = 256
_MIN_HISTORY = 4
# Lower keeps a stock engine fuller, and makes it preempt more often.
_LOWEST_QUANTILE = 0.37
_GOLDEN_RATIO = 0.618033988749895


class OutputLengths:
    """Recent answer lengths. One that `max_tokens` cut off counts as endless."""

    def __init__(self) -> None:
        self._recent: deque[float] = deque()
        self._sorted: list[float] = []

    def observe(self, tokens: int, cut_off: bool) -> None:
        length = math.inf if cut_off else tokens
        self._recent.append(length)
        insort(self._sorted, length)
        if len(self._recent) > _HISTORY:
            self._sorted.remove(self._recent.popleft())

    def quantile(self, turn: int) -> float:
        """Spreads requests evenly over the longer lengths, with no randomness."""
        return _LOWEST_QUANTILE + (turn * _GOLDEN_RATIO) % 1 * (1 - _LOWEST_QUANTILE)

    def expect(self, so_far: int, most: int, quantile: float, unfinished: int) -> int:
        """A likely final length for an answer that has reached `so_far` tokens."""
        lengths = self._sorted
        if len(lengths) < _MIN_HISTORY:
            return most
        longer = bisect_right(lengths, so_far)
        # Short answers finish first, so those still running count as longer than any seen.
        rank = longer + int((len(lengths) - longer) * quantile * (1 + unfinished / len(lengths)))
        if rank >= len(lengths):
            margin = 1 + 2 * unfinished / len(lengths)
            return int(min(most, max(lengths[-1] * margin, 1.5 * so_far + 1)))
        return int(min(most, lengths[rank]))


def peak_tokens(sequences: Iterable[tuple[int, int, int]]) -> int:
    """The most that (steps left, length, count) sequences hold, growing a token each step.

    Memory peaks just before a sequence ends, so only those moments are checked.
    """
    peak = held = alive = 0
    for steps_left, length, count in sorted(sequences, reverse=True):
        held += length * count
        alive += count
        peak = max(peak, held + alive * steps_left)
    return peak
