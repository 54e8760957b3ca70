"""From a configuration, and traffic if there is any, to a plan."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated

from pydantic import Field

from gateway.config.engine import MAX_CARDS, EngineConfig
from gateway.config.fields import Lane, Section
from gateway.config.schema import Config
from gateway.engines import flags
from gateway.errors import ConfigError
from gateway.lab import files
from gateway.lab.plan import host_cache
from gateway.lab.plan.calibration import calibrate
from gateway.lab.plan.capacity import Capacity, Size, fit, size_engine, typical_sizes
from gateway.lab.plan.model import Model, find_model
from gateway.lab.plan.ranking import Goal, Prediction, Trial
from gateway.lab.plan.request_log import RequestLog, read_log, to_arrivals
from gateway.lab.plan.split import Policy, Speed, Unit
from gateway.lab.progress import Notify, silent
from gateway.lab.workload import Arrival, Traffic, generate, percentile

MAX_REQUESTS = 2_000_000


class Workload(Section):
    traffic: Annotated[list[Traffic], Field(min_length=1)]
    seed: int = 0


@dataclass(frozen=True, kw_only=True)
class Question:
    """What `plan` is asked. The fields are the command's options."""

    size: Size | None = None
    model: str | None = None
    model_config: Path | None = None
    kv_cache_gib: float | None = None
    offline: bool = False
    log: Path | None = None
    workload: Path | None = None
    ttft_goal_s: float = 5
    cards: int = MAX_CARDS
    rank: bool = True
    step_s: float | None = None
    step_token_s: float = 0
    chunk_s: float | None = None


