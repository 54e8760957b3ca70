from dataclasses import replace

import pytest

from gateway.config.schema import Lanes
from gateway.lab.bench.scenarios import REAL
from gateway.lab.replay import Replay
from gateway.lab.workload import generate
from gateway.scheduling.stopwatch import Stopwatch
from gateway.scheduling.timing import QUICK_STEP_S, Timing


def taught(*samples):
    timing = Timing()
    for seconds, batch_tokens in samples:
        timing.observe_step(seconds, batch_tokens)
    return timing


@pytest.mark.parametrize("step_token_s", [0, 0.0002])
def test_a_flood_teaches_the_engines_pace_though_chunks_split_nearly_every_step(step_token_s):
    spec = replace(REAL.spec, step_s=0.06, step_token_s=step_token_s, chunk_s=0.4)
    replay = Replay([spec], Lanes())
    ledger = replay.machines[0].ledger
    ledger.timing = Timing()
    ledger.stopwatch = Stopwatch(ledger.timing, spyre=True)
    replay.run(generate([REAL.documents]))
    pace = ledger.timing.pace
    assert (pace.step_s, pace.chunk_s) == pytest.approx((0.06, 0.4), rel=0.1)
    assert pace.step_token_s == pytest.approx(step_token_s, abs=1e-5)


def test_a_stray_slow_step_is_not_taken_for_growth():
    assert taught(*[(0.1, 100)] * 3, (5, 4000)).pace.step_token_s == 0
    assert taught(*[(0.1, 100)] * 3, (0.1, 4000), (5, 4000), (0.1, 4000)).pace.step_token_s == 0


def test_growth_between_small_batches_is_not_carried_to_large_ones():
    timing = taught(*[(0.1, 100), (0.11, 200)] * 3)
    assert timing.felt_step_s(200) == pytest.approx(0.11)
    assert timing.felt_step_s(100_000) < 0.15


def test_steps_too_quick_to_feel_count_as_equal():
    timing = taught(*[(0.002, 100), (0.01, 10_000)] * 3)
    assert timing.felt_step_s(100) == timing.felt_step_s(10_000) == QUICK_STEP_S
