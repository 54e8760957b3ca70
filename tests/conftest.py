import os
import signal
import subprocess
import time
from dataclasses import dataclass, replace

import httpx
import pytest
from hypothesis import settings

from gateway.config.load import parse_config
from gateway.engines.launch import find_vllm, plan_launches
from tests.harness import free_port

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_SHAPE = {"max_model_len": 1024, "max_batch_size": 4, "chunk_tokens": 128}


@dataclass
class RealEngine:
    url: str
    model: str

    @property
    def entry(self):
        """Its entry under `engines`."""
        return {"name": "real", "model": "m", "url": self.url, **REAL_SHAPE}


def pytest_runtest_setup(item):
    if item.get_closest_marker("real"):
        require(find_vllm(), "vLLM")


def require(program, name):
    """A missing program skips a test on a desk, and fails it in CI."""
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return program


@pytest.fixture
def quick_polls(monkeypatch):
    """The gateway looks at its engines, and gives up on their metrics, sooner."""
    monkeypatch.setattr("gateway.engines.engine.POLL_S", 0.03)
    monkeypatch.setattr("gateway.engines.engine.KNOCK_S", 0.02)
    monkeypatch.setattr("gateway.engines.vitals.FRESH_S", 0.5)
    monkeypatch.setattr("gateway.engines.vitals.LEAK_S", 0.3)


@pytest.fixture(scope="session")
def real_engine(tmp_path_factory):
    """Real vLLM with the real Spyre scheduler, on the CPU. TEST_ENGINE_URL names a running one."""
    if url := os.environ.get("TEST_ENGINE_URL"):
        yield RealEngine(url, REAL_MODEL)
        return
    folder = tmp_path_factory.mktemp("engine")
    tools = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    launch = {"model_path": REAL_MODEL, "cpu": True, "port": free_port(), "args": tools}
    entry = {"name": "real", "model": REAL_MODEL, "launch": launch, **REAL_SHAPE}
    plan = plan_launches(parse_config({"engines": [entry]}, folder))["real"]
    plan = replace(plan, master_port=free_port())
    with (folder / "engine.log").open("wb") as log:
        process = subprocess.Popen(
            plan.command(),
            env=os.environ | plan.environment(api_key=""),
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        url = f"http://127.0.0.1:{plan.port}"
        _wait_until_healthy(url, process, folder / "engine.log")
        yield RealEngine(url, REAL_MODEL)
    finally:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def _wait_until_healthy(url, process, log):
    while process.poll() is None:
        try:
            httpx.get(f"{url}/health", trust_env=False).raise_for_status()
            return
        except httpx.HTTPError:
            time.sleep(0.5)
    pytest.fail(f"the engine did not start:\n{log.read_text()[-4000:]}")
