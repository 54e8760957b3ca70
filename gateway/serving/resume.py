"""Going on with an answer that was stopped, by a yield or by an engine's death."""

from array import array

from gateway.apis.answer import Answer, Upstream
from gateway.apis.text import TextAnswer
from gateway.apis.wire import EngineRefusalError
from gateway.engines.client import UNREACHABLE, EngineClient
from gateway.scheduling.job import Job, Redo
from gateway.scheduling.ledger import Ledger
from gateway.scheduling.shape import Shape
from gateway.serving.pool import NoEngineError, Pool
from gateway.serving.sizing import Prompt
from gateway.telemetry.record import Record

# A character has at most four bytes, so this many tokens show whether the last one is whole.
TAIL_TOKENS = 8


class Resumption:
    """Continues from the answer's token ids where that is exact, and else starts again."""

    def __init__(self, answer: Answer, job: Job, prompt: Prompt, record: Record) -> None:
        self.stopped_on: Ledger | None = None  # set when a call ends before the answer does
        self.allowance = 0  # the most tokens that the first engine would have let it have
        self.continues = False
        self._answer, self._job, self._prompt, self._record = answer, job, prompt, record

    async def prepare(self, pool: Pool) -> bool:
        """Make the answer and its job ready for the next call. False if that needs an engine."""
        answer, ledger = self._answer, self.stopped_on
        if ledger is None:
            return True
        if isinstance(answer, TextAnswer) and answer.can_continue:
            if not await self._trim(answer, pool):
                return False
            self._continue(answer, ledger)
        else:
            self._restart()
        self.stopped_on = None
        return True

    def plan_leg(self, shape: Shape) -> bool:
        """Size the continuation for this engine. False if the request must start again instead."""
        answer, job = self._answer, self._job
        assert isinstance(answer, TextAnswer) and job.max_tokens
        max_tokens = next_leg(shape, job.prompt_tokens, job.max_tokens)
        if max_tokens is None:
            self._restart()
            return False
        answer.continue_for(max_tokens, is_last=max_tokens == job.max_tokens)
        return True

    async def _trim(self, answer: TextAnswer, pool: Pool) -> bool:
        try:
            with pool.least_busy() as link:
                dropped = await trim_to_character(answer.output_ids, link.client)
        except (*UNREACHABLE, EngineRefusalError, NoEngineError):
            return False
        self._record.recomputed_tokens += dropped
        return True

    def _continue(self, answer: TextAnswer, ledger: Ledger) -> None:
        job = self._job
        self._prompt.set_ids(answer.prompt_ids + answer.output_ids)
        job.earlier_tokens = len(answer.output_ids)
        job.max_tokens = self.allowance - job.earlier_tokens
        job.redo, self.continues = Redo.CONTINUE, True
        ledger.prefixes.touch(job.digests, job.digest_tokens)  # its finished blocks stay cached
        self.plan_leg(ledger.shape)

    def _restart(self) -> None:
        answer, job = self._answer, self._job
        self._record.recomputed_tokens += job.earlier_tokens + answer.generated
        if isinstance(answer, TextAnswer) and self.continues:
            self._prompt.set_ids(answer.prompt_ids)
        answer.restart()
        job.earlier_tokens, job.max_tokens, self.continues = 0, answer.call.max_tokens, False
        job.redo = Redo.NEVER if answer.delivered else Redo.RESTART


async def trim_to_character(output_ids: "array[int]", client: EngineClient) -> int:
    """Drop the last tokens if they leave a character unfinished. Returns how many.

    Given such a prompt, vLLM's detokenizer emits all of it as answer text. It has also held
    those tokens' text back, so the client has seen nothing of them.
    """
    before = len(output_ids)
    while output_ids:
        tail = Upstream("/detokenize", {"tokens": output_ids[-TAIL_TOKENS:].tolist()})
        if not (await client.ask(tail))["prompt"].endswith("\N{REPLACEMENT CHARACTER}"):
            break
        output_ids.pop()
    return before - len(output_ids)


def next_leg(shape: Shape, length: int, tokens_left: int) -> int | None:
    """`max_tokens` for a call that goes on from `length` tokens, or None if none can.

    Spyre pads a prompt to whole blocks and takes the padding from the answer. Where that would
    cut the answer short, this leg stops at the last block's start, from where a prompt needs no
    padding. Few answers get that far.
    """
    if shape.allowance(length, tokens_left) == tokens_left:
        return tokens_left
    to_last_block = shape.context - shape.block_tokens - length
    return to_last_block if shape.spyre and to_last_block > TAIL_TOKENS else None
