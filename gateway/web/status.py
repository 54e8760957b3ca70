"""The status page: an open shell, and the data behind an admin key."""

import time
from collections.abc import Awaitable, Callable
from importlib import resources

import orjson
from fastapi import APIRouter, Response

from gateway.serving.fleet import Fleet
from gateway.telemetry.gauges import engine_status, queue_statuses
from gateway.telemetry.log import Log

RECENT_REQUESTS = 50
_FILES = {
    "/": ("status.html", "text/html"),
    "/status.css": ("status.css", "text/css"),
    "/status.js": ("status.js", "text/javascript"),
}
# The page holds an admin key and shows text that clients wrote. With trusted types required and
# none allowed, the browser refuses any attempt to treat a string as markup.
_HEADERS = {
    "content-security-policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    ),
    "x-content-type-options": "nosniff",
    "cache-control": "no-store",
}


def page_routes() -> APIRouter:
    router = APIRouter(include_in_schema=False)
    for path, (name, media_type) in _FILES.items():
        router.get(path)(_serve_file(name, media_type))
    return router


def _serve_file(name: str, media_type: str) -> Callable[[], Awaitable[Response]]:
    content = (resources.files("gateway.web") / "static" / name).read_bytes()

    async def serve() -> Response:
        return Response(content, headers=_HEADERS, media_type=media_type)

    return serve


def data_routes(fleet: Fleet, log: Log) -> APIRouter:
    router = APIRouter()

    @router.get("/status")
    async def status() -> Response:
        now = time.monotonic()
        data = {
            "engines": [engine_status(each, now) for each in fleet.engines.values()],
            "queues": queue_statuses(fleet.schedulers, now),
            "requests": [orjson.Fragment(line) for line in log.latest(RECENT_REQUESTS)],
        }
        return Response(orjson.dumps(data), headers=_HEADERS, media_type="application/json")

    return router
