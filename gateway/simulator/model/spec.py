"""The shape and speed of a simulated engine."""

from dataclasses import dataclass
from typing import Literal, get_args

Platform = Literal["spyre", "stock"]
Plugin = Literal["2.6", "2.0", "1.10"]
Task = Literal["generate", "embed", "rerank"]

SPYRE_BLOCK_TOKENS = 64
STOCK_BLOCK_TOKENS = 16
SPYRE_MAX_BATCH_TKV = 131072


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@dataclass(frozen=True)
class EngineSpec:
    """Fields left as None are derived. The properties give the values in force."""

    platform: Platform = "spyre"
    plugin: Plugin = "2.6"
    task: Task = "generate"
    max_model_len: int = 3072
    max_batch_size: int = 16
    chunk_tokens: int = 512
    blocks: int | None = None
    block_tokens: int | None = None
    max_batch_tkv: int | None = None
    prefix_caching: bool = True
    host_blocks: int = 0
    step_s: float = 0.0
    step_token_s: float = 0.0
    """Added to a step for each token that its decoding sequences hold."""
    chunk_s: float = 0.0

    def __post_init__(self) -> None:
        for name, kind in (("platform", Platform), ("plugin", Plugin), ("task", Task)):
            if getattr(self, name) not in get_args(kind):
                raise ValueError(f"{name} must be one of {', '.join(get_args(kind))}")
        sizes = ("max_model_len", "max_batch_size", "chunk_tokens", "blocks", "block_tokens")
        for name in sizes:
            if (size := getattr(self, name)) is not None and size < 1:
                raise ValueError(f"{name} must be at least 1")
        if min(self.step_s, self.step_token_s, self.chunk_s, self.host_blocks) < 0:
            raise ValueError("step_s, step_token_s, chunk_s and host_blocks cannot be negative")
        if self.platform == "spyre":
            self._check_spyre()

    def _check_spyre(self) -> None:
        if self.block_size != SPYRE_BLOCK_TOKENS or self.chunk_tokens % SPYRE_BLOCK_TOKENS:
            raise ValueError("on Spyre a block holds 64 tokens, and a chunk a multiple of 64")
        if self.volume_limit < self.max_model_len:
            raise ValueError("max_batch_tkv must hold one sequence of max_model_len")
        if self.host_blocks:
            raise ValueError("Spyre has no host KV cache")

    @property
    def generation(self) -> Plugin | None:
        """The Spyre plugin in use, or None on a stock engine."""
        return self.plugin if self.platform == "spyre" else None

    @property
    def block_size(self) -> int:
        default = SPYRE_BLOCK_TOKENS if self.platform == "spyre" else STOCK_BLOCK_TOKENS
        return self.block_tokens or default

    @property
    def total_blocks(self) -> int:
        """The pool as vLLM reports it, including the one block that only pads."""
        if self.blocks is not None:
            return self.blocks
        full_batch = self.max_batch_size * -(-self.max_model_len // self.block_size) + 1
        return round_up(full_batch, self.max_batch_size if self.platform == "spyre" else 1)

    @property
    def volume_limit(self) -> int:
        if self.max_batch_tkv is not None:
            return self.max_batch_tkv
        return min(self.max_model_len * self.max_batch_size, SPYRE_MAX_BATCH_TKV)

    def output_room(self, prompt_tokens: int) -> int:
        """The most tokens that can follow a prompt. Spyre counts the prompt in whole blocks."""
        padding = self.block_size if self.platform == "spyre" else 1
        return self.max_model_len - round_up(prompt_tokens, padding)
