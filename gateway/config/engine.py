"""The `engines` section."""

import shlex
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, HttpUrl, SecretStr, model_validator

from gateway.config.fields import (
    AnyCase,
    Count,
    LocalPath,
    Name,
    Port,
    Seconds,
    Secret,
    Section,
    resolve,
)

SPYRE_BLOCK_TOKENS = 64
SPYRE_MAX_BATCH_TKV = 131072
MAX_CARDS = 8

Task = Literal["generate", "embed", "rerank"]
PciAddress = Annotated[str, AnyCase, Field(pattern=r"^[0-9a-f]{4}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$")]


def _split_words(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


def _folder_or_id(model_path: str) -> str:
    folder = resolve(Path(model_path))
    return str(folder) if model_path.startswith((".", "~")) or folder.is_dir() else model_path


Words = Annotated[list[str], BeforeValidator(_split_words)]


class Launch(Section):
    model_path: Annotated[str, Field(min_length=1), AfterValidator(_folder_or_id)]
    cards: Annotated[list[PciAddress], BeforeValidator(_split_words)] = []
    cpu: bool = False
    command: Words = []
    args: Words = []
    env: dict[str, str] = {}
    port: Port | None = None
    startup_timeout_s: Seconds | None = None


class EngineConfig(Section):
    name: Name
    model: Annotated[str, Field(pattern=r"^[^\x00-\x1f]+$")]
    aliases: list[str] = []
    task: Annotated[Task, AnyCase] = "generate"
    platform: Annotated[Literal["spyre", "stock"], AnyCase] = "spyre"
    plugin: Annotated[str, Field(pattern=r"^[12](\.(x|\d+(\.\d+)?))?$")] | None = None

    max_model_len: Count | None = None
    max_batch_size: Count
    world_size: Count = 1
    chunk_tokens: Count | None = None
    max_batch_tkv: Count | None = None
    prefix_caching: bool | None = None
    host_kv_cache_gib: Annotated[float, Field(gt=0)] | None = None
    kv_cache_dtype: (
        Annotated[Literal["auto", "bfloat16", "float16", "fp8", "fp8_e4m3", "fp8_e5m2"], AnyCase]
        | None
    ) = None

    launch: Launch | None = None
    url: HttpUrl | None = None
    discover: bool = False
    served_model: str | None = None
    api_key: SecretStr | Secret | None = None
    ca_file: LocalPath | None = None

    hang_timeout_s: Seconds = 60
    allow_token_inputs: bool = False

    @model_validator(mode="after")
    def _is_launched_or_attached(self) -> Self:
        if (self.launch is None) == (self.url is None):
            raise ValueError("give either `launch` (the gateway starts it) or `url` (it attaches)")
        if self.url and self.url.password:
            raise ValueError("put the engine's key in `api_key`, not in `url`")
        if self.launch is None:
            return self
        if self.max_model_len is None:
            raise ValueError("a launched engine needs `max_model_len`")
        if self.discover or self.api_key or self.ca_file or self.served_model:
            raise ValueError("`discover`, `served_model`, `api_key` and `ca_file` go with `url`")
        if self.launch.cards and len(self.launch.cards) != self.world_size:
            raise ValueError(
                f"`launch.cards` lists {len(self.launch.cards)}, "
                f"but `world_size` is {self.world_size}"
            )
        return self

    @model_validator(mode="after")
    def _suits_its_platform(self) -> Self:
        if self.platform == "spyre":
            self._check_spyre()
        elif self.plugin or self.max_batch_tkv or (self.launch and self.launch.cards):
            raise ValueError("`plugin`, `max_batch_tkv` and `launch.cards` are for Spyre only")
        return self

    def _check_spyre(self) -> None:
        if self.host_kv_cache_gib:
            raise ValueError("`host_kv_cache_gib`: the Spyre plugin has no KV offload to the host")
        if self.kv_cache_dtype:
            raise ValueError(
                "`kv_cache_dtype`: the Spyre plugin never reads it; FP8 weights bring an FP8 cache"
            )
        if self.world_size > MAX_CARDS:
            raise ValueError(
                f"`world_size` is {self.world_size}, over the {MAX_CARDS} cards allowed"
            )
        for key in ("chunk_tokens", "max_model_len"):
            if (getattr(self, key) or 0) % SPYRE_BLOCK_TOKENS:
                raise ValueError(f"`{key}` must be a multiple of {SPYRE_BLOCK_TOKENS} on Spyre")
        if self.max_batch_tkv and self.max_batch_tkv < (self.max_model_len or 0):
            raise ValueError("`max_batch_tkv` must hold one sequence of `max_model_len`")

    @property
    def on_cards(self) -> bool:
        """Whether the gateway starts this engine on Spyre cards."""
        return self.platform == "spyre" and self.launch is not None and not self.launch.cpu

    def read_api_key(self) -> str | None:
        if isinstance(self.api_key, SecretStr):
            return self.api_key.get_secret_value()
        return self.api_key.read() if self.api_key else None
