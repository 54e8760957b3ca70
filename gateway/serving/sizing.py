"""How large a prompt is: an estimate from its bytes, or the engine's count where that matters."""

import asyncio
from array import array
from collections.abc import Sequence

from gateway.apis.answer import Upstream
from gateway.apis.call import Call
from gateway.apis.wire import EngineRefusalError
from gateway.config.tenant import Limits
from gateway.engines.client import UNREACHABLE, EngineClient
from gateway.errors import GatewayError, Outcome
from gateway.scheduling.job import Job
from gateway.scheduling.policy import needs_token_ids
from gateway.scheduling.prefixes import PIECE_BYTES, digest_prefixes
from gateway.serving.pool import NoEngineError, Pool

TEMPLATE_TOKENS = 32  # what a chat template adds, roughly
MAX_TEMPLATE_TOKENS = 512
MEDIA_ITEM_TOKENS = 1024
# Text of more bytes than this for each token of context is sampled first, to spare the tokenizer.
MAX_BYTES_PER_TOKEN = 16
COUNT_TIMEOUT_S = 30


class Prompt:
    def __init__(self, call: Call, job: Job, pool: Pool, salt: str, limits: Limits) -> None:
        self.ids = array("I")
        self._call, self._job, self._pool, self._salt, self._limits = call, job, pool, salt, limits
        self._counted = False
        text = call.text()
        self._bytes = len(text)
        # A pooling request's text holds all its inputs; that of a prompt list, only the longest.
        inputs = 1 if call.task == "generate" else call.prompts
        self._extra_tokens = TEMPLATE_TOKENS + MEDIA_ITEM_TOKENS * call.media_items
        job.prompt_tokens = int(len(text) / inputs / pool.bytes_per_token) + self._extra_tokens
        if ids := call.prompt_ids():
            self.set_ids(ids)
        elif call.task == "generate":
            job.digests = digest_prefixes(salt, text[: self._longest_text()])
            job.digest_tokens = PIECE_BYTES / pool.bytes_per_token

    def set_ids(self, ids: Sequence[int]) -> None:
        job, call = self._job, self._call
        self.ids, self._counted = array("I", ids), True
        job.prompt_tokens, job.exact = len(ids), True
        job.sliceable = call.prompts == 1 and not call.media_items
        if job.sliceable:
            job.digests = digest_prefixes(self._salt, self.ids.tobytes())
            job.digest_tokens = PIECE_BYTES / self.ids.itemsize

    async def measure(self) -> bool:
        """Have the engine count the prompt if a decision hangs on it; refuse what is too large.

        Returns False if that must wait for an engine.
        """
        job, pool = self._job, self._pool
        if not self._counted and self._count_matters():
            async with pool.tokenizer_turns[job.tenant, job.lane]:
                if not await self._count():
                    return False
        if self._call.limited_by_default and self._counted:
            self._fit_default_limit()
        pool.require_fit(job)
        most = self._limits.max_prompt_tokens
        if most and self._counted and job.prompt_tokens > most:
            raise GatewayError(
                Outcome.TOO_LARGE,
                f"The prompt has {job.prompt_tokens} tokens, and this tenant's limit is {most}.",
            )
        return True

    def learn(self, prompt_tokens: int) -> None:
        """Correct later estimates from the engine's count of this prompt."""
        if self._bytes > 1024 and not self._call.media_items and not self._call.prompt_ids():
            ratio = self._bytes / max(1, prompt_tokens - TEMPLATE_TOKENS)
            self._pool.bytes_per_token += (min(ratio, 8) - self._pool.bytes_per_token) / 8

    def _fit_default_limit(self) -> None:
        """The operator's default is a ceiling. It must not make a long prompt too large."""
        job = self._job
        prompt_tokens = job.prompt_tokens + (0 if job.exact else MAX_TEMPLATE_TOKENS)
        rooms = [shape.allowance(prompt_tokens, job.max_tokens) for shape in self._pool.shapes]
        self._call.limit_output(max([1, *rooms]))
        job.max_tokens = self._call.max_tokens

    def _count_matters(self) -> bool:
        job, pool, limits = self._job, self._pool, self._limits
        at_most = self._bytes + self._extra_tokens + MAX_TEMPLATE_TOKENS
        if limits.max_prompt_tokens and at_most > limits.max_prompt_tokens:
            return True
        if self._call.task != "generate":
            return False
        plausible = 2 * job.prompt_tokens + (job.max_tokens or 1)
        if limits.tokens_per_minute and plausible * job.sequences > limits.tokens_per_minute:
            return True
        return not pool.shapes or any(
            plausible > min(shape.context, shape.blocks * shape.block_tokens // job.sequences)
            or needs_token_ids(shape, job, pooled=len(pool.engines) > 1)
            for shape in pool.shapes
        )

    async def _count(self) -> bool:
        try:
            async with asyncio.timeout(COUNT_TIMEOUT_S):
                with self._pool.least_busy() as link:
                    await self._ask(link.client)
        except (EngineRefusalError, TimeoutError):
            return True  # go on with the estimate: the engine will say what is wrong
        except (*UNREACHABLE, NoEngineError):
            return False
        self._counted = True
        return True

    async def _ask(self, client: EngineClient) -> None:
        job, exactly = self._job, self._call.count_request()
        if exactly is None or self._bytes > self._longest_text():
            await self._count_text(client)
        if exactly and not job.exact:
            reply = await client.ask(exactly)
            if "tokens" in reply:
                self.set_ids(reply["tokens"])
            else:
                job.prompt_tokens, job.exact = reply["input_tokens"], True
            self.learn(job.prompt_tokens)

    async def _count_text(self, client: EngineClient) -> None:
        """Count the prompt's text without its template, which is close but not exact."""
        job, call = self._job, self._call
        text = call.text()[: self._longest_text()].decode(errors="ignore")
        tokens = (await client.ask(Upstream("/tokenize", {"prompt": text})))["count"]
        if call.task != "generate":
            job.prompt_tokens = tokens // call.prompts
            return
        job.prompt_tokens = tokens + MEDIA_ITEM_TOKENS * call.media_items
        # Twice the context is beyond any doubt, unless the engine is asked to cut the prompt.
        cuts = call.body.get("truncate_prompt_tokens") or call.body.get("truncation") == "auto"
        job.exact = not cuts and tokens > 2 * self._longest_text() / MAX_BYTES_PER_TOKEN

    def _longest_text(self) -> int:
        context = max([shape.context for shape in self._pool.shapes], default=1 << 15)
        return context * MAX_BYTES_PER_TOKEN
