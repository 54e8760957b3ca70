"""The tenants of the current configuration, with their keys, salts and quotas."""

from gateway.config.fields import Lane
from gateway.config.schema import Config
from gateway.config.tenant import TenantConfig
from gateway.errors import GatewayError, Outcome
from gateway.tenants.keys import Caller, Keyring
from gateway.tenants.quota import Quota
from gateway.tenants.salt import Salts


class Tenants:
    def __init__(self, config: Config, keyring: Keyring, salts: Salts) -> None:
        self.config = config
        self.keyring = keyring
        self._salts = salts
        self._quotas: dict[tuple[str, Lane], Quota] = {}

    def apply(self, config: Config, keyring: Keyring) -> None:
        """Take a reloaded configuration. What each tenant has spent still counts."""
        self.config, self.keyring = config, keyring
        for (name, lane), quota in self._quotas.items():
            if name in config.tenants:
                quota.limits = config.tenants[name].limits.of(lane)

    def settings(self, name: str) -> TenantConfig:
        """Raises unless the tenant may make requests."""
        tenant = self.config.tenants.get(name)
        if tenant is None or tenant.disabled:
            raise GatewayError(Outcome.FORBIDDEN, "This tenant is disabled.")
        return tenant

    def quota(self, name: str, lane: Lane) -> Quota:
        if (name, lane) not in self._quotas:
            self._quotas[name, lane] = Quota(self.settings(name).limits.of(lane))
        return self._quotas[name, lane]

    def salt(self, caller: Caller, client_salt: str | None) -> str:
        return self._salts.derive(self.config.cache_group(caller.tenant), caller.user, client_salt)

    def rotate_salt(self, name: str) -> list[str]:
        """Put the tenant's cached prompts out of reach. Returns the cache groups affected."""
        groups = self.config.cache_groups_of(name)
        self._salts.rotate(groups)
        return groups

    def forget_quotas(self, name: str) -> None:
        for lane in Lane:
            self._quotas.pop((name, lane), None)
