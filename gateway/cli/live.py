"""`check --live`: what each running engine can do."""

import asyncio

import typer

from gateway.apis.wire import EngineRefusalError, Json
from gateway.cli.remote import AdminPort
from gateway.engines.client import UNREACHABLE, EngineClient
from gateway.engines.probe import EngineDownError, abilities, examine
from gateway.reload import Settings
from gateway.serving.fleet import Member


def report_live(settings: Settings) -> bool:
    """Returns whether every engine can serve. A running gateway is asked, not gone around."""
    port = AdminPort.find(settings.config)
    if port:
        reports = port.call("GET", "/engines")
    else:
        reports = [asyncio.run(_examine(member)) for member in settings.members]
    for report in reports:
        found = [f"{name}: {'yes' if can else 'no'}" for name, can in report["abilities"].items()]
        typer.echo(f"{report['name']}: {'; '.join(filter(None, [*found, report['problem']]))}")
    return bool(reports) and not any(report["problem"] for report in reports)


async def _examine(member: Member) -> Json:
    report: Json = {"name": member.config.name, "abilities": {}, "problem": None}
    if member.plan:
        return report | {"problem": "not running: the gateway launches it"}
    client = EngineClient(str(member.config.url), member.access)
    try:
        findings = await examine(client, member.config)
    except (*UNREACHABLE, EngineRefusalError, EngineDownError) as error:
        return report | {"problem": f"unreachable: {error}"}
    finally:
        await client.close()
    unsafe = len(member.audience) > 1 and not findings.verdict.isolates
    problem = findings.verdict.explanation if unsafe else None
    return report | {"abilities": abilities(findings), "problem": problem}
