"""From an engine's settings to its command line and environment."""

import os
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

from gateway.config.engine import EngineConfig, Launch
from gateway.config.schema import Config
from gateway.engines import flags
from gateway.errors import ConfigError

# Small enough to run on a CPU: for the demo, the tests and the benchmarks.
SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FIRST_PORT = 18000
FIRST_MASTER_PORT = 12355
STARTUP_S = 1800  # compiling for the cards takes many minutes
STARTUP_S_PER_HOST_GIB = 5  # pinning host memory is slow
_PCI_DEVICES = Path("/sys/bus/pci/devices")
_SPYRE_PCI_ID = ("0x1014", "0x06a7")


@dataclass(frozen=True)
class LaunchPlan:
    engine: EngineConfig  # with all that the launch decided filled in
    launch: Launch
    program: list[str]
    cards: list[str]
    port: int
    master_port: int
    has_request_timing: bool

    @property
    def startup_s(self) -> float:
        pinning_s = (self.engine.host_kv_cache_gib or 0) * STARTUP_S_PER_HOST_GIB
        return self.launch.startup_timeout_s or STARTUP_S + pinning_s

    def command(self) -> list[str]:
        engine = self.engine
        # `vllm serve` takes the model first; the images' entrypoints take a flag.
        model = [] if self.program[-1] == "serve" else ["--model"]
        settings = {
            "--host": "127.0.0.1",
            "--port": self.port,
            "--served-model-name": engine.model,
            "--max-model-len": engine.max_model_len,
            "--max-num-seqs": engine.max_batch_size,
            "--tensor-parallel-size": engine.world_size,
            "--max-num-batched-tokens": engine.chunk_tokens,
            "--runner": None if engine.task == "generate" else "pooling",
            "--kv-cache-dtype": engine.kv_cache_dtype,
            "--kv-offloading-size": engine.host_kv_cache_gib,
            "--kv-offloading-backend": "native" if engine.host_kv_cache_gib else None,
        }
        words = [str(word) for pair in settings.items() if pair[1] is not None for word in pair]
        command = [*self.program, *model, self.launch.model_path, *words, *self._switches()]
        return command + self.launch.args

    def _switches(self) -> list[str]:
        switches = ["--disable-uvicorn-access-log"]
        if self.engine.task == "generate":
            switches.append(f"--{'' if self.engine.prefix_caching else 'no-'}enable-prefix-caching")
            switches.append("--enable-prompt-tokens-details")
            if self.has_request_timing:
                switches.append("--enable-per-request-metrics")
        return switches

    def environment(self, api_key: str) -> dict[str, str]:
        """What is added to the gateway's own. The key goes here, where `ps` does not show it."""
        common = {
            "VLLM_API_KEY": api_key,
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_MEDIA_URL_ALLOW_REDIRECTS": "0",
            "VLLM_HOST_IP": "127.0.0.1",
            "GLOO_SOCKET_IFNAME": "lo",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self.master_port),
        }
        return common | self._spyre_environment() | self.launch.env

    def _spyre_environment(self) -> dict[str, str]:
        engine = self.engine
        if engine.platform != "spyre":
            return {}
        older = is_plugin_1(engine.plugin)
        prefix = "VLLM_SPYRE_" if older else "SENDNN_INFERENCE_"
        generates = engine.task == "generate"
        variables = {
            "VLLM_PLUGINS": "spyre" if older else "sendnn_inference",
            "AIU_PCIE_IDS": " ".join(self.cards) or None,
            "AIU_WORLD_SIZE": engine.world_size,
            "VLLM_DT_MAX_BATCH_TKV_LIMIT": engine.max_batch_tkv,
        }
        if older:
            variables[prefix + "USE_CB"] = variables[prefix + "USE_CHUNKED_PREFILL"] = int(
                generates
            )
            variables["VLLM_DT_CHUNK_LEN"] = engine.chunk_tokens  # on 1.x this beats the flag
        if not generates:
            variables[prefix + "WARMUP_PROMPT_LENS"] = engine.max_model_len
            variables[prefix + "WARMUP_BATCH_SIZES"] = engine.max_batch_size
        if self.launch.cpu:
            variables[prefix + "DYNAMO_BACKEND"] = "eager"
            variables[prefix + "SIMPLE_COMPILE_BACKEND"] = "eager"
        return {name: str(value) for name, value in variables.items() if value is not None}


