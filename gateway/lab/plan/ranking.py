"""Replays the traffic on each split of the cards, and ranks them against a TTFT goal."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import permutations

from gateway.config.fields import Lane
from gateway.lab.plan.split import Policy, Unit, name_of
from gateway.lab.progress import Notify, silent
from gateway.lab.workload import Arrival, Result, percentile

MAX_FAILED_SHARE = 0.01
CHECKPOINTS = 50
# With more requests than this, a split is replayed only until it has missed the goal.
ALWAYS_FINISH_REQUESTS = 5000


@dataclass(frozen=True)
class Goal:
    """p95 TTFT in one lane. A request that fails counts as late."""

    ttft_s: float
    lane: Lane

    def is_missed_by(self, result: Result) -> bool:
        if result.arrival.lane is not self.lane:
            return False
        waited_s = result.total_s if result.ttft_s is None else result.ttft_s
        return _failed(result) or waited_s > self.ttft_s


@dataclass(frozen=True)
class LaneFigures:
    requests: int
    ttft_p50_s: float
    ttft_p95_s: float
    total_p50_s: float
    total_p95_s: float
    queue_p95_s: float


@dataclass(frozen=True)
class Prediction:
    split: str
    cards: int
    configured: bool
    timings: str
    meets_goal: bool
    within_goal: float  # the share of the goal's lane
    failed: dict[str, int]
    replayed: int  # fewer than the traffic has, if it was stopped early
    cached_share: float
    lanes: dict[Lane, LaneFigures]


@dataclass(frozen=True)
class Trial:
    """The traffic, and what it is judged by."""

    arrivals: Sequence[Arrival]
    goal: Goal
    policy: Policy
    notify: Notify = silent

    def predict(self, units: Sequence[Unit], configured: bool = False) -> Prediction:
        results = self._replay(units, may_stop=not configured)
        judged = [each for each in results if each.arrival.lane is self.goal.lane]
        completed = [each for each in results if each.outcome == "completed"]
        prompt_tokens = sum(each.arrival.prompt_tokens for each in completed)
        sources = {unit.speed.source for unit in units}
        return Prediction(
            split=name_of(units),
            cards=sum(unit.cards for unit in units),
            configured=configured,
            timings=sources.pop() if len(sources) == 1 else "partly assumed",
            meets_goal=not self._has_missed(results),
            within_goal=1 - sum(map(self.goal.is_missed_by, judged)) / len(judged) if judged else 0,
            failed=dict(Counter(each.outcome for each in results if _failed(each))),
            replayed=len(results),
            cached_share=sum(each.cached_tokens for each in completed) / (prompt_tokens or 1),
            lanes={
                lane: _figures(own)
                for lane in Lane
                if (own := [each for each in results if each.arrival.lane is lane])
            },
        )

    def rank(
        self, configured: Sequence[Unit], kinds: Sequence[Unit], cards: int
    ) -> list[Prediction]:
        """Best first: the fewest cards that meet the goal, and then those that come nearest."""
        found = {frozenset(Counter(configured).items()): self.predict(configured, configured=True)}
        for family in _families(kinds, cards):
            for units in self._worth_trying(family, kinds):
                key = frozenset(Counter(units).items())
                found[key] = found.get(key) or self.predict(units)
                if found[key].meets_goal:
                    break  # more cards cannot rank higher
        return sorted(found.values(), key=self._order)

    def _worth_trying(self, family: list[list[Unit]], kinds: Sequence[Unit]) -> list[list[Unit]]:
        """Leave out a family whose context is too short, unless none has a longer one."""
        context = max(unit.shape.context for unit in family[0])
        too_long = sum(a.prompt_tokens + (a.max_tokens or 1) > context for a in self.arrivals)
        is_longest = context >= max(unit.shape.context for unit in kinds)
        return family if is_longest or too_long <= MAX_FAILED_SHARE * len(self.arrivals) else []

    def _replay(self, units: Sequence[Unit], may_stop: bool) -> list[Result]:
        replay, arrivals = self.policy.replay(units), self.arrivals
        may_stop &= len(arrivals) > ALWAYS_FINISH_REQUESTS

        def check() -> None:
            self.notify(f"Replaying {name_of(units)}", len(replay.results), len(arrivals))
            if may_stop and self._has_missed(replay.results):
                replay.stop()

        for arrival in arrivals[:: math.ceil(len(arrivals) / CHECKPOINTS)]:
            replay.at(arrival.at_s, check)
        return replay.run(arrivals)

    def _has_missed(self, results: Sequence[Result]) -> bool:
        """Whether these results rule the goal out, however the rest of the traffic fares."""
        judged = sum(arrival.lane is self.goal.lane for arrival in self.arrivals)
        late, failed = sum(map(self.goal.is_missed_by, results)), sum(map(_failed, results))
        return late > 0.05 * judged or failed > MAX_FAILED_SHARE * len(self.arrivals)

    def _order(self, each: Prediction) -> tuple[float, ...]:
        if each.meets_goal:
            return 0, each.cards, each.lanes[self.goal.lane].ttft_p95_s
        failed_share = sum(each.failed.values()) / each.replayed
        return 1, -each.replayed, failed_share - each.within_goal, each.cards


def _families(kinds: Sequence[Unit], cards: int) -> Iterator[list[list[Unit]]]:
    """Growing splits: copies of one shape, or one long engine beside copies of a shorter one."""
    starts: list[tuple[list[Unit], Unit]] = [([], kind) for kind in kinds]
    starts += [([a], b) for a, b in permutations(kinds, 2) if a.shape.context > b.shape.context]
    for fixed, added in starts:
        most = (cards - sum(unit.cards for unit in fixed)) // added.cards
        if most > 0:
            yield [fixed + [added] * copies for copies in range(1, most + 1)]


def _failed(result: Result) -> bool:
    return result.outcome not in ("completed", "client_gone")


def _figures(results: Sequence[Result]) -> LaneFigures:
    completed = [each for each in results if each.outcome == "completed"]
    return LaneFigures(
        requests=len(results),
        ttft_p50_s=percentile((each.ttft_s for each in completed), 50),
        ttft_p95_s=percentile((each.ttft_s for each in completed), 95),
        total_p50_s=percentile((each.total_s for each in completed), 50),
        total_p95_s=percentile((each.total_s for each in completed), 95),
        queue_p95_s=percentile((each.queue_s for each in completed), 95),
    )
