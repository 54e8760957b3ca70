"""What a waiting request may do on one engine now."""

from gateway.config.fields import Lane
from gateway.scheduling.job import Job, Redo, Reservation, Wait
from gateway.scheduling.ledger import Ledger
from gateway.scheduling.shape import Rules, Shape

# An interactive prompt of more chunks than this is sliced, so that short chats can pass it.
LONG_PROMPT_CHUNKS = 4
# Prompts of one lane that an engine holds partly prefilled. More would evict each other.
MAX_WARMING = 4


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


def closed(ledger: Ledger, lane: Lane, now: float, owed: bool) -> Wait | None:
    """Why no request of this lane could start here or make room, whatever its size."""
    full = ledger.seats >= ledger.shape.seats
    if lane is Lane.INTERACTIVE:
        if full:
            can_yield = ledger.can_abort and any(not each.protected for each in ledger.background)
            return None if can_yield else Wait.SEATS
        queued = len(ledger.prefilling) >= 2 and ledger.prefill_chunks >= 2
        return Wait.PREFILL if queued and not ledger.timed else None
    if full:
        return Wait.SEATS
    paced = not owed and ledger.interactive and now < ledger.paced_until
    return Wait.PREFILL if paced or ledger.prefill_chunks >= 1 else None


def is_unseen(reservation: Reservation) -> bool:
    """Whether the end of its prefill must be taken from the clock."""
    pooling = reservation.ledger.shape.rules is Rules.POOLING
    return not (reservation.job.streamed or reservation.is_slice or pooling)


def lacks_headroom(draft: Reservation, typical: Job, now: float) -> Wait | None:
    """What a typical interactive arrival would find short, if this background request joined."""
    ledger = draft.ledger
    if draft.is_slice or not ledger.background:
        return None
    can_yield = ledger.can_abort and any(each.job.redo is not Redo.NEVER for each in ledger.running)
    if can_yield and not ledger.expects_chats(now):
        return None
    return ledger.shortage(draft, ledger.draft(typical, 0))
