"""The experiment's file: what is claimed, what would settle it, and when to stop."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator

from gateway.config.fields import AnyCase, Count, Lane, LocalPath, Name, Seconds, Section
from gateway.lab.experiment.language import Language, find_language
from gateway.lab.workload import Fraction, Range

Cache = Literal["cold", "warm"]
Metric = Literal["ttft_p50", "ttft_p95", "total_p50", "total_p95"]
Statement = Annotated[str, Field(pattern=r"\S")]
MAX_REQUESTS = 10_000  # in one run


def _flatten(settings: Any, prefix: str = "") -> Any:
    """`launch: {model_path: x}` is the same as `launch.model_path: x`."""
    if not isinstance(settings, dict):
        return settings
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        name = f"{prefix}{key}"
        flat |= _flatten(value, f"{name}.") if isinstance(value, dict) else {name: value}
    return flat


Settings = Annotated[dict[str, Any], BeforeValidator(_flatten)]


class Threshold(Section):
    metric: Annotated[Metric, AnyCase]
    improves_by: Annotated[
        float, Field(gt=-1, lt=1)
    ]  # 0.2 is a fifth less; -0.1 allows a tenth more
    lane: Annotated[Lane, AnyCase] = Lane.INTERACTIVE
    cache: Annotated[Cache, AnyCase] = "warm"
    max_quality_drop: Fraction = 0.05


class Stop(Section):
    max_error_rate: Fraction
    max_duration_s: Seconds
    max_ttft_s: Seconds | None = None


class Generation(Section):
    max_tokens: Count = 64
    temperature: Annotated[float, Field(ge=0, le=2)] = 0
    top_p: Annotated[float, Field(gt=0, le=1)] = 1
    seed: int | None = None


class Source(Section):
    """One kind of request: synthetic invoices, or the lines of a file."""

    tenant: Name = "acme"
    lane: Annotated[Lane, AnyCase] = Lane.INTERACTIVE
    per_s: Annotated[float, Field(gt=0)] | None = None  # at random; all at once if not given
    file: LocalPath | None = None

    count: Annotated[int, Field(gt=0, le=MAX_REQUESTS)] | None = None
    words: Range | None = None
    language: Annotated[Language, BeforeValidator(find_language)] = Field(
        "en", validate_default=True
    )
    shared_words: Annotated[int, Field(ge=0)] = 0  # an opening that all its prompts have
    repeated: bool = True  # a warm run asks about the cold run's documents

    @model_validator(mode="after")
    def _is_synthetic_or_supplied(self) -> Self:
        if self.file and self.model_fields_set & {"count", "words", "shared_words", "repeated"}:
            raise ValueError(
                "`count`, `words`, `shared_words` and `repeated` do not go with `file`"
            )
        if not self.file and not (self.count and self.words):
            raise ValueError("give either `file`, or `count` and `words`")
        return self


class Worksheet(Section):
    hypothesis: Statement
    owner: Statement
    threshold: Threshold
    stop: Stop

    config: LocalPath | None = None
    engine: Name | None = None
    hardware: str | None = None  # what cannot be detected, such as the GPU
    baseline: Settings = {}
    change: Settings

    generation: Generation = Generation()
    traffic: Annotated[list[Source], Field(min_length=1)]
    repeats: Annotated[int, Field(ge=2, le=100)] = 5
    return_to_baseline: bool = True  # at the cost of a third engine start
    seed: int = 0

    @field_validator("change")
    @classmethod
    def _is_one_change(cls, change: dict[str, Any]) -> dict[str, Any]:
        if len(change) > 1:
            raise ValueError(
                f"make one change at a time, not {len(change)} ({', '.join(change)}): "
                "the result could not say which of them mattered"
            )
        if not change:
            raise ValueError("name the one setting to change")
        return change
