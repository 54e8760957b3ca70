"""Describes the inference routes in `/openapi.json`. Their requests never pass through FastAPI."""

from fastapi import APIRouter

from gateway.apis.call import Call
from gateway.apis.routes import ROUTES
from gateway.apis.wire import Json

_TEXT: Json = {"type": "string"}
_TEXTS: Json = {"anyOf": [_TEXT, {"type": "array", "items": _TEXT}]}
_COUNT: Json = {"type": "integer", "minimum": 1}
_MESSAGE: Json = {
    "type": "object",
    "required": ["role", "content"],
    "properties": {"role": {"enum": ["user", "assistant"]}, "content": _TEXT},
}
_CONTENT: dict[str, Json] = {
    "messages": {"type": "array", "items": _MESSAGE, "minItems": 1},
    "tools": {"type": "array", "items": {"type": "object"}},
    "previous_input_messages": {"type": "array", "items": {"type": "object"}},
    "tokens": {"type": "array", "items": {"type": "integer"}},
}


def inference_routes() -> APIRouter:
    router = APIRouter()
    for path, api in ROUTES.items():
        body = {"required": True, "content": {"application/json": {"schema": _schema(api)}}}
        about = "Takes what vLLM takes at this path. Fields that are not listed pass through."
        extra = {"requestBody": body, "security": [{"HTTPBearer": []}]}
        router.add_api_route(
            path, _unreached, methods=["POST"], name=path, description=about, openapi_extra=extra
        )
    return router


def _schema(api: type[Call]) -> Json:
    properties = {name: _CONTENT.get(name, _TEXTS) for name in api.content_fields}
    properties |= {"model": _TEXT, "service_tier": {"enum": ["auto", "default", "flex"]}}
    if api.task == "generate":
        limit = api.max_tokens_field or "max_tokens"
        properties |= {"stream": {"type": "boolean"}, limit: _COUNT, "cache_salt": _TEXT}
    return {"type": "object", "properties": properties}


async def _unreached() -> None:
    """The route exists so that it is documented, and so that other methods get a 405."""
