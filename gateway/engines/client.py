"""HTTP calls to one engine. Their headers are built here, and none comes from a client."""

import ssl
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from weakref import WeakSet

import aiohttp
import orjson
from yarl import URL

from gateway.apis import wire
from gateway.apis.answer import Upstream
from gateway.apis.wire import BrokenReplyError, EngineRefusalError, Json
from gateway.config.engine import EngineConfig
from gateway.errors import ConfigError

# vLLM closes an idle connection after 5 s, and reusing one at that moment loses the call.
KEEP_ALIVE_S = 4
CONNECT_TIMEOUT_S = 5
PROBE_TIMEOUT = aiohttp.ClientTimeout(total=10)

# Everything that a call can raise when the engine, not the request, is at fault.
UNREACHABLE = (aiohttp.ClientError, BrokenReplyError, TimeoutError)
NEVER_ARRIVED = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)


@dataclass(frozen=True)
class Access:
    """What it takes to connect to an engine."""

    api_key: str | None = field(default=None, repr=False)
    ca_pem: str | None = None
    server_name: str | None = None  # in its certificate, when it is reached by address

    @classmethod
    def read(cls, config: EngineConfig) -> "Access":
        try:
            ca_pem = config.ca_file.read_text("utf-8-sig") if config.ca_file else None
            access = cls(config.read_api_key(), ca_pem)
            access.tls()
        except (OSError, ValueError) as error:
            raise ConfigError(f"engines.{config.name}.ca_file: {error}") from error
        return access

    def tls(self) -> ssl.SSLContext | bool:
        return ssl.create_default_context(cadata=self.ca_pem) if self.ca_pem else True


class EngineClient:
    def __init__(self, url: str, access: Access) -> None:
        self.model = ""  # what the engine calls its model
        self._url = url.rstrip("/").removesuffix("/v1")
        self._urls: dict[str, URL] = {}
        self._responses: WeakSet[aiohttp.ClientResponse] = WeakSet()
        self._server_name = access.server_name
        headers = {"Content-Type": "application/json"}
        if access.api_key:
            headers["Authorization"] = f"Bearer {access.api_key}"
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=KEEP_ALIVE_S, ssl=access.tls()
            ),
            headers=headers,
            skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_TIMEOUT_S),
        )

    async def close(self) -> None:
        """Drop every connection, which fails the calls in flight."""
        for response in list(self._responses):
            response.close()  # closing the session alone would leave their readers waiting
        await self._session.close()

    async def send(self, upstream: Upstream, request_id: str) -> aiohttp.ClientResponse:
        """Start a call. The caller closes the response, and closing it early aborts the request."""
        response = await self._request(
            "POST",
            upstream.path,
            data=orjson.dumps(upstream.body | {"model": self.model}),
            headers={"X-Request-Id": request_id},
        )
        if response.status != 200:
            raise await _refusal(response)
        self._responses.add(response)
        return response

    async def ask(self, upstream: Upstream, request_id: str = "gateway") -> Json:
        async with await self.send(upstream, request_id) as response:
            return wire.parse_reply(await response.read())

    async def chunks(self, upstream: Upstream, request_id: str) -> AsyncIterator[Json]:
        reader = wire.EventReader()
        async with await self.send(upstream, request_id) as response:
            async for received in response.content.iter_any():
                for data in reader.feed(received):
                    if data != b"[DONE]":
                        yield wire.parse_reply(data)

    async def get(self, path: str) -> bytes:
        async with await self._request("GET", path, timeout=PROBE_TIMEOUT) as response:
            if response.status != 200:
                raise await _refusal(response)
            return await response.read()

    async def _request(self, method: str, path: str, **options: object) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise aiohttp.ClientConnectionError("the engine has left")
        url = self._urls.get(path) or self._urls.setdefault(path, URL(self._url + path))
        return await self._session.request(
            method,
            url,
            allow_redirects=False,
            server_hostname=self._server_name,
            **options,  # type: ignore[arg-type]
        )


async def _refusal(response: aiohttp.ClientResponse) -> EngineRefusalError:
    async with response:
        try:
            return EngineRefusalError(response.status, orjson.loads(await response.read()))
        except orjson.JSONDecodeError:
            return EngineRefusalError(response.status, None)
