"""The part of the engines' time that background work gets however many chats are waiting."""

import math
from collections.abc import Sequence

from gateway.config.fields import Lane
from gateway.scheduling.job import Reservation
from gateway.scheduling.ledger import Ledger

# Background work claims its share once it is owed this much, so a burst of chats is not split.
DEBT_CHUNKS = 4


class Debt:
    """Engine time that is due to the background lane."""

    def __init__(self) -> None:
        self._owed_s = 0.0

    def charge(
        self, reservation: Reservation, service_s: float, min_share: float, background_waits: bool
    ) -> None:
        if reservation.job.lane is Lane.BACKGROUND:
            # Spare capacity pays a debt off, but builds no credit for the interactive lane.
            floor_s = -math.inf if reservation.protected else min(0, self._owed_s)
            self._owed_s = max(floor_s, self._owed_s - service_s)
        elif background_waits:
            self._owed_s += service_s * min_share / (1 - min_share)
        else:
            self._owed_s = 0

    def is_due(self, ledgers: Sequence[Ledger], min_share: float) -> bool:
        if self._owed_s < DEBT_CHUNKS * ledgers[0].timing.chunk_s:
            return False
        share = sum([ledger.share_of(each) for ledger in ledgers for each in ledger.background])
        return share < min_share * len(ledgers)
