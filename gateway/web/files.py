"""OpenAI's Files API."""

import asyncio
import logging
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Annotated, Literal, TypeVar

import orjson
from fastapi import APIRouter, Query, Request, Response
from fastapi.responses import FileResponse
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import MultipartParser, parse_options_header

from gateway.apis.wire import Json
from gateway.batch.files import Files, Upload, no_such_file
from gateway.errors import GatewayError, Outcome, invalid
from gateway.store.files import File
from gateway.tenants.tenants import Tenants
from gateway.web.public import Authenticated

T = TypeVar("T")

# The parser logs bytes of each malformed form, which any tenant could fill the log with.
logging.getLogger("python_multipart").setLevel(logging.CRITICAL)

MIN_LIFETIME_S, MAX_LIFETIME_S = 3600, 30 * 86400
MAX_FORM_BYTES = 64 << 10  # all of an upload that is not its file
MIN_BYTES_PER_S = 64 << 10
MAX_FILENAME_CHARS = 255

_FORM_SCHEMA = {
    "type": "object",
    "required": ["file", "purpose"],
    "properties": {
        "file": {"type": "string", "format": "binary"},
        "purpose": {"type": "string", "enum": ["batch"]},
        "expires_after[anchor]": {"type": "string", "enum": ["created_at"]},
        "expires_after[seconds]": {
            "type": "integer",
            "minimum": MIN_LIFETIME_S,
            "maximum": MAX_LIFETIME_S,
        },
    },
}


def file_routes(files: Files, tenants: Tenants) -> APIRouter:
    router = APIRouter(prefix="/v1/files")

    def describe(file: File) -> Json:
        return _describe(file, files.retention_s)

    # FastAPI's own form handling would spool the whole body before it asked for a key.
    @router.post("", openapi_extra=documented_body("multipart/form-data", _FORM_SCHEMA))
    async def upload_file(request: Request, caller: Authenticated) -> Json:
        async with files.upload(caller.tenant) as upload:
            form = _Form(request.headers.get("content-type", ""), upload)
            await files.check(
                upload, int(request.headers.get("content-length", 0)) - MAX_FORM_BYTES
            )
            async for data in read_body(request, tenants.config.server.body_timeout_s):
                await asyncio.to_thread(form.feed, data)
                await files.check(upload)
            return describe(await files.keep(upload, *form.finish()))

    @router.get("")
    async def list_files(
        caller: Authenticated,
        purpose: str | None = None,
        after: str | None = None,
        limit: Annotated[int, Query(ge=1, le=10_000)] = 10_000,
        order: Literal["asc", "desc"] = "desc",
    ) -> Response:
        found = await files.page(
            caller.tenant,
            purpose=purpose,
            after=after,
            limit=limit + 1,
            newest_first=order == "desc",
        )
        return await asyncio.to_thread(page_response, found, limit, describe)

    @router.get("/{file_id}")
    async def get_file(file_id: str, caller: Authenticated) -> Json:
        return describe(await files.find(caller.tenant, file_id))

    @router.get("/{file_id}/content", response_class=FileResponse)
    async def get_content(file_id: str, caller: Authenticated) -> FileResponse:
        file = await files.find(caller.tenant, file_id)
        path = files.folder.path / file.stored_as
        if not path.exists():
            raise no_such_file()
        headers = {"x-content-type-options": "nosniff"}
        return FileResponse(path, 200, headers, "application/octet-stream", filename=file.filename)

    @router.delete("/{file_id}")
    async def delete_file(file_id: str, caller: Authenticated) -> Json:
        await files.delete(caller.tenant, file_id)
        return {"id": file_id, "object": "file", "deleted": True}

    return router


async def read_body(request: Request, timeout_s: float) -> AsyncIterator[bytes]:
    """A body may take as long as its size needs, but may neither stall nor trickle."""
    loop, parts = asyncio.get_running_loop(), request.stream()
    deadline = loop.time() + timeout_s
    while True:
        try:
            async with asyncio.timeout_at(deadline):
                data = await anext(parts, b"")
        except TimeoutError:
            raise GatewayError(Outcome.SLOW_REQUEST, "The body arrived too slowly.") from None
        if not data:
            return
        deadline = min(deadline + len(data) / MIN_BYTES_PER_S, loop.time() + timeout_s)
        handed_over_at = loop.time()
        yield data
        deadline += loop.time() - handed_over_at  # a slow disk is not the client's fault


