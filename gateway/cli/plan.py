"""`spyre-gateway plan`."""

import math
from pathlib import Path
from typing import Annotated

from typer import BadParameter, Option

from gateway.cli.common import BAD_USAGE, ConfigFile, explaining_config_errors, fail

AsJson = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]
HtmlFile = Annotated[Path | None, Option(help="Also write a self-contained report with plots.")]


def _positive(value: float | None) -> float | None:
    if value is not None and not 0 < value < math.inf:
        raise BadParameter("must be a number above zero")
    return value


def plan(
    config: ConfigFile,
    prompt_tokens: Annotated[
        int | None, Option(min=1, help="Count how many requests with this prompt fit.")
    ] = None,
    max_tokens: Annotated[int | None, Option(min=1, help="Their limit; by default none.")] = None,
    log: Annotated[
        Path | None, Option(help="The gateway's request log: gives timings, and traffic.")
    ] = None,
    workload: Annotated[
        Path | None, Option(help="Described traffic, replayed in place of the log's.")
    ] = None,
    ttft_goal_s: Annotated[float, Option(callback=_positive, help="For the p95.")] = 5,
    cards: Annotated[int, Option(min=1, help="The most cards that a split may use.")] = 8,
    rank: Annotated[bool, Option(help="Try other shapes and splits too.")] = True,
    step_s: Annotated[float | None, Option(callback=_positive, help="A decode step.")] = None,
    step_token_s: Annotated[
        float | None, Option(callback=_positive, help="More for each token that its batch holds.")
    ] = None,
    chunk_s: Annotated[float | None, Option(callback=_positive, help="A prefill chunk.")] = None,
    model: Annotated[str | None, Option(help="Plan only this model's engines.")] = None,
    model_config: Annotated[Path | None, Option(help="The model's config.json.")] = None,
    kv_cache_gib: Annotated[
        float | None, Option(callback=_positive, help="A stock engine's memory for KV blocks.")
    ] = None,
    offline: Annotated[
        bool, Option("--offline", help="Ask neither a model hub nor attached engines.")
    ] = False,
    as_json: AsJson = False,
    html: HtmlFile = None,
) -> None:
    """Size a deployment. Given traffic, rank splits of the cards against a TTFT goal."""
    from gateway.config.load import load_config
    from gateway.lab.output import deliver, prepare_html
    from gateway.lab.plan.planner import Question, make_plan
    from gateway.lab.plan.summary import summarise
    from gateway.lab.progress import showing_progress

    if max_tokens and not prompt_tokens:
        fail("--max-tokens goes with --prompt-tokens.", BAD_USAGE)
    if (step_s is None) != (chunk_s is None):
        fail("Give both --step-s and --chunk-s, or neither.", BAD_USAGE)
    if step_token_s and not step_s:
        fail("--step-token-s goes with --step-s.", BAD_USAGE)
    question = Question(
        size=(prompt_tokens, max_tokens) if prompt_tokens else None,
        model=model,
        model_config=model_config,
        kv_cache_gib=kv_cache_gib,
        offline=offline,
        log=log,
        workload=workload,
        ttft_goal_s=ttft_goal_s,
        cards=cards,
        rank=rank,
        step_s=step_s,
        step_token_s=step_token_s or 0,
        chunk_s=chunk_s,
    )
    with explaining_config_errors():
        prepare_html(html)
        with showing_progress() as notify:
            made = make_plan(load_config(config), question, notify)
        deliver(made, summarise(made), as_json, html)
