"""The scheduler in virtual time, where many seeds are cheap."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

from gateway.config.fields import Lane
from gateway.config.schema import BackgroundLane, InteractiveLane, Lanes
from gateway.lab.bench import scenarios
from gateway.lab.bench.lanes import chats_of, finish_s, slowdown
from gateway.lab.bench.scenarios import EXTRACTION, RETRIEVAL, Scenario, documents
from gateway.lab.machine import ledger_of
from gateway.lab.replay import Replay
from gateway.lab.report import Cell, LineChart, Table
from gateway.lab.workload import Result, Traffic, generate, percentile
from gateway.scheduling.job import Job, Start
from gateway.scheduling.scheduler import Scheduler

SEEDS = 10
SLOWDOWNS = (1.1, 1.25, 1.5, 2, 3, 5, 100)
_COLUMNS = ("p95 TTFT", "p95 TTFT, steps added", "p95 total", "Background time", "Lost")


def _lanes(max_slowdown: float = InteractiveLane().max_slowdown) -> Lanes:
    """The defaults, except that nothing times out: a wait shows as latency."""
    interactive = InteractiveLane(max_slowdown=max_slowdown, max_wait_s=1e6)
    return Lanes(interactive=interactive, background=BackgroundLane(max_wait_s=1e6))


def flood(scenario: Scenario, lanes: Lanes) -> list[Cell]:
    chats: list[Result] = []
    idle: list[Result] = []
    times, lost = [], 0
    for seed in range(SEEDS):
        arrivals = generate([scenario.documents, scenario.chats], seed)
        results = Replay([scenario.spec], lanes).run(arrivals)
        end_s = finish_s(results)
        sent = [each for each in arrivals if each.at_s < end_s]
        times.append(end_s / finish_s(Replay([scenario.spec], None).run(sent)))
        chats += [each for each in chats_of(results) if each.arrival.at_s < end_s]
        idle += Replay([scenario.spec], None).run(e for e in sent if e.lane is Lane.INTERACTIVE)
        lost += sum(each.outcome != "completed" for each in results)
    ratio = slowdown(chats, idle, "ttft_s")
    added_s = percentile((each.ttft_s for each in idle), 95) * (ratio - 1)
    total = slowdown(chats, idle, "total_s")
    return [ratio, added_s / scenario.spec.step_s, total, statistics.mean(times), lost]


def other_traffic() -> Table:
    rows = [[each.name, *flood(each, _lanes())] for each in (*scenarios.VARIED, *scenarios.GROWING)]
    return Table("Other traffic, in virtual time", ("Traffic", *_COLUMNS), rows)


def trade_off() -> tuple[Table, LineChart]:
    rows = [
        [scenario.name, setting, *flood(scenario, _lanes(setting))]
        for scenario in (EXTRACTION, RETRIEVAL)
        for setting in SLOWDOWNS
    ]
    series = {
        scenario.name: [(float(r[5] or 0), float(r[4] or 0)) for r in rows if r[0] == scenario.name]
        for scenario in (EXTRACTION, RETRIEVAL)
    }
    title = "What `max_slowdown` trades"
    axes = "background time / bare engine's", "chats' p95 total time / idle engine's"
    return Table(title, ("Traffic", "max_slowdown", *_COLUMNS), rows), LineChart(
        title, *axes, series
    )


def single_figures() -> Table:
    rows = [*_fair_share(), *_huge_prompt(), *_stock(), *_reuse(), *_decision_time()]
    return Table("Fairness, stock engines and pools", ("Measure", "Gateway", "Bare engine"), rows)


def _fair_share() -> Iterator[list[Cell]]:
    small = documents(10, (1000, 2400)).model_copy(update={"tenant": "acme", "start_s": 1})
    arrivals = generate([documents(200, (1000, 2400)), small])
    runs = [Replay([EXTRACTION.spec], lanes).run(arrivals) for lanes in (_lanes(), None)]
    parts = [
        finish_s([e for e in run if e.arrival.tenant == "acme"]) / finish_s(run) for run in runs
    ]
    yield ["10 requests behind another tenant's 200: part of the flood's time", *parts]


def _huge_prompt() -> Iterator[list[Cell]]:
    size = {"prompt_tokens": (30_000, 30_000), "output_tokens": (50, 200)}
    huge = Traffic.model_validate({"tenant": "globex", "count": 20, "per_s": 1 / 400} | size)
    arrivals = generate([huge, EXTRACTION.chats.model_copy(update={"count": 340})])
    idle = Replay([RETRIEVAL.spec], None).run(e for e in arrivals if e.tenant == "acme")
    runs = [Replay([RETRIEVAL.spec], lanes).run(arrivals) for lanes in (_lanes(), None)]
    for name, label in (("ttft_s", "TTFT"), ("total_s", "total")):
        ratios = [
            slowdown([e for e in run if e.arrival.tenant == "acme"], idle, name) for run in runs
        ]
        yield [f"Chats beside 30,000-token interactive prompts: p95 {label} / idle", *ratios]
    own = [percentile((e.ttft_s for e in run if e.arrival.tenant != "acme"), 50) for run in runs]
    yield ["Those long prompts' own median TTFT, s", *own]


def _stock() -> Iterator[list[Cell]]:
    for name, traffic in scenarios.STOCK_FLOODS.items():
        runs = [stock_flood(traffic, seed) for seed in range(3)]
        ours, bare, time_ratio = map(statistics.mean, zip(*runs, strict=True))
        yield [f"Stock engine short of blocks, {name}: preemptions", ours, bare]
        yield [f"Stock engine short of blocks, {name}: time", time_ratio, 1]


def stock_flood(traffic: Traffic, seed: int) -> tuple[int, int, float]:
    """Preemptions with the gateway and without it, and its time as a multiple."""
    ours, bare = (Replay([scenarios.STOCK], lanes) for lanes in (_lanes(), None))
    ours_s, bare_s = (finish_s(each.run(generate([traffic], seed))) for each in (ours, bare))
    ours_count, bare_count = (each.machines[0].model.totals.preemptions for each in (ours, bare))
    return ours_count, bare_count, ours_s / bare_s


def _reuse() -> Iterator[list[Cell]]:
    arrivals = list(scenarios.conversations(120, turns=6))
    pool = Replay([EXTRACTION.spec] * 3, _lanes())
    endless = replace(EXTRACTION.spec, blocks=100_000, step_s=1e-4, chunk_s=1e-3)
    reused = [
        sum(e.cached_tokens for e in each.run(arrivals)) for each in (pool, Replay([endless], None))
    ]
    served = [machine.model.totals.output_tokens for machine in pool.machines]
    yield [
        "Conversations on three engines: reuse / one endless cache's",
        reused[0] / reused[1],
        None,
    ]
    yield [
        "Conversations on three engines: the busiest one's part",
        max(served) / sum(served),
        None,
    ]


def _decision_time() -> Iterator[list[Cell]]:
    for engines in (1, 8, 64):
        yield [
            f"A decision with 10,000 waiting, pool of {engines}, us",
            _time_decisions(engines),
            None,
        ]


def _time_decisions(engines: int) -> float:
    """The median `decide` after an answer ends or a prefill does, with every engine kept full."""
    scheduler = Scheduler(_lanes())
    scheduler.set_engines([ledger_of(str(n), EXTRACTION.spec) for n in range(engines)])
    for n in range(10_000 + 16 * engines + 1000):
        lane = Lane.BACKGROUND if n % 2 else Lane.INTERACTIVE
        scheduler.submit(Job(f"tenant{n % 999}", lane, 100 + n % 400, 200, exact=True), 0)
    running, taken_s, now = [], [], 0.0
    while scheduler.queued(Lane.INTERACTIVE) + scheduler.queued(Lane.BACKGROUND) > 10_000:
        now += 1
        began = time.perf_counter()
        decisions = scheduler.decide(now)
        taken_s.append(time.perf_counter() - began)
        running += [each.reservation for each in decisions if isinstance(each, Start)]
        if prefilling := [each for each in running if each.decoding_from is None]:
            scheduler.prefilled(prefilling[0], now)
        else:
            scheduler.release(running.pop(0), finished=True)
    return statistics.median(taken_s[-1000:]) * 1e6
