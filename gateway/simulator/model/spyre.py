"""Spyre's scheduler: each step is one chunk of one prompt, or one token for the decoding batch."""

from collections.abc import Iterable

from gateway.simulator.model.request import Request, Totals
from gateway.simulator.model.scheduler import Scheduler, Step
from gateway.simulator.model.spec import SPYRE_BLOCK_TOKENS as BLOCK
from gateway.simulator.model.spec import EngineSpec, round_up


def batch_tkv(lengths: Iterable[int]) -> int:
    """The batch's width after sequences of these lengths each gain a token.

    Short sequences are padded on the left in whole blocks, so the width is the most blocks any
    has filled plus the furthest any has got into its last block.
    """
    longest = furthest = 0
    for length in lengths:
        if length > longest:
            longest = length
        if length % BLOCK > furthest:
            furthest = length % BLOCK
    return longest - longest % BLOCK + furthest + 1


class SpyreScheduler(Scheduler):
    def __init__(self, spec: EngineSpec, totals: Totals) -> None:
        super().__init__(spec, totals)
        self._pausing = spec.plugin == "2.6"
        self._volume_limit = spec.volume_limit
        self._after_chunk = False
        self._tkv = 0
        self._pause_spell = 0
        self._rotating = False

    def schedule(self) -> Step | None:
        step = self._schedule_chunk()
        self._after_chunk = step is not None
        step = step or self._schedule_decode()
        if step:
            for request in self.paused:
                request.truth.stalled_s += step.duration_s
        return step

    def steady_steps(self, limit: int) -> int:
        if self.prefilling or self.paused or not self._queue_is_shut():
            return 0
        if not self._pausing:
            return limit
        # The width is below the end of the longest sequence's last block.
        widest = self._volume_limit // len(self.running) // BLOCK * BLOCK
        return min(limit, widest - max(request.computed for request in self.running))

    def decode(self, steps: int) -> None:
        self.reserved -= self.pool.decode(self.running, steps)
        self._after_chunk = False
        self._rotating = bool(self.paused)
        if not self._pausing:
            self._tkv = batch_tkv(request.computed - 1 for request in self.running)

    def remove(self, request: Request, leak: bool = False) -> None:
        unallocated = self._worst_case_blocks(request) - request.blocks if request.blocks else 0
        if leak and self._pausing:
            self.totals.leaked_blocks += unallocated
        else:
            self.reserved -= unallocated
        super().remove(request)

    def _schedule_chunk(self) -> Step | None:
        others = self.running or self.prefilling
        if (self._after_chunk and self.running) or (self.paused and others):
            return None
        if request := self.prefilling:
            if not self._may_run_chunk(request, request.computed):
                return None
            return self._run_chunk(request, self.spec.chunk_tokens)
        return None if self._queue_is_shut() else self._start_next()

    def _start_next(self) -> Step | None:
        for request in self.waiting:
            prefix = self.pool.find_prefix(request)
            needed = self._worst_case_blocks(request) - self.pool.count_live(prefix)
            # Plugins before 2.2 have no such check, but neither can their pool run out.
            if needed > self.pool.free - self.reserved:
                return None
            if self._may_run_chunk(request, len(prefix) * BLOCK):
                return self._start(request, prefix)
        return None

    def _start(self, request: Request, prefix: list[int]) -> Step:
        self.waiting.remove(request)
        self.pool.share(request, prefix)
        self.reserved += self._worst_case_blocks(request) - request.blocks
        chunk, prompt, hit = self.spec.chunk_tokens, len(request.tokens), request.computed
        padding = round_up(prompt, chunk) - round_up(prompt, BLOCK)
        # The hit counter takes only whole chunks, of which the first includes the padding.
        whole_chunks = min((padding + hit) // chunk, prompt // chunk)
        self._record_start(request, hit, max(0, whole_chunks * chunk - padding))
        return self._run_chunk(request, chunk - padding if hit < chunk - padding else chunk)

    def _run_chunk(self, request: Request, tokens: int) -> Step:
        self._tkv = prompt = len(request.tokens)
        self.reserved -= self.pool.advance(request, min(tokens, prompt - request.computed))
        if request.computed < prompt:
            self.prefilling = request
        else:
            self.prefilling = None
            self.running.insert(0, request)
        return Step(self.spec.chunk_s, [request])

    def _worst_case_blocks(self, request: Request) -> int:
        return self.pool.blocks_for(request.truth.prompt_tokens + request.truth.max_tokens)

    def _may_run_chunk(self, request: Request, computed: int) -> bool:
        """Without pausing, a last chunk waits until the batch could never outgrow its limits."""
        prompt = len(request.tokens)
        if self._pausing or not self.running or prompt - computed > self.spec.chunk_tokens:
            return True
        width = max(self._tkv, prompt)
        aligned = width - width % BLOCK
        own = aligned + prompt % BLOCK + request.truth.max_tokens - 1
        if self.spec.plugin == "2.0":
            others = [_with_slack(width + _steps_left(other) - 1) for other in self.running]
            return self._fits_volume(_with_slack(own), others)
        others = [aligned + r.computed % BLOCK + _steps_left(r) - 1 for r in self.running]
        # The older rule: each sequence, padded to the batch's width, must still fit the context.
        return max(own, *others) <= self.spec.max_model_len and self._fits_volume(own, others)

    def _fits_volume(self, own: int, others: list[int]) -> bool:
        """Takes the width at which the newcomer and each of the others would end."""
        # The batch shrinks as its members end. Once the newcomer has, the rest is known to fit.
        for ended, other in enumerate(sorted(others)):
            if (len(others) + 1 - ended) * min(own, other) > self._volume_limit:
                return False
            if own <= other:
                break
        return True

    def _schedule_decode(self) -> Step | None:
        if self._pausing and (self.paused or not self._fits_now(self.running)):
            self._rotate()
        if not self.running:
            return None
        self.decode(1)
        return Step(self.step_s(self.running), list(self.running))

    def _fits_now(self, batch: list[Request]) -> bool:
        if len(batch) * self.spec.max_model_len <= self._volume_limit:
            return True
        return len(batch) * batch_tkv([r.computed for r in batch]) <= self._volume_limit

    def _rotate(self) -> None:
        """Fill the batch with the longest paused first, then those with the least output."""
        order = sorted(
            self.paused + self.running, key=lambda r: (-r.steps_paused, r.truth.output_tokens)
        )
        batch, left_out = self._fill_batch(order)
        change = len(left_out) - len(self.paused)
        self.totals.pause_events += max(change, 0)
        self.totals.resume_events += max(-change, 0)
        self._pause_spell += not self._rotating
        for request in left_out:
            self._pause(request)
        resumed = [request for request in batch if request.steps_paused]
        self.running = [request for request in self.running if not request.steps_paused] + resumed
        self.paused = left_out
        for request in resumed:
            request.steps_paused = 0

    def _fill_batch(self, order: list[Request]) -> tuple[list[Request], list[Request]]:
        batch: list[Request] = []
        left_out: list[Request] = []
        widest = 0
        for request in order:
            # A sequence one token short of the batch's width stands for the whole batch.
            tkv = batch_tkv((widest, request.computed))
            if (len(batch) + 1) * tkv <= self._volume_limit:
                batch.append(request)
                widest = tkv - 1
            else:
                left_out.append(request)
        return batch, left_out

    def _pause(self, request: Request) -> None:
        request.steps_paused += 1
        if request.pause_spell != self._pause_spell:
            request.pause_spell = self._pause_spell
            request.truth.pauses += 1
            self.totals.pauses += 1


def _steps_left(request: Request) -> int:
    """As the plugin counts: from computed tokens, which trail the output by one."""
    return request.truth.max_tokens - (request.computed - request.truth.prompt_tokens)


def _with_slack(width: int) -> int:
    """The plugin allows a spare block, since a newcomer can shift the others' padding."""
    return round_up(width, BLOCK) + BLOCK
