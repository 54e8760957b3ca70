"""Calls to the admin port of the gateway that owns a `state_dir`."""

from typing import Any

import httpx

from gateway import state
from gateway.cli.common import BAD_USAGE, fail
from gateway.config.schema import Config


class AdminPort:
    def __init__(self, url: str, key: str) -> None:
        self._url, self._key = url, key

    @classmethod
    def find(cls, config: Config) -> "AdminPort | None":
        """None if no gateway is running."""
        if not (config.state_dir / "admin.json").exists():
            return None
        try:
            with state.own(config.state_dir):
                return None  # the file was left by one that was killed
        except state.StateInUseError:
            return cls(*state.find_owner(config.state_dir))

    def call(self, method: str, path: str) -> Any:
        headers = {"Authorization": f"Bearer {self._key}"}
        try:
            reply = httpx.request(
                method, self._url + path, headers=headers, timeout=600, trust_env=False
            )
        except httpx.HTTPError as error:
            fail(f"The gateway at {self._url} did not answer: {error}")
        if reply.status_code == 404:
            fail(reply.json()["error"]["message"], BAD_USAGE)
        if reply.is_error:
            fail(reply.json()["error"]["message"])
        return reply.json()
