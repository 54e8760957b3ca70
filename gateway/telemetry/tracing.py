"""OpenTelemetry spans, made from a finished record, so that they can hold nothing it does not."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace import SpanKind, StatusCode, Tracer, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from yarl import URL

from gateway.errors import Outcome
from gateway.telemetry.record import Record

EXPORT_TIMEOUT_S = 3  # a dead collector delays a shutdown by about this long
_OPERATIONS = {
    "/v1/chat/completions": "chat",
    "/v1/responses": "chat",
    "/v1/messages": "chat",
    "/v1/completions": "text_completion",
    "/v1/embeddings": "embeddings",
}
_PROPAGATOR = TraceContextTextMapPropagator()

Value = str | int | float


@contextmanager
def open_tracing(endpoint: str) -> Iterator[Callable[[Record], None]]:
    """Export over OTLP/HTTP from a thread, which drops spans when the collector falls behind."""
    url = URL(endpoint)
    url = url.with_path("/v1/traces") if url.path == "/" else url
    resource = Resource.create({SERVICE_NAME: "spyre-gateway"})
    provider = TracerProvider(resource=resource.merge(OTELResourceDetector().detect()))
    exporter = OTLPSpanExporter(str(url), timeout=EXPORT_TIMEOUT_S)
    provider.add_span_processor(BatchSpanProcessor(exporter))
    try:
        yield partial(_trace, provider.get_tracer("spyre-gateway"))
    finally:
        provider.shutdown()


def _trace(tracer: Tracer, record: Record) -> None:
    if record.tenant is None:
        return  # a caller without a key may not write into anyone's traces

    def at(offset_s: float) -> int:
        return round(record.time.timestamp() * 1e6) * 1000 + round(offset_s * 1e9)

    operation = _operation(record.route)
    span = tracer.start_span(
        f"{operation} {record.model}" if record.model else operation,
        context=_PROPAGATOR.extract({"traceparent": record.traceparent or ""}),
        kind=SpanKind.SERVER,
        attributes=_known(_conventional(record, operation) | _scheduling(record)),
        start_time=at(0),
    )
    # As for any server span, a refusal that is the caller's fault is not an error.
    if record.status >= 500:
        span.set_status(StatusCode.ERROR)
    for name, start_s, end_s in _phases(record):
        phase = tracer.start_span(name, set_span_in_context(span), start_time=at(start_s))
        phase.end(at(end_s))
    span.end(at(record.total_s))


def _operation(route: str) -> str:
    """The conventions have no name for reranking or tokenizing, which keep their route's."""
    return _OPERATIONS.get(route) or route.rpartition("/")[2]


def _phases(record: Record) -> Iterator[tuple[str, float, float]]:
    """A record has its total queue time, not each wait, so the waits are drawn as one."""
    if record.queue_s is None:
        return
    first_token_s = record.total_s if record.ttft_s is None else record.ttft_s
    admitted_s = min(record.queue_s, first_token_s)
    yield "queue", 0, admitted_s
    if record.engine:
        yield "prefill", admitted_s, first_token_s
    if record.ttft_s is not None and record.completion_tokens:
        yield "decode", first_token_s, record.total_s


def _conventional(record: Record, operation: str) -> dict[str, Value | None]:
    return {
        "gen_ai.operation.name": operation,
        "gen_ai.provider.name": "vllm",
        "gen_ai.request.model": record.model,
        "gen_ai.request.max_tokens": record.max_tokens,
        "gen_ai.response.time_to_first_chunk": record.ttft_s,
        "gen_ai.usage.input_tokens": record.prompt_tokens,
        "gen_ai.usage.cache_read.input_tokens": record.cached_tokens,
        "gen_ai.usage.output_tokens": record.completion_tokens if record.engine else None,
        "http.route": record.route,
        "http.response.status_code": record.status,
        "error.type": None if record.outcome is Outcome.COMPLETED else record.outcome.value,
    }


def _scheduling(record: Record) -> dict[str, Value | None]:
    """`user` is left out: a client writes it, and traces have more readers than the log."""
    return {
        "gateway.request_id": record.request_id,
        "gateway.tenant": record.tenant,
        "gateway.lane": record.lane and record.lane.value,
        "gateway.engine": record.engine,
        "gateway.queue_s": record.queue_s,
        "gateway.waited_for": record.waited_for and record.waited_for.value,
        "gateway.reserved_blocks": record.reserved_blocks,
        "gateway.stalled_s": record.stalled_s,
        "gateway.recomputed_tokens": record.recomputed_tokens,
        "gateway.failovers": record.failovers,
        **{f"gateway.preemptions.{kind}": count for kind, count in record.preemptions.items()},
    }


def _known(attributes: Mapping[str, Value | None]) -> dict[str, Value]:
    return {name: value for name, value in attributes.items() if value is not None}
