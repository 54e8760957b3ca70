"""What only the simulator does: faults, ground truth, and answers beyond a small model."""

import asyncio
import base64
import json
import struct
from contextlib import asynccontextmanager
from dataclasses import replace

import anthropic
import httpx
import openai
import pytest

from gateway.simulator.faults import Faults
from gateway.simulator.model import EngineSpec
from gateway.simulator.server import serve

SPEC = EngineSpec(max_model_len=1024, max_batch_size=4, chunk_tokens=128)
SLOW = replace(SPEC, step_s=0.05)
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Hello"}]
STREAM = {"prompt": "Hello", "max_tokens": 30, "stream": True}
ENDLESS = {**STREAM, "max_tokens": 900, "ignore_eos": True}
SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"enum": [3]}}}
EXAMPLE = {"city": "țară", "days": 3}


@asynccontextmanager
async def running(spec: EngineSpec = SPEC, **faults):
    async with (
        serve(spec, faults=Faults(**faults)) as sim,
        httpx.AsyncClient(base_url=sim.url, headers={"X-Request-Id": "r1"}, timeout=30) as http,
    ):
        yield sim, http


async def until(condition) -> None:
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


async def hang_up(sim, http) -> None:
    async with http.stream("POST", COMPLETIONS, json=ENDLESS) as response:
        await anext(response.aiter_raw())
    await until(lambda: sim.truth("r1")[-1].finish_reason or sim.engine.dead.is_set())


def choices(text: str) -> list[dict]:
    lines = [line[6:] for line in text.split("\n\n") if line.startswith("data: {")]
    return [json.loads(line)["choices"][0] for line in lines]


async def text_of(http, **fields) -> str:
    reply = await http.post(COMPLETIONS, json={"prompt": "Hello", **fields})
    return reply.json()["choices"][0]["text"]


async def test_calls_and_their_truth_are_recorded():
    async with running(SLOW) as (sim, http):
        await hang_up(sim, http)
        await http.post(COMPLETIONS, json={"prompt": "Hi", "max_tokens": 2})
    assert [truth.finish_reason for truth in sim.truth("r1")] == ["abort", "length"]
    path, headers, body = sim.requests[0]
    assert (path, headers["x-request-id"], body) == (COMPLETIONS, "r1", ENDLESS)


async def test_the_key_guards_only_versioned_routes():
    async with serve(SPEC, api_key="k") as sim, httpx.AsyncClient(base_url=sim.url) as http:
        refused = await http.get("/v1/models")
        assert (refused.status_code, refused.json()) == (401, {"error": "Unauthorized"})
        assert (await http.get("/v1/models", headers={"Authorization": "Bearer k"})).is_success
        assert (await http.post("/tokenize", json={"prompt": "a"})).is_success


async def test_leaving_the_block_drops_connections_and_frees_the_port():
    async with httpx.AsyncClient() as http:
        async with serve(SLOW) as sim:
            request = http.build_request("POST", sim.url + COMPLETIONS, json=ENDLESS)
            response = await http.send(request, stream=True)
        with pytest.raises(httpx.TransportError):
            await response.aread()
        async with serve(SPEC, port=sim.port):
            assert (await http.get(sim.url + "/health")).is_success


async def test_only_a_temperature_without_a_seed_varies():
    async with running() as (_, http):
        assert await text_of(http) == await text_of(http, temperature=0)
        assert await text_of(http, temperature=1) != await text_of(http, temperature=1)
        seeded = {"temperature": 1, "seed": 7}
        assert await text_of(http, **seeded) == await text_of(http, **seeded)


async def test_an_answer_ends_by_itself_unless_told_not_to():
    async with running() as (sim, http):
        for fields in ({}, {"min_tokens": 400}, {"ignore_eos": True}):
            await http.post(CHAT, json={"messages": HELLO, **fields})
    natural, longer, endless = sim.truth("r1")
    assert (natural.finish_reason, longer.finish_reason) == ("stop", "stop")
    assert 32 < natural.output_tokens < 400 < longer.output_tokens < endless.output_tokens == 960


