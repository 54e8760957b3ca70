"""What a client sends cannot choose the salt, the priority, or what the engine fetches."""

import base64
import io
import json
import re
import subprocess
import sys
from contextlib import AsyncExitStack

import pytest
from PIL import Image

from gateway.apis import fields, media
from gateway.apis.routes import ROUTES
from gateway.errors import GatewayError
from gateway.simulator.server import serve
from tests.harness import attached, entry, say, simulated, spec, words

BODIES = {
    "/v1/chat/completions": {"model": "m", "messages": say(words(400)), "max_tokens": 2},
    "/v1/completions": {"model": "m", "prompt": words(400)},
    "/v1/responses": {"model": "m", "input": words(400), "max_output_tokens": 2},
    "/v1/messages": {"model": "m", "messages": say(words(400)), "max_tokens": 2},
    "/v1/messages/count_tokens": {"model": "m", "messages": say("hi")},
    "/v1/embeddings": {"model": "e", "input": ["a"] * 9},
    **{
        path: {"model": "e", "query": "a", "documents": ["b"]}
        for path in ("/rerank", "/v1/rerank", "/v2/rerank")
    },
    **{path: {"model": "e", "text_1": "a", "text_2": ["b"]} for path in ("/score", "/v1/score")},
    "/tokenize": {"model": "m", "prompt": "hi"},
    "/detokenize": {"model": "m", "tokens": [104]},
}
HOSTILE_HEADERS = {
    "x-vllm-priority": "-9",
    "x-request-id": "chosen",
    "x-data-parallel-rank": "1",
    "x-session-id": "chosen",
    "traceparent": f"00-{'1' * 32}-{'2' * 16}-01",
    "endpoint-load-metrics-format": "JSON",
}
# Every other request field of vLLM: each was read, and is harmless to pass on.
PASSED = """
add_generation_prompt add_special_tokens allowed_token_ids background bad_words chat_template_kwargs
continue_final_message dimensions documents echo embed_dtype enable_response_messages
encoding_format
endianness frequency_penalty ignore_eos include include_reasoning include_stop_str_in_output input
instruction instructions items length_penalty logit_bias logprob_token_ids logprobs
max_completion_tokens max_output_tokens max_tokens max_tokens_per_doc max_tokens_per_query
max_tool_calls messages metadata min_p min_tokens model n output_config parallel_tool_calls
presence_penalty previous_input_messages previous_response_id prompt prompt_cache_key queries query
reasoning reasoning_effort repetition_detection repetition_penalty response_format
return_assistant_tokens_mask return_prompt_text return_token_ids return_token_offsets
return_token_strs return_tokens_as_token_ids routed_experts_prompt_start seed skip_special_tokens
spaces_between_special_tokens stop stop_sequences stop_token_ids store stream stream_options
structured_outputs suffix system temperature text text_1 text_2 thinking_token_budget tokens
tool_choice tools top_k top_logprobs top_n top_p truncate_prompt_tokens truncation truncation_side
use_activation user data_1 data_2
"""


async def test_no_route_lets_a_client_choose_the_salt_or_the_priority():
    assert BODIES.keys() == ROUTES.keys()
    async with AsyncExitStack() as stack:
        sims = [
            await stack.enter_async_context(serve(each)) for each in (spec(), spec(task="embed"))
        ]
        site = await stack.enter_async_context(attached([entry(sims[0]), entry(sims[1], "e", "e")]))
        victim = site.gateway.tenants.salt(site.caller("globex"), None)
        ours = site.gateway.tenants.salt(site.caller("acme"), victim)
        hostile = {
            "cache_salt": victim,
            "priority": -9,
            "request_id": "chosen",
            "session_id": "chosen",
        }
        for path, body in BODIES.items():
            for lane in ("interactive", "background"):
                for sim in sims:
                    sim.requests.clear()
                twice = json.dumps(hostile)[:-1] + "," + json.dumps(body | hostile)[1:]
                headers = HOSTILE_HEADERS | {"x-gateway-lane": lane}
                reply = await site.http.post(path, content=twice, headers=headers)
                assert reply.status_code == 200, (path, reply.text)
                assert ours not in reply.text
                received = [each for sim in sims for each in sim.requests]
                assert path in [each.path for each in received]
                for call in received:
                    sent = json.dumps([call.body, dict(call.headers)]).lower()
                    assert not re.search(
                        f'{victim}|chosen|priority|key-acme|trace|rank"|endpoint', sent
                    )
                    uses_cache = ROUTES[call.path].task is not None
                    assert call.body.get("cache_salt") == (ours if uses_cache else None)


