"""The requests of one run. Both arms get the same ones."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, ValidationError, model_validator

from gateway.config.fields import AnyCase, Lane, Name, Section
from gateway.config.load import explain
from gateway.errors import ConfigError
from gateway.lab.experiment.facts import Facts
from gateway.lab.experiment.worksheet import MAX_REQUESTS, Cache, Source, Worksheet
from gateway.lab.files import numbered_lines

Messages = list[dict[str, Any]]


class Supplied(Section):
    """One line of a traffic file."""

    prompt: Annotated[str, Field(min_length=1)] | None = None
    messages: Annotated[Messages, Field(min_length=1)] | None = None
    tenant: Name | None = None
    lane: Annotated[Lane, AnyCase] | None = None
    at_s: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    expect: Facts | None = None

    @model_validator(mode="after")
    def _has_one_prompt(self) -> Self:
        if (self.prompt is None) == (self.messages is None):
            raise ValueError("give either `prompt` or `messages`")
        return self


@dataclass(frozen=True)
class Ask:
    at_s: float
    tenant: str
    lane: Lane
    messages: Messages = field(repr=False)
    facts: Facts = field(repr=False)


class Script:
    def __init__(self, sheet: Worksheet) -> None:
        self._sheet = sheet
        self._supplied = {
            each.file: read_supplied(each.file) for each in sheet.traffic if each.file
        }
        languages = {each.language.months[0]: each.language for each in sheet.traffic}
        self.months = [name for language in languages.values() for name in language.months]
        asks = self.asks(0, "cold")
        self.tenants = sorted({ask.tenant for ask in asks})
        if not any(ask.lane is sheet.threshold.lane for ask in asks):
            raise ConfigError(f"threshold.lane: no traffic is in the {sheet.threshold.lane} lane")

    def asks(self, repeat: int, cache: Cache) -> list[Ask]:
        asks: list[Ask] = []
        for number, source in enumerate(self._sheet.traffic):
            seed = f"{self._sheet.seed} {number} {repeat}"
            lines = self._supplied[source.file] if source.file else _invent(source, seed, cache)
            asks += _schedule(source, lines, random.Random(f"{seed} times"))
        return sorted(asks, key=lambda ask: ask.at_s)


def read_supplied(path: Path) -> list[Supplied]:
    lines = []
    for number, line in numbered_lines(path):
        try:
            lines.append(Supplied.model_validate_json(line))
        except ValidationError as error:
            raise ConfigError(f"{path}, line {number}: {explain(error, Supplied)}") from None
    if not 0 < len(lines) <= MAX_REQUESTS:
        raise ConfigError(f"{path} should hold 1 to {MAX_REQUESTS:,} requests, one to a line")
    return lines


def _invent(source: Source, seed: str, cache: Cache) -> list[Supplied]:
    """A warm run puts new questions, so that it is not a mere copy of the cold one."""
    assert source.count and source.words
    language, lines = source.language, []
    opening = f"{language.instruction} {language.prose(random.Random(seed), source.shared_words)}"
    draws = random.Random(f"{seed} {'both' if source.repeated else cache}")
    for number in range(source.count):
        document, facts = language.invoice(draws, draws.randint(*source.words))
        question = language.questions[(number + (cache == "warm")) % len(language.questions)]
        messages = [
            {"role": "system", "content": opening.strip()},
            {"role": "user", "content": f"{document}\n\n{question}"},
        ]
        lines.append(Supplied(messages=messages, expect=facts))
    return lines


def _schedule(source: Source, lines: list[Supplied], draws: random.Random) -> Iterator[Ask]:
    at_s = 0.0
    for line in lines:
        messages = line.messages or [{"role": "user", "content": line.prompt}]
        text = "\n".join(str(message.get("content")) for message in messages)
        yield Ask(
            at_s if line.at_s is None else line.at_s,
            line.tenant or source.tenant,
            line.lane or source.lane,
            messages,
            line.expect or Facts.found_in(text),
        )
        at_s += draws.expovariate(source.per_s) if source.per_s else 0
