"""`spyre-gateway verify-isolation`."""

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from gateway.cli.common import FAILED, OptionalConfigFile, explaining_config_errors
from gateway.cli.plan import AsJson, HtmlFile


def verify_isolation(
    config: OptionalConfigFile = None,
    key_file: Annotated[
        list[Path] | None, Option(help="A file that holds a tenant's key. Give two.")
    ] = None,
    key: Annotated[
        list[str] | None,
        Option(envvar="SPYRE_GATEWAY_KEYS", help="Or the key itself, which `ps` would show."),
    ] = None,
    url: Annotated[str | None, Option(help="The gateway, if not where the file says.")] = None,
    model: Annotated[str | None, Option(help="By default the first that both may use.")] = None,
    samples: Annotated[int, Option(min=7, max=1000, help="Prompts; each is sent 3 times.")] = 20,
    prompt_tokens: Annotated[
        int | None, Option(min=32, max=1 << 20, help="By default three prefill chunks.")
    ] = None,
    ca_file: Annotated[Path | None, Option(help="Trust this certificate authority.")] = None,
    as_json: AsJson = False,
    html: HtmlFile = None,
) -> None:
    """Test on a running gateway that one tenant cannot sense another's cached prompts."""
    from gateway.config.fields import Secret
    from gateway.config.load import load_config
    from gateway.lab.isolation.audit import Options, verify
    from gateway.lab.isolation.verdict import summarise
    from gateway.lab.output import deliver, prepare_html
    from gateway.lab.progress import showing_progress

    options = Options(
        url=url, model=model, samples=samples, prompt_tokens=prompt_tokens, ca_file=ca_file
    )
    with explaining_config_errors():
        prepare_html(html)
        keys = [*(key or ()), *(Secret(file=path).read() for path in key_file or ())]
        with showing_progress() as notify:
            audit = verify(load_config(config) if config else None, keys, options, notify)
        deliver(audit, summarise(audit), as_json, html)
    if audit.verdict != "pass":
        raise Exit(FAILED)
