"""What every FastAPI app here shares: errors in OpenAI's shape, and a request id."""

import secrets

from fastapi import FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from gateway.apis.call import Call
from gateway.apis.routes import ROUTES
from gateway.errors import GatewayError, Outcome, invalid
from gateway.serving.pipeline import internal_error


def new_app(title: str, openapi_url: str | None = None) -> FastAPI:
    # The interactive docs pages load scripts from outside, so they are off.
    app = FastAPI(
        title=title, openapi_url=openapi_url, docs_url=None, redoc_url=None, redirect_slashes=False
    )
    for kind in (GatewayError, RequestValidationError, HTTPException, ClientDisconnect):
        app.add_exception_handler(kind, _respond)
    app.add_middleware(_LastResort)
    return app


async def _respond(request: Request, error: Exception) -> JSONResponse:
    refusal = _translate(request, error)
    headers = {**refusal.headers, **(getattr(error, "headers", None) or {})}
    body = ROUTES.get(request.url.path, Call).error_body(refusal)
    return JSONResponse(body, refusal.outcome.status, headers)


def _translate(request: Request, error: Exception) -> GatewayError:
    if isinstance(error, GatewayError):
        return error
    if isinstance(error, RequestValidationError):
        fault = error.errors()[0]
        where = ".".join(str(step) for step in fault["loc"][1:]) or "body"
        return invalid(f"`{where}`: {fault['msg']}.", where)
    if isinstance(error, HTTPException) and error.status_code in (404, 405):
        outcome = Outcome.NOT_FOUND if error.status_code == 404 else Outcome.WRONG_METHOD
        return GatewayError(outcome, f"There is no {request.method} route at this path.")
    if isinstance(error, HTTPException):
        return invalid(str(error.detail))
    return GatewayError(Outcome.CLIENT_GONE, "The client hung up.")


class _LastResort:
    """Adds the request id, and turns a bug into a 500 whose log line quotes no input."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id, started = secrets.token_hex(16), False

        async def send_with_id(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [*message["headers"], (b"x-request-id", request_id.encode())]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            failure = internal_error(error, request_id)
            if not started:
                await (await _respond(Request(scope), failure))(scope, receive, send_with_id)
