"""Sends arrivals to an OpenAI-compatible server, each at its time."""

import asyncio
import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import aiohttp
import orjson

from gateway.apis.wire import EventReader, Json
from gateway.config.fields import Lane
from gateway.lab.workload import Arrival, Result

TIMEOUT_S = 3600
_TOOL = {
    "type": "function",
    "function": {"name": "look_up", "parameters": {"type": "object", "properties": {}}},
}


def chat_body(arrival: Arrival) -> Json:
    """A greedy chat whose answer has the arrival's length."""
    body: Json = {"messages": [{"role": "user", "content": arrival.text()}], "temperature": 0}
    if arrival.max_tokens:
        body |= {"max_tokens": arrival.max_tokens, "ignore_eos": True}
    if arrival.tools:
        body |= {"tools": [_TOOL], "tool_choice": "none"}
    return body


def gateway_headers(keys: dict[str, str]) -> Callable[[Arrival], dict[str, str]]:
    return lambda each: {
        "authorization": f"Bearer {keys[each.tenant]}",
        "x-gateway-lane": each.lane,
    }


@dataclass(frozen=True)
class Target:
    url: str
    model: str
    headers: Callable[[Arrival], dict[str, str]] = lambda _: {}
    body: Callable[[Arrival], Json] = chat_body
    on_answer: Callable[[Result, str], None] | None = None  # with the answer's text


async def send_all(
    target: Target, arrivals: Sequence[Arrival], until_background_ends: bool = False
) -> list[Result]:
    """With `until_background_ends`, arrivals that come after that are not sent."""
    bodies = [_encode(target, arrival) for arrival in arrivals]
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=4)
    timeout = aiohttp.ClientTimeout(total=TIMEOUT_S)
    calls: dict[asyncio.Task[Result], Arrival] = {}
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        began = time.monotonic()
        for arrival, body in zip(arrivals, bodies, strict=True):
            await asyncio.sleep(began + arrival.at_s - time.monotonic())
            if until_background_ends and arrival.at_s > 0 and _background_ended(calls):
                break
            calls[asyncio.create_task(_send(session, target, arrival, body, began))] = arrival
        return await asyncio.gather(*calls)


def _background_ended(calls: dict[asyncio.Task[Result], Arrival]) -> bool:
    return all(call.done() for call, arrival in calls.items() if arrival.lane is Lane.BACKGROUND)


def _encode(target: Target, arrival: Arrival) -> bytes:
    body = target.body(arrival) | {"model": target.model}
    if arrival.stream:
        body |= {"stream": True, "stream_options": {"include_usage": True}}
    return orjson.dumps(body)


async def _send(
    session: aiohttp.ClientSession, target: Target, arrival: Arrival, body: bytes, began: float
) -> Result:
    result, due, text = Result(arrival, outcome="cut_short"), began + arrival.at_s, ""
    headers = {"content-type": "application/json"} | target.headers(arrival)
    try:
        async with session.post(
            f"{target.url}/v1/chat/completions", data=body, headers=headers
        ) as reply:
            result.queue_s = int(reply.headers.get("x-gateway-queue-ms", 0)) / 1000
            if reply.status != 200:
                result.outcome = f"http_{reply.status}"
            elif arrival.stream:
                text = await _read_stream(reply, result, due)
            elif whole := await reply.read():
                text = _read_chunk(orjson.loads(whole), result)
    except (aiohttp.ClientError, TimeoutError, orjson.JSONDecodeError):
        result.outcome = "connection_lost"
    result.total_s, result.fingerprint = time.monotonic() - due, zlib.crc32(text.encode())
    if target.on_answer:
        target.on_answer(result, text)
    return result


async def _read_stream(reply: aiohttp.ClientResponse, result: Result, due: float) -> str:
    reader, pieces = EventReader(), []
    async for received in reply.content.iter_any():
        for data in reader.feed(received):
            if data != b"[DONE]":
                result.ttft_s = result.ttft_s or time.monotonic() - due
                pieces.append(_read_chunk(orjson.loads(data), result))
    return "".join(pieces)


def _read_chunk(chunk: Json, result: Result) -> str:
    """Note what a chunk, or a whole reply, says of the answer, and return its text."""
    if usage := chunk.get("usage"):
        result.output_tokens = usage["completion_tokens"]
        result.prompt_tokens = usage.get("prompt_tokens", 0)
        result.cached_tokens = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
    if "error" in chunk:
        result.outcome = "error_event"
    for choice in chunk.get("choices", ()):
        if choice.get("finish_reason") not in (None, "abort"):
            result.outcome = "completed"
        return str((choice.get("delta") or choice.get("message") or {}).get("content") or "")
    return ""
