"""OpenAI's `/v1/responses`, without stored state: the engine's store has no owners."""

from gateway.apis import fields, wire
from gateway.apis.answer import Answer, Upstream
from gateway.apis.call import Call
from gateway.apis.events import EventAnswer, count_plain_chat
from gateway.apis.wire import Json
from gateway.config.schema import Server
from gateway.errors import GatewayError, invalid

STATELESS = "This server stores no responses. Send the whole conversation in `input`."
# Tools that the client runs. The engine would run any other kind itself.
_CLIENT_TOOLS = ("function", "custom", "namespace")


class ResponsesCall(Call):
    content_fields = ("tools", "instructions", "input", "previous_input_messages")
    max_tokens_field = "max_output_tokens"
    media_takes_uuid = False

    def read(self) -> None:
        body = self.body
        self.stream = fields.flag(body, "stream")
        self.max_tokens = fields.count(body, "max_output_tokens")
        self.needs_schema = fields.has_grammar(body, fields.mapping(body, "text").get("format"))
        if isinstance(body.get("input"), str):
            self._turns = [{"role": "user", "content": body["input"]}]
        else:
            self._turns = fields.objects(body, "input", required=True)
        self._refuse_state()
        if any(tool.get("type") not in _CLIENT_TOOLS for tool in fields.objects(body, "tools")):
            raise invalid("Only function tools are allowed: the engine runs none itself.", "tools")

    def _refuse_state(self) -> None:
        for name in ("previous_response_id", "conversation", "background"):
            if self.body.pop(name, None):
                raise invalid(f"`{name}` is not supported. {STATELESS}", name)
        if any(turn.get("type") == "item_reference" for turn in self._turns):
            raise invalid(f"`item_reference` is not supported. {STATELESS}", "input")
        self.body["store"] = False

    def seal(self, salt: str, request_id: str, server: Server) -> None:
        super().seal(salt, request_id, server)
        self.body["request_id"] = f"resp_{request_id}"

    def count_request(self) -> Upstream | None:
        return count_plain_chat(self.body, self.body.get("instructions"), self._turns)

    def answer(self) -> Answer:
        return ResponsesAnswer(self)


class ResponsesAnswer(EventAnswer):
    _sequence_number = -1

    def read_event(self, data: Json) -> None:
        self._sequence_number = data.get("sequence_number", self._sequence_number)
        if data["type"] in ("error", "response.failed"):
            raise wire.EngineRefusalError(200, data.get("response", data))
        if "response" in data:
            self.relabel(data["response"])
        if data["type"] in ("response.completed", "response.incomplete"):
            self.take(data["response"])

    def take(self, reply: Json) -> None:
        if reply.get("status") in ("cancelled", "failed"):
            raise wire.BrokenReplyError("it aborted the request")
        super().take(reply)

    def settle(self, usage: Json) -> None:
        self.usage.prompt_tokens = usage["input_tokens"]
        self.usage.completion_tokens = usage["output_tokens"]
        self.settle_cached(usage.get("input_tokens_details"), "cached_tokens")

    def error_event(self, error: GatewayError) -> bytes:
        # The API's error event is flat, but the SDKs raise only on a nested `error`.
        body = self.call.error_body(error)
        number = self._sequence_number + 1 if self.delivered else 0
        return wire.named_event(body["error"] | body | {"type": "error", "sequence_number": number})
