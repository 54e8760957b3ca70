"""Inferred pauses and preemptions, against the simulator's truth.

The gateway normally prevents both, so here its ledger is told of more room than the engine has.
"""

from dataclasses import replace

import pytest

from gateway.config.schema import Lanes
from gateway.lab.replay import Replay
from gateway.lab.workload import Traffic, generate
from gateway.simulator.model import EngineSpec

SPYRE = EngineSpec(
    max_model_len=2048, max_batch_size=8, max_batch_tkv=6144, step_s=0.1, chunk_s=0.8
)
STOCK = replace(SPYRE, platform="stock", max_batch_tkv=None, blocks=300)


@pytest.mark.parametrize("spec", [SPYRE, STOCK], ids=["spyre", "stock"])
def test_missed_steps_find_the_requests_that_were_hit(spec):
    replay = Replay([spec], Lanes(interactive={"max_wait_s": 1e6}))
    ledger = replay.machines[0].ledger
    ledger.shape = replace(ledger.shape, volume=10**6 * ledger.shape.spyre, blocks=10**4)
    ledger.total_blocks = 10**4
    calls = []
    replay.on_call_end = lambda reservation, truth: calls.append((reservation.stalls, truth))
    chats = Traffic(count=300, per_s=0.16, prompt_tokens=(100, 1100), output_tokens=(50, 350))
    replay.run(generate([chats]))

    hit = [truth.pauses + truth.preemptions > 0 for _, truth in calls]
    found = [bool(stalls and stalls.episodes) for stalls, _ in calls]
    agreed = sum(a and b for a, b in zip(hit, found, strict=True))
    assert 20 < sum(hit) < len(calls) - 20
    assert agreed >= 0.95 * sum(hit) and agreed >= 0.95 * sum(found)
    stalled_s = sum(stalls.stalled_s for stalls, _ in calls if stalls)
    assert stalled_s == pytest.approx(sum(truth.stalled_s for _, truth in calls), rel=0.2)
    episodes = sum(stalls.episodes for stalls, _ in calls if stalls)
    assert episodes == pytest.approx(sum(t.pauses + t.preemptions for _, t in calls), rel=0.2)
