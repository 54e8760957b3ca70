"""Which engine of a pool suits a request."""

import math
from collections.abc import Container, Sequence

from gateway.config.fields import Lane
from gateway.scheduling.job import Job, Reservation
from gateway.scheduling.ledger import Ledger
from gateway.scheduling.policy import next_call

# Prefill that a better placement would have saved also delays everyone else on that engine.
RECOMPUTE_WEIGHT = 3
SHORTLIST = 3


def place(
    job: Job, ledgers: Sequence[Ledger], held: Container[Ledger], now: float
) -> Reservation | None:
    """The job's next call, on the engine where its first token should come soonest."""
    if job.warm_on and job.warm_on in ledgers:
        draft = next_call(job.warm_on, job)
        if draft.is_slice or not draft.ledger.shortage(draft):
            return draft
    able = [ledger for ledger in _shortlist(job, ledgers, held) if ledger.can_hold(job)]
    able = able or [ledger for ledger in ledgers if ledger.can_hold(job)]
    if len(able) > 1:
        able = _long_enough(job, able)
    if not able:
        return None
    return next_call(_quickest(job, able, now) if len(able) > 1 else able[0], job)


def _shortlist(job: Job, ledgers: Sequence[Ledger], held: Container[Ledger]) -> Sequence[Ledger]:
    """The least busy few of each context length, and the engine that has most of it cached."""
    if len(ledgers) == 1:
        return ledgers
    by_context: dict[int, list[Ledger]] = {}
    for ledger in ledgers:
        by_context.setdefault(ledger.shape.context, []).append(ledger)
    chosen: list[Ledger] = []
    for alike in by_context.values():
        free = [each for each in alike if each not in held]
        free.sort(key=lambda each: each.prefill_chunks + each.fullness)
        chosen += free[:SHORTLIST] or alike[:1]
    if job.digests:
        best = max((*chosen, *ledgers), key=lambda each: each.cached_tokens(job))
        chosen += [] if best in chosen else [best]
    return chosen


def _quickest(job: Job, ledgers: list[Ledger], now: float) -> Ledger:
    shortest = min([ledger.shape.context for ledger in ledgers])
    delays = {ledger: _delay_s(ledger, job, shortest, now) for ledger in ledgers}
    best, best_s = ledgers[0], math.inf
    # A shortage is dear to find and only adds delay, so it is sought only where it could matter.
    for ledger in sorted(ledgers, key=delays.__getitem__):
        if delays[ledger] >= best_s:
            break
        if (delay_s := delays[ledger] + _room_wait_s(ledger, job)) < best_s:
            best, best_s = ledger, delay_s
    return best


def _long_enough(job: Job, ledgers: list[Ledger]) -> list[Ledger]:
    needed = max([ledger.shape.context for ledger in ledgers])
    # A short engine would cut an open-ended answer short. And an estimate may be low, so it is
    # trusted to one only with room to spare.
    if job.max_tokens:
        needed = min(needed, job.prompt_tokens * (1 if job.exact else 2) + job.max_tokens)
    return [ledger for ledger in ledgers if ledger.shape.context >= needed]


def _delay_s(ledger: Ledger, job: Job, shortest_context: int, now: float) -> float:
    shape, timing = ledger.shape, ledger.timing
    cached_tokens = ledger.cached_tokens(job)
    uncached_chunks = (job.prompt_tokens - cached_tokens) / shape.chunk_tokens
    delay_s = ledger.prefill_free_at(now) - now
    delay_s += timing.chunk_s * (RECOMPUTE_WEIGHT * uncached_chunks + ledger.seats / shape.seats)
    if shape.context > shortest_context:
        delay_s += timing.chunk_s * 2  # keep the long engine for the prompts that need it
    if job.lane is Lane.BACKGROUND and ledger.interactive:
        delay_s += max(0, ledger.paced_until - now)
    return delay_s


def _room_wait_s(ledger: Ledger, job: Job) -> float:
    full = ledger.seats >= ledger.shape.seats
    if not (full or ledger.shortage(ledger.draft(job, 0))):
        return 0
    steps = min([each.expected_tokens - each.generated for each in ledger.running], default=64)
    return ledger.timing.chunk_s + steps * ledger.timing.step_s
