"""`spyre-gateway usage`."""

import csv
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from datetime import date, datetime
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from gateway.cli.admin import load
from gateway.cli.common import BAD_USAGE, ConfigFile, explaining_config_errors, fail

if TYPE_CHECKING:
    from gateway.config.schema import Config

Rows = Sequence[tuple[Any, ...]]
_DAY = ["%Y-%m-%d"]
_NAMES = 3  # the period, the tenant and the model come before the counts


class Period(StrEnum):
    DAY = "day"
    MONTH = "month"
    YEAR = "year"


def usage(
    config: ConfigFile,
    tenant: Annotated[list[str] | None, typer.Option(help="Only this tenant. Repeatable.")] = None,
    model: Annotated[list[str] | None, typer.Option(help="Only this model. Repeatable.")] = None,
    since: Annotated[
        datetime | None, typer.Option(formats=_DAY, help="The first day, in UTC.")
    ] = None,
    until: Annotated[
        datetime | None, typer.Option(formats=_DAY, help="The last day, in UTC.")
    ] = None,
    by: Annotated[Period, typer.Option(help="The period that a row sums.")] = Period.DAY,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV.")] = False,
) -> None:
    """Report requests and tokens by tenant, model and day."""
    from gateway.store.usage import COUNTS

    first, last = since.date() if since else date.min, until.date() if until else date.max
    if as_json and as_csv:
        fail("Choose --json or --csv, not both.", BAD_USAGE)
    if first > last:
        fail("--since is after --until.", BAD_USAGE)
    settings = load(config)
    models = [settings.models.get(name, name) for name in model or ()]
    with explaining_config_errors():
        rows = _read(settings, by, tenant or (), models, first, last)
    write = _write_json if as_json else _write_csv if as_csv else _write_table
    write((by.value, "tenant", "model", *COUNTS), rows)


def _read(config: "Config", *choice: Any) -> Rows:
    from gateway import state
    from gateway.cli.remote import AdminPort
    from gateway.store.database import Database
    from gateway.store.usage import report

    with closing(Database(config.state_dir)) as database:
        if not database.path.exists():
            return []
        if port := AdminPort.find(config):
            with suppress(typer.Exit):  # it has said why; only the last seconds will be missing
                port.call("POST", "/usage/flush")
        if not database.is_current():
            with state.own(config.state_dir):
                database.upgrade()
        return database.call(report, *choice)


def _write_json(columns: Sequence[str], rows: Rows) -> None:
    import orjson

    lines = (orjson.dumps(dict(zip(columns, row, strict=True))).decode() for row in rows)
    typer.echo("[" + ",\n ".join(lines) + "]")


def _write_csv(columns: Sequence[str], rows: Rows) -> None:
    writer = csv.writer(sys.stdout, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(
        (when, _as_text(tenant), _as_text(model), *counts) for when, tenant, model, *counts in rows
    )


def _as_text(cell: str) -> str:
    """A spreadsheet would run a cell that starts like a formula."""
    return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell


def _write_table(columns: Sequence[str], rows: Rows) -> None:
    """Laid out here, because Rich takes minutes over a year of rows."""
    if not rows:
        typer.echo("No usage is recorded for this choice.")
        return
    cells = list(zip(*rows, strict=True))
    total = ("total", "", "", *map(sum, cells[_NAMES:]))
    longest = [max(map(len, names)) for names in cells[:_NAMES]] + [0] * (len(total) - _NAMES)
    headings, formats = [], []
    for name, summed, width in zip(columns, total, longest, strict=True):
        align, commas = (">", ",") if isinstance(summed, int) else ("<", "")
        width = max(width, len(name), len(format(summed, commas)))
        headings.append(format(name, f"{align}{width}"))
        formats.append(f"{{:{align}{width}{commas}}}")
    line = "  ".join(formats)
    typer.echo("\n".join(["  ".join(headings), *(line.format(*row) for row in (*rows, total))]))
