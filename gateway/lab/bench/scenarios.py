"""The engines and the traffic that the lanes are measured on."""

from dataclasses import dataclass, replace

from gateway.config.fields import Lane
from gateway.lab.workload import Range, Traffic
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


def documents(count: int, prompt_tokens: Range, output_tokens: Range = (100, 600)) -> Traffic:
    return Traffic(
        tenant="globex",
        lane=Lane.BACKGROUND,
        count=count,
        prompt_tokens=prompt_tokens,
        output_tokens=output_tokens,
    )


def chats(step_s: float, prompt_tokens: Range, output_tokens: Range = (20, 80)) -> Traffic:
    per_s = 1 / (STEPS_BETWEEN_CHATS * step_s)
    return Traffic(count=400, per_s=per_s, prompt_tokens=prompt_tokens, output_tokens=output_tokens)


EXTRACTION = Scenario(
    "3072/16",
    EngineSpec(max_model_len=3072, max_batch_size=16, step_s=STEP_S, chunk_s=CHUNK_S),
    documents(100, (1000, 2400)),
    chats(STEP_S, (200, 1000)),
)
RETRIEVAL = Scenario(
    "32768/32",
    EngineSpec(max_model_len=32768, max_batch_size=32, blocks=8192, step_s=STEP_S, chunk_s=CHUNK_S),
    documents(24, (6000, 24000)),
    chats(STEP_S, (500, 2000)),
)
_MIXED: dict[str, object] = {"unstreamed": 0.5, "with_tools": 0.4}
VARIED = [
    EXTRACTION.varied("one-chunk chats", {}, {"prompt_tokens": (50, 450)}),
    RETRIEVAL.varied("one-chunk chats", {}, {"prompt_tokens": (50, 450)}),
    EXTRACTION.varied("bursts", {}, {"burst": 4}),
    EXTRACTION.varied("tools and unstreamed", _MIXED, _MIXED),
    RETRIEVAL.varied("bursts", {}, {"burst": 4}),
    RETRIEVAL.varied("tools and unstreamed", _MIXED, _MIXED),
]
