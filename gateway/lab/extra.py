"""The libraries of the `lab` extra, which a gateway that only serves can do without."""

from importlib import import_module
from typing import Any


class MissingExtraError(Exception):
    pass


def need(module: str) -> Any:
    try:
        return import_module(module)
    except ImportError:
        raise MissingExtraError(
            f"This needs {module.partition('.')[0]}. "
            "Install it with: pip install 'spyre-gateway[lab]'"
        ) from None
