"""Other gateways, each from its own environment, on loopback and with nothing calling out."""

import json
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import httpx

from gateway.lab.processes import Server, StartError, free_port, server
from gateway.tenants.keys import new_key

_HOME = Path(sys.prefix, "peers")  # where `make bench` installs them
KEY = new_key()  # LiteLLM will not start without one
_LOOPBACK = ("--host", "127.0.0.1", "--prometheus-host", "127.0.0.1")


def _router(name: str, port: int, *words: object) -> list[object]:
    ports = ("--port", port, "--prometheus-port", free_port())
    return [_HOME / name / "bin" / name, *words, *_LOOPBACK, *ports, "--log-level", "error"]


@contextmanager
def vllm_router(engine_url: str, model: str) -> Iterator[Server]:
    port = free_port()
    with server(_router("vllm-router", port, "--worker-urls", engine_url), port) as running:
        _wait_until_it_serves(running.url, model)
        yield running


@contextmanager
def smg(engine_url: str, model: str, seats: int, reserved: int | None = None) -> Iterator[Server]:
    """With `reserved`, its priority scheduler keeps that many seats for the interactive class."""
    port = free_port()
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        options: list[object] = ["launch", "--disable-tokenizer-autoload"]
        if reserved is not None:
            json.dump(_classes(reserved), file)
            file.flush()
            options += ["--max-concurrent-requests", seats, "--priority-scheduler-enabled"]
            options += ["--priority-scheduler-default-max-class", "interactive"]
            options += ["--priority-scheduler-config", file.name]
        with server(_router("smg", port, *options), port) as running:
            worker = {"url": engine_url, "labels": {"max_running_requests": str(seats)}}
            httpx.post(f"{running.url}/workers", json=worker, trust_env=False).raise_for_status()
            _wait_until_it_serves(running.url, model)
            yield running


def _classes(reserved: int) -> dict[str, object]:
    patient = {"queue_size": 4096, "queue_timeout_secs": 3000, "starvation_threshold_secs": 3000}
    ordinary = patient | {"reserved_floor": 0, "can_preempt": False}
    interactive = patient | {"reserved_floor": reserved, "can_preempt": True}
    others = dict.fromkeys(("system", "default", "bulk"), ordinary)
    return {"classes": others | {"interactive": interactive}}


@contextmanager
def litellm(engine_url: str, model: str) -> Iterator[Server]:
    port = free_port()
    params = {"model": f"hosted_vllm/{model}", "api_base": f"{engine_url}/v1"}
    offline = {"LITELLM_OFFLINE_MODE": "true", "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file:
        json.dump({"model_list": [{"model_name": model, "litellm_params": params}]}, file)
        file.flush()
        program = _HOME / "litellm/bin/litellm"
        command = [program, "--config", file.name, "--host", "127.0.0.1", "--port", port]
        with server(
            command, port, offline | {"LITELLM_MASTER_KEY": KEY}, probe="/health/liveliness"
        ) as running:
            yield running


def _wait_until_it_serves(url: str, model: str) -> None:
    body = {"model": model, "messages": [{"role": "user", "content": "hi"}], "max_tokens": 1}
    for _ in range(120):
        reply = httpx.post(f"{url}/v1/chat/completions", json=body, trust_env=False, timeout=60)
        if reply.is_success:
            return
        time.sleep(0.25)
    raise StartError(f"the peer did not find its engine: {reply.text}")
