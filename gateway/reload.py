"""Turning a configuration into what the gateway runs with, at start and when its files change."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from gateway.config.fields import Secret
from gateway.config.load import load_config
from gateway.config.schema import Config
from gateway.engines.client import Access
from gateway.engines.launch import plan_launches
from gateway.serving.fleet import Member
from gateway.tenants.keys import Keyring
from gateway.web.server import check_certificate

POLL_S = 0.5
_FIXED_SERVER_KEYS = ("host", "port", "admin_host", "admin_port", "cors_origins")


@dataclass(frozen=True)
class Settings:
    """A configuration with all its files read, so that applying it cannot fail halfway."""

    config: Config
    keyring: Keyring
    members: list[Member]

    @classmethod
    def prepare(cls, config: Config) -> "Settings":
        if config.server.tls:
            check_certificate(config.server.tls)
        plans = plan_launches(config)
        audiences = {model: config.audience(model) for model in set(config.models.values())}
        members = [
            Member(each, Access.read(each), audiences[each.model], plans.get(each.name))
            for each in config.engines
        ]
        return cls(config, Keyring(config), members)


def read_again(path: Path, running: Config) -> tuple[Settings, list[str]]:
    """The file's settings as far as they can take effect, and the names of those that cannot."""
    new = load_config(path)
    before, after = _fixed_at_start(running), _fixed_at_start(new)
    pending = [name for name in before if before[name] != after[name]]
    # Restarting an engine takes minutes, so no edit does it in passing.
    launched = [each for each in running.engines if each.launch]
    names = {each.name for each in launched}
    attached = [each for each in new.engines if not each.launch and each.name not in names]
    kept = {"engines": launched + attached, "state_dir": running.state_dir}
    return Settings.prepare(new.model_copy(update=kept)), pending


def _fixed_at_start(config: Config) -> dict[str, object]:
    return {f"server.{key}": getattr(config.server, key) for key in _FIXED_SERVER_KEYS} | {
        "server.tls": config.server.tls is None,
        "state_dir": config.state_dir,
        "telemetry.otlp_endpoint": config.telemetry.otlp_endpoint,
        "listeners": {(each.host, each.port) for each in config.listeners},
        "launched engines": [each for each in config.engines if each.launch],
    }


class Watcher:
    """Says when to reload: on request, or when a file has changed and then stayed still."""

    def __init__(self, path: Path, config: Config) -> None:
        self._path = path
        self._asked = asyncio.Event()
        self.follow(config)
        self._seen = self._look()

    def follow(self, config: Config) -> None:
        secrets = [
            *config.server.admin_keys,
            *(key for tenant in config.tenants.values() for key in tenant.keys),
            *(each.api_key for each in config.engines),
        ]
        files = [each.file for each in secrets if isinstance(each, Secret)]
        files += [each.ca_file for each in config.engines]
        if tls := config.server.tls:
            files += [tls.cert_file, tls.key_file]
        self._files = [self._path, *filter(None, files)]

    def ask(self) -> None:
        self._asked.set()

    async def changes(self) -> AsyncIterator[None]:
        last = self._seen
        while True:
            with suppress(TimeoutError):
                await asyncio.wait_for(self._asked.wait(), POLL_S)
            now = await asyncio.to_thread(self._look)
            changed = any(self._seen.get(file, stamp) != stamp for file, stamp in now.items())
            if self._asked.is_set() or (changed and now == last):
                self._asked.clear()
                self._seen = now
                yield
            elif not changed:
                self._seen = now
            last = now

    def _look(self) -> dict[Path, tuple[int, ...]]:
        """`stat` follows links, so it sees Kubernetes swap a mounted ConfigMap or Secret."""
        stamps: dict[Path, tuple[int, ...]] = dict.fromkeys(self._files, ())
        for file in stamps:
            with suppress(OSError):
                status = file.stat()
                stamps[file] = status.st_ino, status.st_mtime_ns, status.st_size
        return stamps
