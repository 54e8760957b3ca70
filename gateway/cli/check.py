"""`spyre-gateway check`."""

import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.common import FAILED, ConfigFile, explaining_config_errors

if TYPE_CHECKING:
    from gateway.serving.fleet import Member


def check(
    config: ConfigFile,
    live: Annotated[
        bool, typer.Option("--live", help="Also test what each running engine can do.")
    ] = False,
) -> None:
    """Validate the file, and print each engine's command line and environment. Starts nothing."""
    from gateway.config.load import load_config
    from gateway.reload import Settings

    with explaining_config_errors():
        settings = Settings.prepare(load_config(config))
    for member in settings.members:
        typer.echo(_describe(member))
        if warning := _shape_warning(member):
            typer.echo(f"# Warning for {member.config.name}: {warning}\n")
    engines, tenants = len(settings.members), len(settings.config.tenants)
    typer.echo(f"{config} is valid. Engines: {engines}. Tenants: {tenants}.")
    if live:
        from gateway.cli.live import report_live

        if not report_live(settings):
            raise typer.Exit(FAILED)


def _describe(member: "Member") -> str:
    engine, plan = member.config, member.plan
    heading = f"# {engine.name}: {engine.model} on {engine.platform}"
    if plan is None:
        return f"{heading}, attached at {engine.url}\n"
    environment = plan.environment(api_key="<made at each start>")
    variables = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
    return "\n".join([f"{heading}, launched", *variables, shlex.join(plan.command()), ""])


def _shape_warning(member: "Member") -> str | None:
    from gateway.engines.known_shapes import (
        identify,
        model_path_of,
        read_architecture,
        shape_warning,
    )

    if not member.config.on_cards:
        return None
    path = model_path_of(member.config)
    return shape_warning(member.config, identify(path, read_architecture(Path(path))))
