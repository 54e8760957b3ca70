"""Synthetic invoices in any language, each with facts that an answer should keep."""

import random
import string
from datetime import date, timedelta
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from gateway.config.fields import Section, resolve
from gateway.lab import files
from gateway.lab.experiment.facts import Facts

SHIPPED = Path(__file__).parent / "languages"
Texts = Annotated[list[Annotated[str, Field(pattern=r"\S")]], Field(min_length=1)]


class Language(Section):
    name: str
    instruction: str
    facts: str
    questions: Texts
    sentences: Texts
    months: Annotated[Texts, Field(min_length=12, max_length=12)]
    date: str = "{day} {month} {year}"
    thousands: str = ","
    decimal: str = "."

    @model_validator(mode="after")
    def _has_its_blanks(self) -> Self:
        for name, wanted in (("facts", "date identifier sum"), ("date", "day month year")):
            found = {part[1] for part in string.Formatter().parse(getattr(self, name))}
            if found - {None} != set(wanted.split()):
                raise ValueError(f"`{name}` needs exactly these, in braces: {wanted}")
        return self

    def prose(self, draws: random.Random, words: int) -> str:
        sentences = []
        while words > 0:
            sentences.append(draws.choice(self.sentences))
            # Scripts without spaces have about two characters to a word.
            words -= (
                len(sentences[-1].split()) if " " in sentences[-1] else len(sentences[-1]) // 2 + 1
            )
        return " ".join(sentences)

    def invoice(self, draws: random.Random, words: int) -> tuple[str, Facts]:
        identifier = (
            f"{''.join(draws.choices(string.ascii_uppercase, k=2))}-{draws.randint(10_000, 99_999)}"
        )
        day = date(2024, 1, 1) + timedelta(days=draws.randrange(1000))
        marks = str.maketrans({",": self.thousands, ".": self.decimal})
        total = f"{draws.randint(100_000, 9_999_999) / 100:,.2f}".translate(marks)
        written = self.date.format(day=day.day, month=self.months[day.month - 1], year=day.year)
        stated = self.facts.format(identifier=identifier, date=written, sum=total)
        before = draws.randint(0, words // 2)
        parts = self.prose(draws, before), stated, self.prose(draws, words - before)
        return " ".join(parts).strip(), Facts(identifiers=[identifier], sums=[total], dates=[day])


def shipped() -> list[str]:
    return sorted(path.stem for path in SHIPPED.glob("*.yaml"))


def find_language(name: Any) -> Language:
    """One that is shipped, or the path of a file like them."""
    if str(name).lower() in shipped():
        return files.load(SHIPPED / f"{name.lower()}.yaml", Language)
    path = resolve(Path(str(name)))
    if not path.is_file():
        raise ValueError(f"give one of {', '.join(shipped())}, or the path of a language file")
    return files.load(path, Language)
