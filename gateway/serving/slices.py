"""A long prompt's growing prefixes, each sent so that the engine caches one more chunk of it."""

from gateway.apis.answer import Answer, Upstream
from gateway.apis.wire import Json
from gateway.scheduling.job import Reservation
from gateway.serving.sizing import Prompt


class Slices:
    def __init__(self, answer: Answer, prompt: Prompt, salt: str) -> None:
        self.count = 0
        self._answer, self._prompt, self._salt = answer, prompt, salt
        self._warmed_tokens = -1

    def next(self, reservation: Reservation) -> Upstream:
        self.count += 1
        prefix = self._prompt.ids[: reservation.prompt_tokens].tolist()
        body = {"prompt": prefix, "max_tokens": 1, "cache_salt": self._salt}
        return Upstream("/v1/completions", body)

    def take(self, reservation: Reservation, reply: Json, answer_tried: bool) -> None:
        """Stop slicing in vain, and keep the client's `cached_tokens` free of our own slices."""
        details = (reply.get("usage") or {}).get("prompt_tokens_details") or {}
        if (cached_tokens := details.get("cached_tokens")) is None:
            return
        shape, surplus = reservation.ledger.shape, cached_tokens - reservation.cached_tokens
        misled = abs(surplus) >= max(1, shape.chunk_tokens - shape.block_tokens)
        if misled:  # the engine has far more of the prompt, or far less, than the index says
            reservation.job.sliceable = False
        if not answer_tried and cached_tokens > self._warmed_tokens:
            # A slice cannot show a hit longer than itself, so then the real call reports it.
            self._answer.cached_at_first = None if misled and surplus > 0 else cached_tokens
        self._warmed_tokens = reservation.prompt_tokens
