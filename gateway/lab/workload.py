"""Seeded traffic. The same arrivals can be replayed in virtual time or sent over HTTP."""

import random
from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from gateway.config.fields import AnyCase, Count, Lane, Section


def _widen(value: Any) -> Any:
    return (value, value) if isinstance(value, int | str) else value


def _ascending(ends: tuple[int, int]) -> tuple[int, int]:
    if ends[0] > ends[1]:
        raise ValueError("write a range as [least, most]")
    return ends


Range = Annotated[tuple[Count, Count], BeforeValidator(_widen), AfterValidator(_ascending)]
Fraction = Annotated[float, Field(ge=0, le=1)]
# With its space, each is one token to common tokenizers and to the simulator's.
_WORDS = (
    "the and for are but not you all any can had her was one our out day get has him his how "
    "man new now old see two way who boy did its let put say she too use car sun sea map"
)


class Traffic(Section):
    """One kind of request, from one tenant."""

    tenant: str = "acme"
    lane: Annotated[Lane, AnyCase] = Lane.INTERACTIVE
    count: Count
    per_s: Annotated[float, Field(gt=0)] | None = None  # at random; all at once if not given
    burst: Count = 1  # how many arrive together
    start_s: Annotated[float, Field(ge=0)] = 0
    prompt_tokens: Range
    output_tokens: Range
    prefix_tokens: Annotated[int, Field(ge=0)] = 0  # of the prompt, repeated between requests
    prefixes: Count = 1  # how many different ones
    open_ended: Fraction = 0  # sent without max_tokens
    unstreamed: Fraction = 0
    with_tools: Fraction = 0

    @model_validator(mode="after")
    def _prefix_fits(self) -> Self:
        if self.prefix_tokens > self.prompt_tokens[0]:
            raise ValueError("`prefix_tokens` must fit in the shortest prompt")
        return self


@dataclass(frozen=True, slots=True)
class Arrival:
    at_s: float
    tenant: str
    lane: Lane
    pieces: tuple[tuple[int, int], ...]  # (seed, tokens): prompts share what starts alike
    output_tokens: int
    max_tokens: int | None
    stream: bool = True
    tools: bool = False
    hang_up_s: float | None = None  # after arrival

    @property
    def prompt_tokens(self) -> int:
        return sum(tokens for _, tokens in self.pieces)

    def ids(self) -> "array[int]":
        parts = (random.Random(seed).randbytes(4 * tokens) for seed, tokens in self.pieces)
        return array("I", b"".join(parts))

    def text(self) -> str:
        return " ".join(random_text(tokens, seed) for seed, tokens in self.pieces if tokens)


def random_text(tokens: int, seed: int | None = None) -> str:
    """New each time, unless seeded."""
    return " ".join(random.Random(seed).choices(_WORDS.split(), k=tokens))


@dataclass(slots=True)
class Result:
    """What one arrival's client saw. Times count from its arrival."""

    arrival: Arrival
    outcome: str = "completed"
    queue_s: float = 0
    ttft_s: float | None = None
    total_s: float = 0
    output_tokens: int = 0
    cached_tokens: int = 0
    yields: int = 0
    fingerprint: int = 0  # of the answer, to show whether it changed
    prompt_tokens: int = 0  # as a server counted them

    @property
    def ended_s(self) -> float:
        return self.arrival.at_s + self.total_s


def generate(mix: Iterable[Traffic], seed: int = 0) -> list[Arrival]:
    """Each kind of traffic draws from its own seed, so adding one leaves the others alone."""
    arrivals = [
        arrival
        for traffic in mix
        for arrival in _draw(traffic, random.Random(f"{seed} {traffic.model_dump_json()}"))
    ]
    return sorted(arrivals, key=lambda arrival: arrival.at_s)


def _draw(traffic: Traffic, draws: random.Random) -> Iterator[Arrival]:
    prefixes = [draws.getrandbits(62) for _ in range(traffic.prefixes)]
    at_s = traffic.start_s
    for index in range(traffic.count):
        if traffic.per_s and index % traffic.burst == 0:
            at_s += draws.expovariate(traffic.per_s / traffic.burst)
        own_tokens = draws.randint(*traffic.prompt_tokens) - traffic.prefix_tokens
        output_tokens = draws.randint(*traffic.output_tokens)
        yield Arrival(
            at_s,
            traffic.tenant,
            traffic.lane,
            pieces=(
                (draws.choice(prefixes), traffic.prefix_tokens),
                (draws.getrandbits(62), own_tokens),
            ),
            output_tokens=output_tokens,
            max_tokens=None if draws.random() < traffic.open_ended else output_tokens,
            stream=draws.random() >= traffic.unstreamed,
            tools=draws.random() < traffic.with_tools,
        )


def percentile(values: Iterable[float | None], percent: float) -> float:
    """Interpolated between ranks. Not a number if there are no values."""
    ordered = sorted(value for value in values if value is not None)
    if not ordered:
        return float("nan")
    rank, fraction = divmod((len(ordered) - 1) * percent / 100, 1)
    below, above = ordered[int(rank)], ordered[min(int(rank) + 1, len(ordered) - 1)]
    return below + (above - below) * fraction
