"""What is known of a model without its weights."""

from dataclasses import dataclass
from importlib import import_module
from pathlib import Path

from gateway.config.engine import EngineConfig
from gateway.engines.known_shapes import (
    Architecture,
    KnownModel,
    identify,
    model_path_of,
    read_architecture,
)
from gateway.errors import ConfigError


@dataclass(frozen=True)
class Model:
    source: str  # where its architecture came from
    architecture: Architecture | None
    known: KnownModel | None


def find_model(engine: EngineConfig, config_json: Path | None, offline: bool) -> Model:
    path = model_path_of(engine)
    architecture = read_architecture(config_json or Path(path))
    if config_json and architecture is None:
        raise ConfigError(f"{config_json} is not a model's config.json")
    if architecture is None and engine.launch:
        architecture = _from_hub(path, offline)
    known = identify(path, architecture)
    if architecture:
        return Model("config.json", architecture, known)
    if known:
        return Model("the plugin's table", known.architecture | {"head_dim": known.head_dim}, known)
    return Model("unknown", None, None)


def kv_bytes_per_token(engine: EngineConfig, architecture: Architecture | None) -> int | None:
    """Keys and values of every attention layer, summed over the cards."""
    if architecture is None or engine.task != "generate":
        return None
    text = architecture.get("text_config") or architecture
    try:
        heads = text["num_attention_heads"]
        # A card cannot hold part of a head, so with more cards than heads they are copied.
        kv_heads = max(text.get("num_key_value_heads") or heads, engine.world_size)
        width = 2 * kv_heads * (text.get("head_dim") or text["hidden_size"] // heads)
        if rank := text.get("kv_lora_rank"):  # latent attention: one vector, on every card
            width = (rank + text["qk_rope_head_dim"]) * engine.world_size
        kinds = text.get("layer_types") or ["attention"] * text["num_hidden_layers"]
        layers = sum("attention" in kind and "linear" not in kind for kind in kinds)
        return int(layers * width * _value_bytes(engine, architecture))
    except (KeyError, TypeError, ZeroDivisionError):
        return None


def _value_bytes(engine: EngineConfig, architecture: Architecture) -> int:
    if engine.platform == "spyre":
        quantisation = architecture.get("quantization_config") or {}
        return 1 if quantisation.get("format") == "float-quantized" else 2
    return 1 if (engine.kv_cache_dtype or "").startswith("fp8") else 2


def _from_hub(model_id: str, offline: bool) -> Architecture | None:
    """Through Hugging Face's own client, which comes with vLLM and knows its cache and tokens."""
    if model_id.count("/") != 1 or model_id.startswith("/"):
        return None
    try:
        download = import_module("huggingface_hub").hf_hub_download
        return read_architecture(Path(download(model_id, "config.json", local_files_only=offline)))
    except Exception:  # missing, gated or unreachable, in any of several libraries' words
        return None
