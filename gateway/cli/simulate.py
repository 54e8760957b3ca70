"""`spyre-gateway simulate`."""

from typing import Annotated, Literal

import typer
from typer import Option


def simulate(
    port: Annotated[int, Option(min=0, max=65535, help="On loopback; 0 picks one.")] = 8000,
    model: Annotated[str, Option(help="The name it serves.")] = "sim",
    platform: Annotated[Literal["spyre", "stock"], Option(help="Whose scheduler.")] = "spyre",
    plugin: Annotated[Literal["2.6", "2.0", "1.10"], Option(help="Spyre plugin version.")] = "2.6",
    task: Annotated[
        Literal["generate", "embed", "rerank"], Option(help="Model kind.")
    ] = "generate",
    max_model_len: Annotated[int, Option(help="Context length in tokens.")] = 3072,
    max_batch_size: Annotated[int, Option(help="Sequences at once.")] = 16,
    chunk_tokens: Annotated[int, Option(help="Prompt tokens per step.")] = 512,
    blocks: Annotated[int | None, Option(help="KV blocks; by default a full batch.")] = None,
    max_batch_tkv: Annotated[int | None, Option(help="Limit on batch x longest sequence.")] = None,
    prefix_caching: Annotated[bool, Option(help="Reuse cached prompt prefixes.")] = True,
    host_blocks: Annotated[int, Option(help="Host KV cache of a stock engine.")] = 0,
    step_s: Annotated[float, Option(help="Seconds per decode step.")] = 0.02,
    step_token_s: Annotated[float, Option(help="More per step for each token held.")] = 0,
    chunk_s: Annotated[float, Option(help="Seconds per prefill chunk.")] = 0.16,
    api_key: Annotated[str | None, Option(envvar="VLLM_API_KEY", help="Require this key.")] = None,
    fault: Annotated[
        list[str] | None,
        Option(metavar="NAME[=VALUE]", help="Such as ignore-salt or reset-after-tokens=3."),
    ] = None,
) -> None:
    """Serve a simulated Spyre or stock engine."""
    # Imported here so that --help does not wait for aiohttp.
    from gateway.simulator.engine import Serving
    from gateway.simulator.faults import Faults
    from gateway.simulator.model import EngineSpec
    from gateway.simulator.process import run

    try:
        faults = Faults.parse(fault or [])
        spec = EngineSpec(
            platform=platform,
            plugin=plugin,
            task=task,
            max_model_len=max_model_len,
            max_batch_size=max_batch_size,
            chunk_tokens=chunk_tokens,
            blocks=blocks,
            max_batch_tkv=max_batch_tkv,
            prefix_caching=prefix_caching,
            host_blocks=host_blocks,
            step_s=step_s,
            step_token_s=step_token_s,
            chunk_s=chunk_s,
        )
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    serving = Serving([model], f"/models/{model}", api_key)
    raise typer.Exit(run(spec, serving, faults, "127.0.0.1", port))
