"""How long an engine's steps take, learned from its traffic."""

from collections import deque

# Until measured. A chunk costing eight decode steps is typical of Spyre.
ASSUMED_STEP_S = 0.18
ASSUMED_CHUNK_STEPS = 8


class _Median:
    """The median of the last few samples, which a stray slow one does not move."""

    def __init__(self) -> None:
        self._samples: deque[float] = deque(maxlen=15)
        self.value: float | None = None

    def add(self, sample: float) -> None:
        self._samples.append(max(sample, 1e-5))
        self.value = sorted(self._samples)[len(self._samples) // 2]


class Timing:
    def __init__(self) -> None:
        self._step, self._chunk = _Median(), _Median()
        self.step_s = ASSUMED_STEP_S
        self.chunk_s = ASSUMED_STEP_S * ASSUMED_CHUNK_STEPS

    def observe_step(self, seconds: float) -> None:
        self._step.add(seconds)
        self._update()

    def observe_chunk(self, seconds: float) -> None:
        self._chunk.add(seconds)
        self._update()

    def _update(self) -> None:
        step_s, chunk_s = self._step.value, self._chunk.value
        self.step_s = step_s or (chunk_s or 0) / ASSUMED_CHUNK_STEPS
        self.chunk_s = chunk_s or self.step_s * ASSUMED_CHUNK_STEPS
