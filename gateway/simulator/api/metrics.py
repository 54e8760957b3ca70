"""`/metrics`: the engine's gauges and counters under vLLM's names."""

from collections.abc import Iterator

from aiohttp import web
from prometheus_client import generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from gateway.simulator.api.call import Call
from gateway.simulator.engine import Engine

_CONTENT_TYPE = "text/plain; version=1.0.0; charset=utf-8"
_FINISH_REASONS = ("stop", "length", "abort", "error", "repetition")


class Metrics(Collector):
    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._frozen_page = b""

    async def serve(self, call: Call) -> web.Response:
        faults = self._engine.faults
        if faults.fail_metrics:
            return web.Response(status=500, text="Internal Server Error")
        page = (faults.freeze_metrics and self._frozen_page) or generate_latest(self)
        self._frozen_page = page if faults.freeze_metrics else b""
        return web.Response(body=page, headers={"Content-Type": _CONTENT_TYPE})

    def collect(self) -> Iterator[Metric]:
        yield GaugeMetricFamily("process_start_time_seconds", "", self._engine.started_at)
        yield from self._load()
        yield from self._counters()
        yield self._cache_config()
        if self._engine.spec.generation == "2.6" and self._engine.spec.task == "generate":
            yield from self._pausing()

    def _load(self) -> Iterator[Metric]:
        now, usable = self._engine.gauges, max(1, self._engine.spec.total_blocks - 1)
        yield self._one("vllm:num_requests_running", now.running)
        yield self._one("vllm:num_requests_waiting", now.waiting)
        reasons = {"capacity": now.waiting, "deferred": 0}
        yield self._split("vllm:num_requests_waiting_by_reason", "reason", reasons)
        yield self._one("vllm:kv_cache_usage_perc", now.blocks_used / usable)

    def _counters(self) -> Iterator[Metric]:
        totals = self._engine.model.totals
        yield self._one("vllm:prefix_cache_queries_total", totals.prefix_queries)
        yield self._one("vllm:prefix_cache_hits_total", totals.prefix_hits)
        yield self._one("vllm:external_prefix_cache_queries_total", totals.host_queries)
        yield self._one("vllm:external_prefix_cache_hits_total", totals.host_hits)
        yield self._one("vllm:num_preemptions_total", totals.preemptions)
        yield self._one("vllm:prompt_tokens_total", totals.prompt_tokens)
        yield self._one("vllm:prompt_tokens_cached_total", totals.cached_tokens)
        yield self._one("vllm:generation_tokens_total", totals.output_tokens)
        sources = {
            "local_compute": totals.prompt_tokens - totals.cached_tokens,
            "local_cache_hit": totals.cached_tokens - totals.host_tokens,
            "external_kv_transfer": totals.host_tokens,
        }
        yield self._split("vllm:prompt_tokens_by_source_total", "source", sources)
        # vLLM does not count a request whose caller hung up.
        finished = {reason: totals.finished[reason] for reason in _FINISH_REASONS} | {"abort": 0}
        yield self._split("vllm:request_success_total", "finished_reason", finished)

    def _pausing(self) -> Iterator[Metric]:
        now, totals = self._engine.gauges, self._engine.model.totals
        yield self._one("sendnn:decode_batch", now.decoding)
        yield self._one("sendnn:paused", now.paused)
        yield self._one("sendnn:pause_events_total", totals.pause_events)
        yield self._one("sendnn:resume_events_total", totals.resume_events)

    def _cache_config(self) -> Metric:
        spec = self._engine.spec
        labels = {
            "block_size": spec.max_model_len if spec.generation == "1.10" else spec.block_size,
            "cache_dtype": "auto",
            "enable_prefix_caching": spec.prefix_caching and spec.task == "generate",
            "engine": 0,
            "kv_cache_size_tokens": spec.total_blocks * spec.block_size,
            "num_gpu_blocks": spec.total_blocks,
            "num_gpu_blocks_override": spec.total_blocks if spec.generation else spec.blocks,
        }
        if spec.generation == "1.10":
            del labels["kv_cache_size_tokens"]
        family = GaugeMetricFamily("vllm:cache_config_info", "", labels=list(labels))
        family.add_metric([str(value) for value in labels.values()], 1)
        return family

    def _one(self, name: str, value: float) -> Metric:
        family = _family(name)
        family.add_metric(["0", self._engine.serving.names[0]], value)
        return family

    def _split(self, name: str, label: str, values: dict[str, int]) -> Metric:
        family = _family(name, label)
        for key, value in values.items():
            family.add_metric(["0", self._engine.serving.names[0], key], value)
        return family


def _family(name: str, *labels: str) -> CounterMetricFamily | GaugeMetricFamily:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    return kind(name, "", labels=["engine", "model_name", *labels])
