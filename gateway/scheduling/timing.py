"""How long an engine's steps take, learned from its traffic."""

from collections import defaultdict, deque
from dataclasses import dataclass

# Until measured. A chunk costing eight decode steps is typical of Spyre.
ASSUMED_STEP_S = 0.18
ASSUMED_CHUNK_STEPS = 8
# Nobody reads faster than this, so a quicker step is no better.
QUICK_STEP_S = 0.02
MIN_SAMPLES = 3
# Growth is measured between batches at least this many times apart in size, and is trusted as
# many times past the largest batch seen.
SPREAD = 1.5


@dataclass(frozen=True, slots=True)
class Pace:
    """A decode step takes `step_s`, and `step_token_s` for each token that its batch holds."""

    chunk_s: float
    step_s: float
    step_token_s: float = 0


class _Median:
    """The median of the last few samples, which a stray slow one does not move."""

    def __init__(self) -> None:
        self.samples: deque[float] = deque(maxlen=15)
        self.value = 0.0

    def add(self, sample: float) -> None:
        self.samples.append(max(sample, 1e-5))
        self.value = sorted(self.samples)[len(self.samples) // 2]


class _Batches:
    """The steps of batches whose sizes are within a factor of two."""

    def __init__(self) -> None:
        self.tokens, self.step_s = _Median(), _Median()


class Timing:
    def __init__(self) -> None:
        self.step_s = ASSUMED_STEP_S  # of the latest batches, whatever their size
        self.chunk_s = ASSUMED_STEP_S * ASSUMED_CHUNK_STEPS
        self.pace = Pace(self.chunk_s, self.step_s)
        self._step, self._chunk = _Median(), _Median()
        self._by_size: defaultdict[int, _Batches] = defaultdict(_Batches)
        self._line: tuple[float, float] | None = None  # `step_s` and `step_token_s`
        self._trusted_tokens = 0.0

    def felt_step_s(self, batch_tokens: float) -> float:
        """A step as a reader feels it. Larger batches than were seen get the benefit of doubt."""
        tokens = min(batch_tokens, self._trusted_tokens)
        return max(QUICK_STEP_S, self.pace.step_s + self.pace.step_token_s * tokens)

    def observe_step(self, seconds: float, batch_tokens: int) -> None:
        self._step.add(seconds)
        alike = self._by_size[batch_tokens.bit_length()]
        alike.tokens.add(batch_tokens)
        alike.step_s.add(seconds)
        self._fit_line()
        self._update()

    def observe_chunk(self, seconds: float) -> None:
        self._chunk.add(seconds)
        self._update()

    def _fit_line(self) -> None:
        """Through the smallest batches seen and the largest."""
        sizes = [n for n, each in self._by_size.items() if len(each.tokens.samples) >= MIN_SAMPLES]
        if len(sizes) < 2:
            return
        small, large = self._by_size[min(sizes)], self._by_size[max(sizes)]
        if large.tokens.value < SPREAD * small.tokens.value:
            return
        growth_s = max(0, large.step_s.value - small.step_s.value)
        token_s = growth_s / (large.tokens.value - small.tokens.value)
        self._line = max(0, small.step_s.value - token_s * small.tokens.value), token_s
        self._trusted_tokens = SPREAD * large.tokens.value

    def _update(self) -> None:
        self.step_s = self._step.value or self._chunk.value / ASSUMED_CHUNK_STEPS
        self.chunk_s = self._chunk.value or self.step_s * ASSUMED_CHUNK_STEPS
        self.pace = Pace(self.chunk_s, *(self._line or (self.step_s, 0)))