def page_response(found: Sequence[T], limit: int, describe: Callable[[T], Json]) -> Response:
    """`found` has one more than `limit` if the list goes on."""
    data = [describe(each) for each in found[:limit]]
    first, last = (data[0]["id"], data[-1]["id"]) if data else (None, None)
    page = {
        "object": "list",
        "data": data,
        "first_id": first,
        "last_id": last,
        "has_more": len(found) > limit,
    }
    return Response(orjson.dumps(page), media_type="application/json")


def documented_body(content_type: str, schema: Json) -> Json:
    return {"requestBody": {"required": True, "content": {content_type: {"schema": schema}}}}


def _describe(file: File, retention_s: float) -> Json:
    retained_until = file.created_at + int(retention_s)
    return {
        "id": file.id,
        "object": "file",
        "bytes": file.bytes,
        "created_at": file.created_at,
        "expires_at": min(file.expires_at or retained_until, retained_until),
        "filename": file.filename,
        "purpose": file.purpose,
        "status": "processed",
    }


class _Form:
    """An upload's multipart body. The file goes to disk as it comes, and the fields are kept."""

    def __init__(self, content_type: str, upload: Upload) -> None:
        self._upload = upload
        self._fields: dict[bytes, bytes] = {}
        self._filename: str | None = None
        self._header = self._disposition = self._name = b""
        self._received = 0
        self._ended = False
        self._parser = self._parser_for(content_type)

    def feed(self, data: bytes) -> None:
        # In slices, so that a flood of tiny parts is refused before much of it is parsed.
        for start in range(0, len(data), MAX_FORM_BYTES):
            part = data[start : start + MAX_FORM_BYTES]
            try:
                self._parser.write(part)
            except (FormParserError, ValueError):
                raise invalid("The body is not valid `multipart/form-data`.") from None
            self._received += len(part)
            if self._received - self._upload.size > MAX_FORM_BYTES:
                message = "Apart from `file`, the form is over 64 KiB."
                raise GatewayError(Outcome.BODY_TOO_LARGE, message)

    def finish(self) -> tuple[str, int | None]:
        """The file's name, and the seconds that it should be kept for."""
        if not self._ended:
            raise invalid("The body ends before its closing boundary.")
        if self._filename is None:
            raise invalid("The form has no `file`.", "file")
        if self._fields.get(b"purpose") != b"batch":
            raise invalid("`purpose` must be `batch`.", "purpose")
        return self._filename, self._lifetime_s()

    def _lifetime_s(self) -> int | None:
        anchor = self._fields.get(b"expires_after[anchor]")
        seconds = self._fields.get(b"expires_after[seconds]")
        if anchor not in (None, b"created_at"):
            raise invalid("`expires_after.anchor` must be `created_at`.", "expires_after.anchor")
        if seconds is None:
            return None
        if (
            seconds.isdigit()
            and len(seconds) < 10
            and MIN_LIFETIME_S <= int(seconds) <= MAX_LIFETIME_S
        ):
            return int(seconds)
        message = f"`expires_after.seconds` must be from {MIN_LIFETIME_S} to {MAX_LIFETIME_S}."
        raise invalid(message, "expires_after.seconds")

    def _parser_for(self, content_type: str) -> MultipartParser:
        try:
            kind, options = parse_options_header(content_type)
            if kind.lower() != b"multipart/form-data" or not options.get(b"boundary"):
                raise ValueError
            return MultipartParser(
                options[b"boundary"],
                {
                    "on_header_field": self._on_header_text,
                    "on_header_value": self._on_header_text,
                    "on_header_end": self._on_header_end,
                    "on_headers_finished": self._on_headers_finished,
                    "on_part_data": self._on_data,
                    "on_end": self._on_end,
                },
            )
        except ValueError:
            raise invalid("Send the file as `multipart/form-data`, with a boundary.") from None

    def _on_header_text(self, data: bytes, start: int, end: int) -> None:
        self._header += data[start:end]

    def _on_header_end(self) -> None:
        name = b"content-disposition"
        if self._header.lower().startswith(name):
            self._disposition = self._header[len(name) :]
        self._header = b""

    def _on_headers_finished(self) -> None:
        options = parse_options_header(self._disposition)[1]
        self._name, self._disposition = options.get(b"name", b""), b""
        if self._name != b"file":
            self._fields[self._name] = b""
        elif self._filename is None:
            text = options.get(b"filename", b"").decode(errors="replace")
            self._filename = "".join(filter(str.isprintable, text))[:MAX_FILENAME_CHARS] or "upload"
        else:
            raise invalid("The form has more than one `file`.", "file")

    def _on_data(self, data: bytes, start: int, end: int) -> None:
        if self._name == b"file":
            self._upload.write(data[start:end])
        else:
            self._fields[self._name] += data[start:end]

    def _on_end(self) -> None:
        self._ended = True
