"""The life of one batch. Every step can be taken again, so a restart just reads the status."""

import asyncio
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field

from gateway.apis.wire import Json
from gateway.batch import checkpoint, lines
from gateway.batch.checkpoint import Result
from gateway.batch.files import Files
from gateway.batch.lines import BadLineError
from gateway.batch.row import run_row
from gateway.batch.source import Source, Span
from gateway.batch.validation import Validation
from gateway.batch.window import Window
from gateway.config.fields import Lane
from gateway.config.schema import MIB
from gateway.errors import GatewayError
from gateway.serving.pipeline import Pipeline, internal_error
from gateway.store import batches
from gateway.store.batches import Batch, Status
from gateway.store.database import storage_error
from gateway.store.schema import now
from gateway.telemetry.log import Log
from gateway.tenants.keys import Caller
from gateway.tenants.tenants import Tenants

CHECKPOINT_S = 1.0
CHECKPOINT_BYTES = 4 * MIB
_READ_AHEAD_ROWS = 64
_WRITE_OFF_ROWS = 2000


@dataclass
class Shared:
    """What every batch's run works with."""

    files: Files
    pipeline: Pipeline
    tenants: Tenants
    window: Window
    log: Log
    # One file is validated at a time, and each tenant has one place in the line for that.
    validating: asyncio.Lock = field(default_factory=asyncio.Lock)
    turns: defaultdict[str, asyncio.Lock] = field(default_factory=lambda: defaultdict(asyncio.Lock))


