"""Gets one request its whole answer, over as many engine calls as that takes."""

import time

import aiohttp

from gateway.apis import wire
from gateway.apis.answer import Answer
from gateway.apis.wire import BrokenReplyError, EngineRefusalError
from gateway.engines.client import UNREACHABLE
from gateway.errors import release_frames
from gateway.scheduling.job import Job, Redo, Reservation
from gateway.serving.failures import Failures
from gateway.serving.pool import Pool, StoppedError, Ticket
from gateway.serving.request import Request
from gateway.serving.resume import Resumption
from gateway.serving.sizing import Prompt
from gateway.serving.slices import Slices
from gateway.serving.tally import Tally

_FAILED = (*UNREACHABLE, EngineRefusalError, StoppedError)


class Relay:
    def __init__(
        self, request: Request, answer: Answer, pool: Pool, job: Job, prompt: Prompt, salt: str
    ) -> None:
        self._request, self._answer, self._pool, self._job = request, answer, pool, job
        self._prompt = prompt
        self._ticket = Ticket(pool, job)
        self._tally = Tally(request, answer, job)
        self._failures = Failures(salt)
        self._resume = Resumption(answer, job, prompt, request.record)
        self._slices = Slices(answer, prompt, salt)
        self._calls = 0
        self._furthest = 0  # the most output that any attempt has reached

    async def run(self, measured: bool) -> None:
        with self._ticket, self._tally:
            while not self._answer.complete:
                measured = measured or await self._prompt.measure()
                ready = measured and await self._resume.prepare(self._pool)
                # Without an engine there was nothing to prepare with. Admission waits for one.
                reservation = await self._admit()
                if ready:
                    await self._attempt(reservation)
                else:
                    self._ticket.release()
                    self._failures.judge(BrokenReplyError("it kept failing"), True, True)

    async def _admit(self) -> Reservation:
        call = self._answer.call
        seats = min([shape.seats for shape in self._pool.shapes], default=1)
        self._job.sequences = self._answer.prompts_for(seats) * call.choices
        self._tally.waiting()
        reservation = await self._ticket.admit()
        self._tally.admitted(reservation, self._ticket.link)
        return reservation

    async def _attempt(self, reservation: Reservation) -> None:
        try:
            if reservation.is_slice:
                await self._send_slice(reservation)
                return
            await self._forward(reservation)
            self._ticket.release(finished=self._answer.complete)
            if self._resume.continues:  # only a leg of the answer may have ended
                self._resume.stopped_on = reservation.ledger
        except _FAILED as error:
            release_frames(error)
            self._recover(reservation, error)
        if reservation.stalls and reservation.stalls.episodes:
            self._pool.decide()
            await self._tally.confirm_stalls(reservation, self._ticket.link)

    async def _send_slice(self, reservation: Reservation) -> None:
        upstream = self._slices.next(reservation)
        content = await self._ticket.send(upstream, f"{self._request.id}-slice{self._slices.count}")
        reply = wire.parse_reply(await content.read())
        self._ticket.check()
        self._heard(reservation, observed=True)
        self._slices.take(reservation, reply, answer_tried=self._calls > 0)

    async def _forward(self, reservation: Reservation) -> None:
        answer = self._answer
        if self._resume.continues and not self._resume.plan_leg(reservation.ledger.shape):
            return
        self._calls += 1
        call_id = self._request.id + (f"-{self._calls}" if self._calls > 1 else "")
        sent_at = time.monotonic()
        content = await self._ticket.send(answer.upstream(), call_id)
        if answer.streamed:
            await self._relay_stream(reservation, content)
            self._request.unsent.append(answer.end())
            return
        reply = wire.parse_reply(await content.read())
        answer.take(reply)
        pooling = answer.call.task != "generate"
        self._heard(reservation, observed=pooling)
        reservation.generated = answer.generated
        if answer.engine_ttft_s is not None and answer.call.prompts == 1:
            self._tally.first_token(sent_at + answer.engine_ttft_s)

    async def _relay_stream(self, reservation: Reservation, content: aiohttp.StreamReader) -> None:
        request, answer, reader = self._request, self._answer, wire.EventReader()
        while received := await content.readany():
            self._ticket.check()
            try:
                for data in reader.feed(received):
                    if events := answer.feed(data):
                        request.unsent.append(events)
            except (LookupError, TypeError, AttributeError) as error:
                raise BrokenReplyError("it sent an event of the wrong shape") from error
            finally:  # the events before a bad one count
                if answer.begun:
                    self._follow(reservation)
            if request.unsent and not content.at_eof():
                await request.flush()

    def _follow(self, reservation: Reservation) -> None:
        """Tell the scheduler how far the answer has come, and what stopping it would mean."""
        answer, job = self._answer, self._job
        if answer.ended or (answer.delivered and not answer.can_continue):
            job.redo = Redo.NEVER
        else:
            job.redo = Redo.CONTINUE if answer.can_continue else Redo.RESTART
        now = self._ticket.link.vitals.heard_at = time.monotonic()
        due = False
        if reservation.decoding_from is None:
            due = self._begin_decoding(reservation, now)
        if answer.generated > reservation.generated:
            due |= self._pool.scheduler.progressed(reservation, answer.generated, now)
        if due and not answer.ended:
            self._pool.decide()

    def _begin_decoding(self, reservation: Reservation, now: float) -> bool:
        answer, job = self._answer, self._job
        self._tally.first_token(now)
        if not job.exact and answer.usage.prompt_tokens:
            job.prompt_tokens, job.exact = answer.usage.prompt_tokens // answer.call.prompts, True
            reservation.ledger.resize(reservation, job.prompt_tokens)
            self._prompt.learn(job.prompt_tokens)
        if not self._resume.continues:
            self._resume.allowance = reservation.max_tokens
            self._request.record.reserved_blocks = reservation.blocks
        if answer.prefilled:
            self._pool.scheduler.prefilled(reservation, now)
        return answer.prefilled

    def _heard(self, reservation: Reservation, observed: bool) -> None:
        now = self._ticket.link.vitals.heard_at = time.monotonic()
        self._pool.scheduler.prefilled(reservation, now, observed)

    def _recover(self, reservation: Reservation, error: Exception) -> None:
        """After a yield or a failure: finish, prepare to go on, or raise the client's error."""
        answer, ticket = self._answer, self._ticket
        ticket.release()
        if answer.ended:  # all that was lost is the usage
            self._request.unsent.append(answer.end())
            return
        if ticket.stopped:
            self._tally.yielded(reservation)
        else:
            self._blame(reservation, error)
        if answer.cached_at_first is None and not self._resume.continues:
            block_tokens = reservation.ledger.shape.block_tokens
            answer.cached_at_first = reservation.cached_tokens // block_tokens * block_tokens
        if not reservation.is_slice:
            self._resume.stopped_on = reservation.ledger
        self._pool.decide()

    def _blame(self, reservation: Reservation, error: Exception) -> None:
        answer, ticket = self._answer, self._ticket
        if reservation.is_slice and isinstance(error, EngineRefusalError) and error.status < 500:
            self._job.sliceable = False
            return
        self._failures.pass_on_refusal(error, ticket.link.client.model, answer.call.model)
        if ticket.engine.link is ticket.link:
            ticket.engine.suspect()
        reached = self._job.earlier_tokens + answer.generated
        unseen_headway = not answer.streamed and reservation.decoding_from is not None
        self._failures.judge(error, reached > self._furthest or unseen_headway, answer.can_restart)
        self._furthest = max(self._furthest, reached)
        self._tally.failed_over(reservation)
