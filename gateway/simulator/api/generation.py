"""The sequences of one call, from the engine's tokens to text. Every generating route uses it."""

import asyncio
import random
import time
from collections.abc import AsyncIterator, Sequence
from functools import partial
from typing import NamedTuple, Self

from pydantic import Field

from gateway.simulator.api.call import Body, Call, StreamCut
from gateway.simulator.api.errors import ApiError, Json, bad_value, context_overflow, engine_dead
from gateway.simulator.model import EngineSpec, Output, Sampling, Truth
from gateway.simulator.tokenizer import Detokenizer, encode


class SamplingBody(Body):
    stream: bool | None = False
    n: int | None = 1
    temperature: float | None = None
    top_p: float | None = None
    seed: int | None = None
    stop: str | list[str] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    truncate_prompt_tokens: int | None = Field(None, ge=-1)
    prompt_logprobs: int | None = None


class Delta(NamedTuple):
    choice: "Choice"
    token: int
    text: str
    position: int
    """Tokens of this choice so far, including this one."""
    offset: int
    """Characters of this choice before this text."""
    finish_reason: str | None


class Choice:
    """One sequence's text. Whatever might turn out to begin a stop string is held back."""

    id: str
    truth: Truth

    def __init__(self, index: int, prompt: Sequence[int], body: SamplingBody) -> None:
        self.index = index
        self.prompt = prompt
        self.deltas: list[Delta] = []
        self.finish_reason: str | None = None
        self.stop_reason: str | None = None
        self._body = body
        self._detokenizer = Detokenizer(prompt)
        self._stops = [body.stop] if isinstance(body.stop, str) else body.stop or []
        self._overlap = max(map(len, self._stops), default=1) - 1
        self._text = ""
        self._sent = 0

    @property
    def text(self) -> str:
        return self._text[: self._sent]

    @property
    def tokens(self) -> list[int]:
        return [delta.token for delta in self.deltas]

    def push(self, token: int, finish_reason: str | None) -> Delta:
        searched = max(0, len(self._text) - self._overlap)
        self._text += self._detokenizer.push(token)
        self.finish_reason = finish_reason
        if self._stops and len(self.deltas) >= self._body.min_tokens:
            self._cut_at_stop(searched)
        holds_back = not (self.finish_reason or self._body.include_stop_str_in_output)
        start = self._sent
        self._sent = max(start, len(self._text) - (self._overlap if holds_back else 0))
        text = self._text[start : self._sent]
        delta = Delta(self, token, text, len(self.deltas) + 1, start, self.finish_reason)
        self.deltas.append(delta)
        return delta

    def _cut_at_stop(self, searched: int) -> None:
        for stop in self._stops:
            if (found := self._text.find(stop, searched)) >= 0:
                kept = len(stop) if self._body.include_stop_str_in_output else 0
                self._text = self._text[: found + kept]
                self.finish_reason, self.stop_reason = "stop", stop
                return


