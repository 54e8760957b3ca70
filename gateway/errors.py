"""Every way a request can end. Each maps once to a status, an error code and a metric label."""

import math
from enum import StrEnum

# OpenAI's SDKs ignore a longer hint, or stop retrying.
MAX_RETRY_AFTER_S = 60


class Outcome(StrEnum):
    """How a request ended. The value is the label in records and metrics."""

    status: int
    code: str | None

    def __new__(cls, label: str, status: int, code: str | None = None) -> "Outcome":
        member = str.__new__(cls, label)
        member._value_, member.status, member.code = label, status, code
        return member

    COMPLETED = "completed", 200
    INVALID = "invalid", 400
    TOO_LARGE = "too_large", 400, "context_length_exceeded"
    UNAUTHORIZED = "unauthorized", 401, "invalid_api_key"
    FORBIDDEN = "forbidden", 403, "permission_denied"
    NOT_FOUND = "not_found", 404, "not_found"
    UNKNOWN_MODEL = "unknown_model", 404, "model_not_found"
    WRONG_METHOD = "wrong_method", 405, "method_not_allowed"
    SLOW_REQUEST = "slow_request", 408, "request_timeout"
    CANCELLED = "cancelled", 410, "cancelled"
    BODY_TOO_LARGE = "body_too_large", 413, "request_too_large"
    RATE_LIMITED = "rate_limited", 429, "rate_limit_exceeded"
    CLIENT_GONE = "client_gone", 499
    INTERNAL_ERROR = "internal_error", 500, "internal_error"
    ENGINE_ERROR = "engine_error", 502, "engine_error"
    QUEUE_FULL = "queue_full", 503, "server_is_overloaded"
    QUEUE_TIMEOUT = "queue_timeout", 503, "server_is_overloaded"
    NO_ENGINE = "no_engine", 503, "no_engine"
    SHUTTING_DOWN = "shutting_down", 503, "shutting_down"
    DISK_FULL = "disk_full", 507, "insufficient_storage"


class GatewayError(Exception):
    """A request's failure, in words that its client may read."""

    def __init__(
        self,
        outcome: Outcome,
        message: str,
        *,
        param: str | None = None,
        retry_after_s: float = 5,
        final: bool = False,
    ) -> None:
        super().__init__(message)
        self.outcome = outcome
        self.message = message
        self.param = param
        self.retry_after_s = retry_after_s
        self.final = final  # the SDKs retry every 5xx unless told not to

    @property
    def retryable(self) -> bool:
        return self.outcome.status in (429, 503)

    @property
    def headers(self) -> dict[str, str]:
        if not self.retryable:
            return {"x-should-retry": "false"} if self.final else {}
        return {"retry-after": str(min(MAX_RETRY_AFTER_S, max(1, math.ceil(self.retry_after_s))))}


def invalid(message: str, param: str | None = None) -> GatewayError:
    return GatewayError(Outcome.INVALID, message, param=param)


def release_frames(error: BaseException) -> None:
    """A traceback ties its frames, and so the request's body, into a cycle that outlives it."""
    error.__traceback__ = error.__context__ = error.__cause__ = None


class ConfigError(Exception):
    """Settings, or files they name, that the gateway cannot run with."""
