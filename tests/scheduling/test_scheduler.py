"""The scheduler in virtual time, on simulated engines that share none of its arithmetic."""

import random
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.config.fields import Lane
from gateway.config.schema import Lanes
from gateway.lab.bench.scenarios import (
    CHUNK_S,
    EXTRACTION,
    GROWING,
    RETRIEVAL,
    STEP_S,
    conversations,
    documents,
)
from gateway.lab.replay import Replay
from gateway.lab.workload import Arrival, Traffic, generate, percentile
from gateway.scheduling.fair_queue import FairQueue
from gateway.scheduling.job import Job
from gateway.simulator.model import EngineSpec

PATIENT = Lanes(interactive={"max_wait_s": 1e6}, background={"max_wait_s": 1e6})
SMALL = EngineSpec(max_model_len=1024, max_batch_size=4, chunk_tokens=128, step_s=0.1, chunk_s=0.8)
ENGINES = [
    SMALL,
    replace(SMALL, max_batch_size=8, blocks=40, max_batch_tkv=2048),
    replace(SMALL, max_batch_size=1),
    replace(SMALL, prefix_caching=False),
    replace(SMALL, step_token_s=0.0003),
    replace(SMALL, plugin="2.0", max_batch_tkv=2048),
    replace(SMALL, plugin="1.10", prefix_caching=False),
    replace(SMALL, platform="stock", max_batch_size=8, blocks=130),
]


def of_lane(results, lane):
    return [each for each in results if each.arrival.lane is lane]


def finish_s(results):
    return max(each.ended_s for each in results)


def random_arrivals(draws, count):
    for _ in range(count):
        output_tokens = draws.randint(1, 120)
        yield Arrival(
            at_s=draws.choice([0, draws.uniform(0, 60)]),
            tenant=draws.choice("abc"),
            lane=draws.choice(list(Lane)),
            pieces=(
                (draws.randrange(2), draws.choice([0, 200])),
                (draws.getrandbits(40), draws.randint(1, 600)),
            ),
            output_tokens=output_tokens,
            max_tokens=draws.choice([output_tokens, output_tokens + 50, None]),
            stream=draws.random() < 0.7,
            tools=draws.random() < 0.3,
            hang_up_s=draws.uniform(0, 20) if draws.random() < 0.2 else None,
        )


def assert_idle(replay):
    assert [replay.scheduler.queued(lane) for lane in Lane] == [0, 0]
    for machine in replay.machines:
        ledger = machine.ledger
        assert (ledger.reserved_blocks, ledger.seats, ledger.warming) == (0, 0, [])
        assert not any(machine.model.gauges)


@settings(max_examples=120)
@given(st.sampled_from(ENGINES), st.sampled_from([1, 2, 3, 10]), st.integers(0, 2), st.integers())
def test_every_request_ends_once_within_capacity_and_unchanged(spec, engines, crashes, seed):
    draws = random.Random(seed)
    arrivals = list(random_arrivals(draws, 30))
    replay = Replay([spec] * engines, PATIENT)
    for _ in range(crashes):
        replay.at(draws.uniform(0, 60), replay.crash, str(draws.randrange(engines)), 20)

    def check_capacity(*_):
        for machine in replay.machines:
            assert machine.ledger.seats <= spec.max_batch_size
            if spec.platform == "spyre":
                assert machine.ledger.reserved_blocks < spec.total_blocks
                if all(each.stream or not each.tools for each in arrivals):
                    assert machine.model.gauges.waiting <= 2

    replay.on_call_end = check_capacity
    results = replay.run(arrivals)

    assert sorted(id(each.arrival) for each in results) == sorted(map(id, arrivals))
    assert_idle(replay)
    calm = Replay([spec], None).run([replace(each, hang_up_s=None) for each in arrivals])
    expected = {each.arrival.pieces: each.fingerprint for each in calm}
    for result in results:
        arrival = result.arrival
        allowed = {"completed"} | ({"client_gone"} if arrival.hang_up_s is not None else set())
        allowed |= {"engine_error"} if crashes and arrival.tools and arrival.stream else set()
        assert result.outcome in allowed
        assert result.yields <= 8
        if result.outcome == "completed":
            assert result.fingerprint == expected[arrival.pieces]


@settings(max_examples=60)
@given(st.sampled_from(ENGINES[:-1]), st.integers())
def test_a_spyre_engine_is_never_sent_what_it_cannot_start(spec, seed):
    arrivals = [replace(each, tools=False) for each in random_arrivals(random.Random(seed), 30)]
    replay = Replay([spec], PATIENT)
    replay.run(arrivals)
    assert replay.machines[0].model.totals.peak_waiting <= 2


