"""Tests that an engine keeps salted prompts apart. A 200 proves nothing: plugin 1.x accepts the
salt and ignores it."""

import secrets
import time
from dataclasses import dataclass
from enum import StrEnum
from itertools import pairwise

from gateway.apis.answer import Upstream
from gateway.apis.wire import EngineRefusalError
from gateway.engines.client import EngineClient
from gateway.engines.readings import read_metrics
from gateway.scheduling.shape import Rules, Shape

CHUNKS = 3
MAX_STOCK_TOKENS = 2048
ANSWER_TOKENS = 4


class Isolation(StrEnum):
    SALTED = "salted"
    NO_CACHE = "no cache"
    LEAKS = "leaks"
    UNCLEAR = "unclear"


_EXPLANATIONS = {
    Isolation.SALTED: "a prompt is reused under its own salt and no other",
    Isolation.NO_CACHE: "it has no prefix cache",
    Isolation.LEAKS: (
        "it ignores `cache_salt`, so tenants would share cached prompts. Restart it with "
        "`--no-enable-prefix-caching`, move to Spyre plugin 2.x, or give each tenant an engine"
    ),
    Isolation.UNCLEAR: (
        "its prefix cache is on, but the isolation test saw no clear result. Start it with "
        "`--enable-prompt-tokens-details` or `--no-enable-prefix-caching`, and keep other "
        "traffic off it"
    ),
}


@dataclass(frozen=True)
class Verdict:
    isolation: Isolation
    reused_tokens: tuple[int | None, ...] = ()  # cold, under the same salt, under another
    chunk_s: float | None = None
    steps_s: tuple[float, ...] = ()
    prompt_tokens: int = 0

    @property
    def isolates(self) -> bool:
        return self.isolation in (Isolation.SALTED, Isolation.NO_CACHE)

    @property
    def explanation(self) -> str:
        return _EXPLANATIONS[self.isolation]


@dataclass(frozen=True)
class _Trial:
    cached_tokens: int | None  # by the reply
    counted_hits: int | None  # by the engine's counter, if ours was the only request
    first_token_s: float
    steps_s: tuple[float, ...]


async def run_canary(client: EngineClient, shape: Shape) -> Verdict:
    """Its timings also give the scheduler a first measure of the engine."""
    if shape.rules is Rules.POOLING:
        return Verdict(Isolation.NO_CACHE)
    salt, other_salt = secrets.token_hex(32), secrets.token_hex(32)
    salts = (salt, salt, other_salt) if shape.prefix_caching else (salt,)
    try:
        prompt = await _fresh_prompt(client, shape, CHUNKS if shape.prefix_caching else 1)
        trials = [await _trial(client, prompt, each) for each in salts]
    except EngineRefusalError as refusal:
        if refusal.status == 401 or refusal.status >= 500:
            raise
        return Verdict(Isolation.UNCLEAR if shape.prefix_caching else Isolation.NO_CACHE)
    chunk_s = trials[0].first_token_s / shape.chunks(len(prompt), 0)
    timings = chunk_s, trials[-1].steps_s, len(prompt)
    if not shape.prefix_caching:
        return Verdict(Isolation.NO_CACHE, (), *timings)
    # Older vLLM leaves `cached_tokens` out when it is zero.
    reports = any(each.cached_tokens for each in trials)
    reused = tuple(each.cached_tokens or 0 if reports else each.counted_hits for each in trials)
    return Verdict(_judge(*reused), reused, *timings)


def _judge(cold: int | None, same: int | None, other: int | None) -> Isolation:
    if other:
        return Isolation.LEAKS
    return Isolation.SALTED if same and cold == other == 0 else Isolation.UNCLEAR


async def _fresh_prompt(client: EngineClient, shape: Shape, chunks: int) -> list[int]:
    """Several chunks long, since Spyre reuses and counts only whole ones."""
    room = min(shape.context, shape.blocks * shape.block_tokens) - shape.block_tokens
    length = min(chunks * shape.chunk_tokens, room if shape.spyre else min(room, MAX_STOCK_TOKENS))
    text = " ".join(secrets.token_hex(2) for _ in range(length))
    tokens: list[int] = (await client.ask(Upstream("/tokenize", {"prompt": text})))["tokens"]
    return tokens[: length - 1]


async def _trial(client: EngineClient, prompt: list[int], salt: str) -> _Trial:
    body = {
        "prompt": prompt,
        "cache_salt": salt,
        "max_tokens": ANSWER_TOKENS,
        "ignore_eos": True,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    before = await _counters(client)
    times, details = [time.monotonic()], None
    async for chunk in client.chunks(Upstream("/v1/completions", body), secrets.token_hex(16)):
        if chunk.get("choices"):
            times.append(time.monotonic())
        details = (chunk.get("usage") or {}).get("prompt_tokens_details") or details
    after = await _counters(client)
    queries, hits = (after[0] - before[0], after[1] - before[1]) if before and after else (0, 0)
    return _Trial(
        cached_tokens=details and details.get("cached_tokens"),
        counted_hits=int(hits) if 0 < queries <= len(prompt) else None,
        first_token_s=times[:2][-1] - times[0],
        steps_s=tuple(later - earlier for earlier, later in pairwise(times[1:])),
    )


async def _counters(client: EngineClient) -> tuple[float, float] | None:
    readings = await read_metrics(client)
    return (readings.prefix_queries, readings.prefix_hits) if readings else None
