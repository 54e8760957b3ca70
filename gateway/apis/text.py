"""What chat and completions share: relaying a stream, assembling one, and continuing one."""

from abc import ABC, abstractmethod
from array import array
from collections import defaultdict
from typing import ClassVar

from gateway.apis import fields, wire
from gateway.apis.answer import Answer, Upstream
from gateway.apis.call import Call
from gateway.apis.carried import CARRIED, holds_across_a_cut
from gateway.apis.wire import BrokenReplyError, Json
from gateway.errors import GatewayError, Outcome

_COUNT_EVERY_CHUNK = {"include_usage": True, "continuous_usage_stats": True}


class TextCall(Call):
    max_tokens_field = "max_tokens"

    def read(self) -> None:
        body = self.body
        self.stream = fields.flag(body, "stream")
        self.choices = fields.count(body, "n") or 1
        self.max_tokens = fields.count(body, "max_tokens")
        self.min_tokens = (fields.count(body, "min_tokens") if body.get("min_tokens") else 0) or 0
        self.needs_schema = fields.has_grammar(body, body.get("response_format"))
        options = fields.mapping(body, "stream_options") if self.stream else {}
        self.wants_usage = fields.flag(options, "include_usage")
        self.wants_running_usage = self.wants_usage and fields.flag(
            options, "continuous_usage_stats"
        )
        self.wants_logprobs = body.get("logprobs") is not None and body["logprobs"] is not False

    @property
    def assembles_exactly(self) -> bool:
        """Whether joining the engine's stream gives the reply that it would have sent whole."""
        differs = (
            "tools",
            "echo",
            "return_token_ids",
            "return_prompt_text",
            "return_token_offsets",
        )
        return not (self.wants_logprobs or any(map(self.body.get, differs)))

    @property
    def continuable(self) -> bool:
        if self.prompts * self.choices > 1 or self.media_items or self.wants_logprobs:
            return False
        return holds_across_a_cut(self.body)


