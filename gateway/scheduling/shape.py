"""What an engine can hold, and its arithmetic for one sequence."""

from dataclasses import dataclass
from enum import StrEnum


class Rules(StrEnum):
    """Which scheduler the engine runs."""

    PAUSING = "pausing"  # Spyre plugin 2.4 on: reserves blocks, pauses when over the volume limit
    WORST_CASE = "worst-case"  # 2.0 to 2.3: admits only what can never pass the volume limit
    ALIGNED = "aligned"  # 1.x: the same, and every answer must fit after the longest sequence
    STOCK = "stock"  # reserves nothing, preempts when out of blocks
    POOLING = "pooling"  # embeddings and reranking: whole batches, no KV cache


_SPYRE_RULES = frozenset({Rules.PAUSING, Rules.WORST_CASE, Rules.ALIGNED})


@dataclass(frozen=True, slots=True)
class Shape:
    rules: Rules
    context: int
    seats: int
    blocks: int  # usable: the engine keeps one more for padding
    block_tokens: int
    chunk_tokens: int
    volume: int = 0  # Spyre's limit on batch size x longest sequence
    prefix_caching: bool = True
    host_blocks: int = 0
    follows_schema: bool = True

    @property
    def spyre(self) -> bool:
        return self.rules in _SPYRE_RULES

    def blocks_for(self, tokens: int) -> int:
        return -(-tokens // self.block_tokens)

    def padded(self, tokens: int) -> int:
        """The room that a prompt takes: Spyre pads it to whole blocks."""
        return self.blocks_for(tokens) * self.block_tokens if self.spyre else tokens

    def allowance(self, prompt_tokens: int, max_tokens: int | None) -> int:
        """The most tokens that the engine will let this prompt produce."""
        room = self.context - self.padded(prompt_tokens)
        return max(0, room if max_tokens is None else min(room, max_tokens))

    def chunks(self, prompt_tokens: int, cached_tokens: int) -> float:
        """Prefill work. On Spyre only whole chunks are skipped, and the last one always runs."""
        if not self.spyre:
            return max(1, prompt_tokens - cached_tokens) / self.chunk_tokens
        left = self.padded(prompt_tokens) - cached_tokens
        return max(1, -(-left // self.chunk_tokens))

    def next_slice(self, prompt_tokens: int, cached_tokens: int) -> int:
        """The longest prefix that costs one chunk and wastes none.

        Spyre pads the first chunk, so its chunk boundaries count back from the prompt's end.
        """
        if not self.spyre:
            return cached_tokens + self.chunk_tokens
        later_chunks = int(self.chunks(prompt_tokens, cached_tokens)) - 1
        return self.padded(prompt_tokens) - later_chunks * self.chunk_tokens
