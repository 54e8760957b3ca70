"""Limits on connections, which ASGI cannot see: their number, and slow or silent peers."""

import asyncio
from collections.abc import Callable
from typing import Any, ClassVar

from starlette.types import Scope
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from gateway.config.schema import Server

MAX_HEADER_BYTES = 64 << 10
_REFUSAL = (
    "HTTP/1.1 {status}\r\ncontent-type: application/json\r\nconnection: close\r\n"
    "retry-after: 5\r\n\r\n"
    '{{"error":{{"message":"{message}","type":"connection_error","param":null,"code":null}}}}'
)


class Connection(HttpToolsProtocol):
    limits: ClassVar[Callable[[], Server]]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        # Told of a hang-up directly, which saves every request a task that waits for one.
        self.on_close: Callable[[], None] | None = None
        self._header_bytes: int | None = 0  # None while no headers are due
        self._read_timer: asyncio.TimerHandle | None = None
        self._write_timer: asyncio.TimerHandle | None = None

    @classmethod
    def limited_by(cls, limits: Callable[[], Server]) -> type["Connection"]:
        return type(cls.__name__, (cls,), {"limits": staticmethod(limits)})

    @staticmethod
    def of(scope: Scope) -> "Connection":
        connection: Connection = scope["state"]["connection"]
        return connection

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        if len(self.connections) > type(self).limits().max_connections:
            self._refuse("503 Service Unavailable", "The gateway has too many connections.")
        else:
            self._expect_headers()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        for timer in (self._read_timer, self._write_timer):
            if timer:
                timer.cancel()
        if self.on_close:
            self.on_close()
        self.scope = self.cycle = None  # type: ignore[assignment]  # both refer back to this

    def data_received(self, data: bytes) -> None:
        unfinished = self._header_bytes
        super().data_received(data)
        if self._header_bytes is not None:
            self._header_bytes += len(data) if unfinished is not None else 0
            self._check_header_size(self._header_bytes)
        if self._header_bytes is not None or self.cycle.response_complete:
            self._expect_headers()

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self.scope["state"]["connection"] = self
        self._header_bytes = self._header_bytes or 0

    def on_headers_complete(self) -> None:
        self._header_bytes = None
        self._cancel_read_timer()
        if not self._check_header_size(sum([len(key) + len(value) for key, value in self.headers])):
            self._header_bytes = 0
            raise ValueError("stops the parser")
        super().on_headers_complete()

    def send_400_response(self, msg: str) -> None:
        self._refuse("400 Bad Request", "This is not a valid HTTP request.")

    def on_body(self, body: bytes) -> None:
        # The rest of a body that has been refused may be sent, but not for ever.
        if self.cycle.response_complete and not self._read_timer:
            limit_s = type(self).limits().body_timeout_s
            self._read_timer = self.loop.call_later(limit_s, self.transport.abort)
        super().on_body(body)

    def pause_writing(self) -> None:
        super().pause_writing()
        limit_s = type(self).limits().write_timeout_s
        self._write_timer = self.loop.call_later(limit_s, self.transport.abort)

    def resume_writing(self) -> None:
        super().resume_writing()
        if self._write_timer:
            self._write_timer.cancel()

    def _check_header_size(self, size: int) -> bool:
        if size > MAX_HEADER_BYTES:
            self._refuse("431 Request Header Fields Too Large", "The headers are over 64 KiB.")
        return size <= MAX_HEADER_BYTES

    def _expect_headers(self) -> None:
        if not self._read_timer:
            self._read_timer = self.loop.call_later(
                type(self).limits().header_timeout_s,
                self._refuse,
                "408 Request Timeout",
                "The headers took too long.",
            )

    def _cancel_read_timer(self) -> None:
        if self._read_timer:
            self._read_timer.cancel()
            self._read_timer = None

    def _refuse(self, status: str, message: str) -> None:
        if not self.transport.is_closing():
            self.transport.write(_REFUSAL.format(status=status, message=message).encode())
            self.transport.close()
