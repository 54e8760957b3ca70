"""What one engine holds, and which of its limits binds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import pairwise

import httpx

from gateway.config.engine import EngineConfig
from gateway.engines.client import Access
from gateway.engines.known_shapes import KnownShape, shape_warning
from gateway.engines.probe import describe
from gateway.engines.readings import Readings, parse_readings
from gateway.lab.plan.model import Model, kv_bytes_per_token
from gateway.scheduling.shape import Rules, Shape

GIB = 1 << 30
ASK_TIMEOUT_S = 3
CURRENT_PLUGIN = "2.6"
_ANY_2 = (None, "2", "2.x")
MAX_UNLISTED_CONTEXT = 32768  # the plugin lowers anything above this

Size = tuple[int, int | None]  # a request's prompt tokens and `max_tokens`


@dataclass(frozen=True)
class Fit:
    """How many requests of one size each limit allows at once."""

    prompt_tokens: int
    max_tokens: int | None
    requests: int
    binds: list[str]
    allowed_by: dict[str, int]


@dataclass
class Capacity:
    engine: str
    model: str
    platform: str
    cards: int
    model_source: str
    kv_bytes_per_token: int | None
    shape: Shape | None = None
    blocks_source: str | None = None
    kv_cache_gib: float | None = None
    supported: bool | None = None  # by the Spyre plugin's table; None where that does not apply
    nearest_supported: KnownShape | None = None
    fits: list[Fit] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)


def size_engine(
    engine: EngineConfig, model: Model, kv_cache_gib: float | None = None, offline: bool = True
) -> Capacity:
    """`kv_cache_gib` is the device memory that a stock engine has left for its KV cache."""
    token_bytes = kv_bytes_per_token(engine, model.architecture)
    found = Capacity(
        engine.name, engine.model, engine.platform, engine.world_size, model.source, token_bytes
    )
    listed_context, readings = (None, Readings()) if offline or engine.launch else _ask(engine)
    context = min(filter(None, (listed_context, engine.max_model_len)), default=None)
    if context is None:
        found.notes.append("Its context is unknown: start the engine, or set `max_model_len`.")
        return found
    engine = engine.model_copy(update={"max_model_len": context})
    known = _look_up(engine, model, found)
    if engine.on_cards and not known:
        context = min(context, MAX_UNLISTED_CONTEXT)
    shape = _describe(engine, context, readings)
    if shape.rules is not Rules.POOLING:
        shape = _with_blocks(shape, engine, found, known, readings, kv_cache_gib)
    found.shape = shape
    if known and shape.volume and shape.volume < (known.volume or known.context * known.seats):
        found.notes.append("The plugin allows this shape more volume than `max_batch_tkv` does.")
    if token_bytes is None and engine.task == "generate":
        found.notes.append("Its model is unknown. Give its config.json with --model-config.")
    return found


def fit(shape: Shape, prompt_tokens: int, max_tokens: int | None) -> Fit:
    """Requests that share no prefix, each run to its limit."""
    output_tokens = shape.allowance(prompt_tokens, max_tokens)
    if output_tokens < 1 or prompt_tokens + (max_tokens or 1) > shape.context:
        return Fit(prompt_tokens, max_tokens, 0, ["context"], {})
    length = prompt_tokens + output_tokens
    allowed = {"seats": shape.seats, "blocks": shape.blocks // shape.blocks_for(length)}
    if shape.spyre:
        # A pausing engine reserves blocks for an open-ended answer, but no volume.
        grows = max_tokens is not None or shape.rules is not Rules.PAUSING
        allowed["volume"] = shape.volume // shape.padded(length if grows else prompt_tokens + 1)
    least = min(allowed.values())
    binds = [limit for limit, count in allowed.items() if count == least]
    return Fit(prompt_tokens, max_tokens, least, binds, allowed)


def typical_sizes(shape: Shape) -> Sequence[Size]:
    """From a chat to a full context, and a chat that leaves `max_tokens` out."""
    output = min(512, shape.context // 8)
    chat = min(1024, shape.context // 4)
    prompts = sorted({chat, shape.context // 4, shape.context // 2, shape.context - output})
    return [*((prompt, output) for prompt in prompts), (chat, None)]


def _look_up(engine: EngineConfig, model: Model, found: Capacity) -> KnownShape | None:
    if engine.platform != "spyre" or (engine.launch and engine.launch.cpu):
        return None
    if model.known is None:
        if model.architecture:
            found.supported = False
            found.notes.append("The Spyre plugin does not list this model.")
        return None
    known = model.known.find(engine)
    found.supported = known is not None
    if warning := shape_warning(engine, model.known):
        found.nearest_supported = model.known.nearest(engine)
        found.notes.append(warning)
    return known


def _describe(engine: EngineConfig, context: int, readings: Readings) -> Shape:
    """What the gateway would find. An engine that is not running is taken to be current."""
    if engine.platform == "spyre" and not readings.cache_config and engine.plugin in _ANY_2:
        engine = engine.model_copy(update={"plugin": CURRENT_PLUGIN})
    shape = describe(engine, context, None, readings)
    if not shape.spyre and (block_tokens := _number_after(engine, "--block-size")):
        shape = replace(shape, block_tokens=block_tokens)
    return replace(
        shape, prefix_caching=shape.prefix_caching and engine.prefix_caching is not False
    )


def _with_blocks(
    shape: Shape,
    engine: EngineConfig,
    found: Capacity,
    known: KnownShape | None,
    readings: Readings,
    kv_cache_gib: float | None,
) -> Shape:
    block_gib = (found.kv_bytes_per_token or 0) * shape.block_tokens / GIB
    full_batch = shape.seats * shape.blocks_for(shape.context) + 1
    multiple = shape.seats if shape.spyre else 1
    sources = {
        "the running engine": readings.cache_config and shape.blocks + 1,
        "launch.args": _number_after(engine, "--num-gpu-blocks-override") // multiple * multiple,
        "the plugin's table": known and known.blocks,
        "--kv-cache-gib": not shape.spyre and block_gib and int((kv_cache_gib or 0) / block_gib),
        "a full batch": math.ceil(full_batch / multiple) * multiple,
    }
    found.blocks_source, total = next(
        (s, n) for s, n in sources.items() if isinstance(n, int) and n
    )
    if found.blocks_source == "a full batch" and not shape.spyre:
        found.notes.append("A full batch is assumed to fit. Give its memory with --kv-cache-gib.")
    found.kv_cache_gib = total * block_gib or None
    host_blocks = int((engine.host_kv_cache_gib or 0) / block_gib) if block_gib else 0
    return replace(shape, blocks=total - 1, host_blocks=host_blocks or shape.host_blocks)


def _number_after(engine: EngineConfig, flag: str) -> int:
    args = engine.launch.args if engine.launch else []
    words = [part for word in args for part in word.split("=", 1)]
    values = [after for word, after in pairwise(words) if word.replace("_", "-") == flag]
    return int(values[-1]) if values and values[-1].isdecimal() else 0


def _ask(engine: EngineConfig) -> tuple[int | None, Readings]:
    """An attached engine's context and cache, if it is running. No prompt is sent."""
    access, url = Access.read(engine), str(engine.url).rstrip("/").removesuffix("/v1")
    headers = {"authorization": f"Bearer {access.api_key}"} if access.api_key else {}
    try:
        with httpx.Client(
            headers=headers, verify=access.tls(), timeout=ASK_TIMEOUT_S, trust_env=False
        ) as http:
            listed = http.get(f"{url}/v1/models").raise_for_status().json()["data"][0]
            return listed.get("max_model_len"), parse_readings(http.get(f"{url}/metrics").content)
    except (httpx.HTTPError, ValueError, LookupError):
        return None, Readings()
