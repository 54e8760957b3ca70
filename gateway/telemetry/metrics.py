"""Prometheus metrics of requests. Label values come from configuration, never from a client."""

from prometheus_client import CollectorRegistry, Counter, Histogram, disable_created_metrics
from prometheus_client.process_collector import ProcessCollector

from gateway.telemetry.record import Record

LABELS = ("tenant", "model", "lane")
# From a GPU's milliseconds, through Spyre's chunks of a few seconds, to a night's bulk work.
SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 25, 60, 120, 300, 900, 1800)
TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2, 5)
EPISODES = (0, 1, 2, 4, 8, 16)

Labels = tuple[str, ...]


class RequestMetrics:
    def __init__(self) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...]) -> Histogram:
            return Histogram(f"gateway_{name}", about, LABELS, buckets=buckets, registry=registry)

        def counter(name: str, about: str, *more: str) -> Counter:
            return Counter(f"gateway_{name}", about, (*LABELS, *more), registry=registry)

        self._ttft = histogram("time_to_first_token_seconds", "From arrival", SECONDS)
        self._queue = histogram("queue_seconds", "Waiting in the gateway", SECONDS)
        self._duration = histogram("request_duration_seconds", "From arrival", SECONDS)
        self._token = histogram("time_per_output_token_seconds", "After the first", TOKEN_SECONDS)
        self._episodes = histogram("request_preemptions", "Episodes of any kind", EPISODES)
        self._requests = counter("requests", "Requests by how they ended", "outcome")
        self._preemptions = counter("preemptions", "Episodes attributed to a request", "kind")
        self._tokens = counter("tokens", "Tokens used", "type")
        self._cached = counter("cached_tokens", "Prompt tokens served from the cache")
        self._recomputed = counter("recomputed_tokens", "Tokens computed again")
        self._waited = counter("wait_seconds", "Queue time, by what held the request", "cause")
        self._open_ended = counter("open_ended_requests", "Admitted without max_tokens")
        self._failovers = counter("failovers", "Engine calls that failed and were made again")
        self._series: dict[Labels, _Series] = {}

    def observe(self, record: Record) -> None:
        labels = record.tenant or "", record.model or "", record.lane or ""
        self._requests.labels(*labels, record.outcome).inc()
        if record.queue_s is None:
            return
        series = self._series.get(labels) or self._series.setdefault(labels, _Series(self, labels))
        series.observe(record)
        if record.waited_for:
            self._waited.labels(*labels, record.waited_for).inc(record.queue_s)
        if record.max_tokens is None and record.reserved_blocks:
            self._open_ended.labels(*labels).inc()
        if record.failovers:
            self._failovers.labels(*labels).inc(record.failovers)


class _Series:
    """One label set's series, looked up once. All start at zero, so `rate` sees a first rise."""

    def __init__(self, metrics: RequestMetrics, labels: Labels) -> None:
        self._ttft = metrics._ttft.labels(*labels)
        self._queue = metrics._queue.labels(*labels)
        self._duration = metrics._duration.labels(*labels)
        self._token = metrics._token.labels(*labels)
        self._episodes = metrics._episodes.labels(*labels)
        self._prompt = metrics._tokens.labels(*labels, "prompt")
        self._completion = metrics._tokens.labels(*labels, "completion")
        self._cached = metrics._cached.labels(*labels)
        self._recomputed = metrics._recomputed.labels(*labels)
        self._kinds = {
            kind: metrics._preemptions.labels(*labels, kind)
            for kind in ("yield", "preempt", "pause")
        }

    def observe(self, record: Record) -> None:
        self._queue.observe(record.queue_s or 0)
        self._duration.observe(record.total_s)
        self._episodes.observe(sum(record.preemptions.values()))
        if record.ttft_s is not None:
            self._ttft.observe(record.ttft_s)
            steps = record.completion_tokens / record.sequences - 1
            if steps >= 1:
                self._token.observe((record.total_s - record.ttft_s) / steps)
        amounts = (
            (self._prompt, record.prompt_tokens),
            (self._completion, record.completion_tokens),
            (self._cached, record.cached_tokens),
            (self._recomputed, record.recomputed_tokens),
            *((self._kinds[kind], count) for kind, count in record.preemptions.items()),
        )
        for counter, amount in amounts:
            if amount:
                counter.inc(amount)
