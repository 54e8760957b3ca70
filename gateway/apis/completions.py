"""OpenAI's `/v1/completions`."""

from typing import Any

import orjson

from gateway.apis import fields
from gateway.apis.answer import Answer, SplitAnswer, Upstream
from gateway.apis.text import TextAnswer, TextCall
from gateway.apis.wire import Json
from gateway.errors import invalid

DEFAULT_MAX_TOKENS = 16  # the engine's, and OpenAI's


class CompletionCall(TextCall):
    content_fields = ("prompt",)

    def read(self) -> None:
        super().read()
        self._prompts = fields.inputs(self.body, "prompt")
        if not all(isinstance(prompt, str) or _is_token_ids(prompt) for prompt in self._prompts):
            raise invalid("`prompt` must be text, token ids, or a list of either.", "prompt")
        self.prompts = len(self._prompts)
        self.max_tokens = self.max_tokens or DEFAULT_MAX_TOKENS
        if fields.flag(self.body, "echo") and self.wants_logprobs:
            reason = fields.REFUSED["prompt_logprobs"]
            raise invalid(f"`echo` with `logprobs` is not allowed here: {reason}.", "echo")

    def _longest(self) -> Any:
        return max(self._prompts, key=len)

    def text(self) -> bytes:
        return orjson.dumps(self._longest())

    def prompt_ids(self) -> list[int] | None:
        longest = self._longest()
        whole = isinstance(longest, list) and not self.body.get("truncate_prompt_tokens")
        return longest if whole else None

    def count_request(self) -> Upstream | None:
        if self.body.get("truncate_prompt_tokens"):
            return None
        add_special_tokens = self.body.get("add_special_tokens", True)
        return Upstream(
            "/tokenize", {"prompt": self._longest(), "add_special_tokens": add_special_tokens}
        )

    def answer(self) -> Answer:
        if self.stream or (self.assembles_exactly and self.prompts == 1):
            return CompletionAnswer(self)
        return (
            PromptListAnswer(self, {"prompt": self._prompts}) if self.prompts > 1 else Answer(self)
        )


def _is_token_ids(prompt: Any) -> bool:
    if not isinstance(prompt, list) or set(map(type, prompt)) != {int}:
        return False
    return bool(min(prompt) >= 0 and max(prompt) < 1 << 31)


class PromptListAnswer(SplitAnswer):
    results_field = "choices"


class CompletionAnswer(TextAnswer):
    whole_object = "text_completion"
    whole_fields = dict.fromkeys(
        (
            "service_tier",
            "system_fingerprint",
            "kv_transfer_params",
            "ec_transfer_params",
            "metrics",
        )
    )

    def text_of(self, choice: Json) -> str:
        return str(choice["text"])

    def choice_with(self, text: str, choice: Json) -> Json:
        return choice | {"text": text}

    def whole_choice(self, pieces: list[Json]) -> Json:
        text = "".join([piece["text"] for piece in pieces])
        return pieces[-1] | {"text": text, "prompt_logprobs": None, "routed_experts": None}
