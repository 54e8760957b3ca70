"""`/v1/responses`, without the store."""

import itertools
import time
from collections.abc import AsyncIterator

from aiohttp import web
from pydantic import Field

from gateway.simulator.api.call import Call, json_response, named_frames, random_id
from gateway.simulator.api.errors import ApiError, Json
from gateway.simulator.api.generation import Generation, SamplingBody
from gateway.simulator.api.prompts import Message, encode_chat, text_of
from gateway.simulator.api.structured import choose_tool, formatted_text

_ALWAYS_NULL = (
    "max_tool_calls",
    "previous_response_id",
    "prompt",
    "reasoning",
    "top_logprobs",
    "kv_transfer_params",
    "ec_transfer_params",
    "input_messages",
    "output_messages",
)


class ResponsesBody(SamplingBody):
    input: str | list[Json]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[Json] = Field(default_factory=list)
    tool_choice: str | Json = "auto"
    text: Json | None = None
    metadata: Json | None = None
    previous_response_id: str | None = None
    service_tier: str = "auto"
    user: str | None = None

    def turns(self) -> list[Message]:
        system = [Message(role="system", content=self.instructions)] if self.instructions else []
        if isinstance(self.input, str):
            return [*system, Message(role="user", content=self.input)]
        return system + [_as_chat(item) for item in self.input]


async def responses(call: Call) -> web.StreamResponse:
    body = call.parse(ResponsesBody)
    if body.previous_response_id:
        message = f"Response with id '{body.previous_response_id}' not found."
        raise ApiError(message, "response_id", 404, "invalid_request_error")
    return await ResponsesReply(call, body).send()


class ResponsesReply:
    def __init__(self, call: Call, body: ResponsesBody) -> None:
        turns = body.turns()
        functions = [tool for tool in body.tools if tool.get("type") == "function"]
        prompt = encode_chat(turns, functions)
        if isinstance(body.tool_choice, str):
            self._tool = choose_tool(functions, body.tool_choice, None, turns)
        else:
            self._tool = choose_tool(functions, None, body.tool_choice.get("name"), turns)
        forced = formatted_text(call.engine, (body.text or {}).get("format"))
        forced = self._tool.arguments if self._tool else forced
        body.n = 1
        self._generation = Generation(call, body, [prompt], body.max_output_tokens, forced)
        self._call, self._body = call, body
        self._id = body.request_id or f"resp_{random_id()}"
        self._item_id = f"{'fc' if self._tool else 'msg'}_{random_id()}"
        self._call_id = f"chatcmpl-tool-{random_id()}"
        self._created = int(time.time())
        self._numbers = itertools.count()

    async def send(self) -> web.StreamResponse:
        with self._generation:
            if self._body.stream:
                return await self._call.stream(self._frames())
            await self._generation.complete()
        return json_response(self._finished())

    async def _frames(self) -> AsyncIterator[bytes]:
        response = self._started()
        kinds = ("created", "in_progress")
        yield named_frames(self._event(kind, response=response) for kind in kinds)
        opening = self._item_opening()
        try:
            async for batch in self._generation.batches():
                if batch:
                    yield named_frames(opening + [self._delta(d.text) for d in batch if d.text])
                    opening = []
        except ApiError as error:
            yield named_frames([{**error.body(), "type": "error"}])
            return
        # vLLM names the last event "completed" whatever the status inside it.
        closing = self._item_closing(self._generation.choices[0].text)
        yield named_frames([*closing, self._event("completed", response=self._finished())])

    def _item_opening(self) -> list[Json]:
        events = [self._event("output_item.added", item=self._item(None), output_index=0)]
        if not self._tool:
            events.append(self._item_event("content_part.added", part=_text_part("")))
        return events

    def _delta(self, text: str) -> Json:
        if self._tool:
            return self._item_event("function_call_arguments.delta", delta=text)
        return self._item_event("output_text.delta", delta=text, logprobs=[])

    def _item_closing(self, text: str) -> list[Json]:
        if self._tool:
            kind = "function_call_arguments.done"
            events = [self._item_event(kind, arguments=text, name=self._tool.name)]
        else:
            events = [
                self._item_event("output_text.done", text=text, logprobs=[]),
                self._item_event("content_part.done", part=_text_part(text)),
            ]
        item = self._item(text) if self._tool else {**self._item(text), "summary": []}
        return [*events, self._event("output_item.done", item=item, output_index=0)]

    def _item_event(self, kind: str, **fields: object) -> Json:
        place = {} if self._tool else {"content_index": 0}
        return self._event(kind, item_id=self._item_id, output_index=0, **place, **fields)

    def _event(self, kind: str, **fields: object) -> Json:
        return {**fields, "sequence_number": next(self._numbers), "type": f"response.{kind}"}

    def _item(self, text: str | None) -> Json:
        item = {"id": self._item_id, "status": "in_progress" if text is None else "completed"}
        if self._tool:
            call = {"call_id": self._call_id, "name": self._tool.name, "arguments": text or ""}
            return {**item, **call, "type": "function_call"}
        content = [] if text is None else [_text_part(text)]
        return {**item, "content": content, "role": "assistant", "type": "message", "phase": None}

    def _started(self) -> Json:
        body = self._body
        echoed = {"instructions", "metadata", "tools", "service_tier", "text", "user"}
        return {
            "id": self._id,
            "created_at": self._created,
            "model": self._call.model_name,
            "object": "response",
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
            **body.model_dump(include=echoed),
            "tool_choice": body.tool_choice if body.tools else "none",
            "temperature": 1.0 if body.temperature is None else body.temperature,
            "top_p": body.top_p or 1.0,
            "max_output_tokens": self._generation.limits[0],
            "parallel_tool_calls": True,
            "background": False,
            "truncation": "disabled",
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
            **dict.fromkeys(_ALWAYS_NULL),
        }

    def _finished(self) -> Json:
        choice = self._generation.choices[0]
        statuses = {"length": "incomplete", "abort": "cancelled"}
        status = statuses.get(choice.finish_reason or "", "completed")
        return {
            **self._started(),
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": [self._item(choice.text)],
            "usage": self._usage(),
        }

    def _usage(self) -> Json:
        generation = self._generation
        hidden = self._call.engine.spec.generation == "1.10"
        return {
            "input_tokens": generation.prompt_tokens,
            "input_tokens_details": {
                "cached_tokens": 0 if hidden else generation.cached_tokens,
                "input_tokens_per_turn": [],
                "cached_tokens_per_turn": [],
            },
            "output_tokens": generation.output_tokens,
            "output_tokens_details": {
                "reasoning_tokens": 0,
                "tool_output_tokens": 0,
                "output_tokens_per_turn": [],
                "tool_output_tokens_per_turn": [],
            },
            "total_tokens": generation.prompt_tokens + generation.output_tokens,
        }


def _text_part(text: str) -> Json:
    return {"annotations": [], "text": text, "type": "output_text", "logprobs": None}


def _as_chat(item: Json) -> Message:
    if item.get("type") == "function_call":
        return Message(role="assistant", tool_calls=[item])
    if item.get("type") == "function_call_output":
        return Message(role="tool", content=text_of(item.get("output")))
    return Message(role=str(item.get("role", "assistant")), content=text_of(item.get("content")))
