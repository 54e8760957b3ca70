"""Anthropic's `/v1/messages` and its `count_tokens`."""

from typing import Any

from gateway.apis import fields, wire
from gateway.apis.answer import Answer, Upstream
from gateway.apis.call import Call
from gateway.apis.events import EventAnswer, count_plain_chat
from gateway.apis.wire import Json
from gateway.errors import GatewayError, invalid

_COUNTED = ("system", "messages", "tools", "tool_choice", "chat_template_kwargs")
_ATTRIBUTION = "x-anthropic-billing-header"
_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


class _AnthropicCall(Call):
    content_fields = ("tools", "system", "messages")
    media_takes_uuid = False

    def read(self) -> None:
        fields.objects(self.body, "messages", required=True)

    def content(self) -> list[Any]:
        """Without Claude Code's attribution, which changes at every turn and which vLLM drops."""
        body, system = self.body, self.body.get("system")
        if isinstance(system, list):
            system = [block for block in system if not _is_attribution(block)]
        return [part for part in (body.get("tools"), system, body["messages"]) if part]

    @staticmethod
    def error_body(error: GatewayError) -> Json:
        status = error.outcome.status
        kind = _ERROR_TYPES.get(status, "api_error" if status >= 500 else "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": error.message}}


class CountTokensCall(_AnthropicCall):
    task = None


class MessagesCall(_AnthropicCall):
    def read(self) -> None:
        super().read()
        body = self.body
        self.stream = fields.flag(body, "stream")
        self.max_tokens = fields.count(body, "max_tokens")
        if self.max_tokens is None:
            raise invalid("`max_tokens` is required.", "max_tokens")
        output_format = fields.mapping(body, "output_config").get("format")
        self.needs_schema = fields.has_grammar(body, output_format)
        user = fields.mapping(body, "metadata").get("user_id")
        self.user = user if isinstance(user, str) else None

    def count_request(self) -> Upstream:
        body = self.body
        return count_plain_chat(body, body.get("system"), body["messages"]) or Upstream(
            "/v1/messages/count_tokens", {name: body[name] for name in _COUNTED if name in body}
        )

    def answer(self) -> Answer:
        return MessagesAnswer(self)


class MessagesAnswer(EventAnswer):
    _stopped = False

    def read_event(self, data: Json) -> None:
        if data["type"] == "message_start":
            self.relabel(data["message"])
            self.usage.prompt_tokens = data["message"].get("usage", {}).get("input_tokens")
        elif data["type"] == "message_delta":
            _require_stop_reason(data["delta"])
            self.settle(data["usage"])
            self._stopped = True
        elif data["type"] == "message_stop":
            if not self._stopped:
                raise wire.BrokenReplyError("its stream ended early")
            self.complete = True

    def relabel(self, reply: Json) -> Json:
        self.service_tier = None  # this API has no such field
        return super().relabel(reply)

    def take(self, reply: Json) -> None:
        _require_stop_reason(reply)
        super().take(reply)

    def settle(self, usage: Json) -> None:
        # Here `input_tokens` leaves out what was read from or written to the cache.
        parts = ("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens")
        self.usage.prompt_tokens = sum(usage.get(name) or 0 for name in parts)
        self.usage.completion_tokens = usage["output_tokens"]
        self.settle_cached(usage, parts[1], parts[2] if parts[2] in usage else parts[0])

    def error_event(self, error: GatewayError) -> bytes:
        return wire.named_event(self.call.error_body(error))


def _is_attribution(block: object) -> bool:
    text = block.get("text") if isinstance(block, dict) else None
    return isinstance(text, str) and text.startswith(_ATTRIBUTION)


def _require_stop_reason(holder: Json) -> None:
    """vLLM has no Anthropic name for an abort, and gives none."""
    if not holder.get("stop_reason"):
        raise wire.BrokenReplyError("it aborted the request")
