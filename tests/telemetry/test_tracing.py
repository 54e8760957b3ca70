"""Spans as a collector receives them over OTLP/HTTP."""

import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes

from tests.harness import attached, free_port, simulated, spec

TRACE, PARENT = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


class Collector(HTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Receiver)
        self.posts = []
        self.settings = {"otlp_endpoint": f"http://127.0.0.1:{self.server_port}"}

    @property
    def spans(self):
        return {
            span.name: span
            for _, body in self.posts
            for resource in ExportTraceServiceRequest.FromString(body).resource_spans
            for scope in resource.scope_spans
            for span in scope.spans
        }


class Receiver(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.posts.append((self.path, self.rfile.read(int(self.headers["content-length"]))))
        self.send_response(200)
        self.end_headers()


@pytest.fixture
def collector():
    with Collector() as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.shutdown()


def attributes(span):
    return {e.key: getattr(e.value, e.value.WhichOneof("value")) for e in span.attributes}


def joining(sampled="01"):
    return {"traceparent": f"00-{TRACE}-{PARENT}-{sampled}"}


async def test_a_request_joins_its_callers_trace(collector):
    async with simulated(telemetry=collector.settings) as site:
        reply = await site.chat(headers=joining())
    spans, usage = collector.spans, reply.json()["usage"]
    root = spans.pop("chat m")
    assert {path for path, _ in collector.posts} == {"/v1/traces"}
    assert (root.trace_id.hex(), root.parent_span_id.hex()) == (TRACE, PARENT)
    assert root.kind == Span.SPAN_KIND_SERVER
    assert {
        "gen_ai.operation.name": "chat",
        "gen_ai.request.model": "m",
        "gen_ai.usage.input_tokens": usage["prompt_tokens"],
        "gen_ai.usage.output_tokens": usage["completion_tokens"],
        "gateway.request_id": reply.headers["x-request-id"],
        "gateway.tenant": "acme",
        "gateway.lane": "interactive",
    }.items() <= attributes(root).items()

    assert list(spans) == ["queue", "prefill", "decode"]
    assert {each.parent_span_id for each in spans.values()} == {root.span_id}
    starts = [each.start_time_unix_nano for each in spans.values()]
    ends = [each.end_time_unix_nano for each in spans.values()]
    assert [*starts, root.end_time_unix_nano] == [root.start_time_unix_nano, *ends]

    conventions = {name for name in vars(gen_ai_attributes).values() if isinstance(name, str)}
    assert {name for name in attributes(root) if name.startswith("gen_ai.")} <= conventions


async def test_nothing_that_a_client_wrote_is_exported(collector):
    async with simulated(telemetry=collector.settings) as site:
        reply = await site.chat("my diagnosis", user="ana@example.com", max_tokens=16)
        salt = site.sim.requests[-1].body["cache_salt"]
        await site.chat(model="a model of my own")
    answer = reply.json()["choices"][0]["message"]["content"]
    exported = b"".join(body for _, body in collector.posts)
    assert attributes(collector.spans["chat"])["error.type"] == "unknown_model"
    for secret in ("my diagnosis", "ana@example.com", "my own", "key-acme", answer, salt):
        assert secret.encode() not in exported


async def test_unsampled_and_keyless_callers_leave_no_span(collector):
    async with simulated(telemetry=collector.settings) as site:
        assert (await site.chat(headers=joining(sampled="00"))).status_code == 200
        assert (await site.chat(name="nobody", headers=joining())).status_code == 401
    assert not collector.posts


async def test_a_malformed_header_starts_a_new_trace(collector):
    async with simulated(spec(task="embed"), telemetry=collector.settings) as site:
        body = {"model": "m", "input": "hello"}
        await site.http.post("/v1/embeddings", json=body, headers={"traceparent": "00-zz"})
    assert collector.spans["embeddings m"].parent_span_id == b""
    assert "decode" not in collector.spans


async def test_the_gateways_own_failure_is_an_error(collector):
    url = f"http://127.0.0.1:{free_port()}"
    engine = {"name": "gone", "model": "m", "url": url, "max_batch_size": 4}
    lanes = {"interactive": {"max_wait_s": 0.1}}
    async with attached([engine], ready=False, lanes=lanes, telemetry=collector.settings) as site:
        assert (await site.chat()).status_code == 503
    assert collector.spans["chat m"].status.code == Status.STATUS_CODE_ERROR


async def test_requests_are_served_without_a_collector():
    async with simulated(telemetry={"otlp_endpoint": f"http://127.0.0.1:{free_port()}"}) as site:
        assert (await site.chat()).status_code == 200
