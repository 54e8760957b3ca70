"""Whose fault a failed engine call is, and how often it may be made again."""

import re

from gateway.apis.wire import BrokenReplyError, EngineRefusalError
from gateway.engines.client import NEVER_ARRIVED
from gateway.errors import GatewayError, Outcome

# A request that kills engines makes no headway on them. One that was merely there usually has.
MAX_FRUITLESS = 2
MAX_FAILURES = 6
_CLIENT_FAULTS = (400, 413, 415, 422, 501)
_HEX = re.compile(r"[0-9a-f]{8,}")


class Failures:
    def __init__(self, salt: str) -> None:
        self._salt = salt
        self._count = self._fruitless = 0

    def judge(self, error: Exception, made_headway: bool, can_redo: bool) -> None:
        """Raises the error that the client gets, unless the call should be made again."""
        self._count += 1
        self._fruitless += not (made_headway or isinstance(error, NEVER_ARRIVED))
        if can_redo and self._fruitless < MAX_FRUITLESS and self._count < MAX_FAILURES:
            return
        if isinstance(error, EngineRefusalError):
            cause = f"it answered HTTP {error.status}"
        else:
            cause = str(error) if isinstance(error, BrokenReplyError) else "the connection was lost"
        ending = f"on {self._count} attempts" if can_redo else "and this answer cannot be continued"
        raise GatewayError(
            Outcome.ENGINE_ERROR,
            f"The engine failed {ending}: {cause}.",
            final=self._fruitless >= MAX_FRUITLESS,
        )

    def pass_on_refusal(self, error: Exception, served_model: str, model: str) -> None:
        """Raises if the engine blames the request. That never counts against the engine."""
        if not isinstance(error, EngineRefusalError) or error.status not in _CLIENT_FAULTS:
            return
        # Schema errors quote the request, sometimes with the middle of the salt cut out.
        message = _HEX.sub(lambda run: "..." if run[0] in self._salt else run[0], error.message)
        message = message.replace(self._salt, "...")
        if "/" in served_model:
            message = message.replace(served_model, model)
        too_long = "maximum context length" in message or "max_model_len" in message
        outcome = Outcome.TOO_LARGE if too_long else Outcome.INVALID
        raise GatewayError(outcome, message, param=error.param)