@pytest.mark.parametrize("scenario", [EXTRACTION, RETRIEVAL, *GROWING], ids=lambda each: each.name)
def test_chats_under_a_flood_see_a_nearly_idle_engine(scenario):
    idle, flooded = [], []
    for seed in range(3):
        arrivals = generate(
            [scenario.documents, scenario.chats.model_copy(update={"count": 50})], seed
        )
        replay = Replay([scenario.spec], PATIENT)
        results = replay.run(arrivals)
        assert {each.outcome for each in results} == {"completed"}
        assert replay.machines[0].model.totals.pauses == 0
        flooded += of_lane(results, Lane.INTERACTIVE)
        idle += Replay([scenario.spec], None).run(
            each.arrival for each in of_lane(results, Lane.INTERACTIVE)
        )

    def slowdown(name):
        slow, quick = ([getattr(each, name) for each in run] for run in (flooded, idle))
        return percentile(slow, 95) / percentile(quick, 95)

    added_s = percentile((each.ttft_s for each in idle), 95) * (slowdown("ttft_s") - 1)
    spec = scenario.spec
    assert added_s <= spec.chunk_s + spec.step_s + spec.step_token_s * spec.volume_limit
    assert slowdown("ttft_s") <= 1.5 or scenario in GROWING
    assert slowdown("total_s") <= 2


@pytest.mark.parametrize("scenario", [EXTRACTION, RETRIEVAL, *GROWING], ids=lambda each: each.name)
def test_background_alone_is_as_quick_as_the_bare_engine(scenario):
    arrivals = generate([scenario.documents])
    ours, bare = (Replay([scenario.spec], lanes).run(arrivals) for lanes in (PATIENT, None))
    assert finish_s(ours) <= 1.05 * finish_s(bare)


def test_a_small_tenant_is_not_stuck_behind_a_flood():
    small = documents(10, (1000, 2400)).model_copy(update={"tenant": "acme", "start_s": 1})
    results = Replay([EXTRACTION.spec], PATIENT).run(
        generate([documents(200, (1000, 2400)), small])
    )
    assert finish_s([r for r in results if r.arrival.tenant == "acme"]) < finish_s(results) / 4


def test_tenants_are_served_in_proportion_to_their_shares():
    queue, jobs = FairQueue(), []
    for tenant, share in (("a", 3), ("b", 1)):
        for _ in range(100):
            queue.push(Job(tenant, Lane.BACKGROUND, 100, 100, share=share))
    for _ in range(80):
        jobs += queue.head(1, 1)
        queue.charge(jobs[-1], 1)
        queue.remove(jobs[-1])
    assert sum(job.tenant == "a" for job in jobs) == 60


def test_work_that_has_yielded_is_not_passed_by_newer_work():
    chat = Traffic(count=1, start_s=25, prompt_tokens=(50, 50), output_tokens=(10, 10))
    results = Replay([SMALL], PATIENT).run(generate([documents(20, (500, 600), (300, 300)), chat]))
    (place,) = [n for n, each in enumerate(results) if each.yields]
    assert place <= 4


@pytest.mark.parametrize(
    ("leaked_blocks", "chat_tokens", "yields"), [(0, 30, 1), (1, 30, 0), (0, 2, 0)]
)
def test_a_long_answer_yields_its_steps_only_where_that_pays(leaked_blocks, chat_tokens, yields):
    replay = Replay([replace(SMALL, step_token_s=0.0003)], PATIENT)
    replay.machines[0].ledger.total_blocks -= leaked_blocks
    chat = Traffic(count=1, start_s=15, prompt_tokens=50, output_tokens=chat_tokens)
    results = replay.run(generate([documents(1, (600, 600), (200, 200)), chat]))
    assert sum(each.yields for each in results) == yields


def test_background_keeps_its_share_under_endless_interactive_load():
    sizes = {"prompt_tokens": (300, 400), "output_tokens": (50, 50)}
    mix = [Traffic(count=900, **sizes), Traffic(count=900, lane="background", tenant="b", **sizes)]
    first = Replay([EXTRACTION.spec], PATIENT).run(generate(mix))[:800]
    assert 0.09 <= len(of_lane(first, Lane.BACKGROUND)) / len(first) <= 0.13

    none = Lanes(interactive=PATIENT.interactive, background={"min_share": 0, "max_wait_s": 1e6})
    assert not of_lane(Replay([EXTRACTION.spec], none).run(generate(mix))[:800], Lane.BACKGROUND)


def test_background_keeps_its_share_where_any_of_it_slows_the_chats():
    spec = replace(SMALL, step_s=0.06, step_token_s=0.0002, chunk_s=0.4)
    chats = Traffic(count=300, prompt_tokens=50, output_tokens=150)
    replay = Replay([spec], PATIENT, coasting=True)
    replay.at(1500, replay.stop)
    results = replay.run(generate([documents(100, (640, 640), (75, 75)), chats]))
    document_s = 5 * spec.chunk_s + 75 * (spec.step_s / 4 + 680 * spec.step_token_s)
    assert 0.08 <= len(of_lane(results, Lane.BACKGROUND)) * document_s / 1500 <= 0.14


