"""One sequence inside the engine, and the ground truth that a real engine keeps to itself."""

from array import array
from collections import Counter
from dataclasses import dataclass, field

from gateway.simulator.model.writer import Writer


@dataclass(slots=True)
class Truth:
    """What happened to one sequence. It is updated in place until `finish_reason` is set."""

    prompt_tokens: int
    max_tokens: int
    cached_tokens: int = 0
    host_tokens: int = 0
    """The part of `cached_tokens` that came from the host cache."""
    output_tokens: int = 0
    queue_s: float | None = None
    """Step time spent in the queue before its first chunk; None while it is still there."""
    pauses: int = 0
    """Episodes. All its pauses count as one until a step runs with nobody paused."""
    preemptions: int = 0
    stalled_s: float = 0.0
    """Time paused, and time from a preemption until the step that takes it past where it was."""
    finish_reason: str | None = None


@dataclass(slots=True)
class Totals:
    """Counters and peaks over the engine's life. Peaks are read once each step is scheduled."""

    busy_s: float = 0.0
    steps: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    host_tokens: int = 0
    prefix_queries: int = 0
    prefix_hits: int = 0
    host_queries: int = 0
    host_hits: int = 0
    preemptions: int = 0
    pauses: int = 0
    pause_events: int = 0
    """Net growth of the paused set, as the plugin counts it: rotation adds nothing."""
    resume_events: int = 0
    leaked_blocks: int = 0
    finished: Counter[str] = field(default_factory=Counter)
    peak_waiting: int = 0
    peak_running: int = 0
    peak_blocks_used: int = 0
    peak_blocks_reserved: int = 0


@dataclass(slots=True, eq=False)
class Request:
    id: str
    tokens: "array[int]"
    salt: str | None
    writer: Writer
    truth: Truth
    stop_after: int | None
    added_at_s: float

    computed: int = 0
    """Tokens whose KV exists, or will once the current step ends."""
    blocks: int = 0
    hashes: list[int] = field(default_factory=list)
    offered: int = 0
    """Leading blocks already found in the prefix cache or offered to it."""
    shared: list[int] = field(default_factory=list)
    """Hashes of the cached blocks among those it holds."""

    steps_paused: int = 0
    pause_spell: int = 0
    preempted_at_s: float | None = None
    lost_tokens: int = 0

    @property
    def tokens_left(self) -> int:
        """The most tokens it can still write."""
        limit = min(self.truth.max_tokens, self.stop_after or self.truth.max_tokens)
        return limit - self.truth.output_tokens
