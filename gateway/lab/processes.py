"""Servers that a measurement starts on loopback, and stops when it is done."""

import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx

from gateway.simulator.model import EngineSpec
from gateway.tenants.keys import hash_key, new_key

START_S = 600
STOP_S = 30
GATEWAY = (sys.executable, "-m", "gateway")


class StartError(Exception):
    pass


@dataclass
class Server:
    url: str
    pid: int
    output: Path
    started_in_s: float


@dataclass
class GatewayServer(Server):
    admin_url: str
    keys: dict[str, str]
    config_file: Path


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


@contextmanager
def server(
    command: Sequence[object],
    port: int,
    env: Mapping[str, str] | None = None,
    probe: str = "/health",
) -> Iterator[Server]:
    """Run a command until the block ends. It has started when `probe` answers 200."""
    with (
        tempfile.NamedTemporaryFile(suffix=".log") as output,
        httpx.Client(trust_env=False) as http,
    ):
        began = time.monotonic()
        process = subprocess.Popen(
            [str(word) for word in command],
            env=os.environ | dict(env or {}),
            stdout=output,
            stderr=output,
            start_new_session=True,
        )
        try:
            url = f"http://127.0.0.1:{port}"
            while not _answers(http, url + probe):
                if process.poll() is not None or time.monotonic() - began > START_S:
                    last_words = Path(output.name).read_text(errors="replace")[-3000:]
                    raise StartError(f"{command[0]} did not start:\n{last_words}")
                time.sleep(0.02)
            yield Server(url, process.pid, Path(output.name), time.monotonic() - began)
        finally:
            _stop(process)


@contextmanager
def simulator(spec: EngineSpec, port: int | None = None) -> Iterator[Server]:
    """Serves the model `sim`."""
    port = port or free_port()
    given = {name: value for name, value in vars(spec).items() if value is not None}
    options = [] if given.pop("prefix_caching") else ["--no-prefix-caching"]
    options += [f"--{name.replace('_', '-')}={value}" for name, value in given.items()]
    with server([*GATEWAY, "simulate", f"--port={port}", *options], port) as running:
        yield running


def entry_for(spec: EngineSpec, url: str, name: str = "sim", model: str = "sim") -> dict[str, Any]:
    """The entry under `engines` for a running engine of this spec."""
    entry = {"name": name, "model": model, "url": url, "platform": spec.platform, "task": spec.task}
    sizes = {"max_batch_size": spec.max_batch_size, "max_batch_tkv": spec.max_batch_tkv}
    return entry | sizes | {"chunk_tokens": spec.chunk_tokens if spec.task == "generate" else None}


@contextmanager
def gateway(
    settings: dict[str, Any],
    tenants: Sequence[str] = ("acme", "globex"),
    program: Sequence[str] = GATEWAY,
    probe: str = "/health",
) -> Iterator[GatewayServer]:
    """A gateway with these settings, on ports and a `state_dir` of its own, with new keys."""
    keys = {tenant: new_key() for tenant in tenants}
    port, admin_port = free_port(), free_port()
    own = {
        "server": settings.get("server", {}) | {"port": port, "admin_port": admin_port},
        "state_dir": "state",
        "tenants": {name: {"keys": [{"sha256": hash_key(key)}]} for name, key in keys.items()},
    }
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "gateway.yaml")
        path.write_text(json.dumps(settings | own))
        with server([*program, "serve", "--config", path], port, probe=probe) as running:
            admin_url = f"http://127.0.0.1:{admin_port}"
            yield GatewayServer(**vars(running), admin_url=admin_url, keys=keys, config_file=path)


def records(gateway: GatewayServer) -> list[dict[str, Any]]:
    """The request records in its log so far."""
    lines = gateway.output.read_text().splitlines()
    return [json.loads(line) for line in lines if '"request_id"' in line and line.endswith("}")]


def memory_mb(pid: int, field: str = "VmRSS") -> float:
    """Resident now, or with `VmHWM` at its peak."""
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.partition(f"{field}:")[2].split()[0]) * 1024 / 1e6


def _answers(http: httpx.Client, url: str) -> bool:
    try:
        return http.get(url).is_success
    except httpx.TransportError:
        return False


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(STOP_S)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
