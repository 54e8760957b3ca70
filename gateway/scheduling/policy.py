"""What a waiting request may do on one engine now, and which engine suits it."""

import math
from collections.abc import Sequence

from gateway.config.fields import Lane
from gateway.scheduling.job import Job, Redo, Reservation, Wait
from gateway.scheduling.ledger import Ledger
from gateway.scheduling.shape import Rules, Shape

# An interactive prompt of more chunks than this is sliced, so that short chats can pass it.
LONG_PROMPT_CHUNKS = 4
# Prompts of one lane that an engine holds partly prefilled. More would evict each other.
MAX_WARMING = 4
# Room is kept for an interactive arrival until this many steps after the last one.
HEADROOM_STEPS = 400
# Prefill that a better placement would have saved also delays everyone else on that engine.
RECOMPUTE_WEIGHT = 3
SHORTLIST = 3


def needs_token_ids(shape: Shape, job: Job, pooled: bool) -> bool:
    """Whether slicing, sharing or placing this prompt calls for more than an estimate."""
    if not shape.prefix_caching:
        return False
    if shape.spyre and pooled:
        return job.prompt_tokens > shape.block_tokens
    if job.lane is Lane.BACKGROUND:
        return job.prompt_tokens * 1.5 > shape.chunk_tokens
    return job.prompt_tokens > shape.chunk_tokens * (1 if shape.spyre else LONG_PROMPT_CHUNKS)


def next_call(ledger: Ledger, job: Job) -> Reservation:
    """The request itself, or the next slice of a prompt too long to prefill in one go.

    A slice leaves its blocks in the prefix cache and ends by itself. That lets other work in
    between chunks without an abort, which can leak the engine's reservation.
    """
    cached_tokens = ledger.cached_tokens(job)
    draft = ledger.draft(job, cached_tokens)
    background = job.lane is Lane.BACKGROUND
    draft.paced = background or job.warm_on is ledger
    most_chunks = 1 if draft.paced else LONG_PROMPT_CHUNKS
    shape = ledger.shape
    sliceable = job.sliceable and shape.prefix_caching
    if sliceable and shape.chunks(job.prompt_tokens, cached_tokens) > most_chunks:
        draft = ledger.draft_slice(job, cached_tokens)
        draft.paced = True
    draft.cached_tokens = cached_tokens
    return draft


def is_paced(draft: Reservation, now: float) -> bool:
    """Every chunk stalls the answers being read, so bulk prefill waits for them to catch up."""
    ledger, job = draft.ledger, draft.job
    if not draft.paced or now >= ledger.paced_until:
        return False
    # A tenant's long interactive prompt is not slowed for the sake of its own chats.
    return any(
        job.lane is Lane.BACKGROUND or each.job.tenant != job.tenant for each in ledger.interactive
    )


def may_start_slicing(draft: Reservation) -> bool:
    ledger, job = draft.ledger, draft.job
    if not draft.is_slice or job.warm_on is ledger:
        return True
    others = [each for each in ledger.warming if each.lane is job.lane]
    if not others:
        return True
    shape = ledger.shape
    unfinished = any(
        each.tenant == job.tenant and shape.chunks(each.prompt_tokens, each.warm_tokens) > 1
        for each in others
    )
    warm_blocks = sum(shape.blocks_for(each.prompt_tokens) for each in (*others, job))
    spare_blocks = ledger.total_blocks - ledger.reserved_blocks
    return len(others) < MAX_WARMING and not unfinished and warm_blocks <= spare_blocks


def slot_is_free(draft: Reservation) -> bool:
    """The engine's queue is first come, first served, so it is kept all but empty.

    A short interactive prompt may wait there behind one other, to save a round trip.
    """
    ledger = draft.ledger
    ahead = len(ledger.prefilling) + ledger.foreign.waiting
    depth = 1 if draft.paced else 2
    if ahead < depth:
        return True
    return ledger.prefill_chunks + ledger.foreign.waiting + draft.chunks <= depth


def is_unseen(reservation: Reservation) -> bool:
    """Whether the end of its prefill must be taken from the clock."""
    pooling = reservation.ledger.shape.rules is Rules.POOLING
    return not (reservation.job.streamed or reservation.is_slice or pooling)


def lacks_headroom(draft: Reservation, typical: Job, now: float) -> Wait | None:
    """What a typical interactive arrival would find short, if this background request joined."""
    ledger = draft.ledger
    if draft.is_slice or len(ledger.running) == len(ledger.interactive):
        return None
    expected = now - ledger.interactive_at < HEADROOM_STEPS * ledger.timing.step_s
    can_yield = ledger.can_abort and any(each.job.redo is not Redo.NEVER for each in ledger.running)
    if can_yield and not expected:
        return None
    return ledger.shortage(draft, ledger.draft(typical, 0))


def shortlist(ledgers: Sequence[Ledger], lane: Lane) -> Sequence[Ledger]:
    """The engines worth weighing: in a large pool, the least busy few of each context length."""
    if len(ledgers) <= SHORTLIST:
        return ledgers
    by_context: dict[int, list[Ledger]] = {}
    for ledger in ledgers:
        by_context.setdefault(ledger.shape.context, []).append(ledger)
    chosen: list[Ledger] = []
    for alike in by_context.values():
        roomy = [each for each in alike if each.seats < each.shape.seats]
        if not roomy and lane is Lane.INTERACTIVE:
            roomy = [each for each in alike if len(each.running) > len(each.interactive)]
        roomy.sort(key=lambda each: each.prefill_chunks + each.fullness)
        chosen += roomy[:SHORTLIST] or alike[:1]
    return chosen


def place(
    job: Job, ledgers: Sequence[Ledger], least_busy: Sequence[Ledger], now: float
) -> Reservation | None:
    """The job's next call, on the engine where its first token should come soonest."""
    if least_busy is not ledgers and job.digests:
        least_busy = [*least_busy, max(ledgers, key=lambda each: each.cached_tokens(job))]
    able = [ledger for ledger in least_busy if ledger.can_hold(job)]
    able = able or [ledger for ledger in ledgers if ledger.can_hold(job)]
    if len(able) < 2:
        return next_call(able[0], job) if able else None
    # An estimate may be low, so it is trusted to a short engine only with room to spare.
    needed = job.prompt_tokens * (1 if job.exact else 2) + (job.max_tokens or 0)
    longest = max(ledger.shape.context for ledger in able)
    if job.max_tokens is None:
        needed = longest  # a short engine would cut an open-ended answer short
    able = [ledger for ledger in able if ledger.shape.context >= min(needed, longest)]
    shortest = min(ledger.shape.context for ledger in able)
    delays = {ledger: _delay_s(ledger, job, shortest, now) for ledger in able}
    best, best_s = able[0], math.inf
    # A shortage is dear to find and only adds delay, so it is sought only where it could matter.
    for ledger in sorted(able, key=delays.__getitem__):
        if delays[ledger] >= best_s:
            break
        if (delay_s := delays[ledger] + _room_wait_s(ledger, job)) < best_s:
            best, best_s = ledger, delay_s
    return next_call(best, job)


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