class Generation:
    """A context manager: entering starts the sequences, and leaving aborts any still running."""

    def __init__(
        self,
        call: Call,
        body: SamplingBody,
        prompts: Sequence[Sequence[int]],
        max_tokens: int | None,
        forced_text: str = "",
    ) -> None:
        self._call, self._engine, self._body = call, call.engine, body
        spec = call.engine.spec
        _check_sampling(body, spec)
        self.prompts = [_truncate(prompt, body, spec, max_tokens) for prompt in prompts]
        self.limits = [_output_limit(spec, len(p), max_tokens, body) for p in self.prompts]
        self._script = encode(forced_text) if forced_text else ()
        self.choices: list[Choice] = []
        self._fresh: list[Delta] = []
        self._ready = asyncio.Event()
        self._arrived_at = self._first_at = self._last_at = time.monotonic()

    def __enter__(self) -> Self:
        for prompt, limit in zip(self.prompts, self.limits, strict=True):
            for sample in range(self._body.n or 1):
                self._start(prompt, limit, sample)
        return self

    def __exit__(self, *_: object) -> None:
        for choice in self.choices:
            self._engine.abort(choice.id)

    async def batches(self) -> AsyncIterator[list[Delta]]:
        """Yield what has arrived since the last batch, until every choice has finished."""
        faults, unfinished, sent = self._engine.faults, len(self.choices), 0
        while unfinished:
            await self._ready.wait()
            self._ready.clear()
            batch, self._fresh = self._fresh, []
            reset = faults.reset_after_tokens is not None
            cut = faults.reset_after_tokens if reset else faults.close_after_tokens
            if cut is not None and sent + len(batch) > cut:
                yield batch[: max(0, cut - sent)]
                raise StreamCut(reset)
            yield batch
            sent += len(batch)
            unfinished -= sum(1 for delta in batch if delta.finish_reason)
            if unfinished and not self._fresh and self._engine.dead.is_set():
                raise engine_dead()
            if self._engine.dead.is_set():
                self._ready.set()

    async def complete(self) -> None:
        async for _ in self.batches():
            pass

    @property
    def prompt_tokens(self) -> int:
        return sum(map(len, self.prompts))

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.deltas) for choice in self.choices)

    @property
    def cached_tokens(self) -> int:
        return self.choices[0].truth.cached_tokens

    @property
    def newly_cached_tokens(self) -> int:
        spec = self._engine.spec
        whole_blocks = self.prompt_tokens - self.prompt_tokens % spec.block_size
        return whole_blocks - self.cached_tokens if spec.prefix_caching else 0

    def timing(self) -> Json | None:
        """vLLM's per-request `metrics`. Its time to first token leaves out the queue."""
        if not self._engine.reports_timing or len(self.choices) > 1:
            return None
        to_first_s = self._first_at - self._arrived_at
        queue_s = min(self.choices[0].truth.queue_s or 0.0, to_first_s)
        decode_s, tokens = self._last_at - self._first_at, self.output_tokens
        busy_s = to_first_s - queue_s + decode_s
        return {
            "time_to_first_token_ms": 1000 * (to_first_s - queue_s),
            "generation_time_ms": 1000 * decode_s,
            "queue_time_ms": 1000 * queue_s,
            "mean_itl_ms": 1000 * decode_s / (tokens - 1) if tokens > 1 else None,
            "tokens_per_second": tokens / busy_s if busy_s else None,
        }

    def _start(self, prompt: Sequence[int], limit: int, sample: int) -> None:
        if self._engine.dead.is_set():
            raise engine_dead()
        body = self._body
        choice = Choice(len(self.choices), prompt, body)
        sampling = Sampling(_seed(body, sample), body.ignore_eos, body.min_tokens, self._script)
        choice.id, choice.truth = self._engine.add(
            self._call.id, prompt, limit, body.cache_salt, sampling, partial(self._receive, choice)
        )
        self.choices.append(choice)

    def _receive(self, choice: Choice, output: Output | None) -> None:
        self._ready.set()
        if output is None:
            return
        self._last_at = time.monotonic()
        if not choice.deltas:
            self._first_at = self._last_at
        abort_after = self._engine.faults.abort_after_tokens
        aborted = abort_after is not None and len(choice.deltas) + 1 >= abort_after
        delta = choice.push(output.token, output.finish_reason or ("abort" if aborted else None))
        self._fresh.append(delta)
        if delta.finish_reason and not output.finish_reason:
            self._engine.stop(choice.id, delta.finish_reason)


def _seed(body: SamplingBody, sample: int) -> int:
    """Unlike a real engine, a call that names no temperature is greedy, so tests can compare."""
    if not body.temperature:
        return sample
    return random.getrandbits(32) if body.seed is None else body.seed + sample + 1


def _check_sampling(body: SamplingBody, spec: EngineSpec) -> None:
    if body.n is not None and body.n < 1:
        raise ApiError(f"n must be at least 1, got {body.n}.")
    if body.temperature is not None and body.temperature < 0:
        message = f"temperature must be non-negative, got {body.temperature}."
        raise bad_value(message, "temperature", body.temperature)
    if body.top_p is not None and not 0 < body.top_p <= 1:
        raise bad_value(f"top_p must be in (0, 1], got {body.top_p}.", "top_p", body.top_p)
    if body.temperature == 0 and (body.n or 1) > 1:
        raise ApiError(f"n must be 1 when using greedy sampling, got {body.n}.")
    if "" in ([body.stop] if isinstance(body.stop, str) else body.stop or []):
        raise ApiError("stop cannot contain an empty string.")
    if body.prompt_logprobs is not None and spec.platform == "spyre":
        raise ApiError("", status=500, kind="InternalServerError")


def _truncate(
    prompt: Sequence[int], body: SamplingBody, spec: EngineSpec, max_tokens: int | None
) -> Sequence[int]:
    keep = body.truncate_prompt_tokens
    if keep == -1:
        keep = spec.max_model_len - (max_tokens or 0)
    return prompt[-keep:] if keep and keep > 0 else prompt


def _output_limit(
    spec: EngineSpec, prompt_tokens: int, asked: int | None, body: SamplingBody
) -> int:
    context = spec.max_model_len
    if asked is not None and asked > context:
        message = (
            f"max_tokens={asked} cannot be greater than max_model_len=max_total_tokens={context}. "
            "Please request fewer output tokens."
        )
        raise bad_value(message, "max_tokens", asked)
    if prompt_tokens + (asked or 0) > context:
        raise context_overflow(context, prompt_tokens, asked or 0)
    limit = min(spec.output_room(prompt_tokens), context if asked is None else asked)
    if limit < 1:
        raise bad_value(f"max_tokens must be at least 1, got {limit}.", "max_tokens", limit)
    if body.min_tokens > limit:
        raise ApiError(
            f"min_tokens must be less than or equal to max_tokens={limit}, got {body.min_tokens}."
        )
    return limit