async def test_tool_calls_through_the_openai_sdk():
    function = {"name": "forecast", "parameters": SCHEMA}
    async with serve(SPEC) as sim, openai.AsyncOpenAI(base_url=f"{sim.url}/v1", api_key="k") as sdk:
        asked = {"model": "sim", "tools": [{"type": "function", "function": function}]}
        (choice,) = (await sdk.chat.completions.create(messages=HELLO, **asked)).choices
        assert choice.finish_reason == "tool_calls"
        assert json.loads(choice.message.tool_calls[0].function.arguments) == EXAMPLE

        stream = await sdk.chat.completions.create(messages=HELLO, stream=True, **asked)
        calls = [call async for chunk in stream for call in chunk.choices[0].delta.tool_calls or []]
        assert calls[0].function.name == "forecast"
        assert json.loads("".join(call.function.arguments for call in calls)) == EXAMPLE

        result = {"role": "tool", "tool_call_id": calls[0].id, "content": "sunny"}
        reply = await sdk.chat.completions.create(messages=[*HELLO, result], **asked)
        assert reply.choices[0].message.content

        tools = [{"type": "function", **function}]
        async with sdk.responses.stream(model="sim", input="Hello", tools=tools) as events:
            (call,) = (await events.get_final_response()).output
        assert (call.name, json.loads(call.arguments)) == ("forecast", EXAMPLE)


async def test_tool_use_through_the_anthropic_sdk():
    tools = [{"name": "forecast", "input_schema": SCHEMA}]
    asked = {"model": "sim", "messages": HELLO, "max_tokens": 99, "tools": tools}
    async with serve(SPEC) as sim, anthropic.AsyncAnthropic(base_url=sim.url, api_key="k") as sdk:
        async with sdk.messages.stream(**asked) as stream:
            streamed = await stream.get_final_message()
        for message in (streamed, await sdk.messages.create(**asked)):
            assert (message.stop_reason, message.content[0].input) == ("tool_use", EXAMPLE)


async def test_embeddings_in_both_encodings():
    async with running(replace(SPEC, task="embed")) as (_, http):
        floats = (await http.post("/v1/embeddings", json={"input": ["a b", "c"]})).json()
        packed = await http.post("/v1/embeddings", json={"input": "c", "encoding_format": "base64"})
        data = base64.b64decode(packed.json()["data"][0]["embedding"])
        assert list(struct.unpack("<64f", data)) == floats["data"][1]["embedding"]

        long = {"input": "word" * 2000}
        assert (await http.post("/v1/embeddings", json=long)).status_code == 400
        cut = await http.post("/v1/embeddings", json={**long, "truncate_prompt_tokens": 10})
        assert cut.json()["usage"]["prompt_tokens"] == 10
        assert (await http.post(CHAT, json={"messages": HELLO})).status_code == 404


async def test_reranking_and_scoring_agree():
    documents = ["blue sky", "loan rate today", "loan"]
    async with running(replace(SPEC, task="rerank")) as (_, http):
        pairs = {"text_1": "loan rate", "text_2": documents}
        scores = [item["score"] for item in (await http.post("/score", json=pairs)).json()["data"]]
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            body = {"query": "loan rate", "documents": documents, "top_n": 2}
            results = (await http.post(path, json=body)).json()["results"]
            ranked = [(result["index"], result["relevance_score"]) for result in results]
            assert ranked == [(1, scores[1]), (2, scores[2])]


async def test_the_old_plugin_hides_its_leak_and_misreports_its_blocks():
    async with running(replace(SPEC, plugin="1.10")) as (_, http):
        for salt in "ab":
            reply = await http.post(COMPLETIONS, json={"prompt": [7] * 300, "cache_salt": salt})
        page = (await http.get("/metrics")).text
    assert reply.json()["usage"]["prompt_tokens_details"] is None
    assert 'vllm:prefix_cache_hits_total{engine="0",model_name="sim"} 192.0' in page
    assert 'block_size="1024"' in page
    assert "sendnn:" not in page


