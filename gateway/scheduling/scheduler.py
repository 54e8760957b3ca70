"""The queue of one model's engines. Drivers report events, then call `decide`."""

import math
from collections import OrderedDict
from collections.abc import Iterator

from gateway.config.fields import Lane
from gateway.config.schema import Lanes
from gateway.scheduling import pacing, placement, policy, yielding
from gateway.scheduling.fair_queue import FairQueue
from gateway.scheduling.job import (
    Decision,
    Expire,
    Job,
    Reservation,
    Start,
    Wait,
    Yield,
    held_tokens,
)
from gateway.scheduling.ledger import Ledger
from gateway.scheduling.min_share import Debt

# Only the head of a queue is looked at, so a decision costs the same however many wait.
LOOK_AT_TENANTS = 3
LOOK_AT_JOBS = 4
# A request short of room may be passed this often. Then the line holds until it fits.
MAX_OVERTAKEN = {Lane.INTERACTIVE: 4, Lane.BACKGROUND: 16}

# Engines kept for a job that is ahead in line, and what that job waits for.
Held = dict[Ledger, Wait]


class Scheduler:
    def __init__(self, lanes: Lanes) -> None:
        self.lanes = lanes
        self.ledgers: list[Ledger] = []  # the engines taking new work
        self.wake_at = math.inf  # when `decide` is next due, if no event comes first
        self._queues = {lane: FairQueue() for lane in Lane}
        # Each waiting job, oldest first, and since when.
        self._waiting: dict[Lane, OrderedDict[Job, float]] = {lane: OrderedDict() for lane in Lane}
        self._last_wait = dict.fromkeys(Lane, Wait.ENGINE)
        self._parked: dict[Job, None] = {}  # too large for the engines that are up
        self._debt = Debt()
        self._typical_chat = Job("", Lane.INTERACTIVE, prompt_tokens=256, max_tokens=256)
        self._outgrown: set[Ledger] = set()

    def queued(self, lane: Lane) -> int:
        return len(self._waiting[lane])

    def oldest_wait_s(self, lane: Lane, now: float) -> float:
        return now - next(iter(self._waiting[lane].values()), now)

    # Events

    def set_engines(self, ledgers: list[Ledger]) -> None:
        if ledgers == self.ledgers:
            return
        if not self.ledgers:
            self._last_wait = dict.fromkeys(Lane, Wait.ENGINE)
        self.ledgers = ledgers
        for job in self._parked:
            self._queues[job.lane].push(job)
        self._parked.clear()

    def submit(self, job: Job, now: float) -> None:
        self._queues[job.lane].push(job)
        self._waiting[job.lane][job] = now
        if job.lane is Lane.INTERACTIVE and not job.started and job.sequences == 1:
            typical = self._typical_chat
            typical.prompt_tokens = (3 * typical.prompt_tokens + job.prompt_tokens) // 4
            typical.max_tokens = job.max_tokens

    def withdraw(self, job: Job) -> None:
        """The job has ended, whether or not it is waiting."""
        self._dequeue(job)
        self._cool(job)

    def prefilled(self, reservation: Reservation, now: float, observed: bool = True) -> None:
        """Its first token has come, so the prefill slot is free."""
        ledger, job = reservation.ledger, reservation.job
        if reservation.decoding_from is not None or reservation not in ledger.running:
            return
        ledger.end_prefill(reservation, now, observed)
        pacing.note_prefill(reservation, self.lanes.interactive.max_slowdown, now)
        if reservation.is_slice:
            job.warm_tokens = reservation.prompt_tokens
        else:
            ledger.prefixes.touch(job.digests, job.digest_tokens)

    def progressed(self, reservation: Reservation, generated: int, now: float) -> bool:
        """Its answer has reached this length. Returns whether `decide` is due."""
        reservation.ledger.stopwatch.progressed(reservation, generated, now)
        if generated < reservation.expected_tokens or generated >= reservation.max_tokens:
            return False
        reservation.ledger.forecast(reservation)
        self._outgrown.add(reservation.ledger)
        return True

    def release(self, reservation: Reservation, finished: bool = False) -> None:
        """The call is over. `finished` says that the engine ended it, with a whole answer."""
        ledger, job = reservation.ledger, reservation.job
        if reservation not in ledger.running:
            return
        ledger.release(reservation)
        if reservation.is_slice or reservation.decoding_from is None:
            return
        generated, pace = reservation.generated, ledger.timing.pace
        own_s = pace.step_token_s * held_tokens([reservation])
        self._charge(reservation, generated * (pace.step_s * ledger.share_of(reservation) + own_s))
        ledger.prefixes.touch(job.digests, job.digest_tokens)
        ledger.prefixes.write(generated * reservation.seats + job.digest_tokens / 2)
        if finished:
            cut_off = generated >= reservation.max_tokens
            ledger.lengths[job.lane].observe(job.earlier_tokens + generated, cut_off)

    # Decisions

    def decide(self, now: float) -> list[Decision]:
        self.wake_at = math.inf
        decisions: list[Decision] = []
        for ledger in self.ledgers:
            if ledger.timed:
                decisions += self._watch_prefills(ledger, now)
        while self._outgrown:
            decisions += self._stop(yielding.growth_victims(self._outgrown.pop(), now))
        while self.ledgers and (made := self._serve_lanes(now)):
            decisions += made
        for lane in Lane:
            decisions += self._expire(lane, now)
        return decisions

    def _serve_lanes(self, now: float) -> list[Decision]:
        """Background work that is owed its share, then interactive work, then the rest."""
        held: Held = {}
        owed = self._debt.is_due(self.ledgers, self.lanes.background.min_share)
        if owed and (made := self._serve(Lane.BACKGROUND, held, now, owed)):
            return made
        return self._serve(Lane.INTERACTIVE, held, now) or self._serve(Lane.BACKGROUND, held, now)

    def _serve(self, lane: Lane, held: Held, now: float, owed: bool = False) -> list[Decision]:
        """Start the first job of the lane that can start, or make room for it."""
        if not self._queues[lane]:
            return []
        self._hold_closed(lane, held, now, owed)
        short: list[Reservation] = []  # of room, and so passed over
        max_slowdown = self.lanes.interactive.max_slowdown
        for draft in self._drafts(lane, held, now):
            draft.protected = owed
            its_turn = lane is Lane.INTERACTIVE and draft.ledger not in held
            if its_turn and (victims := yielding.victims_for(draft, max_slowdown, now)):
                return self._stop(victims)
            wait = held.get(draft.ledger) or self._obstacle(draft, held, short, now)
            if wait is None:
                return [self._start(draft, short, now)]
            self._note_wait(draft.job, wait)
        if lane is Lane.INTERACTIVE:
            held |= {draft.ledger: Wait.FAIR_SHARE for draft in short}
        return []

    def _hold_closed(self, lane: Lane, held: Held, now: float, owed: bool) -> None:
        """Most often most engines can take nothing, and finding that out needs no job."""
        for ledger in self.ledgers:
            if ledger not in held and (wait := policy.closed(ledger, lane, now, owed)):
                held[ledger] = wait
                if wait is Wait.PREFILL and ledger.interactive and ledger.paced_until > now:
                    self.wake_at = min(self.wake_at, ledger.paced_until)

    def _drafts(self, lane: Lane, held: Held, now: float) -> Iterator[Reservation]:
        """The next calls of the jobs at the head of the lane, and of those partly prefilled."""
        queue = self._queues[lane]
        if len(held) == len(self.ledgers):
            self._note_wait(queue.head(1, 1)[0], held[self.ledgers[0]])
            return
        jobs = queue.head(LOOK_AT_TENANTS, LOOK_AT_JOBS)
        jobs += [job for each in self.ledgers for job in each.warming if job in queue]
        for job in dict.fromkeys(jobs):
            if len(held) == len(self.ledgers):
                return
            if job.warm_on and held.get(job.warm_on) is Wait.PREFILL:
                self._note_wait(job, Wait.PREFILL)  # its engine will be free in a moment
            elif draft := placement.place(job, self.ledgers, held, now):
                yield draft
            else:
                self._park(job, now)

    def _park(self, job: Job, now: float) -> None:
        self._queues[job.lane].remove(job)
        self._parked[job] = None
        self.wake_at = now  # others have moved up to the head

    def _obstacle(
        self, draft: Reservation, held: Held, short: list[Reservation], now: float
    ) -> Wait | None:
        """What keeps this call from starting. If nobody may pass it, its engine is held."""
        job, ledger = draft.job, draft.ledger
        if not draft.protected and pacing.is_paced(draft, now):
            self.wake_at = min(self.wake_at, ledger.paced_until)
            return Wait.PREFILL
        if not policy.may_start_slicing(draft):
            return Wait.PREFILL
        shortage = ledger.shortage(draft)
        if not policy.slot_is_free(draft):
            held[ledger] = shortage or Wait.PREFILL
            return held[ledger]
        if job.lane is Lane.BACKGROUND and not draft.protected:
            shortage = shortage or self._kept_for_chats(draft, now)
        if shortage:
            short.append(draft)
            full = ledger.seats >= ledger.shape.seats
            if full or draft.protected or job.overtaken >= MAX_OVERTAKEN[job.lane]:
                held[ledger] = shortage
        return shortage

    def _kept_for_chats(self, draft: Reservation, now: float) -> Wait | None:
        typical, max_slowdown = self._typical_chat, self.lanes.interactive.max_slowdown
        if pacing.crowds_chats(draft, typical, max_slowdown, now):
            return Wait.FAIR_SHARE
        return policy.lacks_headroom(draft, typical, now)

    def _note_wait(self, job: Job, wait: Wait) -> None:
        # Nearly everything waits for the prefill slot at some point, so other causes say more.
        if job.waited_for is None or wait is not Wait.PREFILL:
            job.waited_for = wait
        self._last_wait[job.lane] = wait

    def _start(self, draft: Reservation, passed: list[Reservation], now: float) -> Start:
        job, ledger = draft.job, draft.ledger
        if job.waited_for is None and now > self._waiting[job.lane][job]:
            job.waited_for = self._last_wait[job.lane]
        for each in passed:
            each.job.overtaken += each.ledger is ledger and not draft.is_slice
        self._charge(draft, draft.chunks * ledger.timing.chunk_s)
        self._dequeue(job)
        job.started = True
        ledger.reserve(draft, now)
        if not draft.is_slice:
            self._cool(job)
        elif job.warm_on is not ledger:
            self._cool(job)
            job.warm_on = ledger
            ledger.warming.append(job)
        if job.lane is Lane.INTERACTIVE:
            yielding.mark_stepped_aside(ledger)
        self._watch_due(draft, now)
        return Start(draft)

    def _stop(self, victims: list[Reservation]) -> list[Decision]:
        for victim in victims:
            victim.job.aborts += 1
            victim.job.warm_tokens = 0
            self.release(victim)
        return [Yield(victim) for victim in victims]

    def _watch_prefills(self, ledger: Ledger, now: float) -> list[Decision]:
        """Act on time alone: unstreamed calls show no first token, and a prefill may overrun."""
        for each in list(ledger.timed):
            if policy.is_unseen(each) and each.prefill_due <= now:
                self.prefilled(each, each.prefill_due, observed=False)
            else:
                self._watch_due(each, now)
        if any(each.job.lane is Lane.INTERACTIVE for each in ledger.prefilling):
            return self._stop(yielding.prefill_victims(ledger, now))
        return []

    def _watch_due(self, reservation: Reservation, now: float) -> None:
        if policy.is_unseen(reservation):
            self.wake_at = min(self.wake_at, reservation.prefill_due)
        elif reservation.ledger.interactive and reservation.job.lane is Lane.BACKGROUND:
            overdue_at = yielding.overdue_at(reservation)
            if overdue_at > now:
                self.wake_at = min(self.wake_at, overdue_at)

    def _expire(self, lane: Lane, now: float) -> list[Decision]:
        waiting, max_wait_s = self._waiting[lane], self.lanes.of(lane).max_wait_s
        expired: list[Decision] = []
        while waiting:
            job, since = next(iter(waiting.items()))
            if since + max_wait_s > now:
                self.wake_at = min(self.wake_at, since + max_wait_s)
                break
            stranded = job in self._parked or not self.ledgers
            if job.started and not stranded:  # work that has begun is not lost to a busy engine
                del waiting[job]
                waiting[job] = now
                continue
            job.waited_for = Wait.ENGINE if stranded else job.waited_for or self._last_wait[lane]
            self.withdraw(job)
            expired.append(Expire(job))
        return expired

    def _charge(self, reservation: Reservation, service_s: float) -> None:
        """Count engine time against the tenant, and against the lanes' agreed split."""
        job, min_share = reservation.job, self.lanes.background.min_share
        self._queues[job.lane].charge(job, service_s)
        self._debt.charge(reservation, service_s, min_share, bool(self._waiting[Lane.BACKGROUND]))

    def _dequeue(self, job: Job) -> None:
        if self._waiting[job.lane].pop(job, None) is None:
            return
        if job in self._parked:
            del self._parked[job]
        else:
            self._queues[job.lane].remove(job)

    def _cool(self, job: Job) -> None:
        if job.warm_on:
            job.warm_on.warming.remove(job)
            job.warm_on, job.warm_tokens = None, 0
