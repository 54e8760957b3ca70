"""The models and shapes that the Spyre plugin (2.6.3) is known to run.

The plugin looks for the model's architecture and the exact shape. Anything else loses its tuned
settings, and may not fit the cards.
"""

import json
import math
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from gateway.config.engine import EngineConfig

Architecture = dict[str, Any]  # fields of a model's `config.json`


@dataclass(frozen=True)
class KnownShape:
    cards: int
    context: int
    seats: int
    blocks: int | None = None  # by default, a full batch
    volume: int | None = None  # by default, context x seats

    def __str__(self) -> str:
        return f"world_size {self.cards}, max_model_len {self.context}, max_batch_size {self.seats}"


@dataclass(frozen=True)
class KnownModel:
    name: str
    architecture: Architecture
    shapes: tuple[KnownShape, ...]
    head_dim: int | None = None  # where it is not hidden size / heads

    def find(self, engine: EngineConfig) -> KnownShape | None:
        asked = engine.world_size, engine.max_model_len, engine.max_batch_size
        return next((s for s in self.shapes if (s.cards, s.context, s.seats) == asked), None)

    def nearest(self, engine: EngineConfig) -> KnownShape:
        """By ratios. Context counts double, since it decides which requests can run at all."""

        def distance(shape: KnownShape) -> float:
            context = shape.context / (engine.max_model_len or shape.context)
            ratios = (
                context**2,
                shape.cards / engine.world_size,
                shape.seats / engine.max_batch_size,
            )
            return sum(abs(math.log(ratio)) for ratio in ratios)

        return min(self.shapes, key=distance)


def _decoder(layers: int, hidden: int, vocabulary: int, positions: int = 131072) -> Architecture:
    return {
        "num_hidden_layers": layers,
        "max_position_embeddings": positions,
        "hidden_size": hidden,
        "vocab_size": vocabulary,
        "num_key_value_heads": 8,
        "num_attention_heads": 32,
    }


def _with_vision(kind: str, text: Architecture, layers: int, hidden: int) -> Architecture:
    vision = {"num_hidden_layers": layers, "hidden_size": hidden, "num_attention_heads": 16}
    return {"model_type": kind, "text_config": text, "vision_config": vision}


def _mistral(name: str, text: Architecture, small: KnownShape) -> KnownModel:
    architecture = _with_vision("pixtral", text, layers=24, hidden=1024)
    return KnownModel(f"mistralai/{name}", architecture, (small, _LONG), head_dim=128)


def _encoder(name: str, kind: str, layers: int, shape: KnownShape, **more: int) -> KnownModel:
    vocabulary = 50265 if kind == "roberta" else 250002
    architecture = {"model_type": kind, "num_hidden_layers": layers, "vocab_size": vocabulary}
    return KnownModel(name, architecture | more, (shape,))


_SHORT = KnownShape(1, 3072, 16)
_LONG = KnownShape(4, 32768, 32, blocks=8192, volume=131072)
_GRANITE_SHAPES = (_SHORT, KnownShape(1, 8192, 4), KnownShape(2, 8192, 4), _LONG)
_FP8_SHAPES = (_SHORT, replace(_LONG, context=16384, seats=4), _LONG)
_POOLED = KnownShape(1, 512, 64)

_GRANITE_3 = {"model_type": "granite", **_decoder(40, 4096, 49159)}
_GRANITE_4 = {"model_type": "granite", **_decoder(40, 4096, 100352)}
_HYBRID = _GRANITE_4 | {"model_type": "granitemoehybrid", "num_experts_per_tok": 0}
_FP8 = {"quantization_config": {"format": "float-quantized"}}

