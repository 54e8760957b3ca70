"""Checks the arguments and variables that an operator adds to a launch."""

from collections.abc import Iterator
from itertools import pairwise

from pydantic import ValidationError

from gateway.config.engine import EngineConfig, Launch
from gateway.config.load import explain
from gateway.errors import ConfigError

_ALIASES = {"-tp": "--tensor-parallel-size", "-pp": "--pipeline-parallel-size"}
_OWNED = {
    "--host": "a launched engine listens on loopback only",
    "--uds": "a launched engine listens on loopback only",
    "--port": "set `launch.port`",
    "--api-key": "the gateway makes a key for each start",
    "--model": "set `launch.model_path`",
    "--served-model-name": "set `model`",
    "--max-model-len": "set `max_model_len`",
    "--max-num-seqs": "set `max_batch_size`",
    "--tensor-parallel-size": "set `world_size`",
    "--config": "the gateway could not check what the file sets",
    "--disable-log-stats": "the gateway reads the engine's metrics",
    "--enable-log-requests": "it would log prompts",
    "--enable-log-outputs": "it would log answers",
    "--kv-events-config": "KV events publish every tenant's salt",
    "AIU_PCIE_IDS": "set `launch.cards`",
    "VLLM_API_KEY": "the gateway makes a key for each start",
}
_NOT_ON_SPYRE = dict.fromkeys(
    (
        "--enable-lora",
        "--enable-sleep-mode",
        "--kv-offloading-size",
        "--kv-transfer-config",
        "--pipeline-parallel-size",
        "--data-parallel-size",
        "--speculative-config",
    ),
    "the Spyre plugin does not support it",
)
# These say what a setting says, and admission must know it too.
_SETTINGS = {
    "--max-num-batched-tokens": "chunk_tokens",
    "VLLM_DT_CHUNK_LEN": "chunk_tokens",
    "VLLM_DT_MAX_BATCH_TKV_LIMIT": "max_batch_tkv",
}
_SWITCHES = {"--enable-prefix-caching": True, "--no-enable-prefix-caching": False}


def adopt(engine: EngineConfig, launch: Launch) -> EngineConfig:
    """Refuse what would kill or expose the engine, and fill in the settings that the rest imply."""
    implied: dict[str, object] = {}
    for name, value in (*_flags(launch.args), *launch.env.items()):
        _refuse_harmful(engine, name, value)
        if name in _SETTINGS:
            implied[_SETTINGS[name]] = value
        elif name in _SWITCHES:
            implied["prefix_caching"] = _SWITCHES[name]
        elif name == "VLLM_PLUGINS" and value == "spyre" and not engine.plugin:
            implied["plugin"] = "1"
    try:
        adopted = EngineConfig.model_validate(dict(engine) | implied)
    except ValidationError as error:
        raise explain(error, EngineConfig) from None
    for key in implied:
        if getattr(engine, key) not in (None, getattr(adopted, key)):
            raise ConfigError(f"`launch.args` or `launch.env` contradicts `{key}`")
    return adopted


def _refuse_harmful(engine: EngineConfig, name: str, value: str) -> None:
    spyre = engine.platform == "spyre"
    if reason := _OWNED.get(name) or (spyre and _NOT_ON_SPYRE.get(name)):
        raise ConfigError(f"`{name}` cannot be added to a launch: {reason}")
    if spyre and name == "--scheduling-policy" and value != "fcfs":
        raise ConfigError(
            "`--scheduling-policy priority` kills a Spyre engine on its first request. "
            "Remove it: the gateway's lanes do that job"
        )


def _flags(args: list[str]) -> Iterator[tuple[str, str]]:
    """Each flag by its full name, with its value. vLLM takes `_` for `-`, and abbreviations."""
    known = [*_OWNED, *_NOT_ON_SPYRE, *_SETTINGS, "--scheduling-policy"]
    for word, following in pairwise([*args, ""]):
        if word.startswith("-"):
            name, has_value, value = word.partition("=")
            name = _ALIASES.get(name, name.replace("_", "-"))
            longer = [each for each in known if each.startswith(name)]
            yield longer[0] if len(longer) == 1 else name, value if has_value else following
