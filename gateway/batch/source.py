"""Finds and reads the rows of a validated input file, holding little of it at a time."""

import asyncio
from collections.abc import AsyncIterator, Iterable
from pathlib import Path
from typing import NamedTuple

from gateway.batch import lines
from gateway.batch.lines import Row

_SCAN_BYTES = 1 << 20


class Span(NamedTuple):
    """Where a row is. Rows count from 0, and blank lines are not rows."""

    row: int
    offset: int
    size: int


class Source:
    def __init__(self, path: Path, endpoint: str) -> None:
        self.path, self.endpoint = path, endpoint

    async def pending(self, done: bytes, at_once: int) -> AsyncIterator[list[Span]]:
        """The rows whose bit in `done` is clear, in order."""
        row = offset = 0
        while True:
            spans, end = await asyncio.to_thread(self._scan, row, offset, at_once)
            if end == offset:
                return
            row, offset = row + len(spans), end
            yield [span for span in spans if not _is_set(done, span.row)]

    def read(self, span: Span) -> Row:
        with self.path.open("rb") as file:
            file.seek(span.offset)
            return lines.parse_row(file.read(span.size), self.endpoint)

    def custom_ids(self, spans: Iterable[Span]) -> list[str]:
        return [self.read(span).custom_id for span in spans]

    def _scan(self, row: int, start: int, most: int) -> tuple[list[Span], int]:
        spans: list[Span] = []
        with self.path.open("rb") as file:
            offset = file.seek(start)
            for line in lines.read_lines(file):
                if not lines.is_blank(line):
                    spans.append(Span(row + len(spans), offset, len(line)))
                offset += len(line)
                if len(spans) == most or offset - start > _SCAN_BYTES:
                    break
        return spans, offset


def _is_set(bits: bytes, index: int) -> bool:
    return index // 8 < len(bits) and bool(bits[index // 8] >> index % 8 & 1)
