"""The most tokens that a stock engine's batch will hold, though it reserves nothing.

Admitting on that peak is from the Past-Future scheduler (Gong et al., arXiv 2507.10150). Here each
answer's odds of ending give the batch's mean and variance at a few moments ahead.
"""

import math
from collections.abc import Sequence
from itertools import zip_longest

from gateway.scheduling.job import Outlook, Reservation

# Fewer keep the engine fuller, and make it preempt more often.
DEVIATIONS = 1.7
STEPS_AHEAD = [0, *(round(16 * 1.5**n) for n in range(24))]
STALE_TOKENS = 16


def peak_tokens(batch: Sequence[Reservation]) -> int:
    return min(_worst_peak(batch), _likely_peak(batch))


def _worst_peak(batch: Sequence[Reservation]) -> int:
    """If every answer runs to its limit. Memory peaks just before one of them ends."""
    peak = held = alive = 0
    sequences = [(each.horizon - each.generated, _held(each), each.seats) for each in batch]
    for steps_left, tokens, seats in sorted(sequences, reverse=True):
        held += tokens * seats
        alive += seats
        peak = max(peak, held + alive * steps_left)
    return peak


def _likely_peak(batch: Sequence[Reservation]) -> int:
    outlooks = [_outlook(each) for each in batch]
    means = map(sum, zip_longest(*[each.means for each in outlooks], fillvalue=0))
    variances = map(sum, zip_longest(*[each.variances for each in outlooks], fillvalue=0))
    peaks = [m + DEVIATIONS * math.sqrt(v) for m, v in zip(means, variances, strict=True)]
    return int(max(peaks, default=0))


def _outlook(reservation: Reservation) -> Outlook:
    outlook, generated = reservation.outlook, reservation.generated
    if outlook and generated < outlook.generated + STALE_TOKENS:
        return outlook
    job, ledger, seats = reservation.job, reservation.ledger, reservation.seats
    lengths = ledger.lengths[job.lane]
    lengths.weigh(
        e.job.earlier_tokens + e.generated for e in ledger.running if e.job.lane is job.lane
    )
    # An answer whose limit falls between two moments counts in full at the later one.
    steps_left = reservation.horizon - generated
    steps = [each for each in STEPS_AHEAD if each < steps_left] + [steps_left]
    odds = lengths.odds(job.earlier_tokens + generated, steps)
    sizes = [_held(reservation) + each for each in steps]
    outlook = reservation.outlook = Outlook(
        generated,
        means=[seats * p * size for p, size in zip(odds, sizes, strict=True)],
        variances=[seats * p * (1 - p) * size**2 for p, size in zip(odds, sizes, strict=True)],
    )
    return outlook


def _held(reservation: Reservation) -> int:
    """With a block to cover its last, partly filled one."""
    return reservation.length + reservation.ledger.shape.block_tokens