def is_plugin_1(plugin: str | None) -> bool:
    return plugin is not None and plugin.startswith("1")


def default_chunk_tokens(engine: EngineConfig, plugin: str | None) -> int:
    return 2048 if engine.platform == "stock" else 1024 if is_plugin_1(plugin) else 512


def find_vllm() -> str | None:
    """The `vllm` installed beside the gateway, or else on the PATH."""
    return shutil.which("vllm", path=Path(sys.executable).parent) or shutil.which("vllm")


def plan_launches(config: Config) -> dict[str, LaunchPlan]:
    """A plan for each launched engine. No two share a card or a port."""
    launched = [(engine, engine.launch) for engine in config.engines if engine.launch]
    taken = {card for _, launch in launched for card in launch.cards}
    present = _cards_present() if launched else []
    free = [card for card in present if card not in taken]
    plans = {}
    for index, (engine, launch) in enumerate(launched):
        try:
            cards = launch.cards or (_take_cards(engine, free) if present else [])
            plans[engine.name] = _plan(engine, launch, cards, index, config.is_shared(engine.model))
        except ConfigError as error:
            raise ConfigError(f"engines.{engine.name}: {error}") from None
    return plans


def _plan(
    engine: EngineConfig, launch: Launch, cards: list[str], index: int, shared: bool
) -> LaunchPlan:
    program = launch.command or [find_vllm() or "vllm", "serve"]
    installed = _installed_beside(program[0])
    engine = flags.adopt(engine, launch)
    plugin = engine.plugin
    if engine.platform == "spyre" and plugin is None:
        plugin = installed.get("sendnn-inference") or installed.get("vllm-spyre")
    decided: dict[str, object] = {"plugin": plugin}
    if engine.task == "generate":
        decided["chunk_tokens"] = engine.chunk_tokens or default_chunk_tokens(engine, plugin)
        decided["prefix_caching"] = _caches_prefixes(engine, plugin, shared)
    return LaunchPlan(
        engine=engine.model_copy(update=decided),
        launch=launch,
        program=program,
        cards=cards,
        port=launch.port or FIRST_PORT + index,
        master_port=FIRST_MASTER_PORT + index,
        has_request_timing=version_of(installed.get("vllm")) >= (0, 28) and not is_plugin_1(plugin),
    )


def _caches_prefixes(engine: EngineConfig, plugin: str | None, shared: bool) -> bool:
    leaks = is_plugin_1(plugin) and shared
    if leaks and engine.prefix_caching:
        raise ConfigError(
            "plugin 1.x ignores `cache_salt`, so its prefix cache would be shared between tenants. "
            "Remove `prefix_caching`, give each tenant an engine, or move to plugin 2.x"
        )
    if engine.host_kv_cache_gib and engine.prefix_caching is False:
        raise ConfigError("`host_kv_cache_gib` extends the prefix cache, which is turned off")
    return not leaks and engine.prefix_caching is not False


def version_of(text: str | None) -> tuple[int, ...]:
    """The major and minor numbers, as far as they are given."""
    return tuple(int(part) for part in (text or "").split(".")[:2] if part.isdecimal())


def _installed_beside(program: str) -> dict[str, str]:
    """Versions of the engine's packages in the environment that holds this `vllm`."""
    path = Path(shutil.which(program) or program)
    if path.name != "vllm":
        return {}
    folders = [str(each) for each in path.parent.parent.glob("lib*/python*/site-packages")]
    return {
        name: found.version
        for name in ("vllm", "sendnn-inference", "vllm-spyre")
        for found in metadata.distributions(name=name, path=folders)
    }


def _cards_present() -> Sequence[str]:
    """The cards given to the gateway's container, or else all that the machine has."""
    if given := os.environ.get("AIU_PCIE_IDS", "").lower().split():
        return given
    return [
        device.name
        for device in sorted(_PCI_DEVICES.glob("*"))
        if tuple((device / key).read_text().strip() for key in ("vendor", "device"))
        == _SPYRE_PCI_ID
    ]


def _take_cards(engine: EngineConfig, free: list[str]) -> list[str]:
    if not engine.on_cards:
        return []
    if len(free) < engine.world_size:
        raise ConfigError(f"it needs {engine.world_size} cards, and only {len(free)} are free")
    return [free.pop(0) for _ in range(engine.world_size)]
