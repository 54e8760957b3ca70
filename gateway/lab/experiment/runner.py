"""Carries out a worksheet."""

import json
import os
import platform
import re
import secrets
import shlex
import time
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, get_args

import httpx

from gateway.config.load import load_config
from gateway.errors import ConfigError
from gateway.lab import files
from gateway.lab.experiment.arms import Arm, ArmName, make_arms
from gateway.lab.experiment.decision import Decision, Verdict, breach, decide
from gateway.lab.experiment.figures import Figures, Interval, tabulate
from gateway.lab.experiment.stand import Run, Stand, StoppedError, open_stand
from gateway.lab.experiment.traffic import Script
from gateway.lab.experiment.worksheet import Cache, Source, Stop, Threshold, Worksheet
from gateway.lab.extra import need
from gateway.lab.processes import StartError
from gateway.lab.progress import Notify, silent

_SECRET_FLAG = re.compile(r"((?:token|key|secret|password)[= ])\S+", re.IGNORECASE)


@dataclass(frozen=True, kw_only=True)
class Findings:
    """The filled-in worksheet. It holds no document, question or answer."""

    hypothesis: str
    threshold: dict[str, Any]
    stop: dict[str, Any]
    setting: str
    started: datetime
    hardware: str
    generation: dict[str, Any]
    traffic: list[dict[str, Any]]
    arms: dict[ArmName, dict[str, Any]]
    order: list[str]
    figures: list[Figures]
    finished: bool
    verdict: Verdict
    reason: str
    improvement: Interval | None
    quality_drop: Interval | None
    same_answers: float | None
    owner: str
    roll_back_to: dict[str, Any]


class Experiment:
    def __init__(self, path: Path, config_file: Path | None) -> None:
        """Everything that can be refused is refused here, before an engine starts."""
        self.sheet = sheet = files.load(path, Worksheet)
        config_file = config_file or sheet.config
        if config_file is None:
            raise ConfigError(f"name the gateway's configuration, with --config or in {path}")
        self.arms = make_arms(sheet, load_config(config_file), path.absolute().parent)
        self.script = Script(sheet)
        self._setting = next(iter(sheet.change))
        self._runs: list[Run] = []
        self._described = {arm.name: _describe(arm, self._setting) for arm in self.arms}

    def outline(self) -> str:
        before, after = (json.dumps(each["value"]) for each in self._described.values())
        asks = self.script.asks(0, "cold")
        facts = sum(len(values) for ask in asks for values in vars(ask.facts).values())
        return (
            f"{self._setting}: {before} -> {after}. Runs: {4 * self.sheet.repeats}. "
            f"Requests in each: {len(asks)}, with {facts} facts to check, "
            f"from {', '.join(self.script.tenants)}."
        )

    def run(self, notify: Notify = silent) -> Findings:
        need("scipy.stats")
        sheet, started = self.sheet, datetime.now(UTC)
        stopped = self._run_all(notify)
        decision = stopped or decide(self._runs, sheet.threshold)
        return Findings(
            hypothesis=sheet.hypothesis,
            threshold=_plain(sheet.threshold),
            stop=_plain(sheet.stop),
            setting=self._setting,
            started=started,
            hardware=_hardware(sheet, self.arms[0]),
            generation=sheet.generation.model_dump(exclude_none=True),
            traffic=[_describe_source(each) for each in sheet.traffic],
            arms=self._described,
            order=[f"{run.arm} {run.cache}" for run in self._runs],
            figures=tabulate(self._runs),
            finished=stopped is None,
            **vars(decision),
            owner=sheet.owner,
            roll_back_to=_without_secrets(self.arms[0].settings),
        )

    def _run_all(self, notify: Notify) -> Decision | None:
        """Returns a decision only if it had to stop early."""
        deadline = time.monotonic() + self.sheet.stop.max_duration_s

        def progress(doing: str, *_: float) -> None:
            notify(doing, len(self._runs), 4 * self.sheet.repeats)

        try:
            for arm, repeats in schedule(self.arms, self.sheet):
                with open_stand(arm, self.script.tenants) as stand:
                    stand.wait_until_serving(deadline, progress)
                    self._described[arm.name] |= stand.describe()
                    if stopped := self._run_arm(stand, repeats, deadline, progress):
                        return stopped
        except TimeoutError:
            return Decision("inconclusive", "Stopped: it ran past `stop.max_duration_s`.")
        except KeyboardInterrupt:  # the runs so far may have taken hours
            return Decision("inconclusive", "Stopped: it was interrupted.")
        except (StoppedError, StartError, httpx.HTTPError) as error:
            return Decision("inconclusive", f"Stopped: {error}")
        return None

    def _run_arm(
        self, stand: Stand, repeats: range, deadline: float, notify: Notify
    ) -> Decision | None:
        name, sheet = stand.arm.name, self.sheet
        for repeat in repeats:
            salt = secrets.token_hex(16)  # a new salt empties the cache, as far as we can reach it
            for cache in get_args(Cache):
                notify(f"{name}, repeat {repeat + 1} of {sheet.repeats}, {cache}", 0, 1)
                run, asks = Run(name, repeat, cache), self.script.asks(repeat, cache)
                stand.play(run, asks, sheet.generation, salt, self.script.months, deadline)
                self._runs.append(run)
                if reason := breach(run, sheet.stop):
                    verdict: Verdict = "reject" if name == "change" else "inconclusive"
                    return Decision(verdict, f"Stopped in a {cache} run of the {name}: {reason}.")
        return None


