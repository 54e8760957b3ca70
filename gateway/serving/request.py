"""A request in flight, and the client it came from."""

import asyncio
import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Callable

import orjson

from gateway.apis.answer import Answer
from gateway.apis.routes import ROUTES
from gateway.apis.wire import Json
from gateway.errors import GatewayError, Outcome, release_frames
from gateway.telemetry.record import Record
from gateway.tenants.keys import Caller


class Client(ABC):
    """One side of an exchange: an HTTP connection, or a row of a batch."""

    address: str | None = None
    traceparent: str | None = None

    def __init__(self, path: str) -> None:
        self.path = path
        self.headers: dict[str, str] = {}  # of the reply
        self.streaming = False  # a 200 has been sent

    @abstractmethod
    def identify(self) -> Caller: ...

    @abstractmethod
    async def read(self, count_bytes: Callable[[int], None]) -> bytes:
        """The request's body. Each part is counted before it is kept."""

    @abstractmethod
    async def reply(self, status: int, body: bytes) -> None: ...

    @abstractmethod
    async def stream(self, events: bytes, last: bool = False) -> None: ...

    @abstractmethod
    def keep_alive(self) -> None:
        """The stream is admitted. From now on it must not fall silent for long."""


class Request:
    def __init__(self, client: Client) -> None:
        self.client = client
        self.id = client.headers["x-request-id"] = secrets.token_hex(16)
        self.arrived_at = time.monotonic()
        self.record = Record(
            request_id=self.id,
            route=client.path,
            client_address=client.address,
            _traceparent=client.traceparent,
        )
        self.answer: Answer | None = None
        self.unsent: list[bytes] = []  # events that the client is due
        self.cancelled: GatewayError | None = None
        self._scope: asyncio.Timeout | None = None

    def cancel(self, reason: GatewayError) -> None:
        """End the request wherever it is waiting."""
        if self._scope and not self.cancelled:
            self.cancelled = reason
            self._scope.reschedule(0)

    async def __aenter__(self) -> None:
        """The part of its life in which a request can be cancelled."""
        self._scope = asyncio.timeout(None)
        await self._scope.__aenter__()

    async def __aexit__(self, *error: object) -> None:
        scope, self._scope = self._scope, None
        assert scope
        try:
            await scope.__aexit__(*error)  # type: ignore[arg-type]
        except TimeoutError:
            assert self.cancelled
            raise self.cancelled from None

    async def flush(self, last: bool = False) -> None:
        events = b"".join(self.unsent)
        self.unsent.clear()
        await self.client.stream(events, last)

    async def finish(self, answer: Answer) -> None:
        if answer.call.stream:
            await self.flush(last=True)
            return
        record, headers = self.record, self.client.headers
        if record.lane and record.queue_s is not None:
            headers["x-gateway-preemptions"] = str(sum(record.preemptions.values()))
        if record.ttft_s is not None:
            headers["x-gateway-ttft-ms"] = str(round(record.ttft_s * 1000))
        await self._reply(200, answer.reply)

    async def fail(self, error: GatewayError) -> None:
        """A stream that has begun ends with an error event, never silently."""
        release_frames(error)
        self.record.outcome, self.record.status = error.outcome, error.outcome.status
        if error.outcome is Outcome.CLIENT_GONE:
            return
        if self.answer and (self.client.streaming or self.unsent):
            self.unsent.append(self.answer.error_event(error))
            await self.flush(last=True)
            return
        self.client.headers |= error.headers
        await self._reply(error.outcome.status, ROUTES[self.client.path].error_body(error))

    async def _reply(self, status: int, body: Json) -> None:
        await self.client.reply(status, orjson.dumps(body))
