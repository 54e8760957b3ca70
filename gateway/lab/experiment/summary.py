"""The filled-in worksheet as a report."""

import io
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, get_args

from ruamel.yaml import YAML

from gateway.lab.experiment.figures import Figures, Interval
from gateway.lab.experiment.runner import Findings
from gateway.lab.experiment.worksheet import Metric
from gateway.lab.report import BarChart, Cell, Part, Report, Table, show

_LABELS = {
    "model": "Model",
    "program": "Program",
    "engine_version": "Engine version",
    "platform": "Platform",
    "plugin": "Spyre plugin",
    "shape": "Cards/context/seats",
    "chat_template": "Chat template, as rendered",
    "kv_blocks": "KV blocks",
    "prefix_caching": "Prefix caching, by the engine",
    "kv_cache_dtype": "KV cache type, by the engine",
}


def summarise(findings: Findings) -> Report:
    parts: list[Part] = [_worksheet(findings), _arms(findings), _traffic(findings)]
    if findings.figures:
        parts += [_times(findings.figures), *_charts(findings), *_load(findings.figures)]
    parts += [
        f"Decision: {findings.verdict}. {findings.reason}",
        f"Owner: {findings.owner}",
        f"Configuration to roll back to:\n\n{_yaml(findings.roll_back_to)}",
    ]
    return Report(f"Experiment on {findings.setting}: {findings.verdict}", parts)


def _worksheet(findings: Findings) -> Table:
    return Table(
        "Stated beforehand",
        ["Item", "Value"],
        [
            ["Hypothesis", findings.hypothesis.strip()],
            ["Threshold", _pairs(findings.threshold)],
            ["Stop at", _pairs(findings.stop)],
            ["Generation", _pairs(findings.generation)],
            ["Hardware", findings.hardware],
            ["Started", f"{findings.started:%Y-%m-%d %H:%M} UTC"],
        ],
    )


def _arms(findings: Findings) -> Table:
    arms = findings.arms.values()
    changed: list[Cell] = [findings.setting, *(json.dumps(arm["value"]) for arm in arms)]
    rows = [[label, *(_text(arm.get(key)) for arm in arms)] for key, label in _LABELS.items()]
    return Table("What ran", ["", "Baseline", "Change"], [changed, *rows])


def _traffic(findings: Findings) -> Table:
    return Table(
        "Traffic in each run",
        ["Text", "Tenant", "Lane", "Requests", "Words", "Shared words", "Repeated", "Per second"],
        [
            [
                *(each["text"], each["tenant"], each["lane"], each.get("count")),
                "-".join(map(str, each.get("words", ()))) or None,
                *(each.get("shared_words"), _text(each.get("repeated"))),
                each["per_s"] or "all at once",
            ]
            for each in findings.traffic
        ],
        "Cold and warm runs alternate. A cold run has a new cache salt; the warm run keeps it.",
    )


def _times(figures: Sequence[Figures]) -> Table:
    lanes = dict.fromkeys(lane for each in figures for lane in each.lanes)
    return Table(
        "Seconds, with 95% confidence intervals",
        ["Lane", "Cache", "Arm", "Runs", "TTFT p50", "TTFT p95", "Total p50", "Total p95"],
        [
            [lane, each.cache, each.arm, each.runs]
            + [_interval(each.lanes[lane].seconds.get(metric)) for metric in get_args(Metric)]
            for lane in lanes
            for each in figures
        ],
        "Each figure is the geometric mean of the runs' own, with a t interval across runs.",
    )


def _charts(findings: Findings) -> Iterator[BarChart]:
    lanes = findings.figures[0].lanes
    for kind, title in (("ttft", "Time to first token"), ("total", "Total time")):
        groups = [
            (lane, cache, p) for lane in lanes for cache in ("cold", "warm") for p in (50, 95)
        ]
        series = {arm: [math.nan] * len(groups) for arm in map(str, findings.arms)}
        for each in findings.figures:
            for index, (lane, cache, rank) in enumerate(groups):
                if cache == each.cache and (
                    found := each.lanes[lane].seconds.get(f"{kind}_p{rank}")
                ):
                    series[each.arm][index] = found.value
        yield BarChart(title, [f"{a}, {b}, p{c}" for a, b, c in groups], series, "seconds")


def _load(figures: Sequence[Figures]) -> Iterator[Table]:
    yield Table(
        "Queue and errors",
        ["Lane", "Cache", "Arm", "Requests", "Queue p50 (s)", "Queue p95 (s)", "Errors"],
        [
            [
                *(lane, each.cache, each.arm, own.requests, own.queue_p50_s, own.queue_p95_s),
                _pairs(own.errors) or "none",
            ]
            for lane in figures[0].lanes
            for each in figures
            if (own := each.lanes[lane])
        ],
    )
    yield Table(
        "Memory and reuse",
        [
            "Cache",
            "Arm",
            "Blocks reserved",
            "Blocks used",
            "Reuse %",
            "From host %",
            "Interruptions",
        ],
        [
            [
                *(each.cache, each.arm, each.peak_reserved_blocks, each.peak_used_blocks),
                *(_percent(each.reuse), _percent(each.host_reuse), each.interruptions),
            ]
            for each in figures
        ],
        "Blocks are sampled peaks: reserved by the gateway's ledger, used by the engine's gauge. "
        "Reuse is the share of prompt tokens that the engine's counters say it did not compute. "
        "Interruptions are its own pauses and preemptions.",
    )
    kinds = list(figures[0].facts_kept)
    yield Table(
        "Facts that survived in the answers",
        ["Cache", "Arm", *(f"{kind.capitalize()} %" for kind in kinds)],
        [[e.cache, e.arm, *(_percent(e.facts_kept.get(k)) for k in kinds)] for e in figures],
    )


def _interval(found: Interval | None) -> str | None:
    if found is None:
        return None
    return show(found.value) + (f" ({show(found.low)}-{show(found.high)})" if found.low else "")


def _percent(share: float | None) -> float | None:
    return None if share is None else 100 * share


def _text(value: object) -> str | None:
    return None if value is None else str(value)


def _pairs(values: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}: {value}" for name, value in values.items())


def _yaml(settings: dict[str, Any]) -> str:
    writer, text = YAML(typ="safe"), io.StringIO()
    writer.default_flow_style = False
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.dump(settings, text)
    return text.getvalue().rstrip()
