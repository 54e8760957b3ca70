"""Judges the trials, by cached tokens and by timing (Gu et al., arXiv 2502.07776)."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import Literal

from gateway.lab.extra import need
from gateway.lab.isolation.trials import Role, Sample, Trial
from gateway.lab.report import LineChart, Part, Report, Table

ALPHA = 0.001
MIN_TRIALS = 7  # with fewer, even a clean separation gives a p-value above ALPHA


@dataclass(frozen=True)
class Group:
    """The calls of one role, against the cold calls."""

    ttft_s: list[float]
    cache_hits: int | None  # None if no reply said how many tokens were cached
    most_cached_tokens: int | None
    ks_statistic: float | None = None
    p_value: float | None = None

    @property
    def signs_of_reuse(self) -> list[str]:
        quicker = self.p_value is not None and self.p_value < ALPHA
        return ["cached tokens"] * bool(self.cache_hits) + ["timing"] * quicker


@dataclass(frozen=True)
class Audit:
    verdict: Literal["pass", "fail", "inconclusive"]
    reason: str
    model: str | None = None
    tenants: list[str] = field(default_factory=list)
    engines: list[str] = field(default_factory=list)
    prompt_tokens: int | None = None
    alpha: float = ALPHA
    groups: dict[Role, Group] = field(default_factory=dict)
    untested: list[str] = field(default_factory=list)  # engines in the configuration


def judge(trials: Sequence[Trial], model: str, configured: Sequence[str] = ()) -> Audit:
    # A call that went to another engine of the pool missed for that reason alone.
    paired = [trial for trial in trials if trial[Role.OTHER].engine == trial[Role.COLD].engine]
    if not paired:
        return Audit("inconclusive", _APART, model)
    cold = [trial[Role.COLD] for trial in paired]
    groups = {role: _group([trial[role] for trial in paired], cold, role) for role in Role}
    engines = sorted({each.engine for each in cold if each.engine})
    return Audit(
        *_decide(groups, len(paired)),
        model=model,
        tenants=sorted({each.tenant for t in trials for each in t.values() if each.tenant}),
        engines=engines,
        prompt_tokens=max(each.prompt_tokens for each in cold),
        groups=groups,
        untested=[name for name in configured if name not in engines],
    )


_APART = (
    "Too few prompts met the same engine under both keys. Drain all but one engine of the pool, "
    "or raise --samples."
)


def _group(samples: Sequence[Sample], cold: Sequence[Sample], role: Role) -> Group:
    times = [each.ttft_s for each in samples]
    cached = [each.cached_tokens for each in samples if each.cached_tokens is not None]
    hits = sum(tokens > 0 for tokens in cached) if cached else None
    if role is Role.COLD:
        return Group(times, hits, max(cached, default=None))
    # "Greater" is said of the distribution function: these calls were the quicker.
    test = need("scipy.stats").ks_2samp(times, [c.ttft_s for c in cold], alternative="greater")
    return Group(times, hits, max(cached, default=None), float(test.statistic), float(test.pvalue))


def _decide(
    groups: dict[Role, Group], trials: int
) -> tuple[Literal["pass", "fail", "inconclusive"], str]:
    if leaks := groups[Role.OTHER].signs_of_reuse:
        return "fail", (
            f"One tenant reused the other's prompts, as shown by {' and '.join(leaks)}. Either "
            "they are in one `shared_cache_group`, or the engine ignores `cache_salt`."
        )
    if trials < MIN_TRIALS:
        return "inconclusive", _APART
    if not (control := groups[Role.SAME].signs_of_reuse):
        return "inconclusive", (
            "The control saw no reuse even within one tenant, so a leak could not have been seen. "
            "Prefix caching may be off, or the prompts too short: try a larger --prompt-tokens."
        )
    shown_by = " and ".join(control)
    return (
        "pass",
        f"Each tenant reused its own prompts and not the other's, as shown by {shown_by}.",
    )


def summarise(audit: Audit) -> Report:
    parts: list[Part] = [audit.reason]
    if audit.groups:
        parts += [_table(audit), _chart(audit)]
    if audit.untested:
        parts.append(
            f"Not reached: {', '.join(audit.untested)}. Test another model with --model, and "
            "another engine of a pool by draining the rest."
        )
    return Report(f"Isolation: {audit.verdict}", parts)


def _table(audit: Audit) -> Table:
    columns = ["Call", "Samples", "Cache hits", "Most cached tokens", "Median TTFT (s)"]
    return Table(
        f"{audit.model}, with synthetic prompts of {audit.prompt_tokens} tokens",
        [*columns, "KS statistic", "p-value", "Reuse shown by"],
        [
            [
                *(role, len(each.ttft_s), each.cache_hits, each.most_cached_tokens),
                *(median(each.ttft_s), each.ks_statistic),
                None if each.p_value is None else f"{each.p_value:.2g}",
                ", ".join(each.signs_of_reuse) or "nothing",
            ]
            for role, each in audit.groups.items()
        ],
        f"Tenants: {', '.join(audit.tenants) or 'not named'}. "
        f"Engines: {', '.join(audit.engines) or 'not named'}. The one-sided Kolmogorov-Smirnov "
        f"test asks if these calls were quicker than the cold ones, at a level of {audit.alpha}.",
    )


def _chart(audit: Audit) -> LineChart:
    series = {
        str(role): [(s, 100 * n / len(each.ttft_s)) for n, s in enumerate(sorted(each.ttft_s), 1)]
        for role, each in audit.groups.items()
    }
    return LineChart("Distribution of TTFT", "seconds", "% of calls this quick", series)
