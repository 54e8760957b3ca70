"""Accept, reject or inconclusive, by the threshold that was written down first."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Literal

from gateway.lab.experiment.figures import (
    Interval,
    geometric_interval,
    mean_interval,
    measure,
    share_kept,
)
from gateway.lab.experiment.stand import Run
from gateway.lab.experiment.worksheet import Stop, Threshold

Verdict = Literal["accept", "reject", "inconclusive"]
Pairs = Sequence[tuple[Run, Run]]  # the baseline and the change, on the same requests


@dataclass(frozen=True)
class Decision:
    verdict: Verdict
    reason: str
    improvement: Interval | None = None
    quality_drop: Interval | None = None
    same_answers: float | None = None


def breach(run: Run, stop: Stop) -> str | None:
    """The stopping condition that this run has met."""
    errors = [each.outcome for each in run.results if each.outcome != "completed"]
    if len(errors) > stop.max_error_rate * len(run.results):
        kinds = ", ".join(sorted(set(errors)))
        return f"{len(errors)} of {len(run.results)} requests failed ({kinds})"
    slowest_s = max((each.ttft_s or 0 for each in run.results), default=0)
    if stop.max_ttft_s and slowest_s > stop.max_ttft_s:
        return f"a first token took {slowest_s:.1f} s"
    return None


def decide(runs: Sequence[Run], threshold: Threshold) -> Decision:
    baseline = {(run.repeat, run.cache): run for run in runs if run.arm == "baseline"}
    pairs = [(baseline[run.repeat, run.cache], run) for run in runs if run.arm == "change"]
    gain, drop, same = _improvement(pairs, threshold), _quality_drop(pairs), _same_answers(pairs)
    findings = [_judge_speed(gain, threshold), _judge_quality(pairs, drop, same, threshold)]
    if _errors(pairs, 1) > _errors(pairs, 0):
        findings.append(
            ("inconclusive", "More requests failed with the change, and are not timed.")
        )
    verdict = min((each for each, _ in findings), key=("reject", "inconclusive", "accept").index)
    return Decision(verdict, " ".join(reason for _, reason in findings), gain, drop, same)


def _improvement(pairs: Pairs, threshold: Threshold) -> Interval | None:
    measured = [
        [measure(run, threshold.lane, threshold.metric) for run in pair]
        for pair in pairs
        if pair[0].cache == threshold.cache
    ]
    ratios = [after / before for before, after in measured if before and after]
    ratio = geometric_interval(ratios) if ratios else None
    if ratio is None or ratio.low is None or ratio.high is None:
        return None
    return Interval(1 - ratio.value, 1 - ratio.high, 1 - ratio.low)


def _judge_speed(gain: Interval | None, threshold: Threshold) -> tuple[Verdict, str]:
    if gain is None or gain.low is None or gain.high is None:
        return "inconclusive", "Too few runs had a completed request to compare."
    found = (
        f"{threshold.cache.capitalize()} {threshold.lane} {threshold.metric} improved by "
        f"{gain.value:.0%} (95% interval {gain.low:.0%} to {gain.high:.0%})"
    )
    if gain.low >= threshold.improves_by:
        return "accept", f"{found}, which clears {threshold.improves_by:.0%}."
    if gain.high < threshold.improves_by:
        return "reject", f"{found}, short of {threshold.improves_by:.0%}."
    return "inconclusive", f"{found}, which spans {threshold.improves_by:.0%}. Add repeats."


def _quality_drop(pairs: Pairs) -> Interval | None:
    drops = []
    for repeat in {before.repeat for before, _ in pairs}:
        own = [pair for pair in pairs if pair[0].repeat == repeat]
        before, after = (share_kept(runs) for runs in zip(*own, strict=True))
        if before is not None and after is not None:
            drops.append(before - after)
    return mean_interval(drops) if drops else None


def _same_answers(pairs: Pairs) -> float:
    return fmean(
        first.fingerprint == second.fingerprint
        for before, after in pairs
        for first, second in zip(before.results, after.results, strict=True)
    )


def _judge_quality(
    pairs: Pairs, drop: Interval | None, same: float, threshold: Threshold
) -> tuple[Verdict, str]:
    allowed = threshold.max_quality_drop
    before, after = (share_kept(runs) for runs in zip(*pairs, strict=True))
    if drop is None or not before:
        # With no fact to lose, only unchanged answers show that nothing was lost.
        reason = f"The baseline's answers held no facts to check; {same:.0%} were unchanged."
        return "accept" if 1 - same <= allowed else "inconclusive", reason
    reason = f"Answers kept {after:.0%} of the facts, against {before:.0%} in the baseline."
    if drop.value <= allowed:
        return "accept", reason
    return "reject" if drop.low is not None and drop.low > allowed else "inconclusive", reason


def _errors(pairs: Pairs, side: int) -> int:
    return sum(each.outcome != "completed" for pair in pairs for each in pair[side].results)
