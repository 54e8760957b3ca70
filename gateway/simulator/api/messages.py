"""Anthropic's `/v1/messages` and its token count."""

from collections.abc import AsyncIterator

import orjson
from aiohttp import web

from gateway.simulator.api.call import Call, json_response, named_frames, random_id
from gateway.simulator.api.errors import ApiError, Json
from gateway.simulator.api.generation import Delta, Generation, SamplingBody
from gateway.simulator.api.prompts import Message, encode_chat, text_of
from gateway.simulator.api.structured import choose_tool

_ATTRIBUTION = "x-anthropic-billing-header"


class CountBody(SamplingBody):
    model: str
    messages: list[Message]
    system: str | list[Json] | None = None
    tools: list[Json] | None = None
    tool_choice: Json | None = None

    def turns(self) -> list[Message]:
        content = self.system
        if isinstance(content, list):  # vLLM drops Claude Code's attribution
            content = [each for each in content if not text_of([each]).startswith(_ATTRIBUTION)]
        system = [Message(role="system", content=content)] if content else []
        return system + [turn for message in self.messages for turn in _as_chat(message)]

    def functions(self) -> list[Json]:
        return [
            {"name": tool.get("name"), "parameters": tool.get("input_schema")}
            for tool in self.tools or []
        ]


class MessagesBody(CountBody):
    max_tokens: int
    stop_sequences: list[str] | None = None


async def messages(call: Call) -> web.StreamResponse:
    try:
        return await MessagesReply(call, call.parse(MessagesBody)).send()
    except ApiError as error:
        return _error_response(error)


async def count_tokens(call: Call) -> web.Response:
    try:
        body = call.parse(CountBody)
        count = len(encode_chat(body.turns(), body.functions()))
    except ApiError as error:
        return _error_response(error)
    management = {"original_input_tokens": count}
    return json_response({"input_tokens": count, "context_management": management})


class MessagesReply:
    def __init__(self, call: Call, body: MessagesBody) -> None:
        turns, functions, choice = body.turns(), body.functions(), body.tool_choice or {}
        prompt = encode_chat(turns, functions)
        mode = "required" if choice.get("type") == "any" else choice.get("type")
        self._tool = choose_tool(functions, mode, choice.get("name"), turns)
        body.stop, body.n = body.stop_sequences, 1
        forced = self._tool.arguments if self._tool else ""
        self._generation = Generation(call, body, [prompt], body.max_tokens, forced)
        self._call = call
        self._streaming = body.stream

    async def send(self) -> web.StreamResponse:
        with self._generation:
            if self._streaming:
                return await self._call.stream(self._frames())
            await self._generation.complete()
        message = self._message([self._block(self._generation.choices[0].text)])
        return json_response({**message, **self._ending(), "usage": self._usage()})

    async def _frames(self) -> AsyncIterator[bytes]:
        opening = self._opening()
        try:
            async for batch in self._generation.batches():
                if batch:
                    yield named_frames(opening + [self._delta(d) for d in batch if d.text])
                    opening = []
        except ApiError as error:
            yield named_frames([_error_event(error)])
            return
        ending = {"type": "message_delta", "delta": self._ending(), "usage": self._usage()}
        closing: list[Json] = [{"type": "content_block_stop", "index": 0}, ending]
        yield named_frames([*closing, {"type": "message_stop"}])

    def _opening(self) -> list[Json]:
        usage = {"input_tokens": self._generation.prompt_tokens, "output_tokens": 0}
        message = {**self._message([]), "stop_reason": None, "stop_sequence": None, "usage": usage}
        return [
            {"type": "message_start", "message": message},
            {"type": "content_block_start", "content_block": self._block(""), "index": 0},
        ]

    def _message(self, content: list[Json]) -> Json:
        head = {"id": f"chatcmpl-{self._call.id}", "type": "message", "role": "assistant"}
        return {**head, "content": content, "model": self._call.model_name}

    def _block(self, text: str) -> Json:
        if not self._tool:
            return {"type": "text", "text": text}
        arguments = orjson.loads(text) if text == self._tool.arguments else {}
        id = f"chatcmpl-tool-{random_id()}"
        return {"type": "tool_use", "id": id, "name": self._tool.name, "input": arguments}

    def _delta(self, delta: Delta) -> Json:
        change = {"type": "text_delta", "text": delta.text}
        if self._tool:
            change = {"type": "input_json_delta", "partial_json": delta.text}
        return {"type": "content_block_delta", "delta": change, "index": 0}

    def _ending(self) -> Json:
        choice = self._generation.choices[0]
        # vLLM reports a stop sequence as an ordinary end of turn.
        reasons = {"length": "max_tokens", "stop": "tool_use" if self._tool else "end_turn"}
        return {"stop_reason": reasons.get(choice.finish_reason or "")}

    def _usage(self) -> Json:
        generation = self._generation
        usage = {
            "input_tokens": generation.prompt_tokens,
            "output_tokens": generation.output_tokens,
        }
        if self._call.engine.reports_cached_tokens:
            # Anthropic's input count leaves out whatever the cache read or wrote.
            usage["cache_creation_input_tokens"] = generation.newly_cached_tokens
            usage["cache_read_input_tokens"] = generation.cached_tokens
            usage["input_tokens"] -= generation.newly_cached_tokens + generation.cached_tokens
        return usage


def _as_chat(message: Message) -> list[Message]:
    """Tool results, which Anthropic puts inside a user's turn, become turns of their own."""
    if not isinstance(message.content, list):
        return [message]
    results = [part for part in message.content if part.get("type") == "tool_result"]
    rest = [part for part in message.content if part not in results]
    turns = [Message(role="tool", content=text_of(part.get("content"))) for part in results]
    return [*turns, Message(role=message.role, content=rest)] if rest else turns


def _error_event(error: ApiError) -> Json:
    return {"type": "error", "error": {"type": error.kind, "message": str(error)}}


def _error_response(error: ApiError) -> web.Response:
    # Schema errors come from FastAPI before the route runs, so they keep OpenAI's shape.
    from_schema = error.kind == "Bad Request"
    return json_response(error.body() if from_schema else _error_event(error), error.status)
