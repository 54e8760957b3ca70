"""Reading the files that describe a workload or an experiment."""

from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from pydantic import BaseModel, ValidationError

from gateway.config.fields import base_dir
from gateway.config.load import explain, read_yaml
from gateway.errors import ConfigError

Schema = TypeVar("Schema", bound=BaseModel)


def load(path: Path, schema: type[Schema]) -> Schema:
    """A YAML file, with relative paths starting at its folder."""
    token = base_dir.set(path.absolute().parent)
    try:
        return schema.model_validate(read_yaml(path))
    except ValidationError as error:
        raise ConfigError(f"{path}: {explain(error, schema)}") from None
    finally:
        base_dir.reset(token)


def numbered_lines(path: Path, errors: str = "strict") -> Iterator[tuple[int, str]]:
    """The lines that are not blank."""
    try:
        with path.open(encoding="utf-8-sig", errors=errors) as file:
            yield from ((number, line) for number, line in enumerate(file, 1) if line.strip())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None