def test_a_large_request_is_not_starved_by_small_ones():
    spec = replace(SMALL, max_batch_size=8, blocks=20)
    small = Traffic(count=300, per_s=1, prompt_tokens=(100, 120), output_tokens=(60, 130))
    large = Traffic(count=1, start_s=20, prompt_tokens=(400, 400), output_tokens=(550, 550))
    results = Replay([spec], PATIENT).run(generate([small, large]))
    place = next(n for n, each in enumerate(results) if each.output_tokens == 550)
    assert place < 40


def test_one_tenants_huge_prompt_delays_short_chats_by_about_a_chunk():
    huge = Traffic(tenant="globex", count=1, prompt_tokens=(30_000, 30_000), output_tokens=(50, 50))
    chats = Traffic(count=4, per_s=0.05, prompt_tokens=(100, 400), output_tokens=(20, 40))
    results = Replay([RETRIEVAL.spec], PATIENT).run(generate([huge, chats], seed=1))
    waits = [each.ttft_s for each in results if each.arrival.tenant == "acme"]
    assert max(waits) <= 2 * (CHUNK_S + STEP_S)
    assert {each.outcome for each in results} == {"completed"}


def test_a_shared_prefix_is_reserved_once():
    spec = replace(SMALL, max_batch_size=8, blocks=32)
    sizes = {"count": 8, "prompt_tokens": (660, 700), "output_tokens": (60, 60)}
    shared, apart = (Replay([spec], PATIENT) for _ in range(2))
    shared.run(generate([Traffic(prefix_tokens=640, **sizes)]))
    apart.run(generate([Traffic(**sizes)]))
    peaks = [each.machines[0].model.totals.peak_running for each in (shared, apart)]
    assert peaks == [8, 3]  # two answers and a slice


def test_open_ended_chats_fill_a_32_seat_engine_at_15():
    chats = Traffic(count=40, prompt_tokens=(50, 100), output_tokens=(100, 100), open_ended=1)
    replay = Replay([RETRIEVAL.spec], PATIENT)
    replay.run(generate([chats]))
    totals = replay.machines[0].model.totals
    assert (totals.peak_running, totals.peak_waiting <= 2) == (15, True)


def test_a_request_that_finds_no_room_in_time_expires_and_begun_work_does_not():
    lanes = Lanes(interactive={"max_wait_s": 5}, background={"max_wait_s": 0.5})
    chats = Traffic(count=8, start_s=2, prompt_tokens=(50, 50), output_tokens=(200, 200))
    results = Replay([SMALL], lanes).run(generate([documents(1, (100, 100), (300, 300)), chats]))
    (document,) = of_lane(results, Lane.BACKGROUND)
    assert (document.outcome, document.yields) == ("completed", 1)
    late = [each for each in results if each.outcome == "queue_timeout"]
    assert [each.total_s for each in late] == [5] * 4


def test_a_pool_keeps_most_of_one_endless_caches_reuse_and_spreads_the_load():
    arrivals = list(conversations(60, 6))
    pool = Replay([EXTRACTION.spec] * 3, PATIENT)
    reused = sum(each.cached_tokens for each in pool.run(arrivals))
    endless = replace(EXTRACTION.spec, blocks=100_000, step_s=1e-4, chunk_s=1e-3)
    assert reused >= 0.92 * sum(
        each.cached_tokens for each in Replay([endless], None).run(arrivals)
    )
    served = [machine.model.totals.output_tokens for machine in pool.machines]
    assert min(served) >= 0.2 * sum(served), served


def test_a_large_pool_uses_every_engine_and_still_finds_the_cache():
    pool = Replay([EXTRACTION.spec] * 20, PATIENT)
    pool.run(generate([documents(400, (500, 1000), (50, 100))]))
    served = [machine.model.totals.output_tokens for machine in pool.machines]
    assert min(served) >= 0.7 * max(served)
    results = Replay([EXTRACTION.spec] * 20, PATIENT).run(conversations(20, 4))
    assert sum(each.cached_tokens >= 256 for each in results) >= 0.9 * 20 * 3


def test_short_requests_leave_the_long_engine_to_long_ones():
    pool = Replay([RETRIEVAL.spec, EXTRACTION.spec], PATIENT)
    short = Traffic(count=30, per_s=0.02, prompt_tokens=(100, 400), output_tokens=(20, 20))
    long = Traffic(count=2, prompt_tokens=(5000, 5000), output_tokens=(7, 7))
    assert {each.outcome for each in pool.run(generate([short, long]))} == {"completed"}
    assert pool.machines[1].model.totals.output_tokens == 30 * 20
