"""The `tenants` and `listeners` sections."""

from datetime import UTC, datetime
from ipaddress import ip_network
from typing import Annotated

from pydantic import AfterValidator, Field, IPvAnyNetwork

from gateway.config.fields import AnyCase, Count, Lane, Name, Port, Secret, Section


def _utc_unless_zoned(moment: datetime) -> datetime:
    return moment if moment.tzinfo else moment.replace(tzinfo=UTC)


class AdminKey(Secret):
    sha256: Annotated[str, AnyCase, Field(pattern=r"^[0-9a-f]{64}$")] | None = None
    name: str | None = None
    expires: Annotated[datetime, AfterValidator(_utc_unless_zoned)] | None = None


class Key(AdminKey):
    lane: Annotated[Lane, AnyCase] | None = None
    user_header: Annotated[str, AnyCase, Field(pattern=r"^[a-z0-9_-]+$")] | None = None


class Limits(Section):
    requests_per_minute: Count | None = None
    tokens_per_minute: Count | None = None
    max_concurrent_requests: Count | None = None
    max_prompt_tokens: Count | None = None
    default_max_tokens: Count | None = None


class LaneLimits(Section):
    interactive: Limits = Limits()
    background: Limits = Limits()

    def of(self, lane: Lane) -> Limits:
        return self.interactive if lane is Lane.INTERACTIVE else self.background


class TenantDefaults(Section):
    share: Annotated[float, Field(gt=0, allow_inf_nan=False)] = 1
    limits: LaneLimits = LaneLimits()
    models: list[str] | None = None
    disabled: bool = False
    shared_cache_group: Name | None = None
    max_storage_mib: Count = 4096


class TenantConfig(TenantDefaults):
    keys: list[Key] = []

    def may_use(self, model: str) -> bool:
        return self.models is None or model in self.models


class Listener(Section):
    host: str = "127.0.0.1"
    port: Port
    tenant: Name
    lane: Annotated[Lane, AnyCase] | None = None
    default_model: str | None = None
    allow_from: list[IPvAnyNetwork] = [ip_network("127.0.0.0/8"), ip_network("::1/128")]
