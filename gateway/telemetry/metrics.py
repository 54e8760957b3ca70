"""Prometheus metrics of requests. Label values come from configuration, never from a client.

These are plain counts, written out here. With 1,000 tenants, prometheus-client's own objects took
60 MB, and a scrape 1.5 s of CPU.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterator
from itertools import accumulate, islice

import orjson

from gateway.telemetry.record import Record

# From a GPU's milliseconds, through Spyre's chunks of a few seconds, to a night's bulk work.
SECONDS = (0.05, 0.1, 0.25, 0.5, 1, 1.5, 2, 3, 5, 7.5, 10, 15, 25, 60, 120, 300, 900, 1800)
TOKEN_SECONDS = (0.01, 0.025, 0.05, 0.1, 0.15, 0.2, 0.3, 0.5, 1, 2, 5)
EPISODES = (0, 1, 2, 4, 8, 16)
SERIES_AT_ONCE = 200


class _Family:
    """One metric. Its series are keyed by their labels, as written."""

    kind = "counter"

    def __init__(self, name: str, about: str) -> None:
        self.name, self._about = f"gateway_{name}", about
        self.series: defaultdict[str, list[float]] = defaultdict(lambda: [0])

    def add(self, labels: str, amount: float) -> None:
        self.series[labels][0] += amount

    def pieces(self) -> Iterator[str]:
        yield f"# HELP {self.name} {self._about}\n# TYPE {self.name} {self.kind}\n"
        series = iter(list(self.series.items()))
        while some := list(islice(series, SERIES_AT_ONCE)):
            yield "".join([self._lines(*each) for each in some])

    def _lines(self, labels: str, values: list[float]) -> str:
        return f"{self.name}{{{labels}}} {values[0]}\n"


class _Histogram(_Family):
    kind = "histogram"

    def __init__(self, name: str, about: str, bounds: tuple[float, ...]) -> None:
        super().__init__(name, about)
        self._bounds = bounds
        # A count for each bound, one for all that is above them, and the sum.
        self.series = defaultdict(lambda: [0] * (len(bounds) + 2))
        edges = [*map(float, bounds), "+Inf"]
        lines = [f'_bucket{{@,le="{edge}"}}' for edge in edges] + ["_count{@}", "_sum{@}"]
        self._template = "".join(f"{self.name}{line} %s\n" for line in lines)

    def add(self, labels: str, amount: float) -> None:
        values = self.series[labels]
        values[bisect_left(self._bounds, amount)] += 1
        values[-1] += amount

    def _lines(self, labels: str, values: list[float]) -> str:
        counts = list(accumulate(values[:-1]))
        return (self._template % (*counts, counts[-1], values[-1])).replace("@", labels)


class RequestMetrics:
    def __init__(self) -> None:
        self._ttft = _Histogram("time_to_first_token_seconds", "From arrival", SECONDS)
        self._queue = _Histogram("queue_seconds", "Waiting in the gateway", SECONDS)
        self._duration = _Histogram("request_duration_seconds", "From arrival", SECONDS)
        self._token = _Histogram("time_per_output_token_seconds", "After the first", TOKEN_SECONDS)
        self._episodes = _Histogram("request_preemptions", "Episodes of any kind", EPISODES)
        self._requests = _Family("requests_total", "Requests by how they ended")
        self._preemptions = _Family("preemptions_total", "Episodes attributed to a request")
        self._tokens = _Family("tokens_total", "Tokens used")
        self._cached = _Family("cached_tokens_total", "Prompt tokens served from the cache")
        self._recomputed = _Family("recomputed_tokens_total", "Tokens computed again")
        self._waited = _Family("wait_seconds_total", "Queue time, by what held the request")
        self._open_ended = _Family("open_ended_requests_total", "Admitted without max_tokens")
        self._failovers = _Family("failovers_total", "Engine calls that failed and were made again")
        self._families: list[_Family] = list(vars(self).values())

    def observe(self, record: Record) -> None:
        labels = f'{_tenant(record.tenant)}model={_quoted(record.model)},lane="{record.lane or ""}"'
        self._requests.add(f'{labels},outcome="{record.outcome}"', 1)
        if record.queue_s is None:
            return
        self._observe_times(labels, record, record.queue_s)
        self._episodes.add(labels, sum(record.preemptions.values()))
        for kind, count in record.preemptions.items():
            self._preemptions.add(f'{labels},kind="{kind}"', count)
        self._tokens.add(f'{labels},type="prompt"', record.prompt_tokens or 0)
        self._tokens.add(f'{labels},type="completion"', record.completion_tokens)
        self._cached.add(labels, record.cached_tokens or 0)
        self._recomputed.add(labels, record.recomputed_tokens)
        self._open_ended.add(labels, int(record.max_tokens is None and record.reserved_blocks > 0))
        self._failovers.add(labels, record.failovers)

    def _observe_times(self, labels: str, record: Record, queue_s: float) -> None:
        self._queue.add(labels, queue_s)
        self._duration.add(labels, record.total_s)
        if record.waited_for:
            self._waited.add(f'{labels},cause="{record.waited_for}"', queue_s)
        if record.ttft_s is not None:
            self._ttft.add(labels, record.ttft_s)
            steps = record.completion_tokens / record.sequences - 1
            if steps >= 1:
                self._token.add(labels, (record.total_s - record.ttft_s) / steps)

    def forget(self, tenant: str) -> None:
        prefix = _tenant(tenant)
        for family in self._families:
            for labels in [each for each in family.series if each.startswith(prefix)]:
                del family.series[labels]

    def page(self) -> Iterator[bytes]:
        """In pieces, each quick to make."""
        return (piece.encode() for family in self._families for piece in family.pieces())


def _tenant(name: str | None) -> str:
    return f"tenant={_quoted(name)},"


def _quoted(value: str | None) -> str:
    """Without control characters, which names cannot have, JSON's quoting is Prometheus's."""
    return orjson.dumps(value or "").decode()