def schedule(arms: Sequence[Arm], sheet: Worksheet) -> list[tuple[Arm, range]]:
    """With the baseline before and after the change, a steady drift favours neither."""
    repeats, half = range(sheet.repeats), (sheet.repeats + 1) // 2
    if not sheet.return_to_baseline:
        return [(arm, repeats) for arm in arms]
    return [(arms[0], repeats[:half]), (arms[1], repeats), (arms[0], repeats[half:])]


def _describe(arm: Arm, setting: str) -> dict[str, Any]:
    engine, launch = arm.plan.engine, arm.plan.launch
    return {
        "value": arm.value_of(setting),
        "model": launch.model_path,
        "program": " ".join([Path(arm.plan.program[0]).name, *arm.plan.program[1:3]]),
        "platform": engine.platform + (" on the CPU" if launch.cpu else ""),
        "plugin": engine.plugin,
        "shape": f"{engine.world_size}/{engine.max_model_len}/{engine.max_batch_size}",
    }


def _describe_source(source: Source) -> dict[str, Any]:
    common = {"tenant": source.tenant, "lane": source.lane, "per_s": source.per_s}
    if source.file:
        return common | {"text": f"supplied in {source.file.name}"}
    sizes = source.model_dump(include={"count", "words", "shared_words", "repeated"})
    return common | {"text": f"synthetic invoices ({source.language.name})"} | sizes


def _hardware(sheet: Worksheet, arm: Arm) -> str:
    memory_gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") / (1 << 30)
    found = f"{platform.machine()}, {os.cpu_count()} CPUs, {memory_gib:.0f} GiB"
    cards = f"{len(arm.plan.cards)} Spyre cards" if arm.plan.cards else None
    return ", ".join(filter(None, (sheet.hardware, found, cards)))


def _plain(section: Threshold | Stop) -> dict[str, Any]:
    return section.model_dump(mode="json", exclude_none=True)


def _without_secrets(settings: dict[str, Any]) -> dict[str, Any]:
    """A launch's variables and arguments may hold a token for a model hub."""
    engine = settings["engines"][0]
    launch = dict(engine["launch"])
    if "env" in launch:
        launch["env"] = dict.fromkeys(launch["env"], "(as configured)")
    for key in launch.keys() & {"args", "command"}:
        launch[key] = _SECRET_FLAG.sub(r"\1(as configured)", shlex.join(launch[key]))
    return settings | {"engines": [engine | {"launch": launch}]}
