"""Keeps exactly one result for each row, wherever the process dies.

Results are appended to two files. Then one transaction records the files' lengths and which rows
they hold. Whatever lies past those lengths is overwritten, and its rows run again.
"""

from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import Connection

from gateway.store import batches
from gateway.store.batches import Batch
from gateway.store.folder import Folder

_TOKENS = ("input_tokens", "cached_tokens", "output_tokens")
_COUNTED_AS = {"output": "completed", "error": "failed"}


class Result(NamedTuple):
    row: int
    kind: str  # the file it belongs in: output or error
    line: bytes
    input_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


def save(connection: Connection, folder: Folder, batch: Batch, results: Sequence[Result]) -> Batch:
    counts = {
        name: getattr(batch, name) + sum(getattr(r, name) for r in results) for name in _TOKENS
    }
    for kind, (name, size) in batch.result_files.items():
        if lines := [result.line for result in results if result.kind == kind]:
            folder.write_from(name, size, lines)
            counts[f"{kind}_bytes"] = size + sum(map(len, lines))
            counts[_COUNTED_AS[kind]] = getattr(batch, _COUNTED_AS[kind]) + len(lines)
    done = bytearray(batch.done.ljust(batch.total // 8 + 1, b"\0"))
    for result in results:
        done[result.row // 8] |= 1 << result.row % 8
    return batches.update(connection, batch.id, done=bytes(done), **counts)


def recover(connection: Connection, folder: Folder, batch: Batch) -> Batch:
    """Start over if results are missing, as when a backup copied the files before the database."""
    if all(folder.size(name) >= size for name, size in batch.result_files.values()):
        return batch
    zeros = dict.fromkeys((*_TOKENS, *_COUNTED_AS.values(), "output_bytes", "error_bytes"), 0)
    if batch.status is batches.Status.FINALIZING:
        batches.update(connection, batch.id, status=batches.Status.IN_PROGRESS, finalizing_at=None)
    return batches.update(connection, batch.id, done=b"", **zeros)
