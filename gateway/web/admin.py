"""The admin port. Probes and metrics are open; what changes state or lists requests is not."""

import asyncio
import hmac
import time
from collections.abc import AsyncIterator, Sequence

from fastapi import APIRouter, Depends, FastAPI, Request, Response
from fastapi.responses import StreamingResponse
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, ProcessCollector, generate_latest

from gateway.apis.wire import Json
from gateway.engines.engine import Engine
from gateway.errors import GatewayError, Outcome
from gateway.serving.fleet import Fleet
from gateway.serving.pipeline import Pipeline
from gateway.telemetry.gauges import EngineStatus, Snapshot, engine_status
from gateway.telemetry.log import Log
from gateway.telemetry.metrics import RequestMetrics
from gateway.tenants.tenants import Tenants
from gateway.web.callers import presented_key
from gateway.web.errors import new_app


def admin_app(
    tenants: Tenants, local_key: str, open_to_all: Sequence[APIRouter], keyed: Sequence[APIRouter]
) -> FastAPI:
    """`local_key` is for commands run by whoever can read `state_dir`."""

    async def require_admin(request: Request) -> None:
        key = presented_key(dict(request.scope["headers"]))
        if not hmac.compare_digest(key.encode(), local_key.encode()):
            tenants.keyring.check_admin(key)

    app = new_app("spyre-gateway admin")
    for router in open_to_all:
        app.include_router(router)
    for router in keyed:
        app.include_router(router, dependencies=[Depends(require_admin)])
    return app


def probe_routes(pipeline: Pipeline, fleet: Fleet, metrics: RequestMetrics) -> APIRouter:
    router, process = APIRouter(), ProcessCollector(registry=None)

    @router.get("/healthz")
    async def alive() -> Response:
        return Response("ok\n")

    @router.get("/readyz")
    async def ready() -> Response:
        serves = fleet.ready and not pipeline.closing
        return Response("ok\n") if serves else Response("unready\n", 503)

    @router.get("/engines/{name}/healthz")
    async def engine_healthy(name: str) -> Response:
        sickness = _find(fleet, name).sickness
        return Response(f"{sickness}\n", 503) if sickness else Response("ok\n")

    @router.get("/metrics")
    async def scrape() -> Response:
        snapshot = Snapshot(fleet.engines.values(), fleet.schedulers, time.monotonic())

        async def page() -> AsyncIterator[bytes]:
            yield generate_latest(process) + await asyncio.to_thread(generate_latest, snapshot)
            for piece in metrics.page():
                yield piece
                await asyncio.sleep(0)  # a large site's page must not stall the streams

        return StreamingResponse(page(), media_type=CONTENT_TYPE_PLAIN_0_0_4)

    return router


def control_routes(tenants: Tenants, fleet: Fleet, log: Log) -> APIRouter:
    router = APIRouter()

    def set_draining(name: str, draining: bool) -> EngineStatus:
        engine = _find(fleet, name)
        engine.draining = draining
        fleet.pools[engine.config.model].engines_changed()
        log.event("engine_draining" if draining else "engine_resumed", engine=name)
        return engine_status(engine, time.monotonic())

    @router.get("/engines")
    async def list_engines() -> list[EngineStatus]:
        return [engine_status(each, time.monotonic()) for each in fleet.engines.values()]

    @router.get("/engines/{name}")
    async def show_engine(name: str) -> EngineStatus:
        return engine_status(_find(fleet, name), time.monotonic())

    @router.post("/engines/{name}/drain")
    async def drain(name: str) -> EngineStatus:
        return set_draining(name, True)

    @router.post("/engines/{name}/resume")
    async def resume(name: str) -> EngineStatus:
        return set_draining(name, False)

    @router.post("/tenants/{name}/rotate-salt")
    async def rotate_salt(name: str) -> Json:
        if name not in tenants.config.tenants:
            raise GatewayError(Outcome.NOT_FOUND, f"There is no tenant `{name}`.")
        groups = tenants.rotate_salt(name)
        log.event("salt_rotated", tenant=name, cache_groups=groups)
        return {"cache_groups": groups}

    return router


def _find(fleet: Fleet, name: str) -> Engine:
    if name not in fleet.engines:
        raise GatewayError(Outcome.NOT_FOUND, f"There is no engine `{name}`.")
    return fleet.engines[name]