@pytest.mark.parametrize(
    "hostile",
    [
        {"vllm_xargs": {"kv_transfer_params": "x"}},
        {"kv_transfer_params": {"prompt_token_ids": [1]}},
        {"chat_template": "{{ 1 }}"},
        {"chat_template_kwargs": {"chat_template": "{{ 1 }}"}},
        {"chat_template_kwargs": {"tokenize": False}},
        {"use_beam_search": "yes"},
        {"prompt_logprobs": 0},
        {"echo": True},
        {"n": "5"},
        {"max_tokens": -1},
        {"structured_outputs": {"regex": "a" * 300_000}},
        {"messages": say([{"type": "image_embeds", "image_embeds": "AAAA"}])},
        {"messages": say([{"type": "image_url", "image_url": {"url": "http://127.0.0.1:1/a"}}])},
        {"messages": say([{"audio_url": "file:///tmp/a"}])},
    ],
    ids=lambda each: str(each)[:50],
)
async def test_unsafe_fields_never_reach_the_engine(hostile):
    async with simulated() as site:
        assert (await site.chat(**hostile)).status_code == 400
        assert [each.path for each in site.sim.requests] in ([], ["/tokenize"])


async def test_other_fields_pass_through_in_order():
    async with simulated() as site:
        extra = {"extra_body": {"z": 1, "a": [2]}, "chat_template_kwargs": {"thinking": True}}
        await site.chat(use_beam_search=False, stream_interval=9, **extra)
        body = site.sim.requests[-1].body
        assert json.dumps({key: body[key] for key in extra}) == json.dumps(extra)
        assert "stream_interval" not in body


def test_an_images_cache_key_follows_the_salt_and_its_bytes():
    def key(salt, url="data:image/png;base64,AAAA"):
        part = {"type": "image_url", "image_url": {"url": url}, "uuid": "someone else's"}
        assert media.secure(say([part]), salt, ["cdn.test"], takes_uuid=True) == 1
        return part["uuid"]

    assert key("a") == key("a") not in (key("b"), key("a", "data:image/png;base64,BBBB"))
    assert key("a", "https://CDN.test/x.png") != key("a", "https://cdn.test/x.png")
    for url in ("https://cdn.test@other.test/", "https://cdn.test.other.test/", "//cdn.test/"):
        with pytest.raises(GatewayError, match="media_hosts"):
            key("a", url)
    empty = {"type": "image_url", "image_url": None, "uuid": "someone else's"}
    media.secure(say([empty]), "a", [], takes_uuid=True)
    assert "uuid" not in empty


@pytest.mark.parametrize("kind", ["PNG", "JPEG", "GIF", "WEBP"])
def test_without_a_uuid_the_bytes_are_salted_and_the_picture_is_unchanged(kind):
    saved = io.BytesIO()
    Image.effect_noise((31, 17), 50).save(saved, kind)

    def sent(salt):
        source = {"type": "base64", "data": base64.b64encode(saved.getvalue()).decode()}
        result = {"type": "tool_result", "content": [{"type": "image", "source": source}]}
        media.secure(say([result]), salt, [], takes_uuid=False)
        return base64.b64decode(source["data"], validate=True)

    assert sent("a") == sent("a") != sent("b")
    assert Image.open(io.BytesIO(sent("a"))).tobytes() == Image.open(saved).tobytes()


@pytest.mark.real
def test_every_request_field_of_the_installed_vllm_is_classified():
    script = """
import importlib
from pydantic import BaseModel
names = set()
for module in ("openai.chat_completion", "openai.completion", "openai.responses", "anthropic",
               "pooling.embed", "pooling.scoring", "serve.tokenize"):
    for name, found in vars(importlib.import_module(f"vllm.entrypoints.{module}.protocol")).items():
        served = name.endswith("Request") and not name.startswith(("Batch", "Cohere", "Mcp"))
        if served and isinstance(found, type) and issubclass(found, BaseModel):
            names |= set(found.model_fields)
print(*names)
"""
    ran = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    found = set(ran.stdout.splitlines()[-1].split())
    assert len(found) > 90
    assert found - set(PASSED.split()) - fields.REFUSED.keys() - fields.DROPPED == set()
