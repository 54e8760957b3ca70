"""What every API has in common. A new API subclasses `Call` and is listed in `routes.py`."""

from typing import Any, ClassVar

import orjson

from gateway.apis import fields, media, wire
from gateway.apis.answer import Answer, Upstream
from gateway.apis.wire import Json
from gateway.config.engine import Task
from gateway.config.schema import Server
from gateway.errors import GatewayError, invalid

_SERVICE_TIERS = ("auto", "default", "flex", "scale", "priority", "fast", "ultrafast")
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}


class Call:
    """A client's request, checked and made safe to forward."""

    task: ClassVar[Task | None] = "generate"  # None: any engine's tokenizer will do
    content_fields: ClassVar[tuple[str, ...]] = ()  # the prompt, in the order it is templated
    max_tokens_field: ClassVar[str | None] = None
    media_takes_uuid: ClassVar[bool] = True

    def __init__(self, path: str, body: Json) -> None:
        wire.check_depth(body)
        self.path = path
        self.body = body
        self.model = fields.string(body, "model") or ""
        self.client_salt = fields.string(body, "cache_salt")
        self.user = body["user"] if isinstance(body.get("user"), str) else None
        self.service_tier = fields.string(body, "service_tier")
        if self.service_tier and self.service_tier not in _SERVICE_TIERS:
            raise invalid(
                f"`service_tier` must be one of {', '.join(_SERVICE_TIERS)}.", "service_tier"
            )
        fields.apply_policy(body)

        self.stream = False
        self.prompts = 1  # a list of prompts may be sent in parts
        self.choices = 1  # answers to each
        self.max_tokens: int | None = None
        self.limited_by_default = False
        self.needs_schema = False
        self.has_token_inputs = False
        self.media_items = 0
        self.read()

    def read(self) -> None:
        """Check the API's own fields, and note the request's size."""

    def seal(self, salt: str, request_id: str, server: Server) -> None:
        """Bind the request to its tenant's cache."""
        fields.check_template_kwargs(self.body, server.template_kwargs)
        content = [self.body.get(name) for name in self.content_fields if name != "tools"]
        self.media_items = media.secure(content, salt, server.media_hosts, self.media_takes_uuid)
        if self.task:
            self.body["cache_salt"] = salt

    def limit_output(self, max_tokens: int) -> None:
        """Give a request with no limit of its own this one."""
        if self.max_tokens_field and (self.max_tokens is None or self.limited_by_default):
            self.max_tokens = self.body[self.max_tokens_field] = max_tokens
            self.limited_by_default = True

    def text(self) -> bytes:
        """The prompt as bytes. A longer conversation starts with the bytes of a shorter one."""
        content = self.content()
        return orjson.dumps(media.without_bytes(content) if self.media_items else content)

    def content(self) -> list[Any]:
        """The fields that the engine makes the prompt from."""
        return [self.body[name] for name in self.content_fields if self.body.get(name)]

    def prompt_ids(self) -> list[int] | None:
        """The prompt's tokens, if the client sent it so."""
        return None

    def count_request(self) -> Upstream | None:
        """How to have the engine count this very prompt, if it can."""
        return None

    def answer(self) -> Answer:
        return Answer(self)

    @staticmethod
    def error_body(error: GatewayError) -> Json:
        status = error.outcome.status
        kind = (
            "server_error" if status >= 500 else _ERROR_TYPES.get(status, "invalid_request_error")
        )
        code = error.outcome.code
        return {
            "error": {"message": error.message, "type": kind, "param": error.param, "code": code}
        }
