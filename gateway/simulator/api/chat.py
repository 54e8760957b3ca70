"""`/v1/chat/completions`."""

from typing import Literal

from aiohttp import web
from pydantic import BaseModel

from gateway.simulator.api.call import Call, random_id
from gateway.simulator.api.errors import Json
from gateway.simulator.api.generation import Choice, Delta, Generation
from gateway.simulator.api.openai import OpenAIBody, Reply, ranked_tokens
from gateway.simulator.api.prompts import Message, encode_chat
from gateway.simulator.api.structured import choose_tool, formatted_text
from gateway.simulator.tokenizer import decode


class Tool(BaseModel):
    type: Literal["function"] = "function"
    function: Json


class ChatBody(OpenAIBody):
    messages: list[Message]
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = False
    top_logprobs: int | None = 0
    tools: list[Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | Tool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


async def chat(call: Call) -> web.StreamResponse:
    return await ChatReply(call, call.parse(ChatBody)).send()


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, call: Call, body: ChatBody) -> None:
        functions = [tool.function for tool in body.tools or []]
        prompt = encode_chat(
            body.messages, functions, body.add_generation_prompt, body.continue_final_message
        )
        if isinstance(body.tool_choice, Tool):
            name = str(body.tool_choice.function.get("name"))
            self._tool = choose_tool(functions, None, name, body.messages)
        else:
            self._tool = choose_tool(functions, body.tool_choice, None, body.messages)
        forced = formatted_text(call.engine, body.response_format, body.structured_outputs)
        forced = self._tool.arguments if self._tool else forced
        asked = (
            body.max_tokens if body.max_completion_tokens is None else body.max_completion_tokens
        )
        self._body = body
        super().__init__(call, body, Generation(call, body, [prompt], asked, forced))

    def whole_choice(self, choice: Choice) -> Json:
        message: Json = {"role": "assistant", "content": None if self._tool else choice.text}
        message |= dict.fromkeys(("refusal", "annotations", "audio", "function_call"))
        if self._tool:
            message["tool_calls"] = [_tool_call(self._tool.name, choice.text)]
        return {
            "index": choice.index,
            "message": {**message, "reasoning": None},
            "logprobs": self._logprobs(choice.tokens),
            "finish_reason": self._finish_reason(choice.finish_reason),
            "stop_reason": choice.stop_reason,
            "token_ids": choice.tokens if self.with_ids else None,
            "routed_experts": None,
        }

    def chunk_choice(self, delta: Delta) -> Json:
        choice: Json = {
            "index": delta.choice.index,
            "delta": self._content(delta),
            "logprobs": self._logprobs([delta.token]),
            "finish_reason": self._finish_reason(delta.finish_reason),
        }
        if delta.finish_reason:
            choice["stop_reason"] = delta.choice.stop_reason
        choice["token_ids"] = [delta.token] if self.with_ids else None
        return choice

    def opening(self) -> list[Json]:
        role = {"delta": {"role": "assistant", "content": ""}, "logprobs": None}
        return [
            {
                **self.head,
                "choices": [{"index": choice.index, **role, "finish_reason": None}],
                **self.running_usage(choice, 0),
                **self._prompt_ids(),
            }
            for choice in self.generation.choices
        ]

    def prompt_fields(self) -> Json:
        return {"prompt_logprobs": None, **self._prompt_ids()}

    def cache_details(self) -> Json:
        created = self.generation.newly_cached_tokens
        return {**super().cache_details(), "created_cache_tokens": created}

    def _prompt_ids(self) -> Json:
        ids = self.generation.prompts[0] if self.with_ids else None
        return {"prompt_token_ids": ids, "prompt_text": None}

    def _content(self, delta: Delta) -> Json:
        if not self._tool:
            return {"content": delta.text}
        if delta.position == 1:
            return {"tool_calls": [{**_tool_call(self._tool.name, delta.text), "index": 0}]}
        return {"tool_calls": [{"index": 0, "function": {"arguments": delta.text}}]}

    def _finish_reason(self, reason: str | None) -> str | None:
        # As at OpenAI, a call that the client forced by name ends with a plain "stop".
        chose_tool = self._tool and not isinstance(self._body.tool_choice, Tool)
        return "tool_calls" if reason == "stop" and chose_tool else reason

    def _logprobs(self, tokens: list[int]) -> Json | None:
        if not self._body.logprobs:
            return None
        count = self._body.top_logprobs or 0
        rankings = [[_logprob(*pair) for pair in ranked_tokens(token, count)] for token in tokens]
        return {"content": [{**ranked[0], "top_logprobs": ranked[:count]} for ranked in rankings]}


def _tool_call(name: str, arguments: str) -> Json:
    function = {"name": name, "arguments": arguments}
    return {"id": f"chatcmpl-tool-{random_id()}", "type": "function", "function": function}


def _logprob(token: int, logprob: float) -> Json:
    text = decode([token])
    return {"token": text, "logprob": logprob, "bytes": list(text.encode())}
