"""Deletions that span the tables and the folder."""

from sqlalchemy import Connection, select

from gateway.store import batches, files, schema
from gateway.store.folder import Folder


def remove_strays(connection: Connection, folder: Folder) -> None:
    """Remove what a crash left half uploaded. No upload may be under way."""
    names = set(connection.scalars(select(schema.files.c.stored_as)))
    for batch in batches.unfinished(connection):
        names.update(name for name, _ in batch.result_files.values())
    folder.keep_only(names)


def erase_tenant(connection: Connection, folder: Folder, tenant: str) -> dict[str, int]:
    """Delete all that is stored for a tenant, and count it."""
    unfinished = [each for each in batches.unfinished(connection) if each.tenant == tenant]
    results = [found for batch in unfinished for found in batch.result_files.values()]
    folder.remove(name for name, _ in results)
    removed = files.remove(connection, folder, schema.files.c.tenant == tenant)
    counts = {
        "files": len(removed),
        "bytes": sum(file.bytes for file in removed) + sum(size for _, size in results),
        "unfinished_batches": len(unfinished),
    }
    for name, table in (("batches", schema.batches), ("usage_rows", schema.usage)):
        counts[name] = connection.execute(table.delete().where(table.c.tenant == tenant)).rowcount
    return counts
