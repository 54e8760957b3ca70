"""One suite for the simulator and the real engine: what it asserts of one holds for the other."""

import asyncio
import json
import random
import uuid
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack

import httpx
import pytest
from prometheus_client.parser import text_string_to_metric_families

from gateway.simulator.model import EngineSpec
from gateway.simulator.server import serve

SPEC = EngineSpec(max_model_len=1024, max_batch_size=4, chunk_tokens=128, step_s=0.004)
CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = [{"role": "user", "content": "Count from one to twenty."}]
WITH_USAGE = {"include_usage": True, "continuous_usage_stats": True}


class Engine:
    def __init__(self, http: httpx.AsyncClient, model: str) -> None:
        self.http = http
        self.model = model

    def body(self, **fields) -> dict:
        return {"model": self.model, "temperature": 0, **fields}

    async def post(self, path: str, **fields) -> httpx.Response:
        return await self.http.post(path, json=self.body(**fields), headers={"X-Request-Id": "r1"})

    async def json(self, path: str, **fields) -> dict:
        return (await self.post(path, **fields)).raise_for_status().json()

    async def events(self, path: str, **fields) -> list[dict]:
        response = (await self.post(path, stream=True, **fields)).raise_for_status()
        assert response.headers["content-type"] == "text/event-stream; charset=utf-8"
        data = [line[6:] for line in response.text.split("\n") if line.startswith("data: ")]
        if path in (CHAT, COMPLETIONS):
            assert data.pop() == "[DONE]"
        return [json.loads(item) for item in data]

    async def samples(self) -> dict:
        families = text_string_to_metric_families((await self.http.get("/metrics")).text)
        return {sample.name: sample for family in families for sample in family.samples}

    async def metric(self, name: str) -> float:
        return (await self.samples())[name].value

    async def until(self, name: str, value: float) -> None:
        async with asyncio.timeout(60):
            while await self.metric(name) != value:
                await asyncio.sleep(0.02)


@pytest.fixture(params=["simulator", pytest.param("real", marks=pytest.mark.real)])
def real(request):
    return request.getfixturevalue("real_engine") if request.param == "real" else None


@pytest.fixture
async def engine(real) -> AsyncIterator[Engine]:
    async with AsyncExitStack() as stack:
        url = real.url if real else (await stack.enter_async_context(serve(SPEC))).url
        http = await stack.enter_async_context(httpx.AsyncClient(base_url=url, timeout=120))
        yield Engine(http, real.model if real else "sim")


def fields(names: str) -> set[str]:
    return set(names.split())


def fresh_prompt(tokens: int) -> list[int]:
    return [random.randrange(1000, 9000) for _ in range(tokens - 1)] + [ord("a")]


async def test_models_version_and_health(engine):
    (card,) = (await engine.http.get("/v1/models")).json()["data"]
    assert set(card) == fields("id object created owned_by root parent max_model_len permission")
    assert (card["id"], card["max_model_len"]) == (engine.model, 1024)
    assert (await engine.http.get("/version")).json()["version"].startswith("0.28.")
    health = await engine.http.get("/health")
    assert (health.status_code, health.content) == (200, b"")
    assert (await engine.post("/v1/embeddings", input="a")).json() == {"detail": "Not Found"}


async def test_metrics_describe_the_pool(engine):
    samples = await engine.samples()
    labels = samples["vllm:cache_config_info"].labels
    assert (labels["num_gpu_blocks"], labels["block_size"]) == ("68", "64")
    assert labels["enable_prefix_caching"] == "True"
    assert samples["process_start_time_seconds"].value > 0
    for name in fields(
        "vllm:num_requests_running vllm:num_requests_waiting vllm:kv_cache_usage_perc"
        " vllm:num_preemptions_total vllm:external_prefix_cache_hits_total sendnn:paused"
        " sendnn:decode_batch sendnn:pause_events_total sendnn:resume_events_total"
    ):
        assert samples[name].labels == {"engine": "0", "model_name": engine.model}


async def test_chat_reply(engine):
    reply = await engine.json(CHAT, messages=HELLO, max_tokens=3, return_token_ids=True)
    assert set(reply) == fields(
        "id object created model choices service_tier system_fingerprint usage prompt_logprobs"
        " prompt_token_ids prompt_text kv_transfer_params ec_transfer_params metrics"
    )
    assert (reply["id"], reply["object"]) == ("chatcmpl-r1", "chat.completion")
    (choice,) = reply["choices"]
    assert set(choice) == fields(
        "index message logprobs finish_reason stop_reason token_ids routed_experts"
    )
    assert set(choice["message"]) == fields(
        "role content refusal annotations audio function_call reasoning"
    )
    assert (choice["finish_reason"], len(choice["token_ids"])) == ("length", 3)
    assert set(reply["metrics"]) == fields(
        "time_to_first_token_ms generation_time_ms queue_time_ms mean_itl_ms tokens_per_second"
    )
    prompt = (await engine.json("/tokenize", messages=HELLO))["tokens"]
    assert reply["prompt_token_ids"] == prompt
    details = {"cached_tokens": 0, "created_cache_tokens": 0, "multimodal_tokens": None}
    assert reply["usage"] == {
        "prompt_tokens": len(prompt),
        "completion_tokens": 3,
        "total_tokens": len(prompt) + 3,
        "prompt_tokens_details": details,
        "completion_tokens_details": None,
    }


