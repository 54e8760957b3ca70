"""How the lab's commands hand over their findings."""

import sys
from pathlib import Path

import orjson

from gateway.errors import ConfigError
from gateway.lab.extra import need
from gateway.lab.report import Report


def prepare_html(path: Path | None) -> None:
    """Find out before the work, not after it, that its report could not be written."""
    if path:
        need("jinja2"), need("matplotlib")
        if path.is_dir() or not path.absolute().parent.is_dir():
            raise ConfigError(f"--html: {path} is not a file in an existing folder")


def deliver(findings: object, report: Report, as_json: bool, html: Path | None) -> None:
    """`findings` is a dataclass."""
    if as_json:
        options = orjson.OPT_INDENT_2 | orjson.OPT_NON_STR_KEYS | orjson.OPT_APPEND_NEWLINE
        sys.stdout.write(orjson.dumps(findings, option=options).decode())
    else:
        report.print()
    if html:
        try:
            html.write_text(report.html(), encoding="utf-8")
        except OSError as error:
            raise ConfigError(f"--html: cannot write {html}: {error.strerror}") from None
