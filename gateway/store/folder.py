"""The folder that holds the contents of files. Its names are ours, never a client's."""

import os
from collections.abc import Iterable, Iterator, Set
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from gateway.store.database import storage_error


class Folder:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / "files"
        self.path.mkdir(mode=0o700, exist_ok=True)

    def open(self, name: str) -> BinaryIO:
        """For writing. What the file already holds is kept."""
        return os.fdopen(os.open(self.path / name, os.O_WRONLY | os.O_CREAT, 0o600), "wb")

    def sync(self, file: BinaryIO) -> None:
        """Make the file and its name survive a power cut, before the database mentions them."""
        file.flush()
        os.fsync(file.fileno())
        folder = os.open(self.path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)

    def write_from(self, name: str, offset: int, lines: Iterable[bytes]) -> None:
        """Replace whatever follows `offset`, so that writing twice does no harm."""
        with writing(), self.open(name) as file:
            file.seek(offset)
            file.truncate()
            file.writelines(lines)
            self.sync(file)

    def size(self, name: str) -> int:
        try:
            return (self.path / name).stat().st_size
        except FileNotFoundError:
            return 0

    def remove(self, names: Iterable[str]) -> None:
        for name in names:
            (self.path / name).unlink(missing_ok=True)

    def keep_only(self, names: Set[str]) -> None:
        self.remove(
            path.name for path in self.path.iterdir() if path.name not in names and path.is_file()
        )


@contextmanager
def writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise storage_error(error.strerror) from error
