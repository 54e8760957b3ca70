"""Chats under a background flood, over HTTP: the bare engine, SMG and the gateway."""

import asyncio
import os
import statistics
from collections.abc import Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from multiprocessing import get_context

from gateway.config.fields import Lane
from gateway.lab import processes
from gateway.lab.bench import peers
from gateway.lab.bench.real import Engine
from gateway.lab.bench.scenarios import Scenario
from gateway.lab.load import Target, gateway_headers, send_all
from gateway.lab.report import BarChart, Cell, Table
from gateway.lab.workload import Arrival, Result, generate, percentile

BARE, GATEWAY = "bare engine", "spyre-gateway"
COLUMNS = (
    "Traffic",
    "In front",
    "Chats",
    "p50 TTFT",
    "p95 TTFT",
    "p95 total",
    "Background time",
    "Background alone",
    "Lost",
    "Changed",
)


@dataclass(frozen=True)
class Run:
    scenario: Scenario
    seed: int
    front: str
    arrivals: Sequence[Arrival]
    engine: Engine | None = None  # a simulator of its own, if not given
    reserved: int | None = None  # SMG's seats for chats

    def __call__(self) -> list[Result]:
        flood = any(each.lane is Lane.BACKGROUND for each in self.arrivals)
        with self._target() as target:
            return asyncio.run(send_all(target, self.arrivals, until_background_ends=flood))

    @contextmanager
    def _target(self) -> Iterator[Target]:
        spec = self.scenario.spec
        with ExitStack() as stack:
            engine = self.engine or Engine(
                stack.enter_context(processes.simulator(spec)).url, "sim"
            )
            if self.front == BARE:
                yield Target(engine.url, engine.model)
            elif self.front == GATEWAY:
                settings = {"engines": [processes.entry_for(spec, engine.url, model=engine.model)]}
                gateway = stack.enter_context(processes.gateway(settings))
                yield Target(gateway.url, engine.model, gateway_headers(gateway.keys))
            else:
                smg = peers.smg(engine.url, engine.model, spec.max_batch_size, self.reserved)
                yield Target(stack.enter_context(smg).url, engine.model, _smg_headers)


def _smg_headers(arrival: Arrival) -> dict[str, str]:
    return {"x-smg-priority": "bulk" if arrival.lane is Lane.BACKGROUND else "interactive"}


def measure(
    scenarios: Sequence[Scenario], seeds: int, engine: Engine | None = None
) -> list[list[Cell]]:
    """One row for each scenario and front. Every run of a seed gets the same arrivals."""
    # A simulator mostly sleeps, so several share a core. A real engine needs them all.
    count = 1 if engine else 5 * (os.cpu_count() or 1)
    with (
        ProcessPoolExecutor(count, get_context("spawn")) as workers,
        ThreadPoolExecutor(len(scenarios)) as threads,
    ):
        tables = threads.map(lambda each: _measure(each, seeds, engine, workers), scenarios)
        return [row for rows in tables for row in rows]


def _measure(
    scenario: Scenario, seeds: int, engine: Engine | None, workers: Executor
) -> list[list[Cell]]:
    runs = [run for seed in range(seeds) for run in _flooded_runs(scenario, seed, engine)]
    flooded = dict(zip(map(_key, runs), workers.map(Run.__call__, runs), strict=True))
    runs = [_idle_run(scenario, seed, engine, flooded) for seed in range(seeds)]
    documents = generate([scenario.documents])
    runs += [Run(scenario, 0, front, documents, engine) for front in (BARE, GATEWAY)]
    *idle, bare_alone, alone = workers.map(Run.__call__, runs)
    calm = {result.arrival: result for results in idle for result in results}
    fronts = dict.fromkeys(front for _, front in flooded)
    rows = [_row(scenario, front, flooded, calm, seeds) for front in fronts]
    rows[-1][COLUMNS.index("Background alone")] = finish_s(alone) / finish_s(bare_alone)
    return rows


def _key(run: Run) -> tuple[int, str]:
    return run.seed, run.front


def _flooded_runs(scenario: Scenario, seed: int, engine: Engine | None) -> Iterator[Run]:
    arrivals = generate([scenario.documents, scenario.chats], seed)
    yield Run(scenario, seed, BARE, arrivals, engine)
    for seats in scenario.smg_reserved:
        yield Run(scenario, seed, f"SMG, {seats} reserved", arrivals, engine, seats)
    yield Run(scenario, seed, GATEWAY, arrivals, engine)


Flooded = dict[tuple[int, str], list[Result]]


def _idle_run(scenario: Scenario, seed: int, engine: Engine | None, flooded: Flooded) -> Run:
    runs = [chats_of(results) for (its_seed, _), results in flooded.items() if its_seed == seed]
    return Run(scenario, seed, BARE, [each.arrival for each in max(runs, key=len)], engine)


def _row(
    scenario: Scenario, front: str, flooded: Flooded, calm: dict[Arrival, Result], seeds: int
) -> list[Cell]:
    results = [each for seed in range(seeds) for each in flooded[seed, front]]
    chats = [each for each in chats_of(results) if each.outcome == "completed"]
    idle = [calm[each.arrival] for each in chats]
    bare = {each.arrival: each for seed in range(seeds) for each in flooded[seed, BARE]}
    whole = [each for each in results if each.outcome == "completed"]
    return [
        scenario.name,
        front,
        len(chats),
        slowdown(chats, idle, "ttft_s", 50),
        slowdown(chats, idle, "ttft_s"),
        slowdown(chats, idle, "total_s"),
        statistics.mean(
            finish_s(flooded[n, front]) / finish_s(flooded[n, BARE]) for n in range(seeds)
        ),
        None,
        len(results) - len(whole),
        sum(
            each.fingerprint != (calm.get(each.arrival) or bare[each.arrival]).fingerprint
            for each in whole
        ),
    ]


def chats_of(results: Sequence[Result]) -> list[Result]:
    return [each for each in results if each.arrival.lane is Lane.INTERACTIVE]


def finish_s(results: Sequence[Result]) -> float:
    """When the background work was done."""
    return max(each.ended_s for each in results if each.arrival.lane is Lane.BACKGROUND)


def slowdown(slow: Sequence[Result], idle: Sequence[Result], name: str, percent: int = 95) -> float:
    under_load, alone = ([getattr(each, name) for each in run] for run in (slow, idle))
    return percentile(under_load, percent) / percentile(alone, percent)


def table(title: str, rows: list[list[Cell]]) -> Table:
    note = (
        "Chat times are multiples of the same chats on an idle engine. Background times are "
        "multiples of the bare engine's. Changed: the text differs from the bare engine's."
    )
    return Table(title, COLUMNS, rows, note)


def chart(rows: Sequence[Sequence[Cell]]) -> BarChart:
    """SMG is shown at whichever setting gave it the best time to first token."""
    groups = list(dict.fromkeys(str(row[0]) for row in rows))
    column = COLUMNS.index("p95 TTFT")

    def best(group: str, front: str) -> float:
        own = [row for row in rows if row[0] == group and str(row[1]).startswith(front)]
        return min(float(row[column] or 0) for row in own)

    series = {front: [best(each, front) for each in groups] for front in (GATEWAY, BARE, "SMG")}
    title = "How long a chat waits for its first token during a background flood"
    return BarChart(title, groups, series, "p95, as a multiple of an idle engine's", log=True)
