"""The status page: an open shell, and the data behind an admin key."""

import time

import orjson
from fastapi import APIRouter, Response

from gateway.serving.fleet import Fleet
from gateway.telemetry.gauges import engine_status, queue_statuses
from gateway.telemetry.log import Log

RECENT_REQUESTS = 50


def page_routes() -> APIRouter:
    return APIRouter()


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
        return Response(orjson.dumps(data), media_type="application/json")

    return router
