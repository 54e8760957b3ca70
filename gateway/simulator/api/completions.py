"""`/v1/completions`."""

from aiohttp import web

from gateway.simulator.api.call import Call
from gateway.simulator.api.errors import Json
from gateway.simulator.api.generation import Choice, Delta, Generation
from gateway.simulator.api.openai import OpenAIBody, Reply, ranked_tokens
from gateway.simulator.api.prompts import Prompts, encode_prompts
from gateway.simulator.api.structured import formatted_text
from gateway.simulator.tokenizer import decode

DEFAULT_MAX_TOKENS = 16


class CompletionBody(OpenAIBody):
    prompt: Prompts | None = None
    max_tokens: int | None = None
    logprobs: int | None = None
    echo: bool | None = False


async def completions(call: Call) -> web.StreamResponse:
    return await CompletionReply(call, call.parse(CompletionBody)).send()


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = chunk_object = "text_completion"

    def __init__(self, call: Call, body: CompletionBody) -> None:
        prompts = encode_prompts(body.prompt or "")
        asked = DEFAULT_MAX_TOKENS if body.max_tokens is None else body.max_tokens
        forced = formatted_text(call.engine, body.response_format, body.structured_outputs)
        self._body = body
        super().__init__(call, body, Generation(call, body, prompts, asked, forced))

    def whole_choice(self, choice: Choice) -> Json:
        return {
            "index": choice.index,
            "text": self._echo(choice) + choice.text,
            "logprobs": self._logprobs(choice.deltas),
            "finish_reason": choice.finish_reason,
            "stop_reason": choice.stop_reason,
            "token_ids": choice.tokens if self.with_ids else None,
            "prompt_logprobs": None,
            "prompt_token_ids": choice.prompt if self.with_ids else None,
            "routed_experts": None,
        }

    def chunk_choice(self, delta: Delta) -> Json:
        choice, first = delta.choice, delta.position == 1
        return {
            "index": choice.index,
            "text": self._echo(choice) + delta.text if first else delta.text,
            "logprobs": self._logprobs([delta]),
            "finish_reason": delta.finish_reason,
            "stop_reason": choice.stop_reason if delta.finish_reason else None,
            "prompt_token_ids": choice.prompt if self.with_ids and first else None,
            "token_ids": [delta.token] if self.with_ids else None,
        }

    def _echo(self, choice: Choice) -> str:
        return decode(choice.prompt) if self._body.echo else ""

    def _logprobs(self, deltas: list[Delta]) -> Json | None:
        if self._body.logprobs is None:
            return None
        rankings = [ranked_tokens(delta.token, self._body.logprobs) for delta in deltas]
        return {
            "text_offset": [delta.offset for delta in deltas],
            "token_logprobs": [ranked[0][1] for ranked in rankings],
            "tokens": [decode([delta.token]) for delta in deltas],
            "top_logprobs": [{decode([t]): value for t, value in ranked} for ranked in rankings],
        }
