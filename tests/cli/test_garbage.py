import asyncio
import gc
import sys
import weakref

import pytest

from gateway.cli.garbage import collect_garbage
from tests.harness import until


class Cycle:
    def __init__(self):
        self.itself = self


@pytest.fixture
async def requests(monkeypatch):
    """Held by a gateway whose collector is running."""
    monkeypatch.setattr("gateway.cli.garbage.YOUNG_S", 0.001)
    monkeypatch.setattr("gateway.cli.garbage.FULL_S", 0.002)
    thresholds, held = gc.get_threshold(), []
    collecting = asyncio.create_task(collect_garbage(held))
    await asyncio.sleep(0)
    yield held
    collecting.cancel()
    gc.unfreeze()
    gc.set_threshold(*thresholds)


async def test_old_cycles_go_once_memory_has_grown_and_few_requests_are_held(requests):
    young = weakref.ref(Cycle())
    await until(lambda: young() is None)

    requests += [None] * 1000
    old = Cycle()
    old.payload = [object() for _ in range(sys.getallocatedblocks() // 2)]
    gc.collect(1)
    old = weakref.ref(old)
    await asyncio.sleep(0.1)
    assert old()
    requests.clear()
    await until(lambda: old() is None)
