"""What chat and completions share: the envelope, usage, and the order of a stream."""

import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from typing import ClassVar

from aiohttp import web
from pydantic import BaseModel

from gateway.simulator.api.call import DONE, Call, frame, json_response
from gateway.simulator.api.errors import ApiError, Json, bad_value
from gateway.simulator.api.generation import Choice, Delta, Generation, SamplingBody
from gateway.simulator.tokenizer import PHRASES


class StreamOptions(BaseModel):
    include_usage: bool | None = False
    continuous_usage_stats: bool | None = False


class OpenAIBody(SamplingBody):
    stream_options: StreamOptions | None = None
    return_token_ids: bool | None = None
    response_format: Json | None = None
    structured_outputs: Json | None = None


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, call: Call, body: OpenAIBody, generation: Generation) -> None:
        if body.stream_options and not body.stream:
            message = "Stream options can only be defined when `stream=True`."
            raise bad_value(message, "stream_options")
        self.call = call
        self.generation = generation
        self.with_ids = bool(body.return_token_ids)
        options = body.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and self._final_usage and options.continuous_usage_stats)
        self._streaming = body.stream
        self._fingerprint = f"vllm-{call.engine.version}-simulated"
        self.head = {
            "id": f"{self.id_prefix}-{call.id}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": call.model_name,
        }

    @abstractmethod
    def whole_choice(self, choice: Choice) -> Json: ...

    @abstractmethod
    def chunk_choice(self, delta: Delta) -> Json: ...

    def opening(self) -> list[Json]:
        """Chunks sent just before the first token."""
        return []

    def prompt_fields(self) -> Json:
        """Fields about the prompt at the top level of a whole reply."""
        return {}

    def cache_details(self) -> Json:
        return {"cached_tokens": self.generation.cached_tokens}

    def running_usage(self, choice: Choice, tokens: int) -> Json:
        if not self._running_usage:
            return {}
        return {"usage": {**_counts(len(choice.prompt), tokens), "completion_tokens_details": None}}

    async def send(self) -> web.StreamResponse:
        with self.generation:
            if self._streaming:
                return await self.call.stream(self._frames())
            await self.generation.complete()
        return json_response(self._whole())

    def _whole(self) -> Json:
        usage = self._usage()
        blank = dict.fromkeys(("cached_tokens", "created_cache_tokens", "multimodal_tokens"))
        details = usage.get("prompt_tokens_details")
        usage["prompt_tokens_details"] = details and {**blank, **details}
        return {
            **self.head,
            "choices": [self.whole_choice(choice) for choice in self.generation.choices],
            "service_tier": None,
            "system_fingerprint": self._fingerprint,
            "usage": {**usage, "completion_tokens_details": None},
            **self.prompt_fields(),
            "kv_transfer_params": None,
            "ec_transfer_params": None,
            "metrics": self.generation.timing(),
        }

    async def _frames(self) -> AsyncIterator[bytes]:
        opening = b"".join(map(frame, self.opening()))
        try:
            async for batch in self.generation.batches():
                if batch:
                    yield opening + b"".join([frame(self._chunk(delta)) for delta in batch])
                    opening = b""
        except ApiError as error:
            yield frame(error.body()) + DONE
        else:
            yield frame(self._usage_chunk()) + DONE if self._final_usage else DONE

    def _chunk(self, delta: Delta) -> Json:
        chunk = {**self.head, "choices": [self.chunk_choice(delta)]}
        if self._running_usage:
            chunk.update(self.running_usage(delta.choice, delta.position))
        if delta.finish_reason and not self._final_usage:
            chunk["system_fingerprint"] = self._fingerprint
        return chunk

    def _usage_chunk(self) -> Json:
        chunk = {**self.head, "choices": [], "usage": self._usage()}
        chunk["system_fingerprint"] = self._fingerprint
        if timing := self.generation.timing():
            chunk["metrics"] = {name: value for name, value in timing.items() if value is not None}
        return chunk

    def _usage(self) -> Json:
        usage = _counts(self.generation.prompt_tokens, self.generation.output_tokens)
        if self.call.engine.reports_cached_tokens:
            usage["prompt_tokens_details"] = self.cache_details()
        return usage


def ranked_tokens(token: int, count: int) -> list[tuple[int, float]]:
    """The chosen token and its rivals with made-up log probabilities, likeliest first."""
    rivals = [phrase[0] for phrase in PHRASES[:count] if phrase[0] != token]
    ranked = [token, *rivals][: max(count, 1)]
    return [(candidate, -(token % 97 + 1) / 128 - 2 * i) for i, candidate in enumerate(ranked)]


def _counts(prompt_tokens: int, output_tokens: int) -> Json:
    return {
        "prompt_tokens": prompt_tokens,
        "total_tokens": prompt_tokens + output_tokens,
        "completion_tokens": output_tokens,
    }
