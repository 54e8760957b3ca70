import pytest

from gateway.lab.bench.scenarios import STOCK_FLOODS
from gateway.lab.bench.scheduling import stock_flood
from gateway.scheduling.forecast import OutputLengths


@pytest.mark.parametrize("name", STOCK_FLOODS)
def test_a_stock_engine_short_of_blocks_seldom_preempts_yet_stays_full(name):
    ours, bare, time_ratio = stock_flood(STOCK_FLOODS[name], seed=0)
    assert bare > 50 and ours <= bare / 10
    assert time_ratio <= 1.15


def test_answers_still_running_raise_the_odds_of_a_long_one():
    def odds(unfinished):
        lengths = OutputLengths()
        for tokens in (100, 200, 300):
            lengths.observe(tokens, cut_off=False)
        lengths.weigh(unfinished)
        return lengths.odds(150, [0, 100, 1000])

    assert odds([]) == pytest.approx([1, 2 / 3, 1 / 3])
    assert odds([500] * 3) == pytest.approx([1, 5 / 6, 2 / 3])
