"""Whether identifiers, sums and dates survive in an answer, however it writes them."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date
from decimal import Decimal
from typing import Annotated, Any

from pydantic import Field, field_validator

from gateway.config.fields import Section

_GAPS = "., \u00a0\u202f'"
_NUMBER = re.compile(
    rf"\d{{1,3}}(?:[{_GAPS}]\d{{3}})+(?!\d)(?:[.,]\d{{1,2}}(?!\d))?|\d+(?:[.,]\d{{1,2}}(?!\d))?"
)
_IDENTIFIER = re.compile(r"\b[A-Z]{2,}[-/]?\d[\w/-]*\d\b")
_SUM = re.compile(r"(?<![\d.,])\d[\d.,]*[.,]\d\d(?![.,]?\d)")
_DATE = re.compile(r"\b(\d{4})-(\d\d)-(\d\d)\b|\b(\d\d?)\.(\d\d?)\.(\d{4})\b")


class Facts(Section):
    identifiers: list[Annotated[str, Field(min_length=1)]] = []
    sums: list[Annotated[str, Field(pattern=r"\d")]] = []
    dates: list[date] = []

    @field_validator("dates", mode="before")
    @classmethod
    def _read_dates(cls, values: Any) -> Any:
        return [_read_date(each) for each in values] if isinstance(values, list) else values

    @classmethod
    def found_in(cls, text: str) -> "Facts":
        """Those that a pattern can find in any language. 01/02/2024 is too ambiguous."""
        return cls(
            identifiers=list(dict.fromkeys(_IDENTIFIER.findall(text))),
            sums=list(dict.fromkeys(_SUM.findall(text))),
            dates=list(dict.fromkeys(_dates_in(text))),
        )

    def kept_in(self, answer: str, months: Sequence[str] = ()) -> dict[str, list[bool]]:
        """`months` holds the twelve names, of one language after another."""
        amounts = set(_amounts_in(answer))
        return {
            "identifiers": [_has(re.escape(each), answer) for each in self.identifiers],
            "sums": [next(_amounts_in(each)) in amounts for each in self.sums],
            "dates": [_has(_spellings(each, months), answer) for each in self.dates],
        }


def _has(pattern: str, text: str) -> bool:
    return bool(re.search(f"(?<![0-9a-z])(?:{pattern})(?![0-9a-z])", text, re.IGNORECASE))


def _amounts_in(text: str) -> Iterator[Decimal]:
    """A last mark with one or two digits after it is the decimal one. Any other groups digits."""
    for number in _NUMBER.findall(text):
        whole, *fraction = re.split(r"[.,](?=\d\d?$)", number)
        yield Decimal(".".join([re.sub(r"\D", "", whole), *fraction]))


def _dates_in(text: str) -> Iterator[date]:
    for groups in _DATE.findall(text):
        with suppress(ValueError):
            yield date(*map(int, groups[:3] if groups[0] else groups[:2:-1]))


def _read_date(value: object) -> date:
    if found := next(_dates_in(str(value)), None):
        return found
    raise ValueError("write each as YYYY-MM-DD or DD.MM.YYYY")


def _spellings(when: date, months: Sequence[str]) -> str:
    day, year, gap = f"0?{when.day}(?:st|nd|rd|th)?", when.year, r"\D{1,4}"
    names = [re.escape(name) for name in months[when.month - 1 :: 12]]
    month = f"(?:{'|'.join([f'0?{when.month}', *names])})"
    orders = [(day, month, year), (year, month, day), *((name, day, year) for name in names)]
    return "|".join(gap.join(map(str, order)) for order in orders)
