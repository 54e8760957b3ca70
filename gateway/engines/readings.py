"""What an engine's `/metrics` says."""

import re
from dataclasses import dataclass, field

from prometheus_client.parser import text_string_to_metric_families

from gateway.apis.wire import EngineRefusalError
from gateway.engines.client import UNREACHABLE, EngineClient

_NAMES = {
    "vllm:num_requests_running": "running",
    "vllm:num_requests_waiting": "waiting",
    "vllm:kv_cache_usage_perc": "kv_usage",
    "vllm:num_preemptions_total": "preemptions",
    "vllm:prompt_tokens_total": "prompt_tokens",
    "vllm:generation_tokens_total": "generated_tokens",
    "vllm:prefix_cache_queries_total": "prefix_queries",
    "vllm:prefix_cache_hits_total": "prefix_hits",
    "vllm:external_prefix_cache_hits_total": "host_hits",
    "sendnn:decode_batch": "decoding",
    "sendnn:paused": "paused",
    "sendnn:pause_events_total": "pauses",
    "process_start_time_seconds": "started_at",
}
_CACHE_CONFIG = "vllm:cache_config_info"
# The page is mostly histograms. Picking these lines out first makes a reading 30 times cheaper.
_WANTED = re.compile(f"\n((?:{'|'.join([*_NAMES, _CACHE_CONFIG])})[ {{].*)".encode())


@dataclass(slots=True)
class Readings:
    running: float = 0
    waiting: float = 0
    kv_usage: float = 0
    preemptions: float = 0
    prompt_tokens: float = 0
    generated_tokens: float = 0
    prefix_queries: float = 0
    prefix_hits: float = 0
    host_hits: float = 0
    decoding: float = 0
    paused: float = 0
    pauses: float = 0
    started_at: float = 0
    can_pause: bool = False
    cache_config: dict[str, str] = field(default_factory=dict)

    @property
    def tokens(self) -> float:
        return self.prompt_tokens + self.generated_tokens

    @property
    def interruptions(self) -> float:
        return self.pauses + self.preemptions

    def cache_number(self, label: str) -> float | None:
        """A label of the cache's settings, any of which may read "None"."""
        try:
            return float(self.cache_config.get(label, ""))
        except ValueError:
            return None


async def read_metrics(client: EngineClient) -> Readings | None:
    try:
        return parse_readings(await client.get("/metrics"))
    except (*UNREACHABLE, EngineRefusalError, ValueError):
        return None


def parse_readings(page: bytes) -> Readings:
    readings = Readings()
    text = b"\n".join(_WANTED.findall(b"\n" + page)).decode()
    for family in text_string_to_metric_families(text):
        for sample in family.samples:
            if name := _NAMES.get(sample.name):
                setattr(readings, name, getattr(readings, name) + sample.value)
                readings.can_pause |= name == "paused"
            else:
                readings.cache_config = sample.labels
    return readings
