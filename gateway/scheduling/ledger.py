"""One engine's books: seats, blocks, volume and the prefill slot."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from gateway.config.fields import Lane
from gateway.scheduling import capacity
from gateway.scheduling.forecast import OutputLengths
from gateway.scheduling.job import Job, Reservation, Wait
from gateway.scheduling.prefixes import PrefixIndex
from gateway.scheduling.shape import Rules, Shape
from gateway.scheduling.stopwatch import Stopwatch
from gateway.scheduling.timing import Timing

# Another interactive request is expected until this many steps after the last one.
HEADROOM_STEPS = 400


@dataclass(frozen=True, slots=True)
class ForeignLoad:
    """Work on the engine that the gateway did not send."""

    seats: int = 0
    blocks: int = 0
    waiting: int = 0


class Ledger:
    def __init__(self, name: str, shape: Shape, can_abort: bool = True) -> None:
        self.name = name
        self.shape = shape
        self.can_abort = can_abort
        self.total_blocks = shape.blocks  # lowered if the engine leaks
        self.foreign = ForeignLoad()
        self.timing = Timing()
        self.stopwatch = Stopwatch(self.timing, shape.spyre)
        # A host cache holds copies of what the device has.
        self.prefixes = PrefixIndex(max(shape.blocks, shape.host_blocks) * shape.block_tokens)
        self.lengths = {lane: OutputLengths() for lane in Lane}

        self.running: dict[Reservation, None] = {}  # a set that keeps its order
        self.prefilling: list[Reservation] = []  # oldest first, as the engine serves them
        self.prefill_chunks = 0.0
        # Those that time alone can end or condemn: unstreamed ones, and background ones.
        self.timed: list[Reservation] = []
        self.interactive: dict[Reservation, None] = {}
        self.background: dict[Reservation, None] = {}
        self.warming: list[Job] = []  # partly prefilled by slices
        self.seats = 0
        self.fullness = 0.0  # roughly, and cheaply: volume is taken to be the blocks reserved
        self._peak_seats = 0
        self._most_blocks = 0

        self.paced_until = 0.0
        self._interactive_at = -math.inf

    @property
    def reserved_blocks(self) -> int:
        return capacity.blocks_needed(self.shape, list(self.running))

    def expects_chats(self, now: float) -> bool:
        return now - self._interactive_at < HEADROOM_STEPS * self.timing.step_s

    def take_peak_seats(self) -> int:
        """The most seats in use since this was last asked."""
        peak, self._peak_seats = self._peak_seats, self.seats
        return peak

    def can_hold(self, job: Job) -> bool:
        """Whether the job fits when the engine is empty. An estimate gets the benefit of doubt."""
        shape = self.shape
        if job.needs_schema and not shape.follows_schema:
            return False
        return misfit(shape, job, self.total_blocks) is None

    def cached_tokens(self, job: Job) -> int:
        if not self.shape.prefix_caching:
            return 0
        indexed = int(self.prefixes.cached_pieces(job.digests) * job.digest_tokens)
        return max(indexed, job.warm_tokens) if job.warm_on is self else indexed

    def draft(self, job: Job, cached_tokens: int) -> Reservation:
        """What the whole request would reserve here."""
        shape = self.shape
        if shape.rules is Rules.POOLING:
            batches = job.sequences / shape.seats
            return Reservation(
                job, self, job.prompt_tokens, 0, 0, seats=0, blocks=0, chunks=batches
            )
        prompt_tokens = min(job.prompt_tokens, shape.context - 1)
        max_tokens = max(1, shape.allowance(prompt_tokens, job.max_tokens))
        blocks = shape.blocks_for(prompt_tokens + max_tokens) * job.sequences
        chunks = shape.chunks(prompt_tokens, cached_tokens) * job.sequences
        draft = Reservation(job, self, prompt_tokens, max_tokens, 0, job.sequences, blocks, chunks)
        self.forecast(draft)
        return draft

    def draft_slice(self, job: Job, cached_tokens: int) -> Reservation:
        """What the next chunk of the prompt would reserve, sent alone with `max_tokens: 1`."""
        tokens = self.shape.next_slice(job.prompt_tokens, cached_tokens)
        blocks = self.shape.blocks_for(tokens + 1)
        return Reservation(job, self, tokens, 1, 1, seats=1, blocks=blocks, chunks=1, is_slice=True)

    def forecast(self, reservation: Reservation) -> None:
        lengths, earlier = self.lengths[reservation.job.lane], reservation.job.earlier_tokens
        so_far, most = earlier + reservation.generated, earlier + reservation.horizon
        reservation.expected_tokens = lengths.expect(so_far, most, len(self.running)) - earlier
        reservation.outlook = None

    def shortage(self, *joining: Reservation, leaving: Collection[Reservation] = ()) -> Wait | None:
        """The limit that would be passed if these requests joined and those left."""
        shape = self.shape
        seats, most_blocks = self.seats + self.foreign.seats, self._most_blocks
        for each in joining:
            seats, most_blocks = seats + each.seats, most_blocks + each.blocks
        for each in leaving:
            seats, most_blocks = seats - each.seats, most_blocks - each.blocks
        if seats > shape.seats:
            return Wait.SEATS
        free_blocks = self.total_blocks - self.foreign.blocks
        if most_blocks <= free_blocks and not shape.spyre:
            return None
        staying = (
            [each for each in self.running if each not in leaving] if leaving else self.running
        )
        batch = [*staying, *joining]
        if len(batch) == 1 and not self.foreign.seats:
            return None  # `can_hold` passed it, and nothing else can make room
        if most_blocks > free_blocks and capacity.blocks_needed(shape, batch) > free_blocks:
            return Wait.BLOCKS
        return None if capacity.within_volume(shape, batch) else Wait.VOLUME

    def share_of(self, reservation: Reservation) -> float:
        """The part of the engine that a decoding request takes, by its tightest limit."""
        shape = self.shape
        room = shape.volume or shape.blocks * shape.block_tokens or 1
        return reservation.seats * max(1 / shape.seats, reservation.length / room)

    def prefill_s(self, chunks: float) -> float:
        """While anything decodes, Spyre runs a decode step after every chunk."""
        decoding = self.shape.spyre and len(self.running) > len(self.prefilling)
        return chunks * (self.timing.chunk_s + (self.timing.step_s if decoding else 0))

    def prefill_free_at(self, now: float) -> float:
        return max(now, self.prefilling[-1].prefill_due) if self.prefilling else now

    def reserve(self, reservation: Reservation, now: float) -> None:
        reservation.prefill_from = now
        reservation.prefill_due = self.prefill_free_at(now) + self.prefill_s(reservation.chunks)
        self.running[reservation] = None
        self.prefilling.append(reservation)
        self.prefill_chunks += reservation.chunks
        if reservation.job.lane is Lane.BACKGROUND or not reservation.job.streamed:
            self.timed.append(reservation)
        if reservation.job.lane is Lane.INTERACTIVE:
            self.interactive[reservation] = None
            self._interactive_at = now
        else:
            self.background[reservation] = None
        self._count(reservation.seats, reservation.blocks)
        self._peak_seats = max(self._peak_seats, self.seats)

    def resize(self, reservation: Reservation, prompt_tokens: int) -> None:
        """Replace an estimate with the engine's count."""
        job = reservation.job
        reservation.prompt_tokens = prompt_tokens
        reservation.max_tokens = self.shape.allowance(prompt_tokens, job.max_tokens)
        blocks = self.shape.blocks_for(prompt_tokens + reservation.max_tokens) * reservation.seats
        if reservation in self.running:
            self._count(0, blocks - reservation.blocks)
        reservation.blocks = blocks
        self.forecast(reservation)

    def end_prefill(self, reservation: Reservation, now: float, observed: bool) -> None:
        """Free the prefill slot. `observed` is false if only the expected time has passed."""
        self._leave_slot(reservation)
        self.stopwatch.prefilled(reservation, now, observed)
        reservation.decoding_from = now

    def release(self, reservation: Reservation) -> None:
        del self.running[reservation]
        self.interactive.pop(reservation, None)
        self.background.pop(reservation, None)
        if reservation.decoding_from is None:
            self._leave_slot(reservation)
        self._count(-reservation.seats, -reservation.blocks)
        # An idle engine is the one moment when the right totals are known.
        assert self.running or not (self.seats or self._most_blocks or self.prefilling)

    def _count(self, seats: int, blocks: int) -> None:
        shape = self.shape
        self.seats += seats
        self._most_blocks += blocks
        room = min(self.total_blocks, shape.blocks_for(shape.volume) or self.total_blocks)
        self.fullness = max(self.seats / shape.seats, self._most_blocks / (room or 1))

    def _leave_slot(self, reservation: Reservation) -> None:
        self.prefilling.remove(reservation)
        self.prefill_chunks = self.prefill_chunks - reservation.chunks if self.prefilling else 0
        if reservation in self.timed:
            self.timed.remove(reservation)


def misfit(shape: Shape, job: Job, total_blocks: int) -> str | None:
    """Why an empty engine could not run the job, in words for its client; None if it could."""
    if shape.rules is Rules.POOLING:
        return None
    if job.sequences > shape.seats:
        return (
            f"it asks for {job.sequences} answers at once, and the engine has {shape.seats} seats"
        )
    prompt_tokens = job.prompt_tokens if job.exact else 1
    max_tokens = shape.allowance(prompt_tokens, job.max_tokens)
    if prompt_tokens + (job.max_tokens or 1) > shape.context or max_tokens < 1:
        prompt = f"{prompt_tokens} prompt tokens" if job.exact else "its prompt"
        return (
            f"this model's maximum context length is {shape.context} tokens, "
            f"too few for {prompt} and {job.max_tokens or 1} of output"
        )
    if not shape.spyre and job.max_tokens is None:
        max_tokens = 1  # a stock engine reserves nothing for an answer of open length
    blocks = shape.blocks_for(prompt_tokens + max_tokens) * job.sequences
    if blocks > total_blocks:
        return f"it needs {blocks} KV blocks, and the engine has {total_blocks}"
    return None
