"""An engine's step and chunk times, from the requests that it served."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from statistics import fmean, median

from gateway.lab.plan.request_log import Logged, to_arrivals
from gateway.lab.plan.split import Policy, Speed, Unit
from gateway.lab.workload import Result, percentile

MIN_REQUESTS = 5
FIT_REQUESTS = 500
FIT_ROUNDS = 8
MAX_CORRECTION = 1.6


def calibrate(records: Sequence[Logged], units: Mapping[str, Unit], policy: Policy) -> list[Unit]:
    """These engines, with measured speeds for those of which the log shows enough.

    The requests give a first estimate, which their neighbours' chunks and steps distort. So it is
    corrected until a replay of the log's start takes as long as the real thing did.
    """
    measured = []
    for name, unit in units.items():
        served = [each for each in records if each.engine == name or len(units) == 1]
        measured.append(replace(unit, speed=_estimate(served, unit) or unit.speed))
    sample = records[:FIT_REQUESTS]
    if all(unit.speed.source == "measured" for unit in measured) and _timed(sample):
        return _correct(measured, sample, policy)
    return measured


def _timed(records: Iterable[Logged]) -> list[Logged]:
    return [r for r in records if r.outcome == "completed" and r.ttft_s and r.prompt_tokens]


def _estimate(records: Sequence[Logged], unit: Unit) -> Speed | None:
    chunks_s, steps_s = [], []
    for each in _timed(records):
        assert each.ttft_s and each.prompt_tokens
        if each.stalled_s or each.sequences > 1:
            continue
        chunks = unit.shape.chunks(each.prompt_tokens, each.cached_tokens or 0)
        chunks_s.append((each.ttft_s - (each.queue_s or 0)) / chunks)
        if each.completion_tokens > 1:
            steps_s.append((each.total_s - each.ttft_s) / (each.completion_tokens - 1))
    if len(steps_s) < MIN_REQUESTS:
        return None
    # Neighbours only ever add time, so the quicker requests are nearer the truth.
    step_s, chunk_s = percentile(steps_s, 25), percentile(chunks_s, 25)
    if min(step_s, chunk_s) <= 0:
        return None
    return Speed(step_s, chunk_s, unit.shape.chunk_tokens, "measured")


def _correct(units: list[Unit], sample: Sequence[Logged], policy: Policy) -> list[Unit]:
    arrivals, seen = to_arrivals(sample), _timed(sample)
    wanted = _summary([(r.ttft_s or 0, r.total_s, r.completion_tokens) for r in seen])
    tried: list[tuple[float, list[Unit]]] = []
    chunk_scale = step_scale = 1.0
    for _ in range(FIT_ROUNDS):
        scaled = [_scaled(unit, step_scale, chunk_scale) for unit in units]
        got = _summary(_times(policy.replay(scaled).run(arrivals)))
        if not (wanted and got):
            return units
        ttft_ratio, step_ratio = wanted[0] / got[0], wanted[1] / got[1]
        tried.append((abs(math.log(ttft_ratio)) + abs(math.log(step_ratio)), scaled))
        # Half steps: under load, a queue multiplies any change.
        chunk_scale = _bounded(chunk_scale * ttft_ratio**0.5)
        step_scale = _bounded(step_scale * step_ratio**0.5)
    return min(tried, key=lambda pair: pair[0])[1]


def _times(results: Iterable[Result]) -> list[tuple[float, float, int]]:
    completed = (each for each in results if each.outcome == "completed")
    return [(each.ttft_s, each.total_s, each.output_tokens) for each in completed if each.ttft_s]


def _summary(times: Sequence[tuple[float, float, int]]) -> tuple[float, float] | None:
    """A typical TTFT, and a typical time for each later token."""
    steps_s = [(total - ttft) / (n - 1) for ttft, total, n in times if n > 1 and total > ttft]
    if not steps_s:
        return None
    return math.exp(fmean(math.log(ttft) for ttft, _, _ in times)), median(steps_s)


def _scaled(unit: Unit, step_scale: float, chunk_scale: float) -> Unit:
    step_s, chunk_s = unit.speed.step_s * step_scale, unit.speed.chunk_s * chunk_scale
    return replace(unit, speed=replace(unit.speed, step_s=step_s, chunk_s=chunk_s))


def _bounded(scale: float) -> float:
    return min(MAX_CORRECTION, max(1 / MAX_CORRECTION, scale))
