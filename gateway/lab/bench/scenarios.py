"""The engines and the traffic that the lanes are measured on."""

import random
from collections.abc import Iterator
from dataclasses import dataclass, replace

from gateway.config.fields import Lane
from gateway.lab.workload import Arrival, Range, Traffic
from gateway.simulator.model import EngineSpec

STEP_S, CHUNK_S = 0.18, 1.44
# At this rate the chats alone keep an engine busy about half the time.
STEPS_BETWEEN_CHATS = 130


@dataclass(frozen=True)
class Scenario:
    name: str
    spec: EngineSpec
    documents: Traffic
    chats: Traffic  # more than are needed: they arrive until the documents are done
    smg_reserved: tuple[int, ...] = ()  # the settings that SMG is tried at

    def at_speed(self, step_s: float) -> "Scenario":
        """The same steps and arrivals, on a faster clock."""
        speed = self.spec.step_s / step_s
        spec = replace(self.spec, step_s=step_s, chunk_s=self.spec.chunk_s / speed)
        chats = self.chats.model_copy(update={"per_s": (self.chats.per_s or 0) * speed})
        return replace(self, spec=spec, chats=chats)

    def varied(
        self, name: str, documents: dict[str, object], chats: dict[str, object]
    ) -> "Scenario":
        return Scenario(
            f"{self.name} {name}",
            self.spec,
            self.documents.model_copy(update=documents),
            self.chats.model_copy(update=chats),
        )


def documents(count: int, prompt: Range, output: Range = (100, 600), **more: object) -> Traffic:
    sizes = {"count": count, "prompt_tokens": prompt, "output_tokens": output}
    return Traffic.model_validate({"tenant": "globex", "lane": Lane.BACKGROUND} | sizes | more)


def chats(step_s: float, prompt: Range, output: Range = (20, 80), **more: object) -> Traffic:
    sizes = {"count": 250, "prompt_tokens": prompt, "output_tokens": output}
    return Traffic.model_validate({"per_s": 1 / (STEPS_BETWEEN_CHATS * step_s)} | sizes | more)


def conversations(count: int, turns: int) -> Iterator[Arrival]:
    """Each turn repeats the last one's prompt, and all start with their tenant's instructions."""
    draws = random.Random(0)
    for number in range(count):
        pieces, at_s = [(7, 200)], draws.uniform(0, 20 * count)
        for _ in range(turns):
            pieces.append((draws.getrandbits(40), draws.randint(100, 400)))
            yield Arrival(at_s, "ab"[number % 2], Lane.INTERACTIVE, tuple(pieces), 40, 40)
            at_s += draws.uniform(20, 60)


_SPYRE = EngineSpec(step_s=STEP_S, chunk_s=CHUNK_S)
EXTRACTION = Scenario(
    "3072/16",
    replace(_SPYRE, max_model_len=3072, max_batch_size=16),
    documents(100, (1000, 2400)),
    chats(STEP_S, (200, 1000)),
    smg_reserved=(2, 4),
)
RETRIEVAL = Scenario(
    "32768/32",
    replace(_SPYRE, max_model_len=32768, max_batch_size=32, blocks=8192),
    documents(24, (6000, 24000)),
    chats(STEP_S, (500, 2000)),
    smg_reserved=(24, 28),
)
_MIXED: dict[str, object] = {"unstreamed": 0.5, "with_tools": 0.4}
# Another shape and other sizes, with bursts, unstreamed calls and tools. Nothing was tuned to it.
MIXED = Scenario(
    "8192/8 mixed",
    replace(_SPYRE, max_model_len=8192, max_batch_size=8, chunk_s=5 * STEP_S),
    documents(50, (300, 6000), (10, 400), prefix_tokens=300, **_MIXED),
    chats(STEP_S, (30, 1500), (5, 150), burst=3, **_MIXED),
    smg_reserved=(2,),
)
REAL = Scenario(
    "1024/4",
    EngineSpec(max_model_len=1024, max_batch_size=4, chunk_tokens=128),
    documents(10, (500, 800), (10, 30)),
    Traffic(count=100, per_s=0.2, prompt_tokens=(20, 80), output_tokens=(8, 20)),
    smg_reserved=(1,),
)
STOCK = EngineSpec(
    platform="stock",
    max_model_len=4096,
    max_batch_size=64,
    chunk_tokens=2048,
    blocks=1200,
    step_s=0.02,
    chunk_s=0.1,
)
STOCK_FLOODS = {
    "400 answers of known length": documents(400, (200, 600), (100, 900)),
    "400 of unknown length": documents(400, (200, 600), (100, 900), open_ended=1),
    "150 of unknown length": documents(150, (200, 600), (100, 900), open_ended=1),
    "400 long, of unknown length": documents(400, (50, 200), (300, 1500), open_ended=1),
}


def _on_plugin_1(scenario: Scenario) -> Scenario:
    """With several tenants, 1.x runs without its prefix cache."""
    spec = replace(scenario.spec, plugin="1.10", prefix_caching=False)
    return replace(scenario, name=f"{scenario.name} on plugin 1.x", spec=spec)


def _with_growing_steps(scenario: Scenario, full_tokens: int) -> Scenario:
    """A lone chat's step takes a third as long as a full batch's."""
    spec = replace(scenario.spec, step_s=STEP_S / 3, step_token_s=2 / 3 * STEP_S / full_tokens)
    return replace(scenario, name=f"{scenario.name} steps grow with the batch", spec=spec)


GROWING = [_with_growing_steps(EXTRACTION, 30_000), _with_growing_steps(RETRIEVAL, 110_000)]
VARIED = [
    variant
    for each in (EXTRACTION, RETRIEVAL)
    for variant in (
        each.varied("one-chunk chats", {}, {"prompt_tokens": (50, 450)}),
        each.varied("bursts of four", {}, {"burst": 4}),
        each.varied("tools and unstreamed", _MIXED, _MIXED),
        each.varied("no max_tokens", {"open_ended": 1}, {"open_ended": 1}),
        _on_plugin_1(each),
    )
]
