"""An engine's step and chunk times, as the gateway measured them while it served."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import median

from gateway.lab.plan.request_log import Logged
from gateway.lab.plan.split import Speed, Unit

MIN_REQUESTS = 5


def calibrate(records: Sequence[Logged], units: Mapping[str, Unit]) -> dict[str, Unit]:
    """These engines, with measured speeds for those of which the log shows enough."""
    return {
        name: _measured(unit, [each for each in records if each.engine == name or len(units) == 1])
        for name, unit in units.items()
    }


def _measured(unit: Unit, records: Sequence[Logged]) -> Unit:
    paces = [each.engine_pace for each in records if each.engine_pace]
    if len(paces) < MIN_REQUESTS:
        return unit
    later = paces[len(paces) // 2 :]  # the first had seen few sizes of batch
    speed = Speed(
        step_s=median(each.step_s for each in later),
        step_token_s=median(each.step_token_s for each in later),
        chunk_s=median(each.chunk_s for each in later),
        chunk_tokens=unit.shape.chunk_tokens,
        source="measured",
    )
    return replace(unit, speed=speed)
