"""Limits on what one connection can cost."""

import asyncio
import json
import socket
from contextlib import asynccontextmanager

import pytest

from tests.harness import say, simulated, spec, until

HEAD = b"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nauthorization: Bearer key-acme\r\n"


@asynccontextmanager
async def connect(site):
    reader, writer = await asyncio.open_connection("127.0.0.1", site.gateway.public_port.number)
    try:
        yield reader, writer
    finally:
        writer.transport.abort()


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"", 408),
        (HEAD, 408),
        (HEAD + b"content-length: 99\r\n\r\n{", 408),
        (HEAD + b"content-length: 9999999\r\n\r\n", 413),
        (HEAD + b"transfer-encoding: chunked\r\n\r\n200000\r\n" + b" " * 0x200000, 413),
        (HEAD + b"x: " + b"a" * 70_000 + b"\r\n\r\n", 431),
        (HEAD + b"x: " + b"a" * 70_000, 431),
        (HEAD + b"content-length: 1\r\n\r\n{", 400),
        (b"not http\r\n\r\n", 400),
    ],
    ids=lambda each: each if isinstance(each, int) else len(each),
)
async def test_slow_and_oversized_requests_are_refused(sent, status):
    limits = {"header_timeout_s": 0.5, "body_timeout_s": 0.5, "max_body_mib": 1}
    async with simulated(server=limits) as site, connect(site) as (reader, writer):
        writer.write(sent)
        assert (await reader.readline()).split()[1] == b"%d" % status
        assert (await site.chat(name="globex")).status_code == 200


async def test_an_idle_connection_outlives_the_header_timeout_and_common_clients_limits():
    async with (
        simulated(server={"header_timeout_s": 0.2}) as site,
        connect(site) as (reader, writer),
    ):
        for _ in range(2):
            writer.write(b"HEAD /nowhere HTTP/1.1\r\nhost: a\r\n\r\n")
            assert b" 404 " in await reader.readuntil(b"\r\n\r\n")
            await asyncio.sleep(0.5)
        assert site.gateway.public_port.config.timeout_keep_alive > 90  # Go's, the longest


async def test_connections_past_the_limit_are_refused_and_probes_still_answer():
    async with simulated(server={"max_connections": 1}) as site:
        async with connect(site), connect(site) as (reader, _):
            assert b" 503 " in await reader.readline()
            assert (await site.admin.get("/healthz")).status_code == 200
        await until(lambda: not site.gateway.public_port.server_state.connections)
        assert (await site.chat()).status_code == 200


async def test_queued_bytes_are_bounded_for_each_tenant():
    async with simulated(server={"max_queued_mib": 1}) as site, connect(site) as (_, writer):
        writer.write(HEAD + b"content-length: 900000\r\n\r\n" + b" " * 450_000)
        await until(lambda: site.gateway.pipeline._backlog.bytes._total == 450_000)
        assert (await site.chat(padding=" " * 200_000)).status_code == 503
        assert (await site.chat(padding=" " * 200_000, name="globex")).status_code == 200


@pytest.mark.parametrize("padding", [0, 100_000, 3_000_000])
async def test_a_hang_up_is_seen_after_a_body_of_any_size(padding):
    async with simulated(spec(step_s=0.2)) as site:
        body = {"model": "m", "messages": say("hi"), "ignore_eos": True, "x": " " * padding}
        async with connect(site) as (_, writer):
            text = json.dumps(body)
            writer.write(HEAD + f"content-length: {len(text)}\r\n\r\n{text}".encode())
            await until(lambda: site.sim.model.gauges.decoding)
        await until(lambda: site.sim.model.totals.finished["abort"])


async def test_a_client_that_stops_reading_is_dropped():
    roomy = spec(max_model_len=131072, max_batch_size=1, step_s=0)
    async with simulated(roomy, server={"write_timeout_s": 0.2}) as site:
        body = json.dumps({"model": "m", "messages": say("hi"), "stream": True, "ignore_eos": True})
        with socket.socket() as deaf:
            deaf.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            deaf.connect(("127.0.0.1", site.gateway.public_port.number))
            deaf.sendall(HEAD + f"content-length: {len(body)}\r\n\r\n{body}".encode())
            await until(site.records)
            await until(lambda: not site.gateway.public_port.server_state.connections)
        assert site.records()[0]["outcome"] == "client_gone"