@dataclass(frozen=True)
class Forecast:
    model: str
    requests: int
    duration_s: float
    goal: Goal
    timings: dict[str, Speed]  # by engine
    ranking: list[Prediction]
    host_cache: host_cache.HostCacheAdvice
    logged_ttft_s: dict[Lane, dict[str, float]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Plan:
    engines: list[Capacity]
    traffic: Forecast | None = None


@dataclass(frozen=True)
class _Engine:
    config: EngineConfig
    model: Model
    capacity: Capacity


def make_plan(config: Config, question: Question, notify: Notify = silent) -> Plan:
    if question.cards > MAX_CARDS:
        raise ConfigError(f"--cards is {question.cards}, over the {MAX_CARDS} cards allowed")
    if question.model and question.model not in config.models:
        raise ConfigError(f"--model: `{question.model}` is not one of {', '.join(config.models)}")
    wanted = config.models.get(question.model or "")
    engines = [_size(each, question) for each in config.engines if wanted in (None, each.model)]
    generating = [each for each in engines if each.config.task == "generate"]
    has_traffic = question.log or question.workload
    models = {each.config.model for each in generating}
    if (has_traffic or question.model_config) and len(models) != 1:
        choices = ", ".join(sorted(models)) or "there is none"
        raise ConfigError(f"name one model that generates text with --model: {choices}")
    forecast = _forecast(config, generating, question, notify) if has_traffic else None
    return Plan([each.capacity for each in engines], forecast)


def _size(engine: EngineConfig, question: Question) -> _Engine:
    engine = flags.adopt(engine, engine.launch) if engine.launch else engine
    generates = engine.task == "generate"
    model = find_model(engine, question.model_config if generates else None, question.offline)
    capacity = size_engine(engine, model, question.kv_cache_gib, question.offline)
    if generates and (shape := capacity.shape):
        sizes = [question.size] if question.size else typical_sizes(shape)
        capacity.fits = [fit(shape, *size) for size in sizes]
    return _Engine(engine, model, capacity)


def _forecast(
    config: Config, engines: Sequence[_Engine], question: Question, notify: Notify
) -> Forecast:
    model = engines[0].config.model
    policy = Policy(config.lanes, {name: each.share for name, each in config.tenants.items()})
    units = {each.config.name: _unit(each.capacity) for each in engines}
    notify("Reading the traffic", 0, 1)
    names = [name for name, meant in config.models.items() if meant == model]
    log = read_log(question.log, names) if question.log else None
    if log:
        units = calibrate(log.records, units)
    units = {name: _with_given_speed(unit, question) for name, unit in units.items()}
    arrivals = _describe(config, question.workload) if question.workload else []
    arrivals = arrivals or to_arrivals(log.records if log else [])
    replays_log = None if question.workload else log
    lane = Lane.INTERACTIVE
    if not any(arrival.lane is lane for arrival in arrivals):
        lane = Lane.BACKGROUND
    trial = Trial(arrivals, Goal(question.ttft_goal_s, lane), policy, notify)
    configured = list(units.values())
    kinds = _kinds(engines[0], configured) if question.rank else []
    has_prefixes = replays_log is None or replays_log.has_digests
    token_bytes = engines[0].capacity.kv_bytes_per_token
    return Forecast(
        model=model,
        requests=len(arrivals),
        duration_s=arrivals[-1].at_s,
        goal=trial.goal,
        timings={name: unit.speed for name, unit in units.items()},
        ranking=trial.rank(configured, kinds, question.cards),
        host_cache=host_cache.advise(arrivals, configured, token_bytes, has_prefixes),
        logged_ttft_s=_logged_ttft(replays_log) if replays_log else {},
        notes=[*_tenant_notes(config, arrivals), *(_log_notes(log) if log else ())],
    )


def _unit(capacity: Capacity) -> Unit:
    if capacity.shape is None:
        raise ConfigError(f"engines.{capacity.engine}: a replay needs its `max_model_len`")
    if capacity.shape.blocks < 1:
        raise ConfigError(f"engines.{capacity.engine}: its KV cache holds no block")
    return Unit(capacity.cards, capacity.shape)


def _with_given_speed(unit: Unit, question: Question) -> Unit:
    if not (question.step_s and question.chunk_s):
        return unit
    speed = Speed(
        step_s=question.step_s,
        step_token_s=question.step_token_s,
        chunk_s=question.chunk_s,
        chunk_tokens=unit.shape.chunk_tokens,
        source="given",
    )
    return replace(unit, speed=speed)


def _describe(config: Config, path: Path) -> list[Arrival]:
    workload = files.load(path, Workload)
    if sum(each.count for each in workload.traffic) > MAX_REQUESTS:
        raise ConfigError(f"{path}: traffic: at most {MAX_REQUESTS:,} requests can be replayed")
    return [_limited(config, each) for each in generate(workload.traffic, workload.seed)]


def _limited(config: Config, arrival: Arrival) -> Arrival:
    """With the limit that the gateway gives to a request that names none."""
    tenant = config.tenants.get(arrival.tenant, config.tenant_defaults)
    default = tenant.limits.of(arrival.lane).default_max_tokens
    return arrival if arrival.max_tokens else replace(arrival, max_tokens=default)


def _kinds(engine: _Engine, configured: Sequence[Unit]) -> list[Unit]:
    """The shapes to try: the plugin's for this model, or else those configured."""
    if engine.capacity.supported is None or engine.model.known is None:
        return list({str(unit): unit for unit in configured}.values())
    kinds = []
    for known in engine.model.known.shapes:
        settings = {"max_model_len": known.context, "max_batch_size": known.seats}
        settings |= {"world_size": known.cards}
        variant = engine.config.model_copy(update=settings | {"max_batch_tkv": None})
        unit = _unit(size_engine(variant, engine.model))
        same = [each for each in configured if str(each) == str(unit)]
        kinds.append(same[0] if same else replace(unit, speed=_borrow_speed(unit, configured)))
    return kinds


def _borrow_speed(unit: Unit, configured: Sequence[Unit]) -> Speed:
    """Nothing says how speed changes with shape, so it is that of the most similar engine."""
    speed = min(configured, key=lambda each: abs(each.cards - unit.cards)).speed
    return replace(speed, source="assumed") if speed.source == "measured" else speed


def _logged_ttft(log: RequestLog) -> dict[Lane, dict[str, float]]:
    completed = [each for each in log.records if each.outcome == "completed"]
    return {
        lane: {"p50": percentile(own, 50), "p95": percentile(own, 95)}
        for lane in Lane
        if (own := [each.ttft_s for each in completed if each.lane is lane and each.ttft_s])
    }


def _tenant_notes(config: Config, arrivals: Sequence[Arrival]) -> list[str]:
    unknown = sorted({arrival.tenant for arrival in arrivals} - config.tenants.keys())
    listed = ", ".join(unknown[:10]) + (" and others" if unknown[10:] else "")
    return [f"Not in the configuration, so given a tenant's defaults: {listed}."] if unknown else []


def _log_notes(log: RequestLog) -> list[str]:
    notes = [f"Skipped {reason}: {lines:,}." for reason, lines in log.skipped.items()]
    if unfinished := sum(each.outcome != "completed" for each in log.records):
        notes.append(f"Unfinished requests, sized like their tenant's last: {unfinished:,}.")
    if not log.has_digests:
        notes.append("The log has no prefix digests, so reuse is estimated from cached tokens.")
    return notes
