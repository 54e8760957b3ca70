"""API keys, and the caller that each one names."""

import hashlib
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime

from gateway.config.fields import Lane
from gateway.config.schema import Config
from gateway.config.tenant import AdminKey, Key
from gateway.errors import ConfigError, GatewayError, Outcome


@dataclass(slots=True)
class Caller:
    """Whom a request is from. Only a key, a listener or a stored batch decides this."""

    tenant: str
    key_name: str | None = None
    lane: Lane | None = None  # background, if its key or a header says so
    user: str | None = None
    default_model: str | None = None
    # Clients that never retry a 429 wait for their quota instead.
    waits_for_quota: bool = False


def new_key() -> str:
    return f"sk-{secrets.token_urlsafe(32)}"


def hash_key(key: str) -> str:
    return hashlib.sha256(key.encode()).hexdigest()


def _digest(key: AdminKey) -> str:
    return key.sha256 or hash_key(key.read())


class Keyring:
    """Looks keys up by their hash, so the time taken says nothing about any stored key."""

    def __init__(self, config: Config) -> None:
        self._admin_keys = {_digest(key): key for key in config.server.admin_keys}
        self._tenant_keys: dict[str, tuple[str, Key]] = {}
        for name, tenant in config.tenants.items():
            for key in tenant.keys:
                digest = _digest(key)
                if digest in self._tenant_keys or digest in self._admin_keys:
                    raise ConfigError(f"tenants.{name}.keys: the same key is listed twice")
                self._tenant_keys[digest] = name, key

    def find(self, presented: str) -> tuple[str, Key]:
        """The tenant that holds this key, and the key's settings."""
        found = self._tenant_keys.get(hash_key(presented))
        if found is None:
            problem = "Incorrect API key." if presented else "No API key was sent."
            raise GatewayError(
                Outcome.UNAUTHORIZED, f"{problem} Send it as `Authorization: Bearer KEY`."
            )
        _refuse_expired(found[1])
        return found

    def check_admin(self, presented: str) -> None:
        key = self._admin_keys.get(hash_key(presented))
        if key is None:
            raise GatewayError(Outcome.UNAUTHORIZED, "This needs a key from `server.admin_keys`.")
        _refuse_expired(key)


def _refuse_expired(key: AdminKey) -> None:
    if key.expires and key.expires <= datetime.now(UTC):
        raise GatewayError(Outcome.UNAUTHORIZED, f"This key expired on {key.expires:%Y-%m-%d}.")
