"""The two configurations that are compared."""

import copy
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from gateway.config.engine import EngineConfig
from gateway.config.load import parse_config
from gateway.config.schema import Config
from gateway.engines.launch import LaunchPlan, plan_launches
from gateway.errors import ConfigError
from gateway.lab.experiment.worksheet import Worksheet

ArmName = Literal["baseline", "change"]


@dataclass(frozen=True)
class Arm:
    name: ArmName
    settings: dict[str, Any]  # a configuration with one engine, and no keys
    config: Config
    plan: LaunchPlan

    def value_of(self, path: str) -> Any:
        """The value in force of an engine's setting, or of a lane's."""
        value: Any = self.plan.engine.model_dump(mode="json")
        value["lanes"] = self.config.lanes.model_dump(mode="json")
        for step in path.split("."):
            value = value.get(step) if isinstance(value, dict) else None
        return value


def make_arms(sheet: Worksheet, config: Config, folder: Path) -> tuple[Arm, Arm]:
    """Relative paths in the worksheet's settings start at `folder`."""
    engine = _choose_engine(sheet, config)
    given = _as_settings(engine, config)
    baseline = _arm("baseline", given, sheet.baseline, folder)
    change = _arm("change", baseline.settings, sheet.change, folder)
    _require_one_difference(baseline, change, next(iter(sheet.change)))
    return baseline, change


def _choose_engine(sheet: Worksheet, config: Config) -> EngineConfig:
    generating = [each for each in config.engines if each.task == "generate"]
    chosen = [each for each in generating if sheet.engine in (None, each.name)]
    if len(chosen) != 1:
        names = ", ".join(each.name for each in generating) or "there is none"
        raise ConfigError(f"engine: name one that generates text: {names}")
    if chosen[0].launch is None:
        raise ConfigError(
            f"engine: `{chosen[0].name}` is attached by `url`, so no change would reach it. "
            "An experiment needs an engine with `launch`"
        )
    return chosen[0]


def _as_settings(engine: EngineConfig, config: Config) -> dict[str, Any]:
    return {
        "engines": [engine.model_dump(mode="json", exclude_unset=True)],
        "lanes": config.lanes.model_dump(mode="json", exclude_unset=True),
    }


def _arm(name: ArmName, settings: dict[str, Any], changes: dict[str, Any], folder: Path) -> Arm:
    settings = copy.deepcopy(settings)
    try:
        for path, value in changes.items():
            _assign(settings if path.startswith("lanes.") else settings["engines"][0], path, value)
        config = parse_config(settings, folder)
        plans = list(plan_launches(config).values())
        if not plans:
            raise ConfigError("the engine must keep its `launch`")
    except ConfigError as error:
        raise ConfigError(f"{name}: {str(error).replace('engines.0.', '')}") from None
    return Arm(name, _as_settings(config.engines[0], config), config, plans[0])


def _assign(section: dict[str, Any], path: str, value: Any) -> None:
    *steps, last = path.split(".")
    for step in steps:
        section = section.setdefault(step, {})
        if not isinstance(section, dict):
            raise ConfigError(f"{path}: `{step}` has no settings inside it")
    section[last] = value


def _require_one_difference(baseline: Arm, change: Arm, path: str) -> None:
    if _effect(baseline) == _effect(change):
        raise ConfigError(
            f"change: `{path}` leaves the engine's launch and the lanes as they are in the "
            "baseline. Set what it is changed from under `baseline`"
        )
    before, after = (_by_flag([*a.plan.program, *a.plan.launch.args]) for a in (baseline, change))
    differing = sorted(f for f in before | after if before.get(f) != after.get(f))
    if len(differing) > 1:
        raise ConfigError(f"change: make one change at a time, not {' and '.join(differing)}")


def _effect(arm: Arm) -> object:
    return arm.plan.command(), arm.plan.environment(api_key=""), arm.config.lanes


def _by_flag(words: list[str]) -> dict[str, list[str]]:
    values: dict[str, list[str]] = {"the program": []}
    flag = "the program"
    for word in words:
        if word.startswith("--"):
            written, *value = word.split("=", 1)
            flag = written.replace("--no-", "--")
            values[flag] = [written, *value]
        else:
            values[flag].append(word)
    return values
