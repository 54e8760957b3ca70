"""Keeps people's text within `max_slowdown` of an idle engine's pace.

Bulk work slows it in two ways, which share that budget: each prefill chunk stalls every answer,
and each sequence in the batch makes a step longer.
"""

import math

from gateway.config.fields import Lane
from gateway.scheduling.job import Job, Reservation, held_tokens
from gateway.scheduling.ledger import Ledger

# Prefill keeps this part of the budget even when the batch has used it all.
LEAST_PREFILL_PART = 0.1


def note_prefill(reservation: Reservation, max_slowdown: float, now: float) -> None:
    """A prefill has ended. Set how long the answers that it stalled get to catch up."""
    ledger = reservation.ledger
    stall_s = reservation.chunks * ledger.timing.chunk_s
    if reservation.paced:
        chats = held_tokens(ledger.interactive)
        batch = step_slowdown(ledger, chats, held_tokens(ledger.background)) if chats else 1
        spare = max(max_slowdown / batch - 1, LEAST_PREFILL_PART * (max_slowdown - 1))
        ledger.paced_until = now + stall_s / spare
    elif ledger.paced_until > now - stall_s:
        ledger.paced_until += stall_s  # no answer caught up during this prefill


def is_paced(draft: Reservation, now: float) -> bool:
    """Whether this prefill must wait for the answers being read to catch up."""
    ledger, job = draft.ledger, draft.job
    if not draft.paced or now >= ledger.paced_until:
        return False
    # A tenant's long interactive prompt is not slowed for the sake of its own chats.
    return any(
        job.lane is Lane.BACKGROUND or each.job.tenant != job.tenant for each in ledger.interactive
    )


def crowds_chats(draft: Reservation, typical: Job, max_slowdown: float, now: float) -> bool:
    """Whether this background answer would make steps too long for a chat, here or expected."""
    ledger = draft.ledger
    if draft.is_slice or not can_be_crowded(ledger, max_slowdown):
        return False
    # With no chat here, one background answer runs however long it is. It can yield.
    if not (ledger.interactive or (ledger.background and ledger.expects_chats(now))):
        return False
    answers = [each for each in (*ledger.background, draft) if not each.is_slice]
    final_tokens = sum([(e.prompt_tokens + e.expected_tokens) * e.seats for e in answers])
    chat_tokens = held_tokens(ledger.interactive) or typical.prompt_tokens
    return step_slowdown(ledger, chat_tokens, final_tokens) > max_slowdown


def can_be_crowded(ledger: Ledger, max_slowdown: float) -> bool:
    return step_slowdown(ledger, 0, math.inf) > max_slowdown


def step_slowdown(ledger: Ledger, chat_tokens: float, background_tokens: float) -> float:
    felt_step_s = ledger.timing.felt_step_s
    return felt_step_s(chat_tokens + background_tokens) / felt_step_s(chat_tokens)