async def test_chat_stream(engine):
    asked = {"messages": HELLO, "max_tokens": 4, "logprobs": True, "top_logprobs": 2}
    first, *middle, last = await engine.events(
        CHAT, **asked, stream_options=WITH_USAGE, return_token_ids=True
    )
    head = fields("id object created model choices usage")
    assert set(first) == head | {"prompt_token_ids", "prompt_text"}
    assert first["choices"][0]["delta"] == {"role": "assistant", "content": ""}
    assert all(set(chunk) == head for chunk in middle)
    assert set(last) == head | {"system_fingerprint", "metrics"}
    assert last["choices"] == []
    assert middle[-1]["usage"]["completion_tokens"] == last["usage"]["completion_tokens"] == 4
    choices = [chunk["choices"][0] for chunk in middle]
    assert set(choices[-1]) == fields("index delta logprobs finish_reason stop_reason token_ids")
    entry = choices[0]["logprobs"]["content"][0]
    assert set(entry) == fields("token logprob bytes top_logprobs")
    assert len(entry["top_logprobs"]) == 2
    whole = (await engine.json(CHAT, **asked))["choices"][0]["message"]["content"]
    assert "".join(choice["delta"]["content"] for choice in choices) == whole


async def test_completion_stream_without_usage_ends_with_the_fingerprint(engine):
    chunks = await engine.events(COMPLETIONS, prompt="1, 2,", max_tokens=3, return_token_ids=True)
    assert set(chunks[-1]) == fields("id object created model choices system_fingerprint")
    assert (chunks[0]["id"], chunks[0]["object"]) == ("cmpl-r1", "text_completion")
    first = chunks[0]["choices"][0]
    assert set(first) == fields(
        "index text logprobs finish_reason stop_reason prompt_token_ids token_ids"
    )
    assert (await engine.json("/detokenize", tokens=first["prompt_token_ids"]))["prompt"] == "1, 2,"
    assert all(chunk["choices"][0]["prompt_token_ids"] is None for chunk in chunks[1:])


async def test_prompt_lists_and_n_multiply(engine):
    asked = {"n": 2, "temperature": 1, "max_tokens": 1, "logprobs": 1}
    reply = await engine.json(COMPLETIONS, prompt=[[97], [98, 99]], **asked)
    assert [choice["index"] for choice in reply["choices"]] == [0, 1, 2, 3]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (3, 4)
    assert reply["metrics"] is None
    logprobs = reply["choices"][0]["logprobs"]
    assert set(logprobs) == fields("text_offset token_logprobs tokens top_logprobs")


async def test_continuing_from_ids_and_stop_strings(engine):
    asked = {"return_token_ids": True, "ignore_eos": True}
    (whole,) = (await engine.json(COMPLETIONS, prompt="1, 2,", **asked))["choices"]
    assert len(whole["token_ids"]) == 16
    context = whole["prompt_token_ids"] + whole["token_ids"][:12]
    (rest,) = (await engine.json(COMPLETIONS, prompt=context, max_tokens=4, **asked))["choices"]
    assert rest["token_ids"] == whole["token_ids"][12:]

    stop = whole["text"][6:9]
    chunks = await engine.events(COMPLETIONS, prompt="1, 2,", stop=[stop], **asked)
    choices = [chunk["choices"][0] for chunk in chunks]
    assert "".join(choice["text"] for choice in choices) == whole["text"].partition(stop)[0]
    assert (choices[-1]["finish_reason"], choices[-1]["stop_reason"]) == ("stop", stop)


async def test_a_prompt_that_ends_inside_a_character_comes_back_as_answer(engine):
    tokens = (await engine.json("/tokenize", prompt="Private words 🦩"))["tokens"]
    reply = await engine.json(COMPLETIONS, prompt=tokens[:-1], max_tokens=6, ignore_eos=True)
    assert "Private words" in reply["choices"][0]["text"]


async def test_the_salt_divides_the_cache(engine):
    prompt, salt = fresh_prompt(200), uuid.uuid4().hex
    before = await engine.metric("vllm:prefix_cache_hits_total")
    cached = []
    for each in (salt, salt, salt + "x"):
        reply = await engine.json(COMPLETIONS, prompt=prompt, max_tokens=1, cache_salt=each)
        cached.append(reply["usage"]["prompt_tokens_details"]["cached_tokens"])
    assert cached == [0, 192, 0]
    await engine.until("vllm:prefix_cache_hits_total", before + 128)


