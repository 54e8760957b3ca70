"""A plan as a report."""

from collections.abc import Iterator, Sequence

from gateway.config.fields import Lane
from gateway.lab.plan.capacity import Capacity
from gateway.lab.plan.planner import Forecast, Plan
from gateway.lab.plan.ranking import MAX_FAILED_SHARE, Prediction
from gateway.lab.report import BarChart, Cell, LineChart, Part, Report, Table, show

CHARTED_SPLITS = 12


def summarise(plan: Plan) -> Report:
    parts: list[Part] = [_engines(plan.engines)]
    parts += [f"{each.engine}: {note}" for each in plan.engines for note in each.notes]
    if any(each.fits for each in plan.engines):
        parts += _fits(plan.engines)
    if plan.traffic:
        parts += _forecast(plan.traffic)
    return Report("Capacity plan", parts)


def _engines(engines: Sequence[Capacity]) -> Table:
    columns = ["Engine", "Cards", "Context", "Seats", "KV bytes per token", "Usable blocks"]
    columns += ["Block tokens", "KV GiB", "Volume limit", "Supported"]
    sources = [
        f"{each.engine}: model from {each.model_source}, blocks from {each.blocks_source}."
        for each in engines
        if each.blocks_source and each.kv_bytes_per_token
    ]
    return Table("Engines", columns, [_engine_row(each) for each in engines], " ".join(sources))


def _engine_row(each: Capacity) -> list[Cell]:
    shape = each.shape
    cached = shape if shape and shape.blocks else None
    return [
        each.engine,
        each.cards,
        shape.context if shape else None,
        shape.seats if shape else None,
        each.kv_bytes_per_token,
        cached.blocks if cached else None,
        cached.block_tokens if cached else None,
        each.kv_cache_gib,
        (shape and shape.volume) or None,
        {True: "yes", False: "no", None: None}[each.supported],
    ]


def _fits(engines: Sequence[Capacity]) -> Iterator[Part]:
    fits = [(each.engine, fit) for each in engines for fit in each.fits]
    limits = ("seats", "blocks", "volume")
    yield Table(
        "Requests that fit at once",
        ["Engine", "Prompt", "max_tokens", "Fit", "Binding limit", *(f"By {n}" for n in limits)],
        [
            [
                *(name, fit.prompt_tokens, fit.max_tokens, fit.requests, ", ".join(fit.binds)),
                *map(fit.allowed_by.get, limits),
            ]
            for name, fit in fits
        ],
        "Without max_tokens, a request may run to the end of the context. Prompts share nothing.",
    )
    yield BarChart(
        "Requests that fit at once",
        [f"{name}: {f.prompt_tokens:,} + {f.max_tokens or 'no limit'}" for name, f in fits],
        {"requests": [fit.requests for _, fit in fits]},
        "requests",
    )


def _forecast(forecast: Forecast) -> Iterator[Part]:
    yield " ".join(
        [
            f"Traffic: {forecast.requests:,} requests for {forecast.model} over "
            f"{show(forecast.duration_s)} s, replayed on simulated engines.",
            *forecast.notes,
        ]
    )
    yield Table(
        "Timings",
        ["Engine", "Step (s)", "Per 1,000 tokens held (s)", "Chunk (s)", "Chunk tokens", "Source"],
        [
            [name, s.step_s, 1000 * s.step_token_s, s.chunk_s, s.chunk_tokens, s.source]
            for name, s in forecast.timings.items()
        ],
        "Assumed timings are a guess: trust the order of the splits more than the seconds. "
        "--log measures them."
        if any(speed.source == "assumed" for speed in forecast.timings.values())
        else None,
    )
    yield _configured(forecast)
    yield from _ranking(forecast)
    yield _recommendation(forecast)
    advice = forecast.host_cache
    yield f"Host KV cache. {advice.reason}"
    if advice.reuse_by_gib:
        points = [(float(gib), 100 * share) for gib, share in advice.reuse_by_gib]
        yield LineChart("Reuse by host cache size", "GiB", "% of prompt tokens", {"reuse": points})


def _configured(forecast: Forecast) -> Table:
    own = next(each for each in forecast.ranking if each.configured)
    columns = ["Lane", "Requests", "TTFT p50", "TTFT p95", "Total p50", "Total p95", "Queue p95"]
    rows: list[list[Cell]] = [[lane, *vars(each).values()] for lane, each in own.lanes.items()]
    if forecast.logged_ttft_s:
        columns += ["Logged TTFT p50", "Logged TTFT p95"]
        for row, lane in zip(rows, own.lanes, strict=True):
            row += [forecast.logged_ttft_s.get(lane, {}).get(rank) for rank in ("p50", "p95")]
    return Table("Predicted for the configuration as it is, in seconds", columns, rows)


def _ranking(forecast: Forecast) -> Iterator[Part]:
    goal = forecast.goal
    columns = ["Split", "Cards", "Goal", "In time %", "TTFT p50", "TTFT p95"]
    columns += ["Background total p95", "Failed", "Timings"]
    yield Table(
        f"Splits, against a p95 TTFT of {goal.ttft_s:g} s in the {goal.lane} lane",
        columns,
        [_ranking_row(each, forecast) for each in forecast.ranking],
        "A split is engines x cards/context/seats. A failed request counts as late, and at most "
        f"{MAX_FAILED_SHARE:.0%} of all requests may fail. Times are of completed requests. Other "
        "shapes are taken to step as fast as the configured ones. Shapes too short for the traffic "
        "are left out.",
    )
    best = [each for each in forecast.ranking if goal.lane in each.lanes][:CHARTED_SPLITS]
    figures = [each.lanes[goal.lane] for each in best]
    yield BarChart(
        f"Predicted {goal.lane} TTFT, best split first",
        [each.split for each in best],
        {"p95": [f.ttft_p95_s for f in figures], "p50": [f.ttft_p50_s for f in figures]},
        "seconds",
    )


def _ranking_row(each: Prediction, forecast: Forecast) -> list[Cell]:
    judged, bulk = each.lanes.get(forecast.goal.lane), each.lanes.get(Lane.BACKGROUND)
    missed = (
        "missed" if each.replayed == forecast.requests else f"missed in first {each.replayed:,}"
    )
    return [
        each.split + (" (configured)" if each.configured else ""),
        each.cards,
        "met" if each.meets_goal else missed,
        100 * each.within_goal,
        judged.ttft_p50_s if judged else None,
        judged.ttft_p95_s if judged else None,
        bulk.total_p95_s if bulk else None,
        sum(each.failed.values()),
        each.timings,
    ]


def _recommendation(forecast: Forecast) -> str:
    best = forecast.ranking[0]
    if best.meets_goal:
        return f"Best: {best.split}. Cards: {best.cards}. Timings: {best.timings}."
    failures = "".join(f" {outcome}: {count:,}." for outcome, count in best.failed.items())
    return f"No split that was tried meets the goal. The nearest is {best.split}.{failures}"
