"""Real vLLM with the real Spyre scheduler, on this machine's CPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from gateway.config.load import parse_config
from gateway.engines.launch import SMALL_MODEL, plan_launches
from gateway.lab.processes import free_port, server

MODEL = SMALL_MODEL
SHAPE = {"max_model_len": 1024, "max_batch_size": 4, "chunk_tokens": 128}


@dataclass(frozen=True)
class Engine:
    url: str
    model: str
    pid: int = 0


@contextmanager
def engine(args: Sequence[str] = (), env: dict[str, str] | None = None) -> Iterator[Engine]:
    """Started as the gateway would start it, but without a key, so that anything can use it."""
    launch = {"model_path": MODEL, "cpu": True, "port": free_port(), "args": [*args], "env": env}
    entry = {"name": "real", "model": MODEL, "launch": launch} | SHAPE
    plan = plan_launches(parse_config({"engines": [entry]}, Path.cwd()))["real"]
    plan = replace(plan, master_port=free_port())
    with server(plan.command(), plan.port, plan.environment(api_key="")) as running:
        yield Engine(running.url, MODEL, running.pid)
