"""What the record says of a request."""

import asyncio
import json

from gateway.simulator.faults import Faults
from tests.harness import say, simulated, spec, until, words


async def test_the_record_the_headers_and_the_metrics_agree():
    async with simulated() as site:
        reply = await site.chat(words(100), max_tokens=9, user="ana")
        record, usage = site.record(reply), reply.json()["usage"]
        expected = {
            "tenant": "acme",
            "key_name": "main",
            "user": "ana",
            "client_address": "127.0.0.1",
            "route": "/v1/chat/completions",
            "model": "m",
            "engine": "sim0",
            "lane": "interactive",
            "status": 200,
            "outcome": "completed",
            "waited_for": None,
            "prompt_tokens": usage["prompt_tokens"],
            "cached_tokens": 0,
            "completion_tokens": 9,
            "reserved_blocks": -(-(usage["prompt_tokens"] + 9) // 64),
            "preemptions": {"yield": 0, "preempt": 0, "pause": 0},
            "stalled_s": 0,
            "recomputed_tokens": 0,
        }
        assert {key: record[key] for key in expected} == expected
        assert 0 < record["queue_s"] < record["ttft_s"] < record["total_s"]
        assert reply.headers["x-gateway-ttft-ms"] == str(round(record["ttft_s"] * 1000))
        assert reply.headers["x-gateway-queue-ms"] == str(round(record["queue_s"] * 1000))
        assert reply.headers["x-gateway-preemptions"] == "0"
        assert reply.headers["x-gateway-lane"] == "interactive"

        labels = {"tenant": "acme", "model": "m", "lane": "interactive"}
        assert (
            await site.metric("gateway_time_to_first_token_seconds_sum", **labels)
            == record["ttft_s"]
        )
        assert await site.metric("gateway_tokens_total", type="completion", **labels) == 9
        assert await site.metric("gateway_engine_up", engine="sim0") == 1

        path = f"/gateway/requests/{record['request_id']}"
        assert (await site.http.get(path)).json() == record
        assert (await site.client(site.url, "key-globex").get(path)).status_code == 404
        await until(lambda: record in map(json.loads, site.output.getvalue().splitlines()))


async def test_ttft_of_an_unstreamed_call_is_the_engines_or_null():
    async with simulated() as site:
        timed = await site.chat(logprobs=True)
        assert 0 < site.record(timed)["ttft_s"] < site.record(timed)["total_s"]
        body = {"model": "m", "messages": say("hi"), "max_tokens": 4}
        untimed = await site.http.post("/v1/messages", json=body)
        assert site.record(untimed)["ttft_s"] is None
        assert "x-gateway-ttft-ms" not in untimed.headers


async def test_pauses_are_attributed_when_the_engines_counter_agrees():
    tight = spec(max_batch_tkv=1024, step_s=0.03, chunk_s=0.03)
    async with simulated(tight, engine={"max_batch_tkv": 4096}) as site:
        fields = {"max_tokens": 30, "ignore_eos": True}
        replies = await asyncio.gather(*(site.chat(words(380), **fields) for _ in range(3)))
        truths = [site.sim.truth(each.headers["x-request-id"])[0] for each in replies]
        assert any(truth.pauses for truth in truths)
        for reply, truth in zip(replies, truths, strict=True):
            episodes = site.record(reply)["preemptions"]["pause"]
            assert reply.headers["x-gateway-preemptions"] == str(episodes)
            assert episodes >= 1 or not truth.pauses
        assert await site.metric("gateway_engine_preemptions_total", kind="pause") >= 1


async def test_an_uneven_stream_alone_is_no_pause():
    async with simulated(faults=Faults(split_writes=True)) as site:
        replies = await asyncio.gather(*(site.chat(max_tokens=30) for _ in range(4)))
        assert [each.headers["x-gateway-preemptions"] for each in replies] == ["0"] * 4
