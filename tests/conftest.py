import os
from dataclasses import dataclass

import pytest
from hypothesis import settings

from gateway.engines.launch import find_vllm
from gateway.lab.bench import real
from tests.harness import attached, simulated

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@dataclass
class RealEngine:
    url: str
    model: str

    @property
    def entry(self):
        """Its entry under `engines`."""
        return {"name": "real", "model": "m", "url": self.url, **real.SHAPE}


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


@pytest.fixture(params=["simulator", pytest.param("real", marks=pytest.mark.real)])
def kind(request):
    return request.param


@pytest.fixture
def site_of(request, kind):
    """Opens a gateway: once before a simulator, and once before the real engine."""
    patient = {"interactive": {"max_wait_s": 600}}  # the real one is slow on a CPU
    if kind == "real":
        return lambda: attached([request.getfixturevalue("real_engine").entry], lanes=patient)
    return lambda: simulated(lanes=patient)


@pytest.fixture(scope="session")
def real_engine():
    """Real vLLM with the real Spyre scheduler, on the CPU. TEST_ENGINE_URL names a running one."""
    if url := os.environ.get("TEST_ENGINE_URL"):
        yield RealEngine(url, real.MODEL)
        return
    with real.engine(["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]) as engine:
        yield RealEngine(engine.url, engine.model)
