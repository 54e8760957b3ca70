"""A call's reply, built from one or more calls to an engine."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import orjson

from gateway.apis import wire
from gateway.apis.wire import Json
from gateway.errors import GatewayError

if TYPE_CHECKING:
    from gateway.apis.call import Call


@dataclass(frozen=True, slots=True)
class Upstream:
    """One request to an engine, less its `model`."""

    path: str
    body: Json


@dataclass(slots=True)
class Usage:
    prompt_tokens: int | None = None
    cached_tokens: int | None = None
    completion_tokens: int = 0


class Answer:
    """This one forwards the engine's reply unstreamed."""

    streamed = False  # whether the engine is asked to stream

    def __init__(self, call: "Call") -> None:
        self.call = call
        self.usage = Usage()
        self.reply: Json = {}
        self.complete = False
        self.delivered = False  # the client has part of it
        self.generated = 0  # tokens of the longest sequence in the current engine call
        self.engine_ttft_s: float | None = None  # by the engine's own clock
        self.service_tier: str | None = None
        # What was cached before the gateway's own slices or yields warmed the engine.
        self.cached_at_first: int | None = None

    @property
    def can_continue(self) -> bool:
        return False

    @property
    def can_restart(self) -> bool:
        return not self.delivered

    @property
    def ended(self) -> bool:
        """Whether the engine has said that it is done, though its stream may not have closed."""
        return self.complete

    @property
    def begun(self) -> bool:
        """Whether the current engine call has produced anything."""
        return self.generated > 0

    @property
    def prefilled(self) -> bool:
        """Whether every sequence of the current engine call has."""
        return self.begun

    def prompts_for(self, seats: int) -> int:
        """How many prompts the next engine call holds, on an engine of this size."""
        return self.call.prompts

    def upstream(self) -> Upstream:
        return Upstream(self.call.path, self.call.body)

    def feed(self, data: bytes) -> bytes:
        """Take one event of the engine's stream, and return what the client gets for it."""
        raise wire.BrokenReplyError("it streamed a reply that was asked for whole")

    def end(self) -> bytes:
        """The engine's stream has closed. Raises unless it was whole."""
        if not self.complete:
            raise wire.BrokenReplyError("its stream ended early")
        return b""

    def take(self, reply: Json) -> None:
        """Take the engine's whole reply."""
        if any(
            choice.get("finish_reason") in (None, "abort") for choice in reply.get("choices", ())
        ):
            raise wire.BrokenReplyError("it aborted the request")
        self.reply = self.relabel(reply)
        if reply.get("usage"):
            self.settle(reply["usage"])
        self.generated = self.usage.completion_tokens // (self.call.prompts * self.call.choices)
        self.complete = True

    def restart(self) -> None:
        """Forget the last attempt, of which the client has seen nothing."""
        self.usage.completion_tokens = self.generated = 0

    def relabel(self, reply: Json) -> Json:
        """Show the client's name for the model, and nothing of the engine's own timing."""
        if "model" in reply:
            reply["model"] = self.call.model
        if self.service_tier:
            reply["service_tier"] = self.service_tier
        reply.pop("spyre_metrics", None)  # holds the lengths of other tenants' requests
        if timing := reply.get("metrics"):
            reply["metrics"] = None
            if timing.get("time_to_first_token_ms") is not None:
                waited_ms = timing.get("queue_time_ms") or 0
                self.engine_ttft_s = (waited_ms + timing["time_to_first_token_ms"]) / 1000
        return reply

    def settle(self, usage: Json) -> None:
        """Read the engine's usage, and correct it in place."""
        self.usage.prompt_tokens = usage.get("prompt_tokens", usage.get("total_tokens"))
        self.usage.completion_tokens = usage.get("completion_tokens") or 0
        self.settle_cached(
            usage.get("prompt_tokens_details"), "cached_tokens", "created_cache_tokens"
        )

    def settle_cached(self, details: Json | None, read_key: str, written_key: str = "") -> None:
        if not details or details.get(read_key) is None:
            return
        cached = reported = details[read_key]
        if self.cached_at_first is not None:
            cached = details[read_key] = min(reported, self.cached_at_first)
        if details.get(written_key) is not None:
            details[written_key] += reported - cached
        self.usage.cached_tokens = cached

    def error_event(self, error: GatewayError) -> bytes:
        return wire.event(self.call.error_body(error)) + wire.DONE


class SplitAnswer(Answer):
    """A list of inputs, sent an engine's batch at a time so that others can run in between."""

    results_field: ClassVar[str] = "data"

    def __init__(self, call: "Call", lists: dict[str, list[Any]]) -> None:
        super().__init__(call)
        self._lists = lists  # the fields to split, each with an entry for every input
        self._done = 0
        self._next = call.prompts
        self.results: list[Any] = []

    def prompts_for(self, seats: int) -> int:
        self._next = min(max(1, seats // self.call.choices), self.call.prompts - self._done)
        return self._next

    def upstream(self) -> Upstream:
        if self._next == self.call.prompts:
            return super().upstream()
        part = {
            name: each[self._done : self._done + self._next] for name, each in self._lists.items()
        }
        return Upstream(self.call.path, self.call.body | part)

    def take(self, reply: Json) -> None:
        if self.reply:
            reply["usage"] = _add_usage(self.reply["usage"], reply["usage"])
        super().take(reply)
        self.generated = 0
        for result in reply[self.results_field]:
            result["index"] += self._done * self.call.choices
            self.results.append(self.keep(result))
        self._done += self._next
        self.complete = self._done == self.call.prompts
        self.reply[self.results_field] = self.results

    def keep(self, result: Json) -> Any:
        # Written out now, part by part: 2,048 vectors at once would stall every other stream.
        return orjson.Fragment(orjson.dumps(result))

    def restart(self) -> None:
        """Finished parts stay."""


def _add_usage(earlier: Json, later: Json) -> Json:
    counts = {key: value for key, value in earlier.items() if isinstance(value, int)}
    return earlier | {key: value + (later.get(key) or 0) for key, value in counts.items()}
