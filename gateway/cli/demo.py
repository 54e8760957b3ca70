"""`serve` with no file: a small real model on the CPU, two tenants, and a line to paste."""

import asyncio
import json
import shlex
import sys
import time
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import typer

from gateway.app import Gateway
from gateway.cli import running
from gateway.cli.common import fail
from gateway.config.load import parse_config
from gateway.engines.engine import Engine, State
from gateway.engines.launch import SMALL_MODEL, find_vllm
from gateway.tenants.keys import hash_key, new_key

MODEL = "demo"
TENANTS = ("acme", "globex")
PROGRESS_S = 5
_ATTACH = """
To use an engine that runs elsewhere:

  {program} serve --attach http://HOST:8000 --max-batch-size SEATS

To try the gateway with no model, attach to `{program} simulate`."""


def run(attach: str | None, max_batch_size: int, platform: str) -> None:
    engine: dict[str, Any] = {"name": "demo", "model": MODEL, "max_batch_size": max_batch_size}
    if attach:
        engine |= {"url": attach, "platform": platform}
    elif find_vllm() and find_spec("sendnn_inference"):
        launch = {"model_path": SMALL_MODEL, "cpu": True}
        engine |= {"launch": launch, "max_model_len": 1024, "chunk_tokens": 128}
    else:
        _give_up("vLLM and the Spyre plugin are not installed (the `engine` extra, for Linux).")
    keys = {tenant: new_key() for tenant in TENANTS}
    settings = {
        "engines": [engine],
        "lanes": {"interactive": {"max_wait_s": 120}},  # a CPU is slow
        "tenants": {name: {"keys": [{"sha256": hash_key(key)}]} for name, key in keys.items()},
    }

    async def introduce(gateway: Gateway) -> None:
        await _show_progress(gateway.fleet.engines["demo"])
        typer.echo(_welcome(gateway, keys))

    running.run(parse_config(settings, Path.cwd()), None, introduce)


async def _show_progress(engine: Engine) -> None:
    began, shown_at = time.monotonic(), -PROGRESS_S
    if engine.plan:
        typer.echo(f"Starting vLLM with {SMALL_MODEL} on the CPU. It takes about a minute.")
    while engine.state is not State.SERVING:
        if engine.restarts:
            output = engine.process.own_error() if engine.process else ""
            _give_up(f"This machine could not run the engine: {engine.problem}.\n{output}")
        if engine.state is State.UNISOLATED:
            fail(f"The engine cannot serve two tenants: {engine.why_not_serving()}.")
        elapsed_s = int(time.monotonic() - began)
        if elapsed_s >= shown_at + PROGRESS_S:
            shown_at = elapsed_s
            typer.echo(f"  {elapsed_s:4d} s  {engine.state}: {_latest(engine)}")
        await asyncio.sleep(0.1)


def _latest(engine: Engine) -> str:
    if engine.state is State.TESTING:
        return "checking that it keeps tenants' caches apart"
    lines = engine.process.last_lines if engine.process else ()
    return lines[-1].rpartition("] ")[2][:90] if lines else engine.problem


def _welcome(gateway: Gateway, keys: dict[str, str]) -> str:
    question = [{"role": "user", "content": "Name three rivers."}]
    body = json.dumps({"model": MODEL, "stream": True, "max_tokens": 48, "messages": question})
    listed = "\n".join(f"  {tenant:8} {key}" for tenant, key in keys.items())
    return f"""
Ready at {gateway.url}. Status and metrics: {gateway.admin_url}

Keys, good until this process ends:
{listed}

curl -N {gateway.url}/v1/chat/completions -H 'Authorization: Bearer {keys[TENANTS[0]]}' \
-H 'Content-Type: application/json' -d {shlex.quote(body)}
"""


def _give_up(reason: str) -> None:
    fail(reason + "\n" + _ATTACH.format(program=sys.argv[0]))
