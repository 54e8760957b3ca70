"""Queries on batches."""

from dataclasses import asdict, dataclass
from enum import StrEnum
from typing import Any

from sqlalchemy import Connection, Row

from gateway.store import files
from gateway.store.folder import Folder
from gateway.store.schema import batches, new_id, now


class Status(StrEnum):
    VALIDATING = "validating"
    IN_PROGRESS = "in_progress"
    FINALIZING = "finalizing"
    CANCELLING = "cancelling"
    COMPLETED = "completed"
    FAILED = "failed"
    EXPIRED = "expired"
    CANCELLED = "cancelled"


# Each status, the column that dates it, and the statuses that may lead to it.
_RUNNING = (Status.VALIDATING, Status.IN_PROGRESS)
_TRANSITIONS = {
    Status.IN_PROGRESS: ("in_progress_at", (Status.VALIDATING,)),
    Status.FINALIZING: ("finalizing_at", (Status.IN_PROGRESS,)),
    Status.CANCELLING: ("cancelling_at", _RUNNING),
    Status.COMPLETED: ("ended_at", (Status.FINALIZING,)),
    Status.FAILED: ("ended_at", (*_RUNNING, Status.FINALIZING, Status.CANCELLING)),
    Status.EXPIRED: ("ended_at", _RUNNING),
    Status.CANCELLED: ("ended_at", (Status.CANCELLING,)),
}


@dataclass(frozen=True, slots=True, kw_only=True)
class Batch:
    id: str
    tenant: str
    key_name: str | None = None
    end_user: str | None = None
    default_model: str | None = None
    endpoint: str
    input_file_id: str
    labels: dict[str, str] | None = None  # the API's `metadata`
    output_expires_after_s: int | None = None

    status: Status = Status.VALIDATING
    model: str | None = None
    errors: list[dict[str, Any]] | None = None
    output_file_id: str | None = None
    error_file_id: str | None = None
    created_at: int
    expires_at: int
    in_progress_at: int | None = None
    finalizing_at: int | None = None
    cancelling_at: int | None = None
    ended_at: int | None = None
    total: int = 0

    # The checkpoint. These change together, after the results that they count are on disk.
    completed: int = 0
    failed: int = 0
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0
    output_bytes: int = 0
    error_bytes: int = 0
    done: bytes = b""  # a bit for each row, lowest first

    @property
    def result_files(self) -> dict[str, tuple[str, int]]:
        """By kind, each file's name in the folder and its length at the checkpoint."""
        sizes = {"output": self.output_bytes, "error": self.error_bytes}
        return {kind: (f"{self.id}_{kind}.jsonl", size) for kind, size in sizes.items()}


def add(connection: Connection, batch: Batch, retention_s: float) -> bool:
    """False if the tenant has no such input file."""
    file = files.find(connection, batch.tenant, batch.input_file_id, retention_s)
    if file is None or file.purpose != "batch":
        return False
    connection.execute(batches.insert(), asdict(batch))
    return True


def find(connection: Connection, tenant: str, batch_id: str) -> Batch | None:
    query = batches.select().where(batches.c.tenant == tenant, batches.c.id == batch_id)
    row = connection.execute(query).first()
    return _batch(row) if row else None


def page(connection: Connection, tenant: str, after: str | None, limit: int) -> list[Batch]:
    query = batches.select().where(batches.c.tenant == tenant)
    if after:
        query = query.where(batches.c.id < after)
    return list(map(_batch, connection.execute(query.order_by(batches.c.id.desc()).limit(limit))))


def unfinished(connection: Connection) -> list[Batch]:
    query = batches.select().where(batches.c.ended_at.is_(None)).order_by(batches.c.id)
    return list(map(_batch, connection.execute(query)))


def update(connection: Connection, batch_id: str, /, **values: object) -> Batch:
    connection.execute(batches.update().where(batches.c.id == batch_id), values)
    return _get(connection, batch_id)


def advance(connection: Connection, batch_id: str, status: Status, /, **values: object) -> Batch:
    """Change the status, unless another change came first. Returns the batch as it then is."""
    batch, (dated_by, sources) = _get(connection, batch_id), _TRANSITIONS[status]
    if batch.status not in sources:
        return batch
    return update(connection, batch_id, status=status, **{dated_by: now()}, **values)


def end(
    connection: Connection, folder: Folder, batch_id: str, status: Status, /, **values: object
) -> Batch:
    """Give the batch its last status, and turn its results into files of its tenant."""
    batch = advance(connection, batch_id, status, done=b"", **values)
    if batch.status is not status:
        return batch
    for kind, (name, size) in batch.result_files.items():
        if not size:
            folder.remove([name])
            continue
        folder.write_from(name, size, [])  # drops whatever was written after the checkpoint
        lifetime_s = batch.output_expires_after_s
        expires_at = now() + lifetime_s if lifetime_s else None
        file = files.File(
            new_id("file-"), batch.tenant, name, "batch_output", name, size, now(), expires_at
        )
        files.add(connection, file)
        batch = update(connection, batch_id, **{f"{kind}_file_id": file.id})
    return batch


def delete_expired(connection: Connection, retention_s: float) -> int:
    expired = batches.c.ended_at <= now() - retention_s
    return connection.execute(batches.delete().where(expired)).rowcount


def _get(connection: Connection, batch_id: str) -> Batch:
    return _batch(connection.execute(batches.select().where(batches.c.id == batch_id)).one())


def _batch(row: Row[Any]) -> Batch:
    fields = row._asdict()
    fields["status"] = Status(row.status)
    return Batch(**fields)
