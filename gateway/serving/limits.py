"""Holds a request's part of its tenant's quota."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from gateway.errors import GatewayError, Outcome
from gateway.scheduling.job import Job
from gateway.serving.pool import Pool
from gateway.serving.request import Request
from gateway.tenants.quota import Quota

_UNKNOWN_CONTEXT = 4096


def most_tokens(job: Job, prompts: int, choices: int, pool: Pool, quota: Quota) -> int:
    """The most that the request can use. One without `max_tokens` may fill the context."""
    per_minute = quota.limits.tokens_per_minute
    if per_minute is None:
        return 0
    context = max([shape.context for shape in pool.shapes], default=_UNKNOWN_CONTEXT)
    generates = pool.task == "generate"
    output = (job.max_tokens or max(1, context - job.prompt_tokens)) if generates else 0
    least = prompts * (job.prompt_tokens + choices * (job.max_tokens or 1))
    if job.exact and least > per_minute:
        raise GatewayError(
            Outcome.TOO_LARGE,
            f"The request may use {least} tokens, over this tenant's {per_minute} a minute.",
        )
    return min(per_minute, prompts * (job.prompt_tokens + choices * output))


@asynccontextmanager
async def hold_quota(
    request: Request, quota: Quota, tokens: int, patience_s: float
) -> AsyncIterator[None]:
    """Reserve before queueing, so that simultaneous calls cannot overspend; settle on real use."""
    try:
        while refusal := quota.reserve(tokens, time.monotonic()):
            if time.monotonic() - request.arrived_at + refusal.retry_after_s > patience_s:
                raise refusal
            await quota.wait(refusal.retry_after_s)
    finally:
        request.client.headers |= quota.headers()
    try:
        yield
    finally:
        record = request.record
        used = (record.prompt_tokens or 0) + record.completion_tokens
        quota.settle(tokens, used, time.monotonic())
        request.client.headers |= quota.headers()
