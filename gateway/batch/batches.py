"""Tenants' batches: creating, finding and cancelling them, and keeping their runs going."""

import asyncio
from collections import defaultdict
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from dataclasses import replace

from gateway.batch import checkpoint
from gateway.batch.files import no_such_file
from gateway.batch.lines import BadLineError
from gateway.batch.run import Run, Shared
from gateway.errors import GatewayError, Outcome, invalid
from gateway.store import batches, cleanup
from gateway.store.batches import Batch, Status
from gateway.store.files import MIN_BYTES
from gateway.store.schema import new_id, now
from gateway.tenants.keys import Caller

COMPLETION_WINDOW_S = 24 * 3600
MAX_UNFINISHED = 1000
SWEEP_S = 10


class Batches:
    def __init__(self, shared: Shared) -> None:
        self.shared, self._files, self._database = shared, shared.files, shared.files.database
        self._runs: defaultdict[str, dict[str, Run]] = defaultdict(dict)
        # Held while a tenant's set of batches changes, so that none slips past a purge.
        self._changing: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        self._closed = False

    def resume(self) -> None:
        """Go on from where the last process stopped. No request may have been served yet."""
        self._database.call(cleanup.remove_strays, self._files.folder)
        for batch in self._database.call(batches.unfinished):
            self._start(self._database.call(checkpoint.recover, self._files.folder, batch))

    async def close(self) -> None:
        self._closed = True
        await _stop(run for runs in self._runs.values() for run in runs.values())

    async def sweep_regularly(self) -> None:
        while True:
            try:
                await self._files.delete_expired()
            except (GatewayError, OSError) as error:
                self.shared.log.event("retention_failed", detail=str(error))
            await asyncio.sleep(min(SWEEP_S, self._files.retention_s))

    async def create(
        self,
        caller: Caller,
        input_file_id: str,
        endpoint: str,
        labels: dict[str, str] | None,
        output_expires_after_s: int | None,
    ) -> Batch:
        batch = Batch(
            id=new_id("batch_"),
            tenant=caller.tenant,
            key_name=caller.key_name,
            end_user=caller.user,
            default_model=caller.default_model,
            endpoint=endpoint,
            input_file_id=input_file_id,
            labels=labels,
            output_expires_after_s=output_expires_after_s,
            created_at=(created_at := now()),
            expires_at=created_at + COMPLETION_WINDOW_S,
        )
        async with self._changing[batch.tenant]:
            if len(self._runs[batch.tenant]) >= MAX_UNFINISHED:
                message = (
                    f"This tenant has reached its limit of {MAX_UNFINISHED} unfinished batches."
                )
                raise GatewayError(Outcome.RATE_LIMITED, message, retry_after_s=60)
            await self._files.require_room(batch.tenant, MIN_BYTES)
            if not await self._database.run(batches.add, batch, self._files.retention_s):
                raise no_such_file("input_file_id")
            self._files.recount(batch.tenant)
            self._start(batch)
        return batch

    async def find(self, tenant: str, batch_id: str) -> Batch:
        if batch := await self._database.run(batches.find, tenant, batch_id):
            return self._explained(batch)
        raise GatewayError(Outcome.NOT_FOUND, "No batch of yours has that id.", param="batch_id")

    async def page(self, tenant: str, after: str | None, limit: int) -> list[Batch]:
        return list(
            map(self._explained, await self._database.run(batches.page, tenant, after, limit))
        )

    async def cancel(self, tenant: str, batch_id: str) -> Batch:
        async with self._changing[tenant]:
            await self.find(tenant, batch_id)
            batch = await self._database.run(batches.advance, batch_id, Status.CANCELLING)
        if batch.status not in (Status.CANCELLING, Status.CANCELLED):
            raise invalid(f"A batch whose status is `{batch.status}` cannot be cancelled.")
        if run := self._runs[tenant].get(batch_id):
            run.notice(batch)
        return batch

    @asynccontextmanager
    async def halted(self, tenant: str) -> AsyncIterator[None]:
        """Within this block nothing runs or starts for the tenant. What remains then goes on."""
        async with self._changing[tenant]:
            await _stop(self._runs[tenant].values())
            try:
                yield
            finally:
                self._files.recount(tenant)
                for batch in await self._database.run(batches.unfinished):
                    if batch.tenant == tenant:
                        self._start(
                            await self._database.run(checkpoint.recover, self._files.folder, batch)
                        )

    def _start(self, batch: Batch) -> None:
        if not self._closed:
            runs = self._runs[batch.tenant]
            run = runs[batch.id] = Run(batch, self.shared)
            run.task.add_done_callback(lambda _: runs.pop(batch.id))

    def _explained(self, batch: Batch) -> Batch:
        """Tell the owner of a batch that is not moving why."""
        run = self._runs[batch.tenant].get(batch.id)
        if not run or not run.held_by or batch.ended_at:
            return batch
        return replace(batch, errors=[BadLineError("batch_held", run.held_by.message).describe()])


async def _stop(runs: Iterable[Run]) -> None:
    runs = list(runs)
    for run in runs:
        run.stop()
    await asyncio.gather(*(run.task for run in runs))
