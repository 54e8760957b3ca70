"""What tenants can reach, on the public port and on listeners."""

from collections.abc import Sequence
from typing import Annotated

from fastapi import APIRouter, Depends, Request, Response
from fastapi.security import HTTPBearer
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from gateway.apis.responses import STATELESS
from gateway.apis.routes import ROUTES
from gateway.apis.wire import Json
from gateway.errors import GatewayError, Outcome
from gateway.serving.fleet import Fleet
from gateway.serving.pipeline import Pipeline
from gateway.telemetry.log import Log
from gateway.tenants.keys import Caller
from gateway.tenants.tenants import Tenants
from gateway.web import openapi
from gateway.web.callers import Identify
from gateway.web.errors import new_app
from gateway.web.exchange import Exchange

_EXPOSED_HEADERS = [
    "retry-after",
    "x-request-id",
    *(f"x-gateway-{name}" for name in ("lane", "queue-ms", "ttft-ms", "preemptions")),
    *(
        f"x-ratelimit-{name}-{unit}"
        for name in ("limit", "remaining", "reset")
        for unit in ("requests", "tokens")
    ),
]


async def _caller(request: Request) -> Caller:
    caller: Caller = request.app.state.identify(request.scope)
    request.app.state.tenants.settings(caller.tenant)
    return caller


async def _documented(
    caller: Annotated[Caller, Depends(_caller)],
    _: Annotated[object, Depends(HTTPBearer(auto_error=False))],
) -> Caller:
    return caller


# A route that takes this serves enabled tenants only.
Authenticated = Annotated[Caller, Depends(_documented)]


def public_app(
    pipeline: Pipeline, tenants: Tenants, identify: Identify, routers: Sequence[APIRouter]
) -> ASGIApp:
    api = new_app("spyre-gateway", openapi_url="/openapi.json")
    api.state.identify, api.state.tenants = identify, tenants
    for router in (*routers, openapi.inference_routes()):
        api.include_router(router)

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] == "POST" and scope["path"] in ROUTES:
            await Exchange(scope, receive, send, identify, tenants.config.server).run(pipeline)
        else:
            await api(scope, receive, send)

    if origins := tenants.config.server.cors_origins:
        methods = ["GET", "POST", "DELETE"]
        return CORSMiddleware(app, origins, methods, ["*"], expose_headers=_EXPOSED_HEADERS)
    return app


def tenant_routes(pipeline: Pipeline, tenants: Tenants, fleet: Fleet, log: Log) -> APIRouter:
    router = APIRouter()

    def models_of(caller: Caller) -> dict[str, Json]:
        tenant = tenants.settings(caller.tenant)
        return {
            name: _describe_model(name, fleet, model)
            for name, model in tenants.config.models.items()
            if tenant.may_use(model)
        }

    @router.get("/health")
    async def health() -> Response:
        return Response(status_code=200 if fleet.ready and not pipeline.closing else 503)

    @router.get("/v1/models")
    async def list_models(caller: Authenticated) -> Json:
        return {"object": "list", "data": list(models_of(caller).values())}

    @router.get("/v1/models/{name:path}")
    async def get_model(name: str, caller: Authenticated) -> Json:
        if model := models_of(caller).get(name):
            return model
        raise GatewayError(Outcome.UNKNOWN_MODEL, "That model does not exist.", param="model")

    @router.get("/gateway/requests/{request_id}")
    async def get_record(request_id: str, caller: Authenticated) -> Response:
        if line := log.find(request_id, caller.tenant):
            return Response(line, media_type="application/json")
        raise GatewayError(Outcome.NOT_FOUND, "No recent request of yours has that id.")

    @router.api_route(
        "/v1/responses/{_:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False
    )
    async def stored_response(caller: Authenticated) -> None:
        raise GatewayError(Outcome.NOT_FOUND, STATELESS)

    return router


def _describe_model(name: str, fleet: Fleet, model: str) -> Json:
    pool = fleet.pools[model]
    contexts = [shape.context for shape in pool.shapes]
    contexts += [each.config.max_model_len or 0 for each in pool.engines if not each.findings]
    return {
        "id": name,
        "object": "model",
        "created": 0,
        "owned_by": "spyre-gateway",
        "max_model_len": max(contexts, default=0) or None,
    }
