"""A reply through the gateway equals the engine's own, on the simulator and on the real engine."""

from contextlib import AsyncExitStack

import httpx
import pytest

from gateway.simulator.faults import Faults
from tests.harness import attached, events, say, simulated, streamed_text

TOOLS = [
    {
        "type": "function",
        "function": {
            "name": "weather",
            "parameters": {
                "type": "object",
                "properties": {"city": {"enum": ["Cluj", "Iasi"]}},
                "required": ["city"],
                "additionalProperties": False,
            },
        },
    }
]
FORCED = {"type": "function", "function": {"name": "weather"}}
CHAT, TEXT = "/v1/chat/completions", "/v1/completions"
ASK = {"messages": say("Name a river.")}
CASES = {
    "chat": (CHAT, ASK),
    "chat with a stop": (CHAT, ASK | {"stop": [" the", "e"]}),
    "chat with logprobs": (CHAT, ASK | {"logprobs": True, "top_logprobs": 2}),
    "chat with token ids": (CHAT, ASK | {"return_token_ids": True}),
    "tool call": (CHAT, ASK | {"tools": TOOLS, "tool_choice": FORCED, "max_tokens": 16}),
    "text": (TEXT, {"prompt": "Rivers:"}),
    "text from ids": (TEXT, {"prompt": [6004, 288]}),
    "text with echo": (TEXT, {"prompt": "Rivers:", "echo": True}),
    "text with logprobs": (TEXT, {"prompt": "Rivers:", "logprobs": 0}),
}
MODES = {
    "whole": {},
    "stream": {"stream": True},
    "stream with usage": {"stream": True, "stream_options": {"include_usage": True}},
}


@pytest.fixture(params=["simulator", pytest.param("real", marks=pytest.mark.real)])
def engine(request):
    return request.getfixturevalue("real_engine") if request.param == "real" else None


def comparable(value):
    """Without what differs between any two calls: ids, times, and the last digits of floats."""
    if isinstance(value, dict):
        varies = ("id", "created", "model", "metrics")
        return {key: comparable(each) for key, each in value.items() if key not in varies}
    if isinstance(value, list):
        return [comparable(each) for each in value]
    return round(value, 1) if isinstance(value, float) else value


async def test_replies_equal_the_engines_own(engine):
    async with AsyncExitStack() as stack:
        site = await stack.enter_async_context(attached([engine.entry]) if engine else simulated())
        direct = site.client(engine.url if engine else site.sim.url)
        for name, (path, fields) in CASES.items():
            for mode, streaming in MODES.items():
                body = {"max_tokens": 4, "temperature": 0} | fields | streaming
                own_body = body | {"model": engine.model if engine else "sim"}
                own = await direct.post(path, json=own_body | {"cache_salt": f"{name} {mode}"})
                ours = await site.http.post(path, json=body | {"model": "m", "cache_salt": mode})
                parse = (lambda reply: events(reply.text)) if streaming else httpx.Response.json
                assert (own.status_code, ours.status_code) == (200, 200), (name, mode, ours.text)
                assert comparable(parse(ours)) == comparable(parse(own)), (name, mode)
                assert "SmolLM" not in ours.text and "_ms" not in ours.text


async def test_several_choices_and_prompts_keep_their_indexes():
    async with simulated() as site:
        client = site.openai()
        chat = await client.chat.completions.create(
            model="m", messages=say("hi"), n=3, max_tokens=5
        )
        assert [choice.index for choice in chat.choices] == [0, 1, 2]
        assert chat.usage.completion_tokens == 15

        prompts = [f"prompt {n}" for n in range(11)]  # more than the engine has seats
        ours = await client.completions.create(model="m", prompt=prompts, max_tokens=5)
        assert site.sim.model.totals.peak_running <= 4
        body = {"model": "sim", "prompt": prompts, "max_tokens": 5}
        own = (await site.client(site.sim.url).post(TEXT, json=body)).json()
        assert [(c.index, c.text) for c in ours.choices] == [
            (c["index"], c["text"]) for c in own["choices"]
        ]
        assert ours.usage.total_tokens == own["usage"]["total_tokens"]


async def test_a_stream_split_at_every_byte_reads_the_same():
    fields = {"stream": True, "max_tokens": 40, "stream_options": {"include_usage": True}}
    async with simulated() as site:
        whole = await site.chat(**fields)
    async with simulated(faults=Faults(split_writes=True)) as site:
        split = await site.chat(**fields)
    assert not streamed_text(whole.text).isascii()
    assert comparable(events(split.text)) == comparable(events(whole.text))


async def test_the_reply_names_the_tier_that_was_used():
    async with simulated() as site:
        assert (await site.chat(service_tier="flex")).json()["service_tier"] == "flex"
        assert (await site.chat(service_tier="fast")).json()["service_tier"] == "default"
        refused = await site.chat(service_tier="gold")
        assert (refused.status_code, refused.json()["error"]["param"]) == (400, "service_tier")
        assert all("service_tier" not in each.body for each in site.sim.requests)
