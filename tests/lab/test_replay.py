from dataclasses import replace

import pytest

from gateway.config.schema import Lanes
from gateway.lab.replay import Replay
from gateway.lab.workload import Traffic, generate, percentile
from gateway.simulator.model import EngineSpec

SPYRE = EngineSpec(step_s=0.05, chunk_s=0.3)
GROWING = replace(SPYRE, step_token_s=1e-5)
STOCK = replace(SPYRE, platform="stock", blocks=700)
CHATS = Traffic(
    count=150, per_s=0.4, prompt_tokens=(100, 900), output_tokens=(10, 150), open_ended=0.3
)
DOCUMENTS = Traffic(
    tenant="globex",
    lane="background",
    count=40,
    prompt_tokens=(1000, 2400),
    output_tokens=(100, 400),
    unstreamed=0.3,
    with_tools=0.3,
)
ARRIVALS = generate([CHATS, DOCUMENTS])


def by_arrival(results):
    return {each.arrival: each for each in results}


@pytest.mark.parametrize("spec", [SPYRE, replace(SPYRE, max_batch_tkv=8192), GROWING, STOCK])
def test_coasting_changes_nothing_that_a_bare_engine_does(spec):
    exact, quick = (
        by_arrival(Replay([spec], None, coasting=c).run(ARRIVALS)) for c in (False, True)
    )
    for arrival in ARRIVALS:
        assert quick[arrival].fingerprint == exact[arrival].fingerprint
        assert quick[arrival].ttft_s == pytest.approx(exact[arrival].ttft_s)
        assert quick[arrival].total_s == pytest.approx(exact[arrival].total_s)


@pytest.mark.parametrize(
    "specs", [[SPYRE], [SPYRE] * 2, [replace(SPYRE, plugin="2.0")], [GROWING], [STOCK]]
)
def test_coasting_predicts_what_the_exact_replay_does(specs):
    exact, quick = (Replay(specs, Lanes(), coasting=c).run(ARRIVALS) for c in (False, True))
    assert {r.arrival: r.fingerprint for r in quick} == {r.arrival: r.fingerprint for r in exact}
    for rank in (50, 95):
        want, got = (
            percentile((r.ttft_s for r in results if r.arrival.tenant == "acme"), rank)
            for results in (exact, quick)
        )
        assert got == pytest.approx(want, rel=0.15)


def test_a_coasting_replay_survives_crashes_and_hang_ups():
    arrivals = [replace(a, hang_up_s=3) if n % 7 == 0 else a for n, a in enumerate(ARRIVALS)]
    replay = Replay([SPYRE] * 2, Lanes(), coasting=True)
    for at_s in (20, 90, 250):
        replay.at(at_s, replay.crash, "0", 5)
    assert len(replay.run(arrivals)) == len(arrivals)
    assert not any(machine.ledger.running or machine.flights for machine in replay.machines)


def test_a_larger_share_finishes_first():
    piles = [DOCUMENTS.model_copy(update={"tenant": name}) for name in ("a", "b")]
    for favoured in "ab":
        results = Replay([SPYRE], Lanes(), {favoured: 4}, coasting=True).run(generate(piles))
        assert sum(each.arrival.tenant == favoured for each in results[:40]) > 26
