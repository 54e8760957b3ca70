"""Calls that need only an engine's tokenizer, and so no admission."""

from gateway.apis.answer import Answer
from gateway.apis.wire import EngineRefusalError
from gateway.engines.client import UNREACHABLE
from gateway.scheduling.job import Job
from gateway.serving.failures import Failures
from gateway.serving.pool import NoEngineError, Pool
from gateway.serving.request import Request


async def ask_tokenizer(request: Request, answer: Answer, pool: Pool, job: Job, salt: str) -> None:
    failures = Failures(salt)
    async with pool.tokenizer_turns[job.tenant, job.lane]:
        while not answer.complete:
            try:
                with pool.least_busy() as link:
                    request.record.engine = link.ledger.name
                    answer.take(await link.client.ask(answer.upstream(), request.id))
            except NoEngineError:
                raise pool.no_engine() from None
            except (*UNREACHABLE, EngineRefusalError) as error:
                failures.pass_on_refusal(error, link.client.model, answer.call.model)
                failures.judge(error, made_headway=False, can_redo=True)
