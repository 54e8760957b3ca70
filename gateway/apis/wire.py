"""JSON bodies and server-sent events."""

from typing import Any

import orjson

from gateway.errors import GatewayError, Outcome, invalid

Json = dict[str, Any]

MAX_DEPTH = 254  # orjson writes nothing deeper
MAX_VALUES = 2_000_000
MAX_EVENT_BYTES = 64 << 20
DONE = b"data: [DONE]\n\n"
# One newline: older Go SDKs take a blank line after a comment for an empty event.
HEARTBEAT = b": keep-alive\n"


class BrokenReplyError(Exception):
    """The engine's reply was cut short or malformed, so another attempt may do better."""


class EngineRefusalError(Exception):
    """The engine answered with an error of its own."""

    def __init__(self, status: int, body: Any) -> None:
        detail = body.get("error", body) if isinstance(body, dict) else None
        fields: Json = detail if isinstance(detail, dict) else {"message": detail}
        code = fields.get("code")
        # An error inside a stream comes after the 200, with its real status as its code.
        self.status = status if status != 200 else code if isinstance(code, int) else 500
        self.message = str(fields.get("message") or fields.get("detail") or f"HTTP {self.status}")
        self.param = fields["param"] if isinstance(fields.get("param"), str) else None
        super().__init__(f"HTTP {self.status}")


def parse_body(raw: bytes) -> Json:
    """Read a request, whatever its content type: Db2 for i labels its JSON `text/xml`."""
    if len(raw) > MAX_VALUES and raw.count(b",") > MAX_VALUES:
        raise GatewayError(Outcome.BODY_TOO_LARGE, f"The body has over {MAX_VALUES} values.")
    try:
        body = orjson.loads(raw.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError as error:
        raise invalid(f"The body is not valid JSON: {error}.") from None
    if not isinstance(body, dict):
        raise invalid("The body must be a JSON object.")
    return body


def check_depth(body: Json) -> None:
    try:
        orjson.dumps(body)
    except orjson.JSONEncodeError:
        raise invalid(f"The body is nested more than {MAX_DEPTH} levels deep.") from None


def parse_reply(raw: bytes) -> Json:
    try:
        reply = orjson.loads(raw)
    except orjson.JSONDecodeError:
        raise BrokenReplyError("it sent malformed JSON") from None
    if not isinstance(reply, dict):
        raise BrokenReplyError("it sent JSON that is not an object")
    if reply.get("error"):
        raise EngineRefusalError(200, reply)
    return reply


def event(data: Json) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


def named_event(data: Json) -> bytes:
    return f"event: {data['type']}\n".encode() + event(data)


class EventReader:
    """Finds the `data:` lines of a stream, however its bytes are split."""

    def __init__(self) -> None:
        self._partial = bytearray()

    def feed(self, received: bytes) -> list[bytes]:
        *lines, rest = received.split(b"\n")
        if lines and self._partial:
            lines[0] = bytes(self._partial) + lines[0]
            self._partial.clear()
        if rest:
            self._partial += rest
            if len(self._partial) > MAX_EVENT_BYTES:
                raise BrokenReplyError("it sent an endless line")
        return [line[5:].strip() for line in lines if line.startswith(b"data:")]
