"""The libraries of the `lab` extra, which a gateway that only serves can do without."""

from importlib import import_module
from typing import Any

from gateway.errors import ConfigError


def need(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise ConfigError(
            f"this needs {module.partition('.')[0]}. "
            "Install it with: pip install 'spyre-gateway[lab]'"
        ) from None
