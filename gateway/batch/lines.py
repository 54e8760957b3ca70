"""The batch file format: a request on each line of input, and a result on each line of output."""

import secrets
from codecs import BOM_UTF8
from collections.abc import Iterator
from typing import BinaryIO, NamedTuple

import orjson

from gateway.apis.wire import MAX_DEPTH, MAX_VALUES, Json

MAX_CUSTOM_ID_CHARS = 512


class BadLineError(Exception):
    """Its message never quotes the file, because it is stored in the database."""

    def __init__(self, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.code, self.param = code, param

    def describe(self, line: int | None = None) -> Json:
        return {"code": self.code, "line": line, "message": str(self), "param": self.param}


class Row(NamedTuple):
    custom_id: str
    body: Json


def read_lines(file: BinaryIO, max_bytes: int = -1) -> Iterator[bytes]:
    """Only LF ends a line. U+2028 and its kind are text, and to JSON a CR is white space."""
    return iter(lambda: file.readline(max_bytes), b"")


def is_blank(line: bytes) -> bool:
    return not line.removeprefix(BOM_UTF8).strip()


def parse_row(line: bytes, endpoint: str) -> Row:
    request = _parse_object(line)
    for name in ("custom_id", "method", "url", "body"):
        if request.get(name) is None:
            raise BadLineError("missing_required_parameter", f"The line has no `{name}`.", name)
    custom_id, body = request["custom_id"], request["body"]
    if not isinstance(custom_id, str) or not 0 < len(custom_id) <= MAX_CUSTOM_ID_CHARS:
        message = f"`custom_id` must be a string of 1 to {MAX_CUSTOM_ID_CHARS} characters."
        raise BadLineError("invalid_custom_id", message, "custom_id")
    if request["method"] not in ("POST", "post"):
        raise BadLineError("invalid_method", "`method` must be `POST`.", "method")
    if request["url"] != endpoint:
        raise BadLineError(
            "url_mismatch", f"`url` must be the batch's endpoint, `{endpoint}`.", "url"
        )
    if not isinstance(body, dict):
        raise BadLineError("invalid_body", "`body` must be a JSON object.", "body")
    if not isinstance(body.get("model"), str | None):
        raise BadLineError("invalid_body", "`model` must be a string.", "body.model")
    return Row(custom_id, body)


def request_body(row: Row) -> bytes:
    """A result is always whole, so a row's wish to stream is dropped."""
    kept = {
        key: value for key, value in row.body.items() if key not in ("stream", "stream_options")
    }
    try:
        return orjson.dumps(kept)
    except orjson.JSONEncodeError:
        message = f"`body` is nested more than {MAX_DEPTH} levels deep."
        raise BadLineError("invalid_body", message, "body") from None


def reply_line(custom_id: str, status: int, request_id: str, body: bytes) -> bytes:
    response = {"status_code": status, "request_id": request_id, "body": orjson.Fragment(body)}
    return _result_line(custom_id, response, None)


def unrun_line(custom_id: str, code: str, message: str) -> bytes:
    return _result_line(custom_id, None, {"code": code, "message": message})


def _result_line(custom_id: str, response: Json | None, error: Json | None) -> bytes:
    result = {"id": f"batch_req_{secrets.token_hex(16)}", "custom_id": custom_id}
    line = orjson.dumps(result | {"response": response, "error": error})
    # Clients split results with `str.splitlines`, which takes these for ends of lines.
    for character in "\x85\u2028\u2029":
        line = line.replace(character.encode(), b"\\u%04x" % ord(character))
    return line + b"\n"


def _parse_object(line: bytes) -> Json:
    if len(line) > MAX_VALUES and line.count(b",") > MAX_VALUES:
        raise BadLineError("line_too_long", f"The line has over {MAX_VALUES} values.")
    try:
        # Any line may have a BOM, since files get joined end to end.
        request = orjson.loads(line.removeprefix(BOM_UTF8))
    except orjson.JSONDecodeError as error:
        cause = f"{error.msg}, at character {error.pos + 1}"
        message = f"The line is not valid JSON: {cause}. Write one request per line, in UTF-8."
        raise BadLineError("invalid_json_line", message) from None
    if not isinstance(request, dict):
        raise BadLineError("invalid_json_line", "The line must be one JSON object.")
    return request
