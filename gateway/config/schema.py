"""The whole configuration, and the rules that span its sections."""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import Field, HttpUrl, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict

from gateway.config.engine import MAX_CARDS, EngineConfig
from gateway.config.fields import AnyCase, Count, Lane, LocalPath, Name, Port, Seconds, Section
from gateway.config.tenant import AdminKey, Listener, TenantConfig, TenantDefaults

MIB = 1 << 20


class Tls(Section):
    cert_file: LocalPath
    key_file: LocalPath


class Server(Section):
    host: str = "127.0.0.1"
    port: Port = 8080
    admin_host: str = "127.0.0.1"
    admin_port: Port = 9090
    admin_keys: list[AdminKey] = []
    tls: Tls | None = None
    cors_origins: list[str] = []
    media_hosts: list[Annotated[str, AnyCase]] = []
    template_kwargs: list[str] = []

    max_body_mib: Count = 32
    max_queued_mib: Count = 1024
    max_connections: Count = 16384
    header_timeout_s: Seconds = 10
    body_timeout_s: Seconds = 60
    write_timeout_s: Seconds = 30
    heartbeat_s: Seconds = 10
    shutdown_timeout_s: Seconds = 300


class InteractiveLane(Section):
    max_wait_s: Seconds = 25
    max_queued: Count = 20_000
    max_slowdown: Annotated[float, Field(gt=1)] = 2


class BackgroundLane(Section):
    max_wait_s: Seconds = 1800
    max_queued: Count = 20_000
    min_share: Annotated[float, Field(ge=0, lt=1)] = 0.1


class Lanes(Section):
    interactive: InteractiveLane = InteractiveLane()
    background: BackgroundLane = BackgroundLane()

    def of(self, lane: Lane) -> InteractiveLane | BackgroundLane:
        return self.interactive if lane is Lane.INTERACTIVE else self.background


class Batches(Section):
    retention_s: Seconds = 30 * 86400
    max_file_mib: Count = 200


class Telemetry(Section):
    otlp_endpoint: HttpUrl | None = None
    log_prefix_digests: bool = False


class Config(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="GATEWAY_",
        env_nested_delimiter="__",
        extra="forbid",
        frozen=True,
        coerce_numbers_to_str=True,
    )

    server: Server = Server()
    state_dir: LocalPath = Path("state")
    engines: list[EngineConfig] = []
    lanes: Lanes = Lanes()
    listeners: list[Listener] = []
    batches: Batches = Batches()
    telemetry: Telemetry = Telemetry()
    tenant_defaults: TenantDefaults = TenantDefaults()
    tenants: dict[Name, TenantConfig] = {}

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings  # the environment overrides the file

    @model_validator(mode="before")
    @classmethod
    def _apply_tenant_defaults(cls, data: dict[str, Any]) -> dict[str, Any]:
        data = {key: value for key, value in data.items() if value is not None}
        defaults, tenants = data.get("tenant_defaults"), data.get("tenants")
        if isinstance(defaults, dict) and isinstance(tenants, dict):
            data["tenants"] = {name: _overlay(defaults, own) for name, own in tenants.items()}
        return data

    @model_validator(mode="after")
    def _engines_share_nothing(self) -> Self:
        if not self.engines:
            raise ValueError("engines: list at least one")
        launches = [engine.launch for engine in self.engines if engine.launch]
        ports = [self.server.port, self.server.admin_port, *(each.port for each in self.listeners)]
        _refuse_repeats("engines: the name", (engine.name for engine in self.engines))
        _refuse_repeats("engines: the url", (engine.url for engine in self.engines))
        _refuse_repeats("engines: the card", (card for each in launches for card in each.cards))
        _refuse_repeats("the port", ports + [each.port for each in launches])
        cards = sum(engine.world_size for engine in self.engines if engine.on_cards)
        if cards > MAX_CARDS:
            raise ValueError(f"engines: together they need {cards} cards, over {MAX_CARDS}")
        return self

    @model_validator(mode="after")
    def _models_are_unambiguous(self) -> Self:
        names = {(name, e.model) for e in self.engines for name in (e.model, *e.aliases)}
        _refuse_repeats("engines: the model name or alias", (name for name, _ in names))
        tasks = {(engine.model, engine.task) for engine in self.engines}
        _refuse_repeats("engines: with different tasks, the model", (model for model, _ in tasks))
        return self

    @model_validator(mode="after")
    def _references_resolve(self) -> Self:
        models = {engine.model for engine in self.engines}
        for name, tenant in self.tenants.items():
            for model in tenant.models or ():
                _require(f"tenants.{name}.models", model, models)
        for index, listener in enumerate(self.listeners):
            _require(f"listeners.{index}.tenant", listener.tenant, self.tenants)
            if listener.default_model:
                _require(f"listeners.{index}.default_model", listener.default_model, self.models)
        return self

    @property
    def models(self) -> dict[str, str]:
        """Every name that clients may ask for, and the model it stands for."""
        return {name: e.model for e in self.engines for name in (e.model, *e.aliases)}

    def cache_group(self, tenant: str) -> str:
        """Who shares a prompt cache. The label keeps a group apart from a tenant of its name."""
        group = self.tenants[tenant].shared_cache_group if tenant in self.tenants else None
        return f"group:{group}" if group else f"tenant:{tenant}"

    def cache_groups_of(self, tenant: str) -> list[str]:
        """Where a tenant's prompts may be cached: its own cache, and any that it shares."""
        return list(dict.fromkeys((f"tenant:{tenant}", self.cache_group(tenant))))

    def audience(self, model: str) -> frozenset[str]:
        """The cache groups that may use a model. One that is split by user counts twice."""
        groups = set()
        for name, tenant in self.tenants.items():
            if tenant.may_use(model) and not tenant.disabled:
                groups.add(self.cache_group(name))
                if any(key.user_header for key in tenant.keys):
                    groups.add(f"users:{name}")
        return frozenset(groups)

    def is_shared(self, model: str) -> bool:
        """Whether this model's engines serve callers who must not sense each other's prompts."""
        return len(self.audience(model)) > 1


def _overlay(defaults: Any, own: Any) -> Any:
    if isinstance(defaults, dict) and isinstance(own, dict):
        return defaults | {key: _overlay(defaults.get(key), value) for key, value in own.items()}
    return defaults if own is None else own


def _refuse_repeats(what: str, values: Iterable[object]) -> None:
    for value, count in Counter(filter(None, values)).items():
        if count > 1:
            raise ValueError(f"{what} {value} is used more than once")


def _require(path: str, name: str, known: Iterable[str]) -> None:
    if name not in known:
        raise ValueError(f"{path}: `{name}` is not one of {', '.join(sorted(known)) or 'none'}")


def local_url(host: str, port: int, tls: Tls | None) -> str:
    """Where a port that is bound to `host` is reached from the same machine."""
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    address = f"[{host}]" if ":" in host else host
    return f"{'https' if tls else 'http'}://{address}:{port}"
