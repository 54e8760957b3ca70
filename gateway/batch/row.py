"""Takes one row through the pipeline, as often as it needs."""

import asyncio
from collections.abc import Callable

from gateway.batch import lines
from gateway.batch.checkpoint import Result
from gateway.batch.lines import BadLineError
from gateway.batch.source import Source, Span
from gateway.errors import GatewayError, Outcome
from gateway.serving.pipeline import Pipeline
from gateway.serving.request import Client, Request
from gateway.tenants.keys import Caller

FIRST_DELAY_S = 0.25
MAX_ENGINE_ERRORS = 3
# These say nothing about the row. A 403 means that its tenant has just been disabled.
_NOT_NOW = (403, 429, 503)


class RowClient(Client):
    def __init__(self, caller: Caller, source: Source, span: Span) -> None:
        super().__init__(source.endpoint)
        self.custom_id = ""
        self.body = b""  # of the reply
        self.fault: Exception | None = None  # in the input file, and so the whole batch's
        self._caller, self._source, self._span = caller, source, span

    def identify(self) -> Caller:
        return self._caller

    async def read(self, count_bytes: Callable[[int], None]) -> bytes:
        count_bytes(self._span.size)
        try:
            return await asyncio.to_thread(self._load)
        except (OSError, BadLineError) as error:
            self.fault = error
            raise GatewayError(Outcome.INTERNAL_ERROR, "The row could not be read.") from error

    async def reply(self, status: int, body: bytes) -> None:
        self.body = body

    async def stream(self, events: bytes, last: bool = False) -> None:
        raise AssertionError("rows are sent without `stream`")

    def keep_alive(self) -> None:
        """There is no connection to keep."""

    def _load(self) -> bytes:
        row = self._source.read(self._span)
        self.custom_id = row.custom_id
        return lines.request_body(row)


async def run_row(pipeline: Pipeline, caller: Caller, source: Source, span: Span) -> Result:
    delay_s, engine_errors = FIRST_DELAY_S, 0
    while True:
        client = RowClient(caller, source, span)
        request = Request(client)
        await pipeline.serve(request)
        if client.fault:
            raise client.fault
        engine_errors += request.record.outcome is Outcome.ENGINE_ERROR
        if not _worth_repeating(request, engine_errors):
            return _result(span, client, request)
        delay_s = min(delay_s, float(client.headers.get("retry-after", 5)))
        del client, request  # a waiting row holds none of its body
        await asyncio.sleep(delay_s)
        delay_s *= 2


def _worth_repeating(request: Request, engine_errors: int) -> bool:
    if request.record.outcome is Outcome.ENGINE_ERROR:
        may_kill_engines = request.client.headers.get("x-should-retry") == "false"
        return not may_kill_engines and engine_errors < MAX_ENGINE_ERRORS
    return request.record.status in _NOT_NOW


def _result(span: Span, client: RowClient, request: Request) -> Result:
    record = request.record
    line = lines.reply_line(client.custom_id, record.status, request.id, client.body)
    if record.outcome is not Outcome.COMPLETED:
        return Result(span.row, "error", line)
    tokens = record.prompt_tokens or 0, record.cached_tokens or 0, record.completion_tokens
    return Result(span.row, "output", line, *tokens)
