"""An engine's scheduling, with no I/O and no clock."""

from gateway.simulator.model.engine import EngineModel, Gauges, Output, Skipped
from gateway.simulator.model.request import Totals, Truth
from gateway.simulator.model.spec import EngineSpec
from gateway.simulator.model.writer import Sampling

__all__ = [
    "EngineModel",
    "EngineSpec",
    "Gauges",
    "Output",
    "Sampling",
    "Skipped",
    "Totals",
    "Truth",
]
