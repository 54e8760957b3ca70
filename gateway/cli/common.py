"""Options and exit statuses that the commands share."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from gateway.errors import ConfigError

FAILED, BAD_USAGE = 1, 2

_CONFIG = typer.Option("--config", envvar="SPYRE_GATEWAY_CONFIG", help="The configuration file.")
ConfigFile = Annotated[Path, _CONFIG]
OptionalConfigFile = Annotated[Path | None, _CONFIG]


def fail(message: str, status: int = FAILED) -> NoReturn:
    typer.echo(message, err=True)
    raise typer.Exit(status)


@contextmanager
def explaining_config_errors() -> Iterator[None]:
    try:
        yield
    except ConfigError as error:
        fail(f"Configuration error: {error}", BAD_USAGE)