class TextAnswer(Answer, ABC):
    """Streams from the engine even for a client that does not, so that its first token is seen."""

    streamed = True
    whole_object: ClassVar[str]
    # What the engine's whole reply holds and its stream leaves out.
    whole_fields: ClassVar[Json]
    whole_details: ClassVar[Json] = {"created_cache_tokens": None, "multimodal_tokens": None}

    call: TextCall

    def __init__(self, call: TextCall) -> None:
        super().__init__(call)
        self._continuable = call.continuable
        self._asks_for_ids = self._continuable
        self.prompt_ids = array("I")
        self.output_ids = array("I")
        self._head: Json = {}  # the id and time of the first chunk, kept across engine calls
        self._chars = 0
        self._pieces: defaultdict[int, list[Json]] = defaultdict(list)
        self._begin(max_tokens=None)

    def _begin(self, max_tokens: int | None, is_last: bool = True) -> None:
        self._continue_for = max_tokens
        self._is_last = is_last
        self._earlier = len(self.output_ids)
        self._counts: dict[int, int] = {}
        self._finished = 0
        self._leg_ended = False
        self._final: Json | None = None
        self._last_chunk: Json | None = None
        self._replay_ids = array("I")
        self._replay_chars = 0
        self.generated = 0

    # What differs between chat and completions

    @abstractmethod
    def text_of(self, choice: Json) -> str | None:
        """The choice's text, or None if it holds something that token ids cannot rebuild."""

    @abstractmethod
    def choice_with(self, text: str, choice: Json) -> Json:
        """A streamed choice of this API that holds `text`, and ends as `choice` does."""

    @abstractmethod
    def whole_choice(self, pieces: list[Json]) -> Json:
        """The choice of a whole reply, from its streamed pieces."""

    # Stopping and going on

    @property
    def can_continue(self) -> bool:
        # Until some text has come, a reasoning parser may be holding tokens back.
        caught_up = not self._replay_ids
        return self._continuable and self._chars > 0 and bool(self.prompt_ids) and caught_up

    @property
    def can_restart(self) -> bool:
        return self._continuable or not self.delivered

    @property
    def ended(self) -> bool:
        return self._finished == self.call.prompts * self.call.choices

    @property
    def begun(self) -> bool:
        return bool(self._counts)  # a tool parser may hide the first tokens, but not the role

    @property
    def prefilled(self) -> bool:
        sequences = self.call.prompts * self.call.choices
        return self.begun if sequences == 1 else sum(map(bool, self._counts.values())) == sequences

    def continue_for(self, max_tokens: int, is_last: bool) -> None:
        """Make the next engine call go on from `output_ids`, which must end a character."""
        self.usage.completion_tokens = len(self.output_ids)
        self._begin(max_tokens, is_last)

    def restart(self) -> None:
        """Send the client's request again. What the client already has must then recur."""
        seen_ids, seen_chars = self.output_ids + self._replay_ids, self._chars + self._replay_chars
        self.output_ids, self._chars = array("I"), 0
        self._pieces.clear()
        super().restart()
        self._begin(max_tokens=None)
        if self.delivered and seen_chars:
            self._replay_ids, self._replay_chars = seen_ids, seen_chars

    def upstream(self) -> Upstream:
        body = self.call.body
        streaming = {"stream": True, "stream_options": _COUNT_EVERY_CHUNK}
        if self._asks_for_ids:
            streaming["return_token_ids"] = True
        if self._continue_for is None:
            return Upstream(self.call.path, body | streaming)
        rest = {
            "prompt": (self.prompt_ids + self.output_ids).tolist(),
            "max_tokens": self._continue_for,
            "min_tokens": min(self._continue_for, max(0, self.call.min_tokens - self._earlier)),
        }
        carried = {name: body[name] for name in body.keys() & CARRIED}
        return Upstream("/v1/completions", carried | streaming | rest)

    # The stream

    def feed(self, data: bytes) -> bytes:
        if data == b"[DONE]":
            return b""
        chunk = wire.parse_reply(data)
        if not self._head:
            self._head = {key: chunk.get(key) for key in ("id", "object", "created")}
        if not chunk["choices"]:
            self._final = chunk
            return b""
        usage = chunk.pop("usage", None)
        if not self._read_choices(chunk, usage):
            return b""
        if not self.call.stream:
            for choice in chunk["choices"]:
                self._pieces[choice["index"]].append(choice)
            return b""
        chunk.update(self._head)
        self.relabel(chunk)
        if usage and self.call.wants_running_usage:
            chunk["usage"] = self._overall(usage)
        if self.ended:
            self._last_chunk = chunk  # held, as the usage chunk may bring its fingerprint
            return b""
        self.delivered = True
        return wire.event(chunk)

    def _read_choices(self, chunk: Json, usage: Json | None) -> bool:
        """Count what a chunk holds. Returns whether the client should see it."""
        choices, wanted = chunk["choices"], True
        for place, choice in enumerate(choices):
            if choice.get("finish_reason") == "abort":
                raise BrokenReplyError("it aborted the request")
            if self._asks_for_ids:
                self._take_prompt_ids(chunk if "prompt_token_ids" in chunk else choice)
                choice, wanted = self._take_tokens(choice)
                choices[place] = choice
            self._count(choice, usage)
            if choice.get("finish_reason"):
                self._finish(choice)
        return wanted

    def _finish(self, choice: Json) -> None:
        if self._is_last or choice["finish_reason"] != "length":
            self._finished += 1
        else:
            self._leg_ended, choice["finish_reason"] = True, None

    def _take_prompt_ids(self, holder: Json) -> None:
        if ids := holder.get("prompt_token_ids"):
            holder["prompt_token_ids"] = None
            self.prompt_ids = self.prompt_ids or array("I", ids)

    def _take_tokens(self, choice: Json) -> tuple[Json, bool]:
        ids = choice.get("token_ids") or ()
        if ids:
            choice["token_ids"] = None
            self.output_ids.extend(ids)
        if self._continue_for is not None:
            choice = self.choice_with(choice["text"], choice)
        text = self.text_of(choice)
        if text is None or (text and not ids):
            self._continuable = False
        self._chars += len(text or "")
        if self._replay_ids:
            return self._skip_replayed(choice, array("I", ids), text or "")
        return choice, True

    def _skip_replayed(self, choice: Json, ids: "array[int]", text: str) -> tuple[Json, bool]:
        if ids[: len(self._replay_ids)] != self._replay_ids[: len(ids)]:
            raise GatewayError(
                Outcome.ENGINE_ERROR, "The engine failed, and this answer could not be continued."
            )
        del self._replay_ids[: len(ids)]
        new_text = text[self._replay_chars :]
        self._replay_chars = max(0, self._replay_chars - len(text))
        return self.choice_with(new_text, choice), bool(new_text or choice.get("finish_reason"))

    def _count(self, choice: Json, usage: Json | None) -> None:
        index = choice["index"]
        before = self._counts.get(index, 0)
        tokens = self._counts[index] = usage["completion_tokens"] if usage else before + 1
        self.usage.completion_tokens += tokens - before
        self.generated = max(self.generated, tokens)
        if usage and self.usage.prompt_tokens is None:
            self.usage.prompt_tokens = usage["prompt_tokens"] * self.call.prompts

    def _overall(self, usage: Json) -> Json:
        """An engine call's usage as that of the whole answer: earlier output is not prompt."""
        if self._continue_for is not None:
            usage["prompt_tokens"] -= self._earlier
            usage["completion_tokens"] += self._earlier
        return usage

    def end(self) -> bytes:
        if self._leg_ended:
            return b""
        if not self.ended:
            raise BrokenReplyError("its stream ended early")
        final = self._final or {"choices": [], "usage": self._counted_usage()}
        self.settle(self._overall(final["usage"]) if self._final else final["usage"])
        final = self.relabel(final | self._head)
        self.complete = True
        if self.call.stream:
            return self._closing_events(final)
        self.reply = self._assemble(final)
        return b""

    def _counted_usage(self) -> Json:
        prompt, completion = self.usage.prompt_tokens or 0, self.usage.completion_tokens
        counts = prompt, completion, prompt + completion
        return dict(
            zip(("prompt_tokens", "completion_tokens", "total_tokens"), counts, strict=True)
        )

    def _closing_events(self, final: Json) -> bytes:
        last = self._last_chunk or {}
        final.pop("metrics", None)
        if self.call.wants_usage:
            return wire.event(last) + wire.event(final) + wire.DONE
        if "system_fingerprint" in final:
            last["system_fingerprint"] = final["system_fingerprint"]
        return wire.event(last) + wire.DONE

    def _assemble(self, final: Json) -> Json:
        usage = {"prompt_tokens_details": None, "completion_tokens_details": None} | final["usage"]
        if details := usage["prompt_tokens_details"]:
            usage["prompt_tokens_details"] = self.whole_details | details
        choices = [self.whole_choice(pieces) for _, pieces in sorted(self._pieces.items())]
        whole = {"object": self.whole_object, "choices": choices, "usage": usage}
        return self.whole_fields | final | whole | {"model": self.call.model}
