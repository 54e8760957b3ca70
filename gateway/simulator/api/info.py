"""Routes that need no step of the engine: tokenizing, the model list, health and version."""

from aiohttp import web

from gateway.simulator.api.call import Body, Call, json_response, random_id
from gateway.simulator.api.chat import Tool
from gateway.simulator.api.errors import Json
from gateway.simulator.api.prompts import Message, checked_ids, encode_chat
from gateway.simulator.engine import Engine
from gateway.simulator.tokenizer import decode, encode


class TokenizeBody(Body):
    return_token_strs: bool | None = False


class TokenizeText(TokenizeBody):
    prompt: str


class TokenizeChat(TokenizeBody):
    messages: list[Message]
    tools: list[Tool] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class DetokenizeBody(Body):
    tokens: list[int]


async def tokenize(call: Call) -> web.Response:
    body: TokenizeBody
    if isinstance(call.body, dict) and "messages" in call.body:
        body = chat = call.parse(TokenizeChat)
        functions = [tool.function for tool in chat.tools or []]
        tokens = encode_chat(
            chat.messages, functions, chat.add_generation_prompt, chat.continue_final_message
        )
    else:
        body = text = call.parse(TokenizeText)
        tokens = encode(text.prompt)
    pieces = [decode([token]) for token in tokens] if body.return_token_strs else None
    sizes = {"count": len(tokens), "max_model_len": call.engine.spec.max_model_len}
    return json_response({**sizes, "tokens": tokens, "token_strs": pieces})


async def detokenize(call: Call) -> web.Response:
    return json_response({"prompt": decode(checked_ids(call.parse(DetokenizeBody).tokens))})


async def health(call: Call) -> web.Response:
    return web.Response(status=503 if call.engine.dead.is_set() else 200)


async def version(call: Call) -> web.Response:
    return json_response({"version": call.engine.version})


async def models(call: Call) -> web.Response:
    cards = [_model_card(call.engine, name) for name in call.engine.serving.names]
    return json_response({"object": "list", "data": cards})


def _model_card(engine: Engine, name: str) -> Json:
    created = int(engine.started_at)
    permission = {
        "id": f"modelperm-{random_id()}",
        "object": "model_permission",
        "created": created,
        "allow_create_engine": False,
        "allow_sampling": True,
        "allow_logprobs": True,
        "allow_search_indices": False,
        "allow_view": True,
        "allow_fine_tuning": False,
        "organization": "*",
        "group": None,
        "is_blocking": False,
    }
    return {
        "id": name,
        "object": "model",
        "created": created,
        "owned_by": "vllm",
        "root": engine.serving.root,
        "parent": None,
        "max_model_len": engine.spec.max_model_len,
        "permission": [permission],
    }
