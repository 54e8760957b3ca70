"""Finding out what a running engine is, and how much it holds."""

from dataclasses import dataclass, replace

from gateway.apis import wire
from gateway.apis.wire import EngineRefusalError, Json
from gateway.config.engine import SPYRE_BLOCK_TOKENS, SPYRE_MAX_BATCH_TKV, EngineConfig
from gateway.engines.canary import Isolation, Verdict, run_canary
from gateway.engines.client import EngineClient
from gateway.engines.launch import default_chunk_tokens, is_plugin_1, version_of
from gateway.engines.readings import Readings, read_metrics
from gateway.scheduling.shape import Rules, Shape

FIRST_VLLM_OF_PLUGIN_2 = (0, 19)
STOCK_BLOCK_TOKENS = 16
MAX_SEATS_ON_CARDS = 32  # the plugin lowers anything above this


class EngineDownError(Exception):
    """Why an engine cannot serve, in words for its operator."""


@dataclass(frozen=True)
class Findings:
    version: str | None
    shape: Shape
    verdict: Verdict
    can_abort: bool


async def examine(client: EngineClient, config: EngineConfig) -> Findings:
    """Ask the engine about itself, and then test it. Nothing else may be sent to it meanwhile."""
    listed = _find_model(wire.parse_reply(await client.get("/v1/models")), config)
    client.model = listed["id"]
    version = await _version(client)
    readings = await read_metrics(client) or Readings()
    contexts = list(filter(None, (listed.get("max_model_len"), config.max_model_len)))
    if not contexts:
        raise EngineDownError("it does not report its context length; set `max_model_len`")
    shape = describe(config, min(contexts), version, readings)
    verdict = await run_canary(client, shape)
    # Slices and shared prefixes are counted on only where reuse has been seen.
    shape = replace(shape, prefix_caching=verdict.isolation in (Isolation.SALTED, Isolation.LEAKS))
    return Findings(version, shape, verdict, can_abort=shape.rules is not Rules.ALIGNED)


def abilities(findings: Findings) -> dict[str, bool]:
    if findings.shape.rules is Rules.POOLING:
        return {"isolate": True}
    return {
        "isolate": findings.verdict.isolates,
        "yield": findings.can_abort,
        "follow a schema": findings.shape.follows_schema,
    }


def describe(config: EngineConfig, context: int, version: str | None, readings: Readings) -> Shape:
    """Totals come from the engine where it tells the truth, and else from its settings."""
    seats = config.max_batch_size
    if config.task != "generate":
        return Shape(Rules.POOLING, context, seats, 0, 1, context, prefix_caching=False)
    if config.on_cards:
        seats = min(seats, MAX_SEATS_ON_CARDS)
    rules = _rules(config, version, readings)
    # Plugin 1.x reports a block as long as the context.
    reported = Readings() if rules is Rules.ALIGNED else readings
    block_tokens = SPYRE_BLOCK_TOKENS
    if rules is Rules.STOCK:
        block_tokens = int(reported.cache_number("block_size") or STOCK_BLOCK_TOKENS)
    blocks = reported.cache_number("num_gpu_blocks") or seats * -(-context // block_tokens) + 1
    volume = config.max_batch_tkv or min(SPYRE_MAX_BATCH_TKV, context * seats)
    plugin = "1" if rules is Rules.ALIGNED else "2"
    return Shape(
        rules=rules,
        context=context,
        seats=seats,
        blocks=int(blocks) - 1,
        block_tokens=block_tokens,
        chunk_tokens=config.chunk_tokens or default_chunk_tokens(config, plugin),
        volume=0 if rules is Rules.STOCK else volume,
        prefix_caching=readings.cache_config.get("enable_prefix_caching") != "False",
        host_blocks=_host_blocks(config, readings, block_tokens),
        follows_schema=rules is not Rules.ALIGNED,
    )


def _rules(config: EngineConfig, version: str | None, readings: Readings) -> Rules:
    if config.platform == "stock":
        return Rules.STOCK
    old_vllm = (0, 0) < version_of(version) < FIRST_VLLM_OF_PLUGIN_2
    false_blocks = (readings.cache_number("block_size") or 0) > SPYRE_BLOCK_TOKENS
    if is_plugin_1(config.plugin) or old_vllm or false_blocks:
        return Rules.ALIGNED
    turned_off = config.launch and config.launch.env.get("SENDNN_INFERENCE_PAUSING_ENABLED") == "0"
    pauses = readings.can_pause or version_of(config.plugin) >= (2, 4)
    return Rules.PAUSING if pauses and not turned_off else Rules.WORST_CASE


def _host_blocks(config: EngineConfig, readings: Readings, block_tokens: int) -> int:
    """vLLM gives the host cache in GiB only, so a token is taken to be of an 8B model's size."""
    gib = config.host_kv_cache_gib or readings.cache_number("kv_offloading_size") or 0
    dtype = config.kv_cache_dtype or readings.cache_config.get("cache_dtype", "")
    block_kib = block_tokens * (80 if dtype.startswith("fp8") else 160)
    return int(readings.cache_number("num_cpu_blocks") or gib * (1 << 20) / block_kib)


def _find_model(listing: Json, config: EngineConfig) -> Json:
    models: dict[str, Json] = {each["id"]: each for each in listing.get("data", ())}
    wanted = config.served_model or config.model
    if wanted in models:
        return models[wanted]
    # Several names for the same weights are one model. An adapter has a parent.
    bases = {
        each.get("root", name): each for name, each in models.items() if not each.get("parent")
    }
    if len(bases) == 1 and not config.served_model:
        return next(iter(bases.values()))
    raise EngineDownError(f"it serves {sorted(models)}, not `{wanted}`; set `served_model`")


async def _version(client: EngineClient) -> str | None:
    try:
        return str(wire.parse_reply(await client.get("/version")).get("version", "")) or None
    except EngineRefusalError:
        return None
