"""`spyre-gateway experiment`."""

import signal
from pathlib import Path
from typing import Annotated

import typer

from gateway.cli.common import FAILED, OptionalConfigFile, explaining_config_errors
from gateway.cli.plan import AsJson, HtmlFile


def experiment(
    worksheet: Annotated[Path, typer.Argument(help="The experiment's file.")],
    config: OptionalConfigFile = None,
    check: Annotated[
        bool, typer.Option("--check", help="Validate the files, and start nothing.")
    ] = False,
    as_json: AsJson = False,
    html: HtmlFile = None,
) -> None:
    """Measure one change against a baseline. It starts its own gateway and engine for each."""
    from gateway.lab.experiment.runner import Experiment
    from gateway.lab.experiment.summary import summarise
    from gateway.lab.output import deliver, prepare_html
    from gateway.lab.progress import showing_progress

    with explaining_config_errors():
        prepare_html(html)
        prepared = Experiment(worksheet, config)
        if check:
            typer.echo(f"{worksheet} is valid. {prepared.outline()}")
            return
        # The engines are in sessions of their own, so they stop only if this process unwinds.
        for number in (signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        with showing_progress() as notify:
            findings = prepared.run(notify)
        deliver(findings, summarise(findings), as_json, html)
    if not findings.finished:
        raise typer.Exit(FAILED)