class Run:
    def __init__(self, batch: Batch, shared: Shared) -> None:
        self.batch = batch  # as the database has it
        self.held_by: GatewayError | None = None
        self._shared, self._files = shared, shared.files
        self._database, self._folder = shared.files.database, shared.files.folder
        self._source = Source(self._folder.path / batch.input_file_id, batch.endpoint)
        self._caller = Caller(
            batch.tenant,
            batch.key_name,
            Lane.BACKGROUND,
            batch.end_user,
            batch.default_model,
            waits_for_quota=True,
        )
        self._unsaved: list[Result] = []
        self._unsaved_bytes = 0
        self._failure: list[Json] | None = None
        self._stopping = False
        self._woken = asyncio.Event()
        self.task = asyncio.create_task(self._live())

    def stop(self) -> None:
        """Checkpoint, and leave the rest for the next start."""
        self._stopping = True
        self._woken.set()

    def notice(self, batch: Batch) -> None:
        """Its status was changed from outside."""
        self.batch = batch
        self._woken.set()

    async def _live(self) -> None:
        while not (self.batch.ended_at or self._stopping):
            try:
                await self._step()
            except GatewayError as error:
                await self._hold(error)
            except (FileNotFoundError, BadLineError):
                self._fail(
                    "input_file_lost", "The input file is missing from the disk, or damaged."
                )
            except OSError as error:
                await self._hold(storage_error(error.strerror))
            except Exception as error:
                self._fail("internal_error", internal_error(error, self.batch.id).message)
                await self._pause()
        with suppress(GatewayError):  # these rows will run again
            await self._save()

    async def _step(self) -> None:
        await self._save()
        batch = self.batch
        if self._failure:
            await self._end(Status.FAILED, errors=self._failure)
        elif batch.status is Status.CANCELLING:
            await self._write_off(Status.CANCELLED)
        elif batch.status is Status.FINALIZING:
            await self._end(Status.COMPLETED)
        elif batch.total and batch.completed + batch.failed == batch.total:
            self.batch = await self._database.run(batches.advance, batch.id, Status.FINALIZING)
        elif now() >= batch.expires_at:
            await self._write_off(Status.EXPIRED)
        elif batch.status is Status.VALIDATING:
            await self._validate()
        else:
            await self._run_rows()

    async def _validate(self) -> None:
        def abandoned() -> bool:
            return self._stopping or self.batch.status is not Status.VALIDATING

        config, tenant = (
            self._shared.tenants.config,
            self._shared.tenants.settings(self.batch.tenant),
        )
        models = {name for name, model in config.models.items() if tenant.may_use(model)}
        found = Validation(self.batch.endpoint, models, config.server.max_body_mib * MIB)
        async with self._shared.turns[self.batch.tenant], self._shared.validating:
            with self._source.path.open("rb") as file:
                await asyncio.to_thread(found.read, file, abandoned)
        if abandoned():
            return
        if found.errors:
            self._failure = found.errors
            return
        self.batch = await self._database.run(
            batches.advance, self.batch.id, Status.IN_PROGRESS, total=found.rows, model=found.model
        )

    async def _run_rows(self) -> None:
        """Checkpoint until the rows have all run, or must stop. Those in flight are dropped."""
        await self._files.require_room(self.batch.tenant, 0)
        self.held_by = None
        feeding = asyncio.create_task(self._feed())
        feeding.add_done_callback(lambda _: self._woken.set())
        try:
            while not feeding.done() and self._may_run():
                await self._pause()
                await self._save()
                await self._files.require_room(self.batch.tenant, 0)  # raises if disabled, too
        finally:
            feeding.cancel()
            await asyncio.wait([feeding])
        if not feeding.cancelled():
            feeding.result()

    def _may_run(self) -> bool:
        in_progress = self.batch.status is Status.IN_PROGRESS
        return in_progress and not self._stopping and now() < self.batch.expires_at

    async def _feed(self) -> None:
        batch, window = self.batch, self._shared.window
        model = self._shared.tenants.config.models.get(batch.model or batch.default_model or "")
        left = batch.total - batch.completed - batch.failed
        try:
            async with asyncio.TaskGroup() as rows:
                async for spans in self._source.pending(batch.done, _READ_AHEAD_ROWS):
                    for span in spans:
                        leave = await window.enter(batch.tenant, model, span.size)
                        self._start_row(rows, span, leave)
                    left -= len(spans)
        except ExceptionGroup as group:
            raise group.exceptions[0] from None
        if left:
            raise BadLineError("input_file_lost", "The file has changed since it was validated.")

    def _start_row(self, rows: asyncio.TaskGroup, span: Span, leave: Callable[[], None]) -> None:
        async def run() -> None:
            self._keep(await run_row(self._shared.pipeline, self._caller, self._source, span))

        # A task that is cancelled before it starts would skip a `finally`.
        rows.create_task(run()).add_done_callback(lambda _: leave())

    async def _write_off(self, status: Status) -> None:
        """End early. Each row that has not run gets a result that says why."""
        reason = f"batch_{status}", f"The batch ended as {status} before this request ran."
        if self.batch.total:
            async for spans in self._source.pending(self.batch.done, _WRITE_OFF_ROWS):
                custom_ids = await asyncio.to_thread(self._source.custom_ids, spans)
                for span, custom_id in zip(spans, custom_ids, strict=True):
                    self._keep(Result(span.row, "error", lines.unrun_line(custom_id, *reason)))
                await self._save()
                if self._stopping:
                    return
        await self._end(status)

    async def _end(self, status: Status, **values: object) -> None:
        batch = await self._database.run(batches.end, self._folder, self.batch.id, status, **values)
        self.notice(batch)
        self._files.recount(batch.tenant)
        if batch.ended_at:
            counts = {"total": batch.total, "completed": batch.completed, "failed": batch.failed}
            self._report("batch_ended", status=batch.status, **counts)

    def _keep(self, result: Result) -> None:
        self._unsaved.append(result)
        self._unsaved_bytes += len(result.line)
        if self._unsaved_bytes > CHECKPOINT_BYTES:
            self._woken.set()

    async def _save(self) -> None:
        if results := self._unsaved.copy():
            self.batch = await self._database.run(
                checkpoint.save, self._folder, self.batch, results
            )
            del self._unsaved[: len(results)]
            self._unsaved_bytes -= sum(len(result.line) for result in results)
            self._files.recount(self.batch.tenant)

    def _fail(self, code: str, message: str) -> None:
        self._failure = [BadLineError(code, message).describe()]

    async def _hold(self, reason: GatewayError) -> None:
        """A full disk, a full cap and a disabled tenant all pass, so the batch waits."""
        if not self.held_by:
            self._report("batch_held", detail=reason.message)
        self.held_by = reason
        await self._pause()

    async def _pause(self) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(CHECKPOINT_S):
                await self._woken.wait()
        self._woken.clear()

    def _report(self, event: str, **fields: object) -> None:
        self._shared.log.event(event, tenant=self.batch.tenant, batch=self.batch.id, **fields)
