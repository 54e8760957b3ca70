"""The state of engines and queues at one moment, for `/metrics` and the status page."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric

from gateway.config.fields import Lane
from gateway.engines.engine import Engine, State
from gateway.engines.probe import abilities
from gateway.engines.readings import Readings
from gateway.scheduling.scheduler import Scheduler


@dataclass(slots=True)
class EngineStatus:
    name: str
    model: str
    state: State
    problem: str | None
    isolation: str | None
    abilities: dict[str, bool]
    leaking: bool
    restarts: int
    requests: int = 0
    seats: int = 0
    seats_used: int = 0
    blocks: int = 0
    blocks_reserved: int = 0
    blocks_open_ended: int = 0
    blocks_used: int = 0
    foreign_requests: int = 0
    metrics_stale: bool = False
    step_s: float | None = None
    chunk_s: float | None = None


@dataclass(slots=True)
class QueueStatus:
    model: str
    lane: Lane
    waiting: int
    oldest_wait_s: float


def engine_status(engine: Engine, now: float) -> EngineStatus:
    status = EngineStatus(
        name=engine.name,
        model=engine.config.model,
        state=engine.state,
        problem=engine.why_not_serving(),
        isolation=engine.findings.verdict.isolation if engine.findings else None,
        abilities=abilities(engine.findings) if engine.findings else {},
        leaking=engine.leaking,
        restarts=engine.restarts,
    )
    if link := engine.link:
        ledger = link.ledger
        status.requests, status.foreign_requests = len(ledger.running), ledger.foreign.seats
        status.seats, status.seats_used = ledger.shape.seats, ledger.seats
        status.blocks, status.blocks_reserved = ledger.total_blocks, ledger.reserved_blocks
        open_ended = sum(each.blocks for each in ledger.running if each.job.max_tokens is None)
        status.blocks_open_ended = min(open_ended, status.blocks_reserved)
        status.blocks_used, status.metrics_stale = link.vitals.used_blocks, link.vitals.stale(now)
        status.step_s, status.chunk_s = ledger.timing.step_s, ledger.timing.chunk_s
    return status


def queue_statuses(schedulers: Mapping[str, Scheduler], now: float) -> list[QueueStatus]:
    return [
        QueueStatus(model, lane, scheduler.queued(lane), scheduler.oldest_wait_s(lane, now))
        for model, scheduler in schedulers.items()
        for lane in Lane
    ]


class Snapshot:
    """Taken on the event loop, so that a thread can write it out."""

    def __init__(
        self, engines: Iterable[Engine], schedulers: Mapping[str, Scheduler], now: float
    ) -> None:
        self._engines = [
            (engine_status(each, now), each.link.vitals.readings if each.link else Readings())
            for each in engines
        ]
        self._queues = queue_statuses(schedulers, now)

    def collect(self) -> Iterator[Metric]:
        families: dict[str, GaugeMetricFamily | CounterMetricFamily] = {}
        samples = [each for pair in self._engines for each in _engine_samples(*pair)]
        for name, labels, value in samples + list(_queue_samples(self._queues)):
            if name not in families:
                kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
                families[name] = kind(f"gateway_{name}", ABOUT[name], labels=list(labels))
            families[name].add_metric(list(labels.values()), value)
        return iter(families.values())


ABOUT = {
    "engine_up": "Whether the engine takes requests",
    "engine_isolated": "Whether it has passed the isolation test, or needs none",
    "engine_leaking": "Whether it has lost KV blocks to the plugin's leak",
    "engine_metrics_stale": "Whether its own metrics fail or stand still",
    "engine_foreign_requests": "Requests on it that the gateway did not send",
    "engine_restarts_total": "Times that the gateway has restarted it",
    "engine_preemptions_total": "Preemptions and pauses, by its own count",
    "engine_host_cache_hit_tokens_total": "Prompt tokens that it loaded from host memory",
    "kv_blocks": "KV blocks, by the ledger",
    "kv_blocks_used": "KV blocks in use, by the engine's gauge",
    "kv_blocks_open_ended": "Reserved for requests without max_tokens",
    "seats": "Places in the batch",
    "queued_requests": "Requests waiting in the gateway",
    "oldest_queued_seconds": "How long the oldest of them has waited",
}

Sample = tuple[str, dict[str, str], float]


def _engine_samples(status: EngineStatus, readings: Readings) -> Iterator[Sample]:
    engine = {"engine": status.name}
    yield "engine_up", engine, status.state is State.SERVING
    yield "engine_isolated", engine, status.state is not State.UNISOLATED
    yield "engine_leaking", engine, status.leaking
    yield "engine_metrics_stale", engine, status.metrics_stale
    yield "engine_foreign_requests", engine, status.foreign_requests
    yield "engine_restarts_total", engine, status.restarts
    yield "engine_preemptions_total", engine | {"kind": "preempt"}, readings.preemptions
    yield "engine_preemptions_total", engine | {"kind": "pause"}, readings.pauses
    yield "engine_host_cache_hit_tokens_total", engine, readings.host_hits
    yield "kv_blocks", engine | {"state": "reserved"}, status.blocks_reserved
    yield "kv_blocks", engine | {"state": "free"}, max(0, status.blocks - status.blocks_reserved)
    yield "kv_blocks_used", engine, status.blocks_used
    yield "kv_blocks_open_ended", engine, status.blocks_open_ended
    yield "seats", engine | {"state": "reserved"}, status.seats_used
    yield "seats", engine | {"state": "free"}, status.seats - status.seats_used


def _queue_samples(queues: list[QueueStatus]) -> Iterator[Sample]:
    for queue in queues:
        labels = {"model": queue.model, "lane": queue.lane}
        yield "queued_requests", labels, queue.waiting
        yield "oldest_queued_seconds", labels, queue.oldest_wait_s
