"""Building blocks shared by the sections of the configuration."""

import os
import re
from contextvars import ContextVar
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from gateway.errors import ConfigError

# Relative paths start here. The loader sets it to the folder of the file.
base_dir: ContextVar[Path | None] = ContextVar("base_dir", default=None)


def resolve(path: Path) -> Path:
    return (base_dir.get() or Path.cwd()) / path.expanduser()


def _lower(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


def _check_name(name: str) -> str:
    """Names appear in URLs and metric labels."""
    if not re.fullmatch(r"\w[\w.@-]{0,99}", name):
        raise ValueError("a name has up to 100 letters, digits and `_.@-`, and no spaces")
    return name


AnyCase = BeforeValidator(_lower)
LocalPath = Annotated[Path, AfterValidator(resolve)]
Port = Annotated[int, Field(ge=0, le=65535)]
Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]
Count = Annotated[int, Field(gt=0)]
Name = Annotated[str, AfterValidator(_check_name)]


class Lane(StrEnum):
    INTERACTIVE = "interactive"
    BACKGROUND = "background"


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    @model_validator(mode="before")
    @classmethod
    def _skip_blank_values(cls, data: Any) -> Any:
        """A key with nothing after it, as when its contents are commented out, is unset."""
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return {} if data is None else data


class Secret(Section):
    """A value kept outside the configuration file."""

    env: str | None = None
    file: LocalPath | None = None

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        sources = [name for name in ("sha256", "env", "file") if name in type(self).model_fields]
        if sum(getattr(self, name) is not None for name in sources) != 1:
            raise ValueError(f"give exactly one of {', '.join(sources)}")
        return self

    def read(self) -> str:
        source = f"the file {self.file}" if self.file else f"the environment variable {self.env}"
        try:
            value = self.file.read_text("utf-8-sig") if self.file else os.getenv(str(self.env), "")
        except (OSError, UnicodeError) as error:
            raise ConfigError(f"cannot read a key from {source}: {error}") from error
        if not value.strip():
            raise ConfigError(f"{source} should hold a key, but is empty or unset")
        return value.strip()
