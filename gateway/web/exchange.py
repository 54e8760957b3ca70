"""One inference request over plain ASGI.

Starlette's `StreamingResponse` and `BaseHTTPMiddleware` both lose clean-up on a disconnect.
"""

import asyncio
from collections.abc import Callable

from starlette.types import Receive, Scope, Send

from gateway.apis.wire import HEARTBEAT
from gateway.config.schema import MIB, Server
from gateway.errors import GatewayError, Outcome
from gateway.serving.pipeline import Pipeline
from gateway.serving.request import Client, Request
from gateway.tenants.keys import Caller
from gateway.web.callers import Identify
from gateway.web.connection import Connection

_JSON = [(b"content-type", b"application/json")]
# Proxies must neither buffer nor compress a stream.
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


def _gone() -> GatewayError:
    return GatewayError(Outcome.CLIENT_GONE, "The client hung up.")


class Exchange(Client):
    def __init__(
        self, scope: Scope, receive: Receive, send: Send, identify: Identify, server: Server
    ) -> None:
        super().__init__(scope["path"])
        self.address = scope["client"] and scope["client"][0]
        self._scope, self._receive, self._send = scope, receive, send
        self._identify, self._server = identify, server
        self._sent_headers: dict[bytes, bytes] = dict(scope["headers"])
        self.traceparent = self._sent_headers.get(b"traceparent", b"").decode("latin-1") or None
        self._body_read = False
        self._wrote = False
        self._timer: asyncio.TimerHandle | None = None
        self._beating: asyncio.Task[None] | None = None

    async def run(self, pipeline: Pipeline) -> None:
        request, connection = Request(self), Connection.of(self._scope)

        def hang_up() -> None:
            request.cancel(_gone())

        connection.on_close = hang_up
        try:
            await pipeline.serve(request)
        finally:
            connection.on_close = None
            if self._timer:
                self._timer.cancel()

    def identify(self) -> Caller:
        return self._identify(self._scope)

    async def read(self, count_bytes: Callable[[int], None]) -> bytes:
        self._check_size(int(self._sent_headers.get(b"content-length", 0)))
        if self._sent_headers.get(b"content-encoding", b"identity") != b"identity":
            raise GatewayError(Outcome.INVALID, "A compressed request body is not supported.")
        parts, size = [], 0
        try:
            async with asyncio.timeout(self._server.body_timeout_s):
                while not self._body_read:
                    message = await self._receive()
                    if message["type"] != "http.request":
                        raise _gone()
                    size += len(message["body"])
                    self._check_size(size)
                    count_bytes(len(message["body"]))
                    parts.append(message["body"])
                    self._body_read = not message["more_body"]
        except TimeoutError:
            limit_s = self._server.body_timeout_s
            raise GatewayError(Outcome.SLOW_REQUEST, f"The body took over {limit_s:g} s.") from None
        # A large body pauses the socket, and a paused socket would hide a hang-up.
        Connection.of(self._scope).flow.resume_reading()
        return b"".join(parts)

    async def reply(self, status: int, body: bytes) -> None:
        await self._start(status, [*_JSON, (b"content-length", b"%d" % len(body))])
        await self._send({"type": "http.response.body", "body": body})

    async def stream(self, events: bytes, last: bool = False) -> None:
        if not self.streaming:
            self.streaming = True
            await self._start(200, _EVENTS)
        self._wrote = True
        if last and self._timer:
            self._timer.cancel()
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})

    def keep_alive(self) -> None:
        if self._timer is None:
            self._wrote = True
            self._check_silence()

    def _check_silence(self) -> None:
        """A comment now and then keeps proxies from closing a stream that is stepping aside."""
        if not self._wrote and not (self._beating and not self._beating.done()):
            self._beating = asyncio.create_task(self._beat())
        self._wrote = False
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(self._server.heartbeat_s, self._check_silence)

    async def _beat(self) -> None:
        if self._timer and not self._timer.cancelled():
            await self.stream(HEARTBEAT)
            self._wrote = False

    async def _start(self, status: int, headers: list[tuple[bytes, bytes]]) -> None:
        headers = headers + [(key.encode(), value.encode()) for key, value in self.headers.items()]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})

    def _check_size(self, size: int) -> None:
        if size > self._server.max_body_mib * MIB:
            limit = self._server.max_body_mib
            raise GatewayError(
                Outcome.BODY_TOO_LARGE, f"The body is over the limit of {limit} MiB."
            )
