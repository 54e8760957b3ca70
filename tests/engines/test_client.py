"""The pool of connections to an engine."""

import asyncio
import cProfile
import pstats
import resource
import time

import aiohttp
import pytest

from gateway.engines.client import KEEP_ALIVE_S, Access, EngineClient
from tests.harness import say, simulated, spec, until


async def test_a_connection_is_not_reused_as_vllm_is_about_to_close_it(monkeypatch):
    accepted = []

    async def answer(reader, writer):
        accepted.append(writer)
        while await reader.read(4096):
            writer.write(b"HTTP/1.1 200 OK\r\ncontent-length: 0\r\n\r\n")

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as server:
        client = EngineClient(f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", Access())
        counts, skipped_s = [], 0
        monkeypatch.setattr("aiohttp.connector.monotonic", lambda: time.monotonic() + skipped_s)
        for gap_s in (0, 1, 4.9, 5, 5.1):
            skipped_s += gap_s
            await client.get("/health")
            counts.append(len(accepted))
        await client.close()
        for writer in accepted:
            writer.close()
    assert counts == [1, 1, 2, 3, 4]


@pytest.mark.real
async def test_vllm_keeps_an_idle_connection_longer_than_the_gateway_does(real_engine):
    reader, writer = await asyncio.open_connection("127.0.0.1", real_engine.url.rsplit(":")[-1])
    for gap_s in (0, KEEP_ALIVE_S):
        await asyncio.sleep(gap_s)
        writer.write(b"GET /health HTTP/1.1\r\nhost: a\r\n\r\n")
        assert b" 200 " in await reader.readuntil(b"\r\n\r\n")
    writer.close()


async def calls_per_stream(streams):
    """Function calls in the gateway and its HTTP client, to open this many streams and end them."""
    roomy = spec(platform="stock", max_batch_size=1000, chunk_tokens=65536, step_s=0, chunk_s=0)
    body = {"model": "m", "messages": say("hi"), "max_tokens": 3, "stream": True}
    async with (
        simulated(roomy) as site,
        aiohttp.ClientSession(
            site.url,
            connector=aiohttp.TCPConnector(limit=0),
            headers={"authorization": "Bearer key-acme"},
        ) as session,
    ):

        async def stream():
            async with session.post("/v1/chat/completions", json=body) as reply:
                assert (await reply.read()).endswith(b"[DONE]\n\n")

        site.sim.faults.hang = True
        with cProfile.Profile() as profile:
            calls = asyncio.gather(*(stream() for _ in range(streams)))
            await until(lambda: len(site.sim.requests) == streams)
            site.sim.faults.hang = False
            await calls
    counted = [
        row[1]
        for (path, _, _), row in pstats.Stats(profile).stats.items()
        if ("/gateway/" in path or "/aiohttp/" in path) and "/simulator/" not in path
    ]
    return sum(counted) / streams


async def test_the_work_for_each_stream_does_not_grow_with_their_number():
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(most_files, 1 << 16), most_files))
    few, *many = [await calls_per_stream(streams) for streams in (10, 100, 1000)]
    assert max(many) < 1.5 * few, (few, many)
