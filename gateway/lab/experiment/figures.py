"""What the runs measured. Requests of one run share a queue, so the run is the unit of sampling."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, stdev
from typing import get_args

from gateway.config.fields import Lane
from gateway.lab.experiment.arms import ArmName
from gateway.lab.experiment.stand import Run
from gateway.lab.experiment.worksheet import Cache, Metric
from gateway.lab.extra import need
from gateway.lab.workload import percentile

CONFIDENCE = 0.95


@dataclass(frozen=True)
class Interval:
    value: float
    low: float | None = None
    high: float | None = None


@dataclass(frozen=True)
class LaneFigures:
    requests: int
    errors: dict[str, int]
    seconds: dict[str, Interval]  # by metric
    queue_p50_s: float
    queue_p95_s: float


@dataclass(frozen=True)
class Figures:
    """Of one arm's cold runs, or of its warm ones."""

    arm: ArmName
    cache: Cache
    runs: int
    lanes: dict[Lane, LaneFigures]
    peak_reserved_blocks: int | None
    peak_used_blocks: int | None
    reuse: float | None  # shares of the prompt tokens, by the engine's counters
    host_reuse: float | None
    interruptions: int
    facts_kept: dict[str, float | None]


def mean_interval(values: Sequence[float]) -> Interval:
    """Student's t."""
    mean = fmean(values)
    if len(values) < 2:
        return Interval(mean)
    t = float(need("scipy.stats").t.ppf((1 + CONFIDENCE) / 2, len(values) - 1))
    margin = t * stdev(values) / math.sqrt(len(values))
    return Interval(mean, mean - margin, mean + margin)


def geometric_interval(values: Sequence[float]) -> Interval:
    """Times and their ratios are skewed, and their logarithms much less so."""
    logs = mean_interval([math.log(value) for value in values])
    low, high = (None if end is None else math.exp(end) for end in (logs.low, logs.high))
    return Interval(math.exp(logs.value), low, high)


def measure(run: Run, lane: Lane, metric: Metric) -> float | None:
    kind, _, rank = metric.partition("_p")
    own = [
        each for each in run.results if each.arrival.lane is lane and each.outcome == "completed"
    ]
    value = percentile((getattr(each, f"{kind}_s") for each in own), int(rank))
    return value if value > 0 else None


def share_kept(runs: Sequence[Run], kind: str | None = None) -> float | None:
    """Of one kind of fact, or of all."""
    kept = [
        each
        for run in runs
        for name, checks in run.facts_kept.items()
        for each in checks
        if kind in (None, name)
    ]
    return fmean(kept) if kept else None


def tabulate(runs: Sequence[Run]) -> list[Figures]:
    return [
        _figures(own)
        for cache in get_args(Cache)
        for arm in get_args(ArmName)
        if (own := [run for run in runs if (run.arm, run.cache) == (arm, cache)])
    ]


def _figures(runs: Sequence[Run]) -> Figures:
    def total(counter: str) -> float:
        return sum(run.counters.get(counter, 0) for run in runs)

    lanes = {each.arrival.lane for run in runs for each in run.results}
    asked = sum(each.prompt_tokens for run in runs for each in run.results if run.counters)
    # The slices of a long prompt hit each other's blocks. That saves nothing, so the hits that
    # count are what the engine did not have to compute of the clients' prompts.
    computed = total("prompt_tokens") - total("prefix_hits") - total("host_hits")
    return Figures(
        arm=runs[0].arm,
        cache=runs[0].cache,
        runs=len(runs),
        lanes={lane: _lane_figures(runs, lane) for lane in Lane if lane in lanes},
        peak_reserved_blocks=max((n for run in runs for n in run.reserved_blocks), default=None),
        peak_used_blocks=max((n for run in runs for n in run.used_blocks), default=None),
        reuse=max(0.0, 1 - computed / asked) if asked else None,
        host_reuse=total("host_hits") / asked if asked else None,
        interruptions=int(total("interruptions")),
        facts_kept={kind: share_kept(runs, kind) for kind in runs[0].facts_kept},
    )


def _lane_figures(runs: Sequence[Run], lane: Lane) -> LaneFigures:
    results = [each for run in runs for each in run.results if each.arrival.lane is lane]
    queued_s = [each.queue_s for each in results if each.outcome == "completed"]
    return LaneFigures(
        requests=len(results),
        errors=dict(Counter(each.outcome for each in results if each.outcome != "completed")),
        seconds={
            metric: geometric_interval(values)
            for metric in get_args(Metric)
            if (values := [value for run in runs if (value := measure(run, lane, metric))])
        },
        queue_p50_s=percentile(queued_s, 50),
        queue_p95_s=percentile(queued_s, 95),
    )
