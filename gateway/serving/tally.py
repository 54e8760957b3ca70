"""Keeps a request's record true as it waits, runs, steps aside and runs again."""

import time
from typing import Self

from gateway.apis.answer import Answer
from gateway.engines.link import Link
from gateway.scheduling.job import Job, Reservation
from gateway.serving.request import Request


class Tally:
    def __init__(self, request: Request, answer: Answer, job: Job) -> None:
        self._request, self._record, self._answer, self._job = request, request.record, answer, job
        self._waiting_from: float | None = request.arrived_at
        self._stalled_from: float | None = None
        self._interruptions = 0.0  # the engine's count when the current call began
        self._redoing = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        record, usage, job = self._record, self._answer.usage, self._job
        self._end_wait(time.monotonic())
        record.waited_for = job.waited_for
        record.cached_tokens, record.completion_tokens = (
            usage.cached_tokens,
            usage.completion_tokens,
        )
        record.prompt_tokens = usage.prompt_tokens
        if record.prompt_tokens is None and job.started and job.exact:
            record.prompt_tokens = job.prompt_tokens - job.earlier_tokens

    def waiting(self) -> None:
        self._waiting_from = self._waiting_from or time.monotonic()

    def admitted(self, reservation: Reservation, link: Link) -> None:
        record, client, shape = self._record, self._request.client, reservation.ledger.shape
        self._end_wait(time.monotonic())
        record.engine, record.engine_pace = reservation.ledger.name, reservation.ledger.timing.pace
        record.reserved_blocks = max(record.reserved_blocks, reservation.blocks)
        if self._redoing:
            # Spyre runs a prompt's last chunk again even when all of it is cached.
            chunk_tokens = int(reservation.chunks * shape.chunk_tokens)
            record.recomputed_tokens += min(reservation.prompt_tokens, chunk_tokens)
            self._redoing = reservation.is_slice
        self._interruptions = link.vitals.readings.interruptions
        client.headers["x-gateway-lane"] = self._job.lane
        client.headers["x-gateway-queue-ms"] = str(round((record.queue_s or 0) * 1000))
        if self._answer.call.stream:
            client.keep_alive()

    def first_token(self, at: float) -> None:
        """The first token of an engine call, which ends any stall."""
        if self._record.ttft_s is None:
            self._record.ttft_s = at - self._request.arrived_at
        self._end_stall(at)

    def yielded(self, reservation: Reservation) -> None:
        self._record.preemptions["yield"] += 1
        self._interrupt(reservation)

    def failed_over(self, reservation: Reservation) -> None:
        self._record.failovers += 1
        self._interrupt(reservation)

    async def confirm_stalls(self, reservation: Reservation, link: Link) -> None:
        """Missed steps count only if the engine says that it set some request aside."""
        stalls, record = reservation.stalls, self._record
        if stalls and await link.interrupted_since(self._interruptions, stalls.missed_at):
            spyre = reservation.ledger.shape.spyre
            record.preemptions["pause" if spyre else "preempt"] += stalls.episodes
            record.stalled_s += stalls.stalled_s
            record.recomputed_tokens += 0 if spyre else stalls.missed_lengths

    def _interrupt(self, reservation: Reservation) -> None:
        self._stalled_from = self._stalled_from or time.monotonic()
        self._redoing |= reservation.decoding_from is not None

    def _end_wait(self, now: float) -> None:
        """Waiting is queue time, unless the request was made to step aside."""
        record, job, since = self._record, self._job, self._waiting_from
        if since is None:
            return
        if job.stepped_aside:
            record.preemptions["yield"] += self._stalled_from is None
            self._stalled_from = self._stalled_from or since
        if self._stalled_from is None and record.ttft_s is None:
            record.queue_s = (record.queue_s or 0) + now - since
        elif record.ttft_s is None:  # otherwise the stall lasts until the next token
            self._end_stall(now)
        self._waiting_from, job.stepped_aside = None, False

    def _end_stall(self, now: float) -> None:
        if self._stalled_from is not None:
            self._record.stalled_s += now - self._stalled_from
            self._stalled_from = None
