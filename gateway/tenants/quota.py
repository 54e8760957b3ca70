"""One tenant's limits in one lane. Tokens are reserved up front and settled on real use."""

import asyncio
import math
from contextlib import suppress

from gateway.config.tenant import Limits
from gateway.errors import GatewayError, Outcome


class _Bucket:
    """Refills evenly, a whole allowance each minute. It counts what is spent, not what is left,
    so that a reload can change the allowance without forgiving or inventing any use."""

    def __init__(self) -> None:
        self.spent = 0.0
        self._at = 0.0

    def refill(self, per_minute: int, now: float) -> None:
        self.spent = max(0.0, self.spent - (now - self._at) * per_minute / 60)
        self._at = now


class Quota:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self._requests = _Bucket()
        self._tokens = _Bucket()
        self._open = 0
        self._settled = asyncio.Event()

    def reserve(self, tokens: int, now: float) -> GatewayError | None:
        """Take all that a request needs, or take nothing and return the refusal."""
        most = self.limits.max_concurrent_requests
        if most and self._open >= most:
            return _refusal(f"{most} concurrent requests", wait_s=1)
        wanted = {"requests": 1, "tokens": tokens}
        for unit, bucket, per_minute in self._buckets():
            bucket.refill(per_minute, now)
            excess = bucket.spent + wanted[unit] - per_minute
            if excess > 0:
                return _refusal(f"{per_minute} {unit} per minute", wait_s=excess * 60 / per_minute)
        for unit, bucket, _ in self._buckets():
            bucket.spent += wanted[unit]
        self._open += 1
        return None

    def settle(self, reserved_tokens: int, used_tokens: int, now: float) -> None:
        self._open -= 1
        self._settled.set()
        self._settled.clear()
        if per_minute := self.limits.tokens_per_minute:
            self._tokens.refill(per_minute, now)
            self._tokens.spent = max(0.0, self._tokens.spent + used_tokens - reserved_tokens)

    async def wait(self, at_most_s: float) -> None:
        """Until a request settles, which may leave room for another."""
        with suppress(TimeoutError):
            async with asyncio.timeout(at_most_s):
                await self._settled.wait()

    def headers(self) -> dict[str, str]:
        headers = {}
        for unit, bucket, per_minute in self._buckets():
            minutes, seconds = divmod(math.ceil(bucket.spent * 60 / per_minute), 60)
            reset = f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
            headers[f"x-ratelimit-limit-{unit}"] = str(per_minute)
            headers[f"x-ratelimit-remaining-{unit}"] = str(max(0, int(per_minute - bucket.spent)))
            headers[f"x-ratelimit-reset-{unit}"] = reset
        return headers

    def _buckets(self) -> list[tuple[str, _Bucket, int]]:
        buckets = (
            ("requests", self._requests, self.limits.requests_per_minute),
            ("tokens", self._tokens, self.limits.tokens_per_minute),
        )
        return [(unit, bucket, per_minute) for unit, bucket, per_minute in buckets if per_minute]


def _refusal(limit: str, wait_s: float) -> GatewayError:
    return GatewayError(
        Outcome.RATE_LIMITED,
        f"This tenant has reached its limit of {limit} in this lane.",
        retry_after_s=wait_s,
    )
