"""OpenAI's `/v1/chat/completions`."""

from gateway.apis import fields
from gateway.apis.answer import Answer, Upstream
from gateway.apis.text import TextAnswer, TextCall
from gateway.apis.wire import Json
from gateway.errors import invalid

_TEMPLATED = (
    "messages",
    "tools",
    "add_generation_prompt",
    "continue_final_message",
    "add_special_tokens",
    "chat_template_kwargs",
)
# These change the prompt too, and `/tokenize` does not take them.
_UNCOUNTABLE = ("documents", "reasoning_effort", "truncate_prompt_tokens")


class ChatCall(TextCall):
    content_fields = ("tools", "documents", "messages")

    def read(self) -> None:
        super().read()
        fields.objects(self.body, "messages", required=True)
        self.max_tokens = fields.count(self.body, "max_completion_tokens") or self.max_tokens
        if fields.flag(self.body, "echo"):
            raise invalid("`echo` is not allowed in chat: it bypasses the prefix cache.", "echo")

    def count_request(self) -> Upstream | None:
        if any(map(self.body.get, _UNCOUNTABLE)):
            return None
        given = {name: self.body[name] for name in _TEMPLATED if self.body.get(name) is not None}
        return Upstream("/tokenize", given)

    def answer(self) -> Answer:
        return ChatAnswer(self) if self.stream or self.assembles_exactly else Answer(self)


class ChatAnswer(TextAnswer):
    whole_object = "chat.completion"
    whole_fields = dict.fromkeys(
        (
            "service_tier",
            "system_fingerprint",
            "prompt_logprobs",
            "prompt_token_ids",
            "prompt_text",
            "kv_transfer_params",
            "ec_transfer_params",
            "metrics",
        )
    )

    def text_of(self, choice: Json) -> str | None:
        delta = choice["delta"]
        if delta.get("reasoning") or delta.get("reasoning_content") or delta.get("tool_calls"):
            return None
        return str(delta.get("content") or "")

    def choice_with(self, text: str, choice: Json) -> Json:
        ending = choice.get("finish_reason")
        built = {"index": 0, "delta": {"content": text}, "logprobs": None, "finish_reason": ending}
        if ending:
            built["stop_reason"] = choice.get("stop_reason")
        return built | {"token_ids": None}

    def whole_choice(self, pieces: list[Json]) -> Json:
        deltas = [piece["delta"] for piece in pieces]
        message: Json = dict.fromkeys(("refusal", "annotations", "audio", "function_call"))
        message["reasoning"] = _joined(deltas, "reasoning") or None
        if older_name := _joined(deltas, "reasoning_content"):
            message["reasoning_content"] = older_name
        content = _joined(deltas, "content")
        message |= {
            "role": deltas[0].get("role", "assistant"),
            "content": content or (None if message["reasoning"] else ""),
        }
        last = pieces[-1]
        return {
            "index": last["index"],
            "message": message,
            "logprobs": None,
            "finish_reason": last["finish_reason"],
            "stop_reason": last.get("stop_reason"),
            "token_ids": None,
            "routed_experts": None,
        }


def _joined(deltas: list[Json], name: str) -> str:
    return "".join([delta.get(name) or "" for delta in deltas])
