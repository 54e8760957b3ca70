"""Progress of long work, on standard error, so that `--json` output stays clean."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

# What is under way, how much is done, and of how much.
Notify = Callable[[str, float, float], None]
LOG_EVERY_S = 5


def silent(doing: str, done: float, total: float) -> None:
    """For callers with nobody watching."""


@contextmanager
def showing_progress() -> Iterator[Notify]:
    """A bar on a terminal. Elsewhere, a line every few seconds."""
    console = Console(stderr=True, markup=False, highlight=False)
    columns = TextColumn("{task.description}", markup=False), BarColumn(), TimeElapsedColumn()
    logged_at = time.monotonic()
    bar = Progress(*columns, console=console, transient=True, disable=not console.is_terminal)
    task = bar.add_task("", total=None)

    def notify(doing: str, done: float, total: float) -> None:
        nonlocal logged_at
        bar.update(task, description=doing, completed=done, total=total)
        if bar.disable and time.monotonic() > logged_at + LOG_EVERY_S:
            logged_at = time.monotonic()
            console.print(f"{done / total:4.0%} {doing}")

    with bar:
        yield notify
