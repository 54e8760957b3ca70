"""JSON lines on standard output, and the latest request records."""

import asyncio
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from queue import SimpleQueue
from typing import BinaryIO

import orjson

from gateway.telemetry.record import Record

RECORDS_KEPT = 10_000
FLUSH_S = 0.05
MAX_UNWRITTEN_BYTES = 64 << 20
_OPTIONS = orjson.OPT_APPEND_NEWLINE | orjson.OPT_UTC_Z


class Log:
    """Writes from a thread, in batches, so that a slow reader of the log stalls no request."""

    def __init__(self, output: BinaryIO) -> None:
        self.watchers: list[Callable[[dict[str, object]], None]] = []  # told of each event
        self._output = output
        self._recent: OrderedDict[str, tuple[str | None, bytes]] = OrderedDict()
        self._lines: list[bytes] = []
        self._batches: SimpleQueue[bytes] = SimpleQueue()
        self._queued_bytes = self._written_bytes = self._dropped_lines = 0
        self._writer = threading.Thread(target=self._write_batches, name="log", daemon=True)
        self._writer.start()

    def record(self, record: Record) -> None:
        # orjson's bytes keep their spare capacity, which a copy sheds.
        line = bytes(memoryview(orjson.dumps(record, option=_OPTIONS)))
        self._write(line)
        if record.tenant:
            self._recent[record.request_id] = record.tenant, line
            if len(self._recent) > RECORDS_KEPT:
                self._recent.popitem(last=False)

    def event(self, event: str, **fields: object) -> None:
        entry = {"time": datetime.now(UTC), "event": event, **fields}
        self._write(orjson.dumps(entry, option=_OPTIONS))
        for watcher in self.watchers:
            watcher(entry)

    def find(self, request_id: str, tenant: str) -> bytes | None:
        owner, line = self._recent.get(request_id, (None, None))
        return line if owner == tenant else None

    def latest(self, count: int) -> list[bytes]:
        return [line for _, line in islice(reversed(self._recent.values()), count)]

    def forget(self, tenant: str) -> int:
        doomed = [key for key, (owner, _) in self._recent.items() if owner == tenant]
        for key in doomed:
            del self._recent[key]
        return len(doomed)

    def close(self) -> None:
        self._flush()
        self._batches.put(b"")
        self._writer.join(timeout=5)

    def _write(self, line: bytes) -> None:
        if not self._lines:
            asyncio.get_running_loop().call_later(FLUSH_S, self._flush)
        self._lines.append(line)

    def _flush(self) -> None:
        lines, self._lines = self._lines, []
        if self._queued_bytes - self._written_bytes > MAX_UNWRITTEN_BYTES:
            self._dropped_lines += len(lines)
        elif lines:
            batch = b"".join(lines)
            self._queued_bytes += len(batch)
            self._batches.put(batch)
            if dropped := self._dropped_lines:
                self._dropped_lines = 0
                self.event("log_lines_dropped", lines=dropped)

    def _write_batches(self) -> None:
        while batch := self._batches.get():
            with suppress(OSError):  # nobody is reading any more
                self._output.write(batch)
                self._output.flush()
            self._written_bytes += len(batch)
