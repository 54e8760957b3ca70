import pytest

from gateway.batch import batches, row, run
from tests.harness import simulated


@pytest.fixture(autouse=True)
def quick_clocks(monkeypatch):
    monkeypatch.setattr(run, "CHECKPOINT_S", 0.03)
    monkeypatch.setattr(row, "FIRST_DELAY_S", 0.01)
    monkeypatch.setattr(batches, "SWEEP_S", 0.05)


@pytest.fixture
async def site():
    async with simulated() as site:
        yield site
