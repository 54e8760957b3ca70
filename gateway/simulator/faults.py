"""Ways in which real engines have gone wrong. A test may switch them while the server runs."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import get_args, get_type_hints


@dataclass(slots=True)
class Faults:
    ignore_salt: bool = False
    leak_on_abort: bool = False
    die_on_abort: bool = False
    die_on_text: str | None = None
    hang: bool = False
    freeze_metrics: bool = False
    fail_metrics: bool = False
    reset_after_tokens: int | None = None
    close_after_tokens: int | None = None
    abort_after_tokens: int | None = None
    drop_schema: bool = False
    split_writes: bool = False
    startup_s: float = 0.0

    @classmethod
    def parse(cls, settings: Iterable[str]) -> "Faults":
        """Read settings such as `ignore-salt` and `reset-after-tokens=3`."""
        faults, kinds = cls(), get_type_hints(cls)
        for setting in settings:
            name, _, value = setting.partition("=")
            field = name.replace("-", "_")
            if field not in kinds:
                known = ", ".join(kinds).replace("_", "-")
                raise ValueError(f"unknown fault {name!r}; choose from {known}")
            kind = (get_args(kinds[field]) or [kinds[field]])[0]
            if (kind is bool) == bool(value):
                raise ValueError(f"fault {name} takes {'no value' if value else 'a value'}")
            setattr(faults, field, kind(value or True))
        return faults
