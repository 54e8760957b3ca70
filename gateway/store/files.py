"""Queries on files."""

from dataclasses import asdict, dataclass

from sqlalchemy import ColumnElement, Connection, and_, case, func, select

from gateway.store.folder import Folder
from gateway.store.schema import batches, files, now

# Every file and batch counts as at least this much, so the storage cap bounds their number too.
MIN_BYTES = 4096


@dataclass(frozen=True, slots=True)
class File:
    id: str
    tenant: str
    filename: str
    purpose: str
    stored_as: str
    bytes: int
    created_at: int
    expires_at: int | None  # if its owner chose a time; retention applies besides


def add(connection: Connection, file: File) -> None:
    connection.execute(files.insert(), asdict(file))


def find(connection: Connection, tenant: str, file_id: str, retention_s: float) -> File | None:
    query = files.select().where(
        files.c.tenant == tenant, files.c.id == file_id, _live(retention_s)
    )
    row = connection.execute(query).first()
    return File(*row) if row else None


def page(
    connection: Connection,
    tenant: str,
    retention_s: float,
    *,
    purpose: str | None,
    after: str | None,
    limit: int,
    newest_first: bool,
) -> list[File]:
    query = files.select().where(files.c.tenant == tenant, _live(retention_s))
    if purpose:
        query = query.where(files.c.purpose == purpose)
    if after:
        query = query.where(files.c.id < after if newest_first else files.c.id > after)
    query = query.order_by(files.c.id.desc() if newest_first else files.c.id).limit(limit)
    return [File(*row) for row in connection.execute(query)]


def delete(connection: Connection, folder: Folder, file_id: str) -> None:
    """A file that a batch is still reading expires instead, and goes when the batch has ended."""
    this = files.c.id == file_id
    if not remove(connection, folder, and_(this, _unused())):
        connection.execute(files.update().where(this).values(expires_at=0))


def delete_expired(connection: Connection, folder: Folder, retention_s: float) -> list[File]:
    return remove(connection, folder, and_(~_live(retention_s), _unused()))


def remove(connection: Connection, folder: Folder, which: ColumnElement[bool]) -> list[File]:
    """The contents go first: on a full disk, that makes the room to record it."""
    doomed = [File(*row) for row in connection.execute(files.select().where(which))]
    folder.remove(file.stored_as for file in doomed)
    connection.execute(files.delete().where(which))
    return doomed


def stored_bytes(connection: Connection, tenant: str) -> int:
    """What counts against the tenant's cap, the results of its unfinished batches included."""
    results = case(
        (batches.c.ended_at.is_(None), batches.c.output_bytes + batches.c.error_bytes), else_=0
    )
    sums = (
        select(func.sum(case((size > MIN_BYTES, size), else_=MIN_BYTES))).where(
            table.c.tenant == tenant
        )
        for table, size in ((files, files.c.bytes), (batches, results))
    )
    return sum(int(connection.scalar(query) or 0) for query in sums)


def _live(retention_s: float) -> ColumnElement[bool]:
    unexpired = files.c.expires_at.is_(None) | (files.c.expires_at > now())
    return unexpired & (files.c.created_at > now() - retention_s)


def _unused() -> ColumnElement[bool]:
    return files.c.id.not_in(select(batches.c.input_file_id).where(batches.c.ended_at.is_(None)))
