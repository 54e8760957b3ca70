"""`spyre-gateway serve`."""

from typing import Annotated

import typer

from gateway.cli.common import BAD_USAGE, OptionalConfigFile, explaining_config_errors, fail


def serve(
    config: OptionalConfigFile = None,
    attach: Annotated[
        str | None,
        typer.Option(metavar="URL", help="With no file: use this running engine, and start none."),
    ] = None,
    max_batch_size: Annotated[
        int, typer.Option(min=1, help="With no file: the engine's --max-num-seqs.")
    ] = 4,
    platform: Annotated[str, typer.Option(help="With --attach: spyre or stock.")] = "spyre",
) -> None:
    """Run the gateway. With no file, try it out on a small model on this machine's CPU."""
    from gateway.cli import demo, running
    from gateway.config.load import load_config

    if config and attach:
        fail("--attach is for running without a file. List the engine in the file.", BAD_USAGE)
    with explaining_config_errors():
        if config:
            running.run(load_config(config), config)
        else:
            demo.run(attach, max_batch_size, platform)
