"""A real HAProxy, with the OpenShift router's default timeouts and the Route's own."""

import asyncio
import json
import socket
from contextlib import contextmanager

from tests.deploy.programs import DEPLOY, documents, find, running
from tests.harness import say, simulated, spec, until

# Clusters can turn compression on, and a compressor holds tokens back.
SETTINGS = """
global
  maxconn 100
  tune.bufsize 32768
defaults
  mode http
  timeout connect 5s
  timeout client 30s
  timeout client-fin 1s
  timeout server 30s
  timeout server-fin 1s
  timeout http-request 10s
  compression algo gzip
  compression type text/event-stream
listen route
  bind fd@{route}
  timeout server {timeout}
  server gateway {gateway}
listen unannotated
  bind fd@{unannotated}
  server gateway {gateway}
"""


@contextmanager
def router(site, folder):
    """Clients of the shipped Route, and of one without its annotation."""
    objects = documents((DEPLOY / "openshift/base/network.yaml").read_text())
    (route,) = [each for each in objects if each["kind"] == "Route"]
    timeout = route["metadata"]["annotations"]["haproxy.router.openshift.io/timeout"]
    loopback, path = ("127.0.0.1", 0), folder / "haproxy.cfg"
    with socket.create_server(loopback) as first, socket.create_server(loopback) as second:
        ends = {"route": first.fileno(), "unannotated": second.fileno()}
        gateway = site.url.removeprefix("http://")
        path.write_text(SETTINGS.format(timeout=timeout, gateway=gateway, **ends))
        with running(find("haproxy"), "-db", "-f", path, pass_fds=list(ends.values())):
            urls = [f"http://127.0.0.1:{each.getsockname()[1]}" for each in (first, second)]
            yield [site.client(url, "key-acme") for url in urls]


async def test_each_token_arrives_before_the_engine_makes_more(tmp_path):
    body = {"model": "m", "prompt": "hello", "max_tokens": 900, "ignore_eos": True}
    body |= {"stream": True, "return_token_ids": True}
    received = []

    async def read(reply):
        async for line in reply.aiter_lines():
            if line.startswith("data: {"):
                received.extend(json.loads(line[6:])["choices"][0]["token_ids"])

    async with simulated(spec(step_s=0.05)) as site:
        with router(site, tmp_path) as (route, _):
            async with route.stream("POST", "/v1/completions", json=body) as reply:
                reading = asyncio.create_task(read(reply))
                await until(lambda: received)
                (truth,) = site.sim.truth(site.sim.requests[-1].headers["x-request-id"])
                for _ in range(20):
                    site.sim.faults.hang, made = False, truth.output_tokens
                    await until(lambda made=made: truth.output_tokens > made)
                    site.sim.faults.hang = True  # so a token held back would never come
                    await until(lambda: len(received) == truth.output_tokens)
                reading.cancel()
            site.sim.faults.hang = False
    assert "gzip" in reply.request.headers["accept-encoding"]
    assert "content-encoding" not in reply.headers
    assert 20 < len(received) < body["max_tokens"]


async def test_a_slow_answer_outlives_the_routers_default_timeout(tmp_path):
    body = {"model": "m", "messages": say("hello"), "max_tokens": 8}

    async def send(client, **fields):
        before = len(site.gateway.pipeline.active)
        sent = asyncio.create_task(client.post("/v1/chat/completions", json=body | fields))
        await until(lambda: len(site.gateway.pipeline.active) > before)
        return sent

    lanes = {"interactive": {"max_wait_s": 600}}
    async with simulated(engine={"hang_timeout_s": 600}, lanes=lanes) as site:
        with router(site, tmp_path) as (route, unannotated):
            site.sim.faults.hang = True
            stream, plain = await send(unannotated, stream=True), await send(route)
            assert (await (await send(unannotated))).status_code == 504
            site.sim.faults.hang = False
            assert (await plain).json()["usage"]["completion_tokens"] == 8
            assert (await stream).text.endswith("data: [DONE]\n\n")  # kept by its heartbeats
