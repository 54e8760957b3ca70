"""Checks a whole input file before any of its rows runs."""

from collections.abc import Callable, Container
from hashlib import blake2s
from typing import BinaryIO

from gateway.apis.wire import Json
from gateway.batch import lines
from gateway.batch.lines import BadLineError, Row

MAX_ROWS = 50_000
MAX_LINES = 10 * MAX_ROWS  # blank ones take time too
MAX_ERRORS = 100


class Validation:
    def __init__(self, endpoint: str, models: Container[str], max_line_bytes: int) -> None:
        self.rows = 0
        self.model: str | None = None
        self.errors: list[Json] = []
        self._endpoint, self._models, self._max_line_bytes = endpoint, models, max_line_bytes
        self._model_line: int | None = None
        self._first_seen: dict[bytes, int] = {}  # by digest, as the ids could take 100 MB

    def read(self, file: BinaryIO, abandoned: Callable[[], bool] = lambda: False) -> None:
        for number, line in enumerate(lines.read_lines(file, self._max_line_bytes + 1), 1):
            blank = lines.is_blank(line)
            self.rows += not blank
            if fault := self._over_limit(number, line):
                self.errors.append(fault.describe(number))
            elif not blank:
                self._check(number, line)
            if fault or len(self.errors) == MAX_ERRORS or abandoned():
                return
        if not self.rows:
            self.errors.append(BadLineError("empty_file", "The file holds no requests.").describe())

    def _over_limit(self, number: int, line: bytes) -> BadLineError | None:
        if len(line) > self._max_line_bytes:
            return BadLineError("line_too_long", f"The line is over {self._max_line_bytes} bytes.")
        if self.rows > MAX_ROWS or number > MAX_LINES:
            message = f"A file may hold {MAX_ROWS} requests, on at most {MAX_LINES} lines."
            return BadLineError("too_many_tasks", message)
        return None

    def _check(self, number: int, line: bytes) -> None:
        try:
            row = lines.parse_row(line, self._endpoint)
            lines.request_body(row)
            self._check_id(number, row)
            self._check_model(number, row.body.get("model") or None)
        except BadLineError as error:
            self.errors.append(error.describe(number))

    def _check_id(self, number: int, row: Row) -> None:
        digest = blake2s(row.custom_id.encode(), digest_size=15).digest()
        if (first := self._first_seen.setdefault(digest, number)) != number:
            message = f"Line {first} has the same `custom_id`."
            raise BadLineError("duplicate_custom_id", message, "custom_id")

    def _check_model(self, number: int, model: str | None) -> None:
        if model and model not in self._models:
            message = "The model does not exist. See `/v1/models`."
            raise BadLineError("model_not_found", message, "body.model")
        if self._model_line is None:
            self.model, self._model_line = model, number
        if model != self.model:
            message = f"A batch has one model, and line {self._model_line} names another."
            raise BadLineError("model_mismatch", message, "body.model")
