"""Which background work steps aside for interactive work."""

import math

from gateway.config.fields import Lane
from gateway.scheduling import pacing, policy
from gateway.scheduling.job import Redo, Reservation, held_tokens
from gateway.scheduling.ledger import Ledger
from gateway.scheduling.shape import Rules

# After this many aborts a request runs to its end.
MAX_ABORTS = 8
# Stopping a request and starting another takes about this long, so waiting is as quick.
NEARLY_DONE_STEPS = 2
OVERDUE_CHUNKS = 2


def victims_for(draft: Reservation, max_slowdown: float, now: float) -> list[Reservation]:
    """What must stop for this interactive call to start, and for its text to flow."""
    ledger = draft.ledger
    if not ledger.background:
        return []
    if victims := prefill_victims(ledger, now):
        return victims
    ready = policy.slot_is_free(draft) and not pacing.is_paced(draft, now)
    if not (ready and policy.may_start_slicing(draft)):
        return []
    if ledger.shortage(draft):
        return _room_victims(ledger, [draft], now)
    return _crowding_victims(draft, max_slowdown, now)


def prefill_victims(ledger: Ledger, now: float) -> list[Reservation]:
    """Background prefills with more than the current chunk still to run."""
    soon = now + 1.5 * ledger.prefill_s(1)
    return [
        each
        for each in ledger.timed
        if _may_stop(each)
        and ((each.chunks > 1 and each.prefill_due > soon) or now >= overdue_at(each))
    ]


def overdue_at(reservation: Reservation) -> float:
    """By this time a prefill counted on a cached prefix that the engine must have evicted."""
    ledger = reservation.ledger
    uncached_chunks = ledger.shape.chunks(reservation.prompt_tokens, 0)
    if uncached_chunks < reservation.chunks + OVERDUE_CHUNKS + 1:
        return math.inf
    return reservation.prefill_due + ledger.prefill_s(OVERDUE_CHUNKS)


def growth_victims(ledger: Ledger, now: float) -> list[Reservation]:
    """Answers have outgrown their forecast: stop some before the engine sets a person's aside."""
    if ledger.interactive and ledger.shape.rules in (Rules.PAUSING, Rules.STOCK):
        return _room_victims(ledger, [], now)
    return []


def mark_stepped_aside(ledger: Ledger) -> None:
    """An interactive call has taken the slot between two slices of these prompts."""
    for job in ledger.warming:
        unfinished = ledger.shape.chunks(job.prompt_tokens, job.warm_tokens) > 1
        job.stepped_aside |= unfinished and job.lane is Lane.BACKGROUND


def _room_victims(ledger: Ledger, joining: list[Reservation], now: float) -> list[Reservation]:
    """The cheapest work whose leaving makes room. Empty if waiting will do, or nothing will."""
    ending = [each for each in ledger.running if _nearly_done(each)]
    stoppable = [each for each in ledger.running if _may_stop(each) and each not in ending]
    stoppable.sort(key=lambda each: _redo_s(each, now))

    def fits_without(victims: list[Reservation]) -> bool:
        return ledger.shortage(*joining, leaving={*ending, *victims}) is None

    if not stoppable or fits_without([]) or not fits_without(stoppable):
        return []
    for each in stoppable:
        if fits_without([each]):
            return [each]
    for each in reversed(stoppable[:]):  # spare the dearest that can be spared
        if fits_without(rest := [other for other in stoppable if other is not each]):
            stoppable = rest
    return stoppable


def _crowding_victims(draft: Reservation, max_slowdown: float, now: float) -> list[Reservation]:
    """The longest background answers, while they make this one's steps too long."""
    ledger = draft.ledger
    leaks = ledger.total_blocks < ledger.shape.blocks  # then comfort is not worth more aborts
    if draft.is_slice or leaks or not pacing.can_be_crowded(ledger, max_slowdown):
        return []
    chat_tokens = held_tokens([*ledger.interactive, draft])
    background_tokens = held_tokens(ledger.background)
    victims = []
    for each in sorted(ledger.background, key=lambda each: each.length, reverse=True):
        if pacing.step_slowdown(ledger, chat_tokens, background_tokens) <= max_slowdown:
            break
        tokens = held_tokens([each])
        saved_s = tokens * ledger.timing.pace.step_token_s * draft.expected_tokens
        if _may_stop(each) and not _nearly_done(each) and saved_s > _redo_s(each, now):
            victims.append(each)
            background_tokens -= tokens
    return victims


def _nearly_done(reservation: Reservation) -> bool:
    decoding = reservation.decoding_from is not None
    left = reservation.max_tokens - reservation.generated
    return reservation.is_slice or (decoding and left <= NEARLY_DONE_STEPS)


def _may_stop(reservation: Reservation) -> bool:
    job, ledger = reservation.job, reservation.ledger
    if job.lane is not Lane.BACKGROUND or reservation.protected or not ledger.can_abort:
        return False
    if job.aborts >= MAX_ABORTS or ledger.shape.rules is Rules.POOLING:
        return False
    if job.redo is Redo.CONTINUE:
        # A sequence in the context's last blocks cannot be sent again with its full allowance.
        return reservation.length < ledger.shape.context - 2 * ledger.shape.block_tokens
    return job.redo is Redo.RESTART


def _redo_s(reservation: Reservation, now: float) -> float:
    """Engine time to bring a request back to where it is now."""
    job, ledger = reservation.job, reservation.ledger
    cached_tokens = reservation.prompt_tokens if ledger.shape.prefix_caching else 0
    redo_s = ledger.shape.chunks(reservation.prompt_tokens, cached_tokens) * ledger.timing.chunk_s
    if job.redo is Redo.RESTART and reservation.decoding_from is not None:
        redo_s += (now - reservation.decoding_from) * ledger.share_of(reservation)
    # Among equals, stop the one whose reservation would leak least.
    return redo_s + (reservation.max_tokens - reservation.generated) * 1e-9