MODELS = (
    KnownModel("ibm-granite/granite-3.3-8b-instruct", _GRANITE_3, _GRANITE_SHAPES),
    KnownModel("ibm-granite/granite-3.3-8b-instruct-FP8", _GRANITE_3 | _FP8, _FP8_SHAPES),
    KnownModel("ibm-granite/granite-4-8b-dense", _GRANITE_4, _GRANITE_SHAPES),
    KnownModel("ibm-granite/granite-4-8b-dense-hybrid", _HYBRID, _GRANITE_SHAPES),
    KnownModel("ibm-granite/granite-4.1-8b-fp8", _GRANITE_4 | _FP8, _FP8_SHAPES),
    KnownModel("ibm-granite/granite-4.2-8b", _GRANITE_4, _GRANITE_SHAPES),
    KnownModel("ibm-granite/granite-4.2-8b-fp8", _GRANITE_4 | _FP8, _FP8_SHAPES),
    KnownModel(
        "ibm-granite/granite-4.1-30b",
        _GRANITE_4 | {"num_hidden_layers": 64},
        (replace(_LONG, blocks=2080),),
    ),
    KnownModel(
        "ibm-granite/swa-20b",
        _GRANITE_4 | {"model_type": "granite_swa", "num_hidden_layers": 44},
        (_LONG,),
    ),
    KnownModel(
        "ibm-granite/granite-vision-3.3-2b",
        _with_vision("llava_next", _decoder(40, 2048, 49156), layers=27, hidden=1152),
        (KnownShape(1, 8192, 16), KnownShape(2, 16384, 16, volume=131072), _LONG),
    ),
    KnownModel(
        "meta-llama/Llama-3.1-8B-Instruct",
        {"model_type": "llama", **_decoder(32, 4096, 128256)},
        _FP8_SHAPES,
    ),
    _mistral(
        "Mistral-Small-3.2-24B-Instruct-2506", _decoder(40, 5120, 131072), KnownShape(2, 8192, 32)
    ),
    _mistral(
        "Ministral-3-14B-Instruct-2512-BF16",
        _decoder(40, 5120, 131072, positions=262144),
        KnownShape(1, 4096, 32),
    ),
    _mistral(
        "Ministral-3-8B-Instruct-2512-BF16",
        _decoder(34, 4096, 131072, positions=262144),
        KnownShape(1, 4096, 32),
    ),
    _encoder("ibm-granite/granite-embedding-30m-english", "roberta", 6, _POOLED),
    _encoder("ibm-granite/granite-embedding-107m-multilingual", "xlm-roberta", 6, _POOLED),
    _encoder("ibm-granite/granite-embedding-125m-english", "roberta", 12, _POOLED),
    _encoder("ibm-granite/granite-embedding-278m-multilingual", "xlm-roberta", 12, _POOLED),
    _encoder("intfloat/multilingual-e5-large", "xlm-roberta", 24, _POOLED),
    _encoder("intfloat/multilingual-e5-large-instruct", "xlm-roberta", 24, KnownShape(1, 512, 4)),
    _encoder(
        "BAAI/bge-reranker-v2-m3",
        "xlm-roberta",
        24,
        KnownShape(1, 8192, 1),
        max_position_embeddings=8194,
    ),
    _encoder("BAAI/bge-reranker-large", "xlm-roberta", 24, _POOLED, max_position_embeddings=514),
    _encoder("sentence-transformers/all-roberta-large-v1", "roberta", 24, KnownShape(1, 128, 8)),
)


def model_path_of(engine: EngineConfig) -> str:
    """An attached engine has only the name that it serves."""
    return engine.launch.model_path if engine.launch else engine.served_model or engine.model


def read_architecture(path: Path) -> Architecture | None:
    """A `config.json`, or the one in a model's folder. None if there is none to read."""
    try:
        found = json.loads((path / "config.json" if path.is_dir() else path).read_bytes())
    except (OSError, ValueError):
        return None
    return found if isinstance(found, dict) else None


def identify(model_path: str, architecture: Architecture | None) -> KnownModel | None:
    """By architecture, as the plugin does. Without one, by the last part of the path."""
    named = [each for each in MODELS if _plain_name(each.name) == _plain_name(model_path)]
    if architecture is None:
        return next(iter(named), None)
    if architecture.get("model_type") == "mistral3":  # vLLM renames it while loading
        architecture = architecture | {"model_type": "pixtral"}
    matches = [each for each in MODELS if _contains(architecture, each.architecture)]
    return max(matches, key=lambda each: (len(each.architecture), each in named), default=None)


def shape_warning(engine: EngineConfig, model: KnownModel | None) -> str | None:
    """Why the plugin would not recognise this engine on cards, and what is closest."""
    if model is None or model.find(engine):
        return None
    asked = KnownShape(engine.world_size, engine.max_model_len or 0, engine.max_batch_size)
    return (
        f"{asked} is not a shape that the Spyre plugin lists for {model.name}, so it may not fit "
        f"the cards. The nearest supported shape is {model.nearest(engine)}."
    )


def _plain_name(path: str) -> str:
    return re.sub(r"[^a-z0-9]", "", Path(path).name.lower())


def _contains(found: Any, wanted: Any) -> bool:
    if not isinstance(wanted, dict):
        return bool(found == wanted)
    return isinstance(found, dict) and all(_contains(found.get(k), v) for k, v in wanted.items())