async def test_ignore_salt():
    async with running(ignore_salt=True) as (sim, http):
        for salt in "ab":
            await text_of(http, prompt=[7] * 300, cache_salt=salt)
    assert [truth.cached_tokens for truth in sim.truth("r1")] == [0, 256]


@pytest.mark.parametrize("leak", [False, True])
async def test_leak_on_abort(leak):
    async with running(SLOW, leak_on_abort=leak) as (sim, http):
        await hang_up(sim, http)
        assert (sim.model.gauges.blocks_reserved > 0) == leak


async def test_die_on_abort_fails_the_other_calls():
    async with running(SLOW, die_on_abort=True) as (sim, http):
        bystander = asyncio.create_task(http.post(COMPLETIONS, json=ENDLESS))
        await until(lambda: sim.truth("r1"))
        await hang_up(sim, http)
        assert (await bystander).text.endswith('"code":500}}\n\ndata: [DONE]\n\n')
        assert (await http.get("/health")).status_code == 503


async def test_die_on_text():
    async with running(die_on_text="poison") as (_, http):
        assert await text_of(http)
        for prompt in ("a poison pill", "Hello"):
            assert (await http.post(COMPLETIONS, json={"prompt": prompt})).status_code == 500


async def test_hang_behind_a_green_health_check():
    async with running(hang=True) as (sim, http):
        call = asyncio.create_task(text_of(http))
        await until(lambda: sim.truth("r1"))
        assert (await http.get("/health")).is_success
        assert sim.truth("r1")[0].output_tokens == 0
        sim.faults.hang = False
        assert await call


async def test_frozen_and_failing_metrics():
    async with running(freeze_metrics=True) as (sim, http):
        before = (await http.get("/metrics")).text
        await text_of(http)
        assert (await http.get("/metrics")).text == before
        sim.faults.freeze_metrics = False
        assert (await http.get("/metrics")).text != before
        sim.faults.fail_metrics = True
        assert (await http.get("/metrics")).status_code == 500


async def test_a_stream_cut_by_reset():
    received = ""
    async with running(reset_after_tokens=3) as (_, http):
        with pytest.raises(httpx.TransportError):
            async with http.stream("POST", COMPLETIONS, json=STREAM) as response:
                async for text in response.aiter_text():
                    received += text
        with pytest.raises(httpx.TransportError):
            await text_of(http)
    assert len(choices(received)) == 3


async def test_a_stream_cut_by_a_clean_close():
    async with running(close_after_tokens=3) as (_, http):
        text = (await http.post(COMPLETIONS, json=STREAM)).text
    assert [choice["finish_reason"] for choice in choices(text)] == [None] * 3
    assert "[DONE]" not in text


async def test_finish_reason_abort():
    async with running(abort_after_tokens=2) as (_, http):
        text = (await http.post(COMPLETIONS, json=STREAM)).text
    assert [choice["finish_reason"] for choice in choices(text)] == [None, "abort"]


async def test_drop_schema():
    format = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    async with running() as (sim, http):
        assert json.loads(await text_of(http, response_format=format)) == EXAMPLE
        sim.faults.drop_schema = True
        assert await text_of(http, response_format=format) == await text_of(http)


async def test_split_writes():
    async with running(split_writes=True) as (_, http):
        async with http.stream("POST", COMPLETIONS, json={**STREAM, "max_tokens": 4}) as response:
            pieces = [piece async for piece in response.aiter_raw()]
        streamed = "".join(choice["text"] for choice in choices(b"".join(pieces).decode()))
        assert streamed == await text_of(http, max_tokens=4)
    assert {len(piece) for piece in pieces} == {1}


async def test_slow_start_refuses_connections():
    async with running(startup_s=600) as (_, http):
        with pytest.raises(httpx.ConnectError):
            await http.get("/health")
