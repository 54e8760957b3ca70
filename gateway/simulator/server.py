"""The simulated engine behind vLLM's HTTP API, on loopback."""

import asyncio
import ipaddress
import socket
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from typing import Any, NamedTuple

import orjson
from aiohttp import web

from gateway.simulator.api import chat, completions, info, messages, pooling, responses
from gateway.simulator.api.call import Call, StreamCut, json_response
from gateway.simulator.api.errors import ApiError, schema_error
from gateway.simulator.api.metrics import Metrics
from gateway.simulator.engine import Engine, Serving
from gateway.simulator.faults import Faults
from gateway.simulator.model import EngineSpec, Truth

REQUESTS_KEPT = 1000
_KEEP_ALIVE_S = 5
_GUARDED_PREFIXES = ("/v1", "/v2")

Route = Callable[[Call], Awaitable[web.StreamResponse]]

_SCORING_ROUTES: dict[str, Route] = {
    **dict.fromkeys(("/rerank", "/v1/rerank", "/v2/rerank"), pooling.rerank),
    **dict.fromkeys(("/score", "/v1/score"), pooling.score),
}
_TASK_ROUTES: dict[str, dict[str, Route]] = {
    "generate": {
        "/v1/chat/completions": chat.chat,
        "/v1/completions": completions.completions,
        "/v1/responses": responses.responses,
        "/v1/messages": messages.messages,
        "/v1/messages/count_tokens": messages.count_tokens,
    },
    "embed": {"/v1/embeddings": pooling.embeddings, **_SCORING_ROUTES},
    "rerank": _SCORING_ROUTES,
}


class Received(NamedTuple):
    path: str
    headers: Mapping[str, str]
    body: Any


class Simulator:
    """A running server, and what a test may ask of it."""

    def __init__(self, engine: Engine, host: str, port: int) -> None:
        self.engine = engine
        self.model = engine.model
        self.faults = engine.faults
        self.port = port
        self.url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
        self.requests: list[Received] = []
        """The latest POST calls, oldest first. Probes are left out so as not to crowd them."""
        self._routes = _routes(engine)

    def truth(self, request_id: str) -> list[Truth]:
        """Every sequence sent under this `X-Request-Id`, in order of arrival."""
        return self.engine.truths.get(request_id, [])

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        if not self._authorized(request):
            return json_response({"error": "Unauthorized"}, 401)
        if request.path not in self._routes:
            return json_response({"detail": "Not Found"}, 404)
        method, route = self._routes[request.path]
        if request.method != method:
            return json_response({"detail": "Method Not Allowed"}, 405)
        call = Call(self.engine, request, None)
        try:
            if method == "POST":
                call.body = await _read_json(request)
                self.requests.append(Received(request.path, request.headers, call.body))
                del self.requests[:-REQUESTS_KEPT]
            return await route(call)
        except ApiError as error:
            return json_response(error.body(), error.status)
        except StreamCut as cut:
            await call.drop(cut.reset)
            return web.Response()

    def _authorized(self, request: web.BaseRequest) -> bool:
        key = self.engine.serving.api_key
        if not key or not request.path.startswith(_GUARDED_PREFIXES):
            return True
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        return scheme.lower() == "bearer" and token == key


@asynccontextmanager
async def serve(
    spec: EngineSpec,
    port: int = 0,
    model: str = "sim",
    api_key: str | None = None,
    faults: Faults | None = None,
) -> AsyncIterator[Simulator]:
    """Serve until the block ends, and then drop every connection as a crash would."""
    serving = Serving([model], f"/models/{model}", api_key)
    async with serve_engine(Engine(spec, serving, faults or Faults()), "127.0.0.1", port) as sim:
        yield sim


@asynccontextmanager
async def serve_engine(engine: Engine, host: str, port: int) -> AsyncIterator[Simulator]:
    with _bind(host, port) as listener:
        sim = Simulator(engine, *listener.getsockname()[:2])
        server = web.Server(
            sim.handle, handler_cancellation=True, access_log=None, keepalive_timeout=_KEEP_ALIVE_S
        )
        if not engine.faults.startup_s:
            listener.listen()
        tasks = [
            asyncio.create_task(engine.run()),
            asyncio.create_task(_accept(server, listener, engine.faults.startup_s)),
        ]
        try:
            yield sim
        finally:
            for task in tasks:
                task.cancel()
            await _drop_connections(server)
            await asyncio.wait(tasks)
            await server.shutdown(1)


async def _accept(server: web.Server, listener: socket.socket, startup_s: float) -> None:
    # Like vLLM while it loads, the port is taken but refuses connections.
    await asyncio.sleep(startup_s)
    accepting = await asyncio.get_running_loop().create_server(server, sock=listener, backlog=2048)
    try:
        await asyncio.Future()
    finally:
        accepting.close()


async def _drop_connections(server: web.Server) -> None:
    # A connection that has just been accepted takes a few turns of the loop to be listed.
    for _ in range(4):
        for connection in server.connections:
            if connection.transport:
                connection.transport.abort()
        await asyncio.sleep(0)


def _bind(host: str, port: int) -> socket.socket:
    address = ipaddress.ip_address("127.0.0.1" if host == "localhost" else host)
    if not address.is_loopback:
        raise ValueError(f"the simulator listens only on loopback, not on {host}")
    listener = socket.socket(socket.AF_INET6 if address.version == 6 else socket.AF_INET)
    try:
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind((str(address), port))
    except OSError:
        listener.close()
        raise
    return listener


async def _read_json(request: web.BaseRequest) -> Any:
    # Read from the stream, because vLLM has no limit on the body and aiohttp's `read` has.
    data = await request.content.read()
    if request.content_type != "application/json":
        raise schema_error(["Unsupported Media Type: Only 'application/json' is allowed"])
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError as error:
        problem = {"type": "json_invalid", "loc": ("body", error.pos), "msg": "JSON decode error"}
        raise schema_error([problem], f"body.{error.pos}") from None


def _routes(engine: Engine) -> dict[str, tuple[str, Route]]:
    gets: dict[str, Route] = {
        "/health": info.health,
        "/version": info.version,
        "/v1/models": info.models,
        "/metrics": Metrics(engine).serve,
    }
    posts = {"/tokenize": info.tokenize, "/detokenize": info.detokenize}
    routes: dict[str, tuple[str, Route]] = {path: ("GET", route) for path, route in gets.items()}
    for path, route in (posts | _TASK_ROUTES[engine.spec.task]).items():
        routes[path] = ("POST", route)
    return routes
