"""`spyre-gateway tenants purge`."""

import json
from typing import TYPE_CHECKING, Annotated, Any
from urllib.parse import quote

import typer

from gateway.cli.admin import Tenant, load
from gateway.cli.common import BAD_USAGE, ConfigFile, explaining_config_errors, fail
from gateway.errors import GatewayError

if TYPE_CHECKING:
    from gateway.config.schema import Config

_REPORT = """\
Purged {tenant}.
  Requests cancelled: {requests}
  Batches deleted: {batches} ({unfinished_batches} unfinished)
  Files deleted: {files} ({bytes} bytes)
  Usage rows deleted: {usage_rows}
  Request records forgotten: {records}
  Salt rotated: {groups}"""


def purge(
    tenant: Tenant,
    config: ConfigFile,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Cancel the tenant's work, delete its files, batches and usage, and rotate its salt."""
    from gateway.cli.remote import AdminPort

    settings = load(config)
    with explaining_config_errors():
        if port := AdminPort.find(settings):
            report = port.call("POST", f"/tenants/{quote(tenant, safe='')}/purge")
        else:
            report = _purge_at_rest(settings, tenant)
    if tenant not in settings.tenants and not any(report["removed"].values()):
        fail(f"There is no tenant `{tenant}`, and nothing is stored under that name.", BAD_USAGE)
    groups = ", ".join(report["cache_groups"]).replace(":", " ")
    text = _REPORT.format(tenant=tenant, groups=groups, **report["removed"])
    typer.echo(json.dumps({"tenant": tenant, **report}) if as_json else text)
    if tenant in settings.tenants and not settings.tenants[tenant].disabled:
        typer.echo(f"The keys of {tenant} work until it is removed from {config}.", err=True)


def _purge_at_rest(config: "Config", tenant: str) -> dict[str, Any]:
    from gateway import state
    from gateway.store import cleanup
    from gateway.store.database import open_database
    from gateway.store.folder import Folder, writing
    from gateway.tenants.salt import Salts

    groups = config.cache_groups_of(tenant)
    try:
        with state.own(config.state_dir), open_database(config.state_dir) as database, writing():
            folder = Folder(config.state_dir)
            removed = database.call(cleanup.erase_tenant, folder, tenant)
            database.call(cleanup.remove_strays, folder)
            Salts(config.state_dir).rotate(groups)
            database.scrub()
    except GatewayError as error:
        fail(error.message)
    return {"removed": {"requests": 0, "records": 0, **removed}, "cache_groups": groups}
