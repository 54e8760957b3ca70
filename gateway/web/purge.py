"""The admin port's routes for stored data."""

from fastapi import APIRouter

from gateway.apis.wire import Json
from gateway.batch.batches import Batches
from gateway.batch.purge import purge
from gateway.store.usage import Meter
from gateway.telemetry.metrics import RequestMetrics


def storage_routes(batches: Batches, meter: Meter, metrics: RequestMetrics) -> APIRouter:
    router = APIRouter()

    @router.post("/tenants/{name}/purge")
    async def purge_tenant(name: str) -> Json:
        return await purge(name, batches, meter, metrics)

    @router.post("/usage/flush")
    async def flush_usage() -> Json:
        await meter.flush()
        return {}

    return router
