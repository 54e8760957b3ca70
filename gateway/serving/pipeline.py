"""The life of a request. Every route, and every row of a batch, goes through here."""

import asyncio
import logging
import time
import traceback
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from gateway.apis import wire
from gateway.apis.answer import Answer
from gateway.apis.call import Call
from gateway.apis.routes import ROUTES
from gateway.config.fields import Lane
from gateway.errors import GatewayError, Outcome
from gateway.scheduling.job import Job
from gateway.serving.backlog import Backlog, Place
from gateway.serving.fleet import Fleet
from gateway.serving.limits import hold_quota, most_tokens
from gateway.serving.pool import Pool
from gateway.serving.relay import Relay
from gateway.serving.request import Request
from gateway.serving.sizing import Prompt
from gateway.serving.tokenizer import ask_tokenizer
from gateway.telemetry.record import Record
from gateway.tenants.keys import Caller
from gateway.tenants.tenants import Tenants

# A body this large is parsed and hashed off the event loop.
LARGE_BODY_BYTES = 1 << 20
TURN_S = 0.002
MAX_USER_CHARS = 256

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Pipeline:
    def __init__(self, tenants: Tenants, fleet: Fleet) -> None:
        self.observers: list[Callable[[Record], None]] = []  # each gets every record, once
        self.active: set[Request] = set()
        self.closing = False
        self._tenants, self._fleet = tenants, fleet
        self._backlog = Backlog()

    async def serve(self, request: Request) -> None:
        self.active.add(request)
        try:
            async with request:
                answer = await self._answer(request)
            await request.finish(answer)
        except GatewayError as error:
            await request.fail(error)
        except asyncio.CancelledError:
            request.record.outcome, request.record.status = (
                Outcome.CANCELLED,
                Outcome.CANCELLED.status,
            )
            raise
        except Exception as error:
            await request.fail(internal_error(error, request.id))
        finally:
            self.active.discard(request)
            request.record.total_s = time.monotonic() - request.arrived_at
            for observe in self.observers:
                observe(request.record)

    async def _answer(self, request: Request) -> Answer:
        config = self._tenants.config
        caller = self._identify(request)
        with Place(self._backlog, caller.tenant, config) as place:
            call, pool, salt = await self._read(request, caller, place)
            answer = request.answer = call.answer()
            job = self._describe(request, answer, caller)
            place.join(job.lane)
            pool.require_engine(job.lane)

            quota = self._tenants.quota(caller.tenant, job.lane)
            patience_s = config.lanes.of(job.lane).max_wait_s if caller.waits_for_quota else 0
            if call.task is None:
                async with hold_quota(request, quota, 0, patience_s):
                    await ask_tokenizer(request, answer, pool, job, salt)
                return answer

            prompt = Prompt(call, job, pool, salt, quota.limits)
            measured = await prompt.measure()
            if config.telemetry.log_prefix_digests:
                request.record.prefix_digests = job.digests.hex()
                request.record.digest_tokens = job.digest_tokens
            tokens = most_tokens(job, call.prompts, call.choices, pool, quota)
            async with hold_quota(request, quota, tokens, patience_s):
                await Relay(request, answer, pool, job, prompt, salt).run(measured)
            return answer

    def _identify(self, request: Request) -> Caller:
        caller = request.client.identify()
        request.record.tenant, request.record.key_name = caller.tenant, caller.key_name
        self._tenants.settings(caller.tenant)
        if self.closing:
            raise GatewayError(Outcome.SHUTTING_DOWN, "The gateway is shutting down.")
        return caller

    async def _read(self, request: Request, caller: Caller, place: Place) -> tuple[Call, Pool, str]:
        """Parse the body, find its model, and bind it to the caller's cache."""
        path, server = request.client.path, self._tenants.config.server
        body = await request.client.read(place.count_bytes)
        run = _in_thread if len(body) > LARGE_BODY_BYTES else _at_once
        call = await run(ROUTES[path], path, await run(wire.parse_body, body))
        pool = self._fleet.route(call, caller, self._tenants.settings(caller.tenant))
        request.record.model = pool.model
        salt = self._tenants.salt(caller, call.client_salt)
        await run(call.seal, salt, request.id, server)
        return call, pool, salt

    def _describe(self, request: Request, answer: Answer, caller: Caller) -> Job:
        """Choose the lane, and put the request as the scheduler sees it."""
        call, record, tenant = answer.call, request.record, self._tenants.settings(caller.tenant)
        background = caller.lane is Lane.BACKGROUND or call.service_tier == "flex"
        lane = record.lane = Lane.BACKGROUND if background else Lane.INTERACTIVE
        if call.service_tier:
            answer.service_tier = "flex" if background else "default"
        if default_max_tokens := tenant.limits.of(lane).default_max_tokens:
            call.limit_output(default_max_tokens)
        record.user = (caller.user or call.user or "")[:MAX_USER_CHARS] or None
        record.max_tokens, record.sequences = call.max_tokens, call.prompts * call.choices
        return Job(
            caller.tenant,
            lane,
            prompt_tokens=0,
            max_tokens=call.max_tokens,
            sequences=answer.prompts_for(1) * call.choices,
            share=tenant.share,
            streamed=answer.streamed,
            needs_schema=call.needs_schema,
        )

    def cancel(self, reason: GatewayError, tenant: str | None = None) -> int:
        """End the requests of one tenant, or of all. Returns how many there were."""
        doomed = [each for each in self.active if tenant in (None, each.record.tenant)]
        for request in doomed:
            request.cancel(reason)
        return len(doomed)


async def _at_once(work: Callable[_P, _T], /, *args: _P.args, **options: _P.kwargs) -> _T:
    return work(*args, **options)


async def _in_thread(work: Callable[_P, _T], /, *args: _P.args, **options: _P.kwargs) -> _T:
    """JSON calls hold the interpreter even in a thread, so the streams get a turn before each."""
    await asyncio.sleep(TURN_S)
    return await asyncio.to_thread(work, *args, **options)


def internal_error(error: Exception, request_id: str) -> GatewayError:
    """Log where a bug struck, without its message, which may quote a prompt."""
    where = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger("gateway").error("%s in %s\n%s", type(error).__name__, request_id, where)
    return GatewayError(Outcome.INTERNAL_ERROR, "The gateway failed. Its log has the request's id.")
