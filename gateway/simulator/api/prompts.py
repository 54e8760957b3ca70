"""From what a client sends to the token ids that the engine sees."""

from collections.abc import Sequence
from typing import Any

import orjson
from pydantic import BaseModel

from gateway.simulator.api.errors import ApiError, Json, bad_value
from gateway.simulator.tokenizer import VOCABULARY_SIZE, encode

Prompts = str | list[int] | list[str] | list[list[int]]


class Message(BaseModel):
    role: str
    content: str | list[Json] | None = None
    tool_calls: list[Json] | None = None


def encode_chat(
    messages: Sequence[Message],
    tools: Sequence[Json] | None = None,
    add_generation_prompt: bool = True,
    continue_final_message: bool = False,
) -> list[int]:
    """Apply a ChatML template."""
    if not messages:
        raise ApiError("list index out of range")
    if add_generation_prompt and continue_final_message:
        raise ApiError(
            "Cannot set both `continue_final_message` and `add_generation_prompt` to True."
        )
    turns = [f"system\n{as_json(tools)}"] if tools else []
    for message in messages:
        calls = as_json(message.tool_calls) if message.tool_calls else ""
        turns.append(f"{message.role}\n{text_of(message.content)}{calls}")
    text = "<|im_end|>\n".join(f"<|im_start|>{turn}" for turn in turns)
    if not continue_final_message:
        text += "<|im_end|>\n"
    return encode(text + "<|im_start|>assistant\n" if add_generation_prompt else text)


def encode_prompts(prompts: Prompts) -> list[list[int]]:
    """A prompt is text or ids, and a call may hold one or a list of them."""
    many: list[Any] = [prompts]
    if isinstance(prompts, list) and prompts and not isinstance(prompts[0], int):
        many = prompts
    if not all(many):
        message = "Either prompt or prompt_embeds must be provided and non-empty."
        raise bad_value(message, "prompt")
    return [encode(prompt) if isinstance(prompt, str) else checked_ids(prompt) for prompt in many]


def checked_ids(tokens: list[int]) -> list[int]:
    for token in (min(tokens, default=0), max(tokens, default=0)):
        if not 0 <= token < VOCABULARY_SIZE:
            raise ApiError(f"Token id {token} is out of vocabulary")
    return tokens


def text_of(content: object) -> str:
    """Parts that are not text, such as images, count as their type's name."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    parts = (part if isinstance(part, dict) else {"text": part} for part in content)
    return "\n".join(str(part.get("text", f"<{part.get('type')}>")) for part in parts)


def as_json(value: object) -> str:
    return orjson.dumps(value).decode()
