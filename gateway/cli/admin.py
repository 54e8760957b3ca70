"""`spyre-gateway keys`, `tenants` and `engines`."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from gateway.cli.common import (
    BAD_USAGE,
    ConfigFile,
    OptionalConfigFile,
    explaining_config_errors,
    fail,
)

if TYPE_CHECKING:
    from gateway.config.schema import Config

keys = typer.Typer(help="Make API keys.", no_args_is_help=True)
tenants = typer.Typer(help="Rotate a tenant's salt, or purge its data.", no_args_is_help=True)
engines = typer.Typer(help="Take an engine out of service, or put it back.", no_args_is_help=True)

Tenant = Annotated[str, typer.Argument(help="The tenant's name.")]
EngineName = Annotated[str, typer.Argument(help="The engine's name.")]


@keys.command("new")
def new(tenant: Tenant, config: OptionalConfigFile = None) -> None:
    """Print a new key once, and the configuration line that holds its hash."""
    from gateway.tenants.keys import hash_key, new_key

    key = new_key()
    typer.echo(f"Key for {tenant}. It is stored nowhere, so copy it now:\n\n  {key}\n")
    typer.echo(f"Add this under `tenants.{tenant}.keys` in {config or 'the configuration'}:\n")
    typer.echo(f'      - sha256: "{hash_key(key)}"')


@tenants.command("rotate-salt")
def rotate_salt(tenant: Tenant, config: ConfigFile) -> None:
    """Put the tenant's cached prompts out of everyone's reach, its own included."""
    from gateway import state
    from gateway.cli.remote import AdminPort
    from gateway.tenants.salt import Salts

    settings = load(config)
    with explaining_config_errors():
        if port := AdminPort.find(settings):
            port.call("POST", f"/tenants/{quote(tenant, safe='')}/rotate-salt")
        elif tenant not in settings.tenants:
            fail(f"There is no tenant `{tenant}`.", BAD_USAGE)
        else:
            with state.own(settings.state_dir):
                Salts(settings.state_dir).rotate(settings.cache_groups_of(tenant))
    typer.echo(f"Rotated the salt of {settings.cache_group(tenant).replace(':', ' ')}.")


@engines.command()
def drain(engine: EngineName, config: ConfigFile) -> None:
    """Send the engine no new work, and wait until its answers have finished."""
    settings = load(config)
    status, shown = _call_engine(settings, "POST", engine, "/drain"), 0
    while status["requests"]:
        if status["requests"] != shown:
            shown = status["requests"]
            typer.echo(f"Requests still running on {engine}: {shown}")
        time.sleep(0.25)
        status = _call_engine(settings, "GET", engine)
    typer.echo(f"{engine} is drained. `engines resume {engine}` puts it back.")


@engines.command()
def resume(engine: EngineName, config: ConfigFile) -> None:
    """Put a drained engine back into service."""
    typer.echo(f"{engine} is {_call_engine(load(config), 'POST', engine, '/resume')['state']}.")


def load(path: Path) -> "Config":
    from gateway.config.load import load_config

    with explaining_config_errors():
        return load_config(path)


def _call_engine(config: "Config", method: str, engine: str, action: str = "") -> Any:
    from gateway.cli.remote import AdminPort

    with explaining_config_errors():
        port = AdminPort.find(config)
    if port is None:
        fail(f"No gateway is running on the state_dir {config.state_dir}.")
    return port.call(method, f"/engines/{quote(engine, safe='')}{action}")
