"""What Responses and Messages share: a stream of named events that cannot be continued."""

from abc import ABC, abstractmethod
from typing import Any

from gateway.apis import wire
from gateway.apis.answer import Answer, Upstream
from gateway.apis.call import Call
from gateway.apis.wire import Json


class EventAnswer(Answer, ABC):
    def __init__(self, call: Call) -> None:
        super().__init__(call)
        self.streamed = call.stream
        self._opening = b""

    @abstractmethod
    def read_event(self, data: Json) -> None:
        """Note the event's usage and whether it is the last, and correct it in place."""

    def feed(self, data: bytes) -> bytes:
        parsed = wire.parse_reply(data) if data != b"[DONE]" else {}
        if "type" not in parsed:
            return b""
        if parsed["type"].endswith(("_delta", ".delta")) and parsed["type"] != "message_delta":
            self.generated += 1
            self.usage.completion_tokens = self.generated
        self.read_event(parsed)
        # The opening events come before the prefill. Holding them keeps the request restartable.
        self._opening += wire.named_event(parsed)
        if not (self.generated or self.complete):
            return b""
        ready, self._opening, self.delivered = self._opening, b"", True
        return ready

    def restart(self) -> None:
        super().restart()
        self._opening = b""


def count_plain_chat(body: Json, system: Any, turns: list[Json]) -> Upstream | None:
    """Tokenize a conversation as chat, if it is simple enough for the engine to treat it so."""
    messages = [{"role": "system", "content": system}] if system else []
    messages += [{"role": turn.get("role"), "content": turn.get("content")} for turn in turns]
    plain = all(isinstance(each["content"], str) for each in messages) and all(
        turn.get("role") in ("user", "assistant") for turn in turns
    )
    extras = ("tools", "reasoning", "output_config", "chat_template_kwargs", "truncation")
    if not plain or messages[-1]["role"] != "user" or any(map(body.get, extras)):
        return None
    return Upstream("/tokenize", {"messages": messages})
