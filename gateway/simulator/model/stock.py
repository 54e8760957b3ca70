"""Stock vLLM's scheduler: prompts and decodes share a step's token budget; nothing is reserved."""

from gateway.simulator.model.request import Request
from gateway.simulator.model.scheduler import Scheduler, Step

Grants = dict[Request, int]


class StockScheduler(Scheduler):
    def schedule(self) -> Step | None:
        preemptions = self.totals.preemptions
        grants = self._continue_running()
        # vLLM admits nothing in a step that preempts. If that leaves it empty, this is the next.
        if self.totals.preemptions == preemptions or not grants:
            self._admit_waiting(grants)
        if not grants:
            return None
        return Step(self._duration_s(grants), list(grants))

    def steady_steps(self, limit: int) -> int:
        if not self._queue_is_shut() or len(self.running) > self.spec.chunk_tokens:
            return 0
        if any(_uncomputed(r) > 1 or not r.truth.output_tokens for r in self.running):
            return 0
        return min(limit, self.pool.free // len(self.running) * self.pool.size)

    def remove(self, request: Request, leak: bool = False) -> None:
        self._end_stall(request)
        super().remove(request)

    def _continue_running(self) -> Grants:
        grants: Grants = {}
        budget = self.spec.chunk_tokens
        while budget and len(grants) < len(self.running):
            request = self.running[len(grants)]
            tokens = min(_uncomputed(request), budget)
            if self.pool.shortfall(request, tokens) > self.pool.free:
                self._preempt(self.running.pop())
                continue
            self._grant(request, tokens, grants)
            budget -= tokens
        return grants

    def _admit_waiting(self, grants: Grants) -> None:
        budget = self.spec.chunk_tokens - sum(grants.values())
        while budget and not self._queue_is_shut():
            request = self.waiting[0]
            prefix = self.pool.find_prefix(request)
            needed = self.pool.blocks_for(len(request.tokens)) - self.pool.count_live(prefix)
            if needed > self.pool.free:
                return
            self.running.append(self.waiting.popleft())
            self._load_prefix(request, prefix)
            self._grant(request, min(_uncomputed(request), budget), grants)
            budget -= grants[request]

    def _load_prefix(self, request: Request, prefix: list[int]) -> None:
        on_host = self.pool.count_on_host(request, len(prefix)) * self.pool.size
        self.pool.share(request, prefix)
        on_device = request.computed
        self.pool.advance(request, on_host)
        if request.truth.preemptions:
            return
        self._record_start(request, on_device + on_host, on_device)
        if self.spec.host_blocks:
            request.truth.host_tokens = on_host
            self.totals.host_queries += len(request.tokens) - on_device
            self.totals.host_hits += on_host

    def _grant(self, request: Request, tokens: int, grants: Grants) -> None:
        self.pool.advance(request, tokens)
        grants[request] = tokens
        if request.preempted_at_s is not None and request.computed > request.lost_tokens:
            self._end_stall(request)

    def _preempt(self, request: Request) -> None:
        request.truth.preemptions += 1
        self.totals.preemptions += 1
        request.lost_tokens = max(request.lost_tokens, request.computed)
        if request.preempted_at_s is None:
            request.preempted_at_s = self.totals.busy_s
        self.pool.release(request)
        self.waiting.appendleft(request)

    def _end_stall(self, request: Request) -> None:
        if request.preempted_at_s is not None:
            request.truth.stalled_s += self.totals.busy_s - request.preempted_at_s
            request.preempted_at_s = None

    def _duration_s(self, grants: Grants) -> float:
        """From `step_s` for decodes alone to `chunk_s` for a budget full of prompt tokens."""
        prefill = sum(tokens for tokens in grants.values() if tokens > 1)
        share = prefill / self.spec.chunk_tokens
        step_s = self.step_s(request for request, tokens in grants.items() if tokens == 1)
        return step_s * (1 - share) + self.spec.chunk_s * share


def _uncomputed(request: Request) -> int:
    return len(request.tokens) - request.computed
