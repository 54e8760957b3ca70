"""The command line: parse, call, print. Commands import what they need, so `--help` is quick."""

import typer

from gateway.cli import admin, check, experiment, plan, purge, serve, simulate, usage, verify

app = typer.Typer(
    help="A multi-tenant, OpenAI-compatible gateway for vLLM on IBM Spyre and GPUs.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they would print local variables, such as keys
)
app.command()(serve.serve)
app.command()(check.check)
app.add_typer(admin.keys, name="keys")
admin.tenants.command()(purge.purge)
app.add_typer(admin.tenants, name="tenants")
app.add_typer(admin.engines, name="engines")
app.command()(simulate.simulate)
app.command()(plan.plan)
app.command()(verify.verify_isolation)
app.command()(experiment.experiment)
app.command()(usage.usage)
