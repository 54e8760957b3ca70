"""A set of engines that serve one model, as the replay needs it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from gateway.config.schema import Lanes
from gateway.lab.replay import Replay
from gateway.scheduling.shape import Rules, Shape
from gateway.scheduling.timing import ASSUMED_CHUNK_STEPS, ASSUMED_STEP_S
from gateway.simulator.model.spec import EngineSpec, Plugin

ASSUMED_CHUNK_TOKENS = 512
_PLUGINS: dict[Rules, Plugin] = {Rules.WORST_CASE: "2.0", Rules.ALIGNED: "1.10"}


@dataclass(frozen=True, kw_only=True)
class Speed:
    step_s: float = ASSUMED_STEP_S
    step_token_s: float = 0  # added to a step for each token that its batch holds
    chunk_s: float = ASSUMED_STEP_S * ASSUMED_CHUNK_STEPS
    chunk_tokens: int = ASSUMED_CHUNK_TOKENS
    source: Literal["measured", "given", "assumed"] = "assumed"


@dataclass(frozen=True)
class Unit:
    """One engine."""

    cards: int
    shape: Shape
    speed: Speed = Speed()

    def __str__(self) -> str:
        return f"{self.cards}/{self.shape.context}/{self.shape.seats}"

    @property
    def spec(self) -> EngineSpec:
        shape, speed = self.shape, self.speed
        return EngineSpec(
            platform="spyre" if shape.spyre else "stock",
            plugin=_PLUGINS.get(shape.rules, "2.6"),
            max_model_len=shape.context,
            max_batch_size=shape.seats,
            chunk_tokens=shape.chunk_tokens,
            blocks=shape.blocks + 1,
            block_tokens=shape.block_tokens,
            max_batch_tkv=shape.volume or None,
            prefix_caching=shape.prefix_caching,
            host_blocks=shape.host_blocks,
            step_s=speed.step_s,
            step_token_s=speed.step_token_s,
            chunk_s=speed.chunk_s * shape.chunk_tokens / speed.chunk_tokens,
        )


@dataclass(frozen=True)
class Policy:
    """The gateway's settings that bear on scheduling."""

    lanes: Lanes = field(default_factory=Lanes)
    shares: Mapping[str, float] = field(default_factory=dict)

    def replay(self, units: Sequence[Unit]) -> Replay:
        return Replay([unit.spec for unit in units], self.lanes, self.shares, coasting=True)


def name_of(units: Sequence[Unit]) -> str:
    return " + ".join(f"{copies} x {name}" for name, copies in Counter(map(str, units)).items())