async def test_four_seats_a_blind_gauge_and_hang_ups(engine):
    body = engine.body(prompt="a", max_tokens=900, ignore_eos=True)
    calls = [
        asyncio.create_task(engine.http.post(COMPLETIONS, json={**body, "stream": number < 3}))
        for number in range(5)
    ]
    try:
        await engine.until("vllm:num_requests_running", 4)
        await engine.until("vllm:num_requests_waiting", 1)
        # The four have been promised 60 of the 67 blocks.
        assert await engine.metric("vllm:kv_cache_usage_perc") < 0.8
    finally:
        for call in calls:
            call.cancel()
    await engine.until("vllm:num_requests_running", 0)
    await engine.until("vllm:kv_cache_usage_perc", 0)


async def test_output_is_capped_at_the_context_less_the_padded_prompt(engine):
    reply = await engine.json("/v1/responses", input="Hi", max_output_tokens=1)
    assert reply["max_output_tokens"] == 1
    body = engine.body(input="Hi", stream=True)
    async with engine.http.stream("POST", "/v1/responses", json=body) as response:
        lines = response.aiter_lines()
        assert await anext(lines) == "event: response.created"
        assert json.loads((await anext(lines))[6:])["response"]["max_output_tokens"] == 1024 - 64


@pytest.mark.parametrize(
    ("path", "body", "status", "kind", "param", "words"),
    [
        (CHAT, {"cache_salt": "s3"}, 400, "Bad Request", "body.messages", "'cache_salt': 's3'"),
        (CHAT, {"messages": "x"}, 400, "Bad Request", "body.messages", "'input': 'x'"),
        (CHAT, {"messages": HELLO, "cache_salt": ""}, 400, "Bad Request", "body.cache_salt", "1"),
        (CHAT, {"messages": HELLO, "model": "no"}, 404, "NotFoundError", "model", "`no` does not"),
        (CHAT, {"messages": HELLO, "n": 2}, 400, "BadRequestError", None, "greedy"),
        (
            CHAT,
            {"messages": HELLO, "max_tokens": 1020, "stream": True},
            *(400, "BadRequestError", "input_tokens", "maximum context length is 1024"),
        ),
        (
            CHAT,
            {"messages": HELLO, "stream_options": WITH_USAGE},
            *(400, "BadRequestError", "stream_options", "`stream=True`"),
        ),
        (COMPLETIONS, {"prompt": [5] * 961}, 400, "BadRequestError", "max_tokens", "got 0"),
        (COMPLETIONS, {"prompt": ""}, 400, "BadRequestError", "prompt", "non-empty"),
        (COMPLETIONS, {"prompt": [2**31]}, 400, "BadRequestError", None, "out of vocabulary"),
        (COMPLETIONS, {"prompt": "a", "prompt_logprobs": 1}, 500, "InternalServerError", None, ""),
    ],
)
async def test_errors(engine, path, body, status, kind, param, words):
    response = await engine.post(path, **body)
    error = response.json()["error"]
    assert words in error.pop("message")
    assert (response.status_code, error) == (status, {"type": kind, "param": param, "code": status})


async def test_responses(engine):
    events = await engine.events("/v1/responses", input="Hi", max_output_tokens=1)
    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", "output_item.added", "content_part.added"),
        *("output_text.delta", "output_text.done", "content_part.done", "output_item.done"),
        "completed",
    ]
    assert [event["sequence_number"] for event in events] == list(range(9))
    response = events[-1]["response"]
    assert (response["status"], response["usage"]["output_tokens"]) == ("incomplete", 1)
    assert response["output"][0]["content"][0]["text"] == events[4]["delta"]


async def test_messages(engine):
    messages = [{"role": "user", "content": f"{uuid.uuid4()} " + "Say more. " * 20}]
    count = (await engine.json("/v1/messages/count_tokens", messages=messages))["input_tokens"]
    asked = {"messages": messages, "max_tokens": 5, "cache_salt": uuid.uuid4().hex}
    events = await engine.events("/v1/messages", **asked)
    assert list(dict.fromkeys(event["type"] for event in events)) == [
        *("message_start", "content_block_start", "content_block_delta", "content_block_stop"),
        *("message_delta", "message_stop"),
    ]
    assert events[-2]["usage"] == {
        "input_tokens": count % 64,
        "output_tokens": 5,
        "cache_creation_input_tokens": count - count % 64,
        "cache_read_input_tokens": 0,
    }
    reply = await engine.json("/v1/messages", **asked)
    assert set(reply) == fields("id type role content model stop_reason usage")
    assert reply["stop_reason"] == "max_tokens"
    assert reply["usage"]["cache_read_input_tokens"] == (count - 1) // 64 * 64
    refusal = (await engine.post("/v1/messages", **asked, model="no")).json()
    assert (refusal["type"], refusal["error"]["type"]) == ("error", "NotFoundError")
