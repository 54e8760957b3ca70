"""What is known of one request. It never holds prompt or answer text, a key or a salt."""

from dataclasses import dataclass, field
from datetime import UTC, datetime

from gateway.config.fields import Lane
from gateway.errors import Outcome
from gateway.scheduling.job import Wait
from gateway.scheduling.timing import Pace


@dataclass(slots=True, kw_only=True)
class Record:
    time: datetime = field(default_factory=lambda: datetime.now(UTC))
    request_id: str
    tenant: str | None = None
    key_name: str | None = None
    user: str | None = None
    client_address: str | None = None

    route: str
    model: str | None = None
    engine: str | None = None
    lane: Lane | None = None
    status: int = 200
    outcome: Outcome = Outcome.COMPLETED

    queue_s: float | None = None
    ttft_s: float | None = None
    total_s: float = 0
    waited_for: Wait | None = None

    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int = 0
    max_tokens: int | None = None
    sequences: int = 1
    reserved_blocks: int = 0

    preemptions: dict[str, int] = field(
        default_factory=lambda: {"yield": 0, "preempt": 0, "pause": 0}
    )
    failovers: int = 0
    stalled_s: float = 0
    recomputed_tokens: int = 0
    engine_pace: Pace | None = None  # as the gateway had measured it by then, for `plan`
    # Salted, and only with `telemetry.log_prefix_digests`: 16 hex digits for each `digest_tokens`.
    prefix_digests: str | None = None
    digest_tokens: float | None = None

    # Fields with a leading underscore are not written out.
    _traceparent: str | None = None

    @property
    def traceparent(self) -> str | None:
        return self._traceparent
