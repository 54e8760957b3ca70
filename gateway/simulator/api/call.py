"""One HTTP call: reading its body, and writing a reply or a stream, faults included."""

import asyncio
import random
import socket
import struct
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

import orjson
from aiohttp import web
from pydantic import BaseModel, Field, ValidationError

from gateway.simulator.api.errors import ApiError, Json, from_validation
from gateway.simulator.engine import Engine

DONE = b"data: [DONE]\n\n"


class Body(BaseModel):
    """Fields common to every route. As in vLLM, unknown ones are accepted."""

    model: str | None = None
    request_id: str | None = None
    cache_salt: str | None = Field(None, min_length=1)
    priority: int = 0


B = TypeVar("B", bound=Body)


class StreamCut(Exception):
    """A fault ends the reply here, with no finish reason and no closing event."""

    def __init__(self, reset: bool) -> None:
        self.reset = reset


@dataclass
class Call:
    engine: Engine
    request: web.BaseRequest
    body: Any
    id: str = ""

    @property
    def model_name(self) -> str:
        return self.engine.serving.names[0]

    def parse(self, schema: type[B]) -> B:
        try:
            body = schema.model_validate(self.body)
        except ValidationError as error:
            raise from_validation(error) from None
        if body.model and body.model not in self.engine.serving.names:
            message = f"The model `{body.model}` does not exist."
            raise ApiError(message, "model", 404, "NotFoundError")
        self.id = self.request.headers.get("X-Request-Id") or body.request_id or random_id()
        return body

    async def stream(self, frames: AsyncIterator[bytes]) -> web.StreamResponse:
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream; charset=utf-8"})
        try:
            await response.prepare(self.request)
            async for data in frames:
                await self._write(response, data)
        except StreamCut as cut:
            if cut.reset:
                await self.drop(reset=True)
        except ConnectionError:
            pass  # The caller has hung up; leaving the generation aborts it.
        return response

    async def drop(self, reset: bool) -> None:
        # A reset can overtake data that the peer has not read, so give it a moment.
        await asyncio.sleep(0.02)
        if transport := self.request.transport:
            # Lingering for no time makes the close a reset.
            linger = struct.pack("ii", reset, 0)
            peer = transport.get_extra_info("socket")
            peer.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            transport.abort()

    async def _write(self, response: web.StreamResponse, data: bytes) -> None:
        if not self.engine.faults.split_writes:
            await response.write(data)
            return
        for start in range(len(data)):
            await response.write(data[start : start + 1])
            await asyncio.sleep(0)


def random_id() -> str:
    return f"{random.getrandbits(64):016x}"


def json_response(body: Json, status: int = 200) -> web.Response:
    return web.Response(body=orjson.dumps(body), status=status, content_type="application/json")


def frame(event: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(event)


def named_frames(events: Iterable[Json]) -> bytes:
    return b"".join(b"event: %b\n%b" % (event["type"].encode(), frame(event)) for event in events)
