"""Reading a configuration file, and saying what is wrong with it."""

import difflib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails
from pydantic_settings import SettingsError
from ruamel.yaml import YAML
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from gateway.config.fields import base_dir
from gateway.config.schema import Config
from gateway.errors import ConfigError


def load_config(path: Path) -> Config:
    return parse_config(read_yaml(path), path.absolute().parent)


def parse_config(settings: dict[str, Any], folder: Path) -> Config:
    """Validate `settings`, with relative paths starting at `folder`."""
    for key in settings:
        # BaseSettings would take a leading underscore for one of its own arguments.
        if key not in Config.model_fields:
            raise ConfigError(f"{key}: {_unknown_key(Config, [key])}")
    token = base_dir.set(folder)
    try:
        return Config(**settings)
    except ValidationError as error:
        raise explain(error, Config) from None
    except SettingsError as error:
        raise ConfigError(f"a GATEWAY_ environment variable is malformed: {error}") from None
    finally:
        base_dir.reset(token)


def read_yaml(path: Path) -> dict[str, Any]:
    try:
        settings = YAML(typ="safe").load(path.read_bytes())
    except OSError as error:
        raise ConfigError(f"cannot read {path}: {error.strerror}") from None
    except MarkedYAMLError as error:
        # The parser's own text quotes the line, or a repeated key's values: either may be a secret.
        problem = str(error.problem).partition(" with value ")[0]
        raise ConfigError(f"{path}, line {error.problem_mark.line + 1}: {problem}") from None
    except (YAMLError, ValueError, RecursionError) as error:
        raise ConfigError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(settings, dict):
        raise ConfigError(f"{path} should hold settings in the form `key: value`")
    return settings


def explain(error: ValidationError, schema: type[BaseModel]) -> ConfigError:
    """One line for each fault, with its path. Values are left out, as some are keys."""
    return ConfigError("\n".join(_describe(fault, schema) for fault in error.errors()))


def _describe(fault: ErrorDetails, schema: type[BaseModel]) -> str:
    # Pydantic adds steps of its own, such as `function-after[...]`, for the branches of a union.
    steps = [str(step) for step in fault["loc"] if "[" not in str(step)]
    if fault["type"] == "extra_forbidden":
        message = _unknown_key(schema, steps)
    else:
        message = fault["msg"].removeprefix("Value error, ")
    return f"{'.'.join(steps)}: {message}" if steps else message


def _unknown_key(schema: type[BaseModel], steps: Sequence[str]) -> str:
    for step in steps[:-1]:
        if field := schema.model_fields.get(step):
            schema = next(sections_in(field.annotation), schema)
    nearest = difflib.get_close_matches(str(steps[-1]).lower(), schema.model_fields, n=1, cutoff=0)
    return f"unknown key; the nearest valid name is `{nearest[0]}`"


def sections_in(annotation: Any) -> Iterator[type[BaseModel]]:
    """The sections that a field can hold, looking inside lists, mappings and unions."""
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from sections_in(argument)
