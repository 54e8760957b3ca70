"""OpenAI's Batch API."""

from typing import Annotated, Literal

from fastapi import APIRouter, Query, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field, ValidationError

from gateway.apis.routes import ROUTES
from gateway.apis.wire import Json, parse_body
from gateway.batch.batches import Batches
from gateway.errors import GatewayError, Outcome, invalid
from gateway.store.batches import Batch, Status
from gateway.tenants.tenants import Tenants
from gateway.web.files import (
    MAX_LIFETIME_S,
    MIN_LIFETIME_S,
    documented_body,
    page_response,
    read_body,
)
from gateway.web.public import Authenticated

MAX_BODY_BYTES = 128 << 10
ENDPOINTS = [path for path, api in ROUTES.items() if api.task]
_ENDINGS = (Status.COMPLETED, Status.FAILED, Status.EXPIRED, Status.CANCELLED)

_Labels = dict[Annotated[str, Field(max_length=64)], Annotated[str, Field(max_length=512)]]


class _Expiry(BaseModel):
    anchor: Literal["created_at"] = "created_at"
    seconds: int = Field(ge=MIN_LIFETIME_S, le=MAX_LIFETIME_S)


class _Order(BaseModel):
    input_file_id: str
    endpoint: str = Field(json_schema_extra={"enum": [*ENDPOINTS]})
    completion_window: Literal["24h"]
    metadata: Annotated[_Labels, Field(max_length=16)] | None = None
    output_expires_after: _Expiry | None = None


def batch_routes(batches: Batches, tenants: Tenants) -> APIRouter:
    router = APIRouter(prefix="/v1/batches")

    # FastAPI would read a body of any size, and before it asked for a key.
    @router.post("", openapi_extra=documented_body("application/json", _order_schema()))
    async def create_batch(request: Request, caller: Authenticated) -> Json:
        order = await _read_order(request, tenants.config.server.body_timeout_s)
        lifetime_s = order.output_expires_after.seconds if order.output_expires_after else None
        return _describe(
            await batches.create(
                caller, order.input_file_id, order.endpoint, order.metadata, lifetime_s
            )
        )

    @router.get("")
    async def list_batches(
        caller: Authenticated,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
    ) -> Response:
        return page_response(await batches.page(caller.tenant, after, limit + 1), limit, _describe)

    @router.get("/{batch_id}")
    async def get_batch(batch_id: str, caller: Authenticated) -> Json:
        return _describe(await batches.find(caller.tenant, batch_id))

    @router.post("/{batch_id}/cancel")
    async def cancel_batch(batch_id: str, caller: Authenticated) -> Json:
        return _describe(await batches.cancel(caller.tenant, batch_id))

    return router


async def _read_order(request: Request, timeout_s: float) -> _Order:
    body = bytearray()
    async for data in read_body(request, timeout_s):
        body += data
        if len(body) > MAX_BODY_BYTES:
            raise GatewayError(Outcome.BODY_TOO_LARGE, "The body is over the limit of 128 KiB.")
    try:
        order = _Order.model_validate(parse_body(bytes(body)))
    except ValidationError as error:
        faults = [{**fault, "loc": ("body", *fault["loc"])} for fault in error.errors()]
        raise RequestValidationError(faults) from None
    if order.endpoint not in ENDPOINTS:
        raise invalid(f"`endpoint` must be one of {', '.join(ENDPOINTS)}.", "endpoint")
    return order


def _order_schema() -> Json:
    """Pydantic's reference to the nested model would not resolve inside the OpenAPI document."""
    schema = _Order.model_json_schema()
    schema["properties"]["output_expires_after"]["anyOf"][0] = schema.pop("$defs")["_Expiry"]
    return schema


def _describe(batch: Batch) -> Json:
    return {
        "id": batch.id,
        "object": "batch",
        "endpoint": batch.endpoint,
        "model": batch.model,
        "input_file_id": batch.input_file_id,
        "completion_window": "24h",
        "metadata": batch.labels,
        "status": batch.status,
        "errors": {"object": "list", "data": batch.errors} if batch.errors else None,
        "output_file_id": batch.output_file_id,
        "error_file_id": batch.error_file_id,
        "created_at": batch.created_at,
        "expires_at": batch.expires_at,
        "in_progress_at": batch.in_progress_at,
        "finalizing_at": batch.finalizing_at,
        "cancelling_at": batch.cancelling_at,
        **{f"{each}_at": batch.ended_at if batch.status is each else None for each in _ENDINGS},
        "request_counts": {
            "total": batch.total,
            "completed": batch.completed,
            "failed": batch.failed,
        },
        "usage": {
            "input_tokens": batch.input_tokens,
            "input_tokens_details": {"cached_tokens": batch.cached_tokens},
            "output_tokens": batch.output_tokens,
            "output_tokens_details": {"reasoning_tokens": 0},
            "total_tokens": batch.input_tokens + batch.output_tokens,
        },
    }
