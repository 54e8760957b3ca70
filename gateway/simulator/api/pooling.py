"""Embeddings, reranking and scoring. Texts that share words come out alike."""

import asyncio
import base64
import math
import re
import struct
import time
from collections.abc import Sequence
from typing import Literal
from zlib import crc32

from aiohttp import web
from pydantic import AliasChoices, Field

from gateway.simulator.api.call import Body, Call, json_response
from gateway.simulator.api.errors import ApiError, Json, context_overflow, engine_dead
from gateway.simulator.api.prompts import Prompts, encode_prompts
from gateway.simulator.model import Output, Sampling
from gateway.simulator.tokenizer import EOS, decode, encode

DIMENSIONS = 64


class PoolingBody(Body):
    truncate_prompt_tokens: int | None = Field(None, ge=-1)


class EmbeddingBody(PoolingBody):
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1, le=DIMENSIONS)


class RerankBody(PoolingBody):
    query: str
    documents: str | list[str]
    top_n: int | None = Field(None, ge=0)


class ScoreBody(PoolingBody):
    queries: str | list[str] = Field(validation_alias=AliasChoices("text_1", "data_1", "queries"))
    documents: str | list[str] = Field(
        validation_alias=AliasChoices("text_2", "data_2", "documents", "items")
    )


async def embeddings(call: Call) -> web.Response:
    body = call.parse(EmbeddingBody)
    prompts = await _run(call, body, encode_prompts(body.input))
    vectors = [_embed(decode(prompt), body.dimensions or DIMENSIONS) for prompt in prompts]
    as_text = body.encoding_format == "base64"
    data = [
        {"index": index, "object": "embedding", "embedding": _base64(vector) if as_text else vector}
        for index, vector in enumerate(vectors)
    ]
    return json_response(_listing(call, "embd", data, prompts))


async def rerank(call: Call) -> web.Response:
    body = call.parse(RerankBody)
    documents = _many(body.documents)
    scores, prompts = await _score_pairs(call, body, [body.query], documents)
    ranked = sorted(range(len(scores)), key=lambda index: -scores[index])[: body.top_n or None]
    results = [
        {
            "index": index,
            "document": {"text": documents[index], "multi_modal": None},
            "relevance_score": scores[index],
        }
        for index in ranked
    ]
    head = {"id": f"score-{call.id}", "model": call.model_name}
    return json_response({**head, "usage": _usage(prompts), "results": results})


async def score(call: Call) -> web.Response:
    body = call.parse(ScoreBody)
    scores, prompts = await _score_pairs(call, body, _many(body.queries), _many(body.documents))
    data = [{"index": i, "object": "score", "score": value} for i, value in enumerate(scores)]
    return json_response(_listing(call, "score", data, prompts))


async def _score_pairs(
    call: Call, body: PoolingBody, queries: list[str], documents: list[str]
) -> tuple[list[float], list[list[int]]]:
    if not queries or not documents:
        raise ApiError("At least one text element must be given")
    if len(queries) not in (1, len(documents)):
        raise ApiError("Input lengths must be either 1:1, 1:N or N:N")
    pairs = list(zip(queries * (len(documents) // len(queries)), documents, strict=True))
    prompts = await _run(call, body, [[*encode(q), EOS, *encode(d)] for q, d in pairs])
    return [_similarity(query, document) for query, document in pairs], prompts


async def _run(call: Call, body: PoolingBody, prompts: list[list[int]]) -> list[list[int]]:
    """Pass the prompts through the engine, and return them as it saw them."""
    engine = call.engine
    prompts = [_fit(p, body.truncate_prompt_tokens, engine.spec.max_model_len) for p in prompts]
    done: asyncio.Queue[Output | None] = asyncio.Queue()
    ids = [
        engine.add(call.id, p, 1, body.cache_salt, Sampling(), done.put_nowait)[0] for p in prompts
    ]
    try:
        for _ in ids:
            if engine.dead.is_set() or await done.get() is None:
                raise engine_dead()
    finally:
        for id in ids:
            engine.abort(id)
    return prompts


def _fit(prompt: list[int], keep: int | None, context: int) -> list[int]:
    if keep and keep > context:
        raise ApiError(f"truncate_prompt_tokens={keep} cannot be greater than {context}.")
    if keep:
        prompt = prompt[: context if keep == -1 else keep]
    if len(prompt) > context:
        raise context_overflow(context, len(prompt), 0)
    return prompt


def _embed(text: str, dimensions: int = DIMENSIONS) -> list[float]:
    """Hashed word counts of unit length, rounded to float32 so that both encodings agree."""
    counts = [0.0] * dimensions
    for word in re.findall(r"\w+", text.lower()) or [text]:
        counts[crc32(word.encode()) % dimensions] += 1
    length = math.hypot(*counts)
    layout = f"<{dimensions}f"
    return list(struct.unpack(layout, struct.pack(layout, *(count / length for count in counts))))


def _similarity(first: str, second: str) -> float:
    return min(1.0, sum(a * b for a, b in zip(_embed(first), _embed(second), strict=True)))


def _base64(vector: list[float]) -> str:
    return base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()


def _listing(call: Call, prefix: str, data: Sequence[Json], prompts: list[list[int]]) -> Json:
    details = dict.fromkeys(("prompt_tokens_details", "completion_tokens_details"))
    return {
        "id": f"{prefix}-{call.id}",
        "object": "list",
        "created": int(time.time()),
        "model": call.model_name,
        "data": data,
        "usage": {**_usage(prompts), "completion_tokens": 0, **details},
    }


def _usage(prompts: list[list[int]]) -> Json:
    return dict.fromkeys(("prompt_tokens", "total_tokens"), sum(map(len, prompts)))


def _many(texts: str | list[str]) -> list[str]:
    return [texts] if isinstance(texts, str) else texts
