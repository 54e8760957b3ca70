"""What the scheduler knows of a request, and what it decides about one."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum, StrEnum, auto
from typing import TYPE_CHECKING

from gateway.config.fields import Lane
from gateway.scheduling.shape import Rules
from gateway.scheduling.stalls import Stalls

if TYPE_CHECKING:
    from gateway.scheduling.ledger import Ledger

# An answer that may run to the end of the context seldom does. It is planned this far ahead, and
# planned again if it gets there.
HORIZON_TOKENS = 1024


class Wait(StrEnum):
    """What holds a request in the queue."""

    SEATS = "seats"
    BLOCKS = "blocks"
    VOLUME = "volume"
    PREFILL = "prefill"
    FAIR_SHARE = "fair share"
    ENGINE = "engine"


class Redo(Enum):
    """What becomes of a running request that is stopped."""

    CONTINUE = auto()  # goes on from its token ids
    RESTART = auto()  # starts again, unseen
    NEVER = auto()  # its client has part of an answer that cannot be continued


@dataclass(eq=False, slots=True)
class Job:
    """A request. Its driver keeps the fields above `started` true as the answer grows."""

    tenant: str
    lane: Lane
    prompt_tokens: int
    max_tokens: int | None
    sequences: int = 1
    share: float = 1
    exact: bool = False  # the engine counted the prompt; otherwise it is an estimate
    sliceable: bool = False  # its token ids are known, and the digests are of them
    digests: bytes = b""
    digest_tokens: float = 64
    streamed: bool = True  # whether its tokens are seen as the engine makes them
    needs_schema: bool = False
    redo: Redo = Redo.RESTART
    earlier_tokens: int = 0  # output of earlier attempts, now counted in `prompt_tokens`

    started: bool = False
    number: int = 0  # in order of arrival
    waited_for: Wait | None = None
    overtaken: int = 0
    aborts: int = 0
    stepped_aside: bool = False  # an interactive request ran between two of its slices
    warm_on: "Ledger | None" = None
    warm_tokens: int = 0


@dataclass(frozen=True, slots=True)
class Outlook:
    """The tokens that an answer may hold at some moments ahead, as seen at one length."""

    generated: int
    means: list[float]
    variances: list[float]


@dataclass(eq=False, slots=True)
class Reservation:
    """One call to one engine: the request itself, or a slice of its prompt."""

    job: Job
    ledger: "Ledger"
    prompt_tokens: int
    max_tokens: int
    expected_tokens: int
    seats: int
    blocks: int  # at `max_tokens`
    chunks: float
    cached_tokens: int = 0  # as far as the gateway knows
    is_slice: bool = False
    paced: bool = False
    protected: bool = False  # runs on the background lane's minimum share, so it never yields

    prefill_from: float = 0
    prefill_due: float = 0
    decoding_from: float | None = None
    generated: int = 0
    outlook: Outlook | None = None
    stalls: Stalls | None = None

    @property
    def length(self) -> int:
        return self.prompt_tokens + self.generated

    @property
    def horizon(self) -> int:
        """The longest that its answer is planned to get."""
        if self.job.max_tokens is None or self.ledger.shape.rules is Rules.PAUSING:
            return min(self.max_tokens, self.generated + HORIZON_TOKENS)
        return self.max_tokens


def held_tokens(batch: Iterable[Reservation]) -> int:
    """What these bring to a decode step. A slice never decodes."""
    return sum([each.length * each.seats for each in batch if not each.is_slice])


@dataclass(frozen=True, slots=True)
class Start:
    reservation: Reservation


@dataclass(frozen=True, slots=True)
class Yield:
    """The reservation is already released. The driver closes the call and submits the job again."""

    reservation: Reservation


@dataclass(frozen=True, slots=True)
class Expire:
    job: Job


Decision = Start | Yield | Expire
