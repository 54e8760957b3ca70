"""Cache salts. Requests share cached prompts only if their salts are equal."""

import hmac
import os
import secrets
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from gateway.errors import ConfigError


class _Stored(BaseModel):
    version: Literal[1]
    secret: str = Field(pattern=r"^[0-9a-f]{64}$")
    # Random, not counted, so that a restored backup cannot bring back a later salt.
    rotations: dict[str, str] = {}


class Salts:
    """Derives salts from a secret in `state_dir`, so that caches survive a restart."""

    def __init__(self, state_dir: Path) -> None:
        self._path = state_dir / "salt.json"
        if not self._path.exists():
            self._save(_Stored(version=1, secret=secrets.token_hex(32)))
        try:
            self._stored = _Stored.model_validate_json(self._path.read_bytes())
        except ValidationError:
            raise ConfigError(
                f"{self._path} is damaged. Restore it, or delete it to start every cache cold."
            ) from None

    def derive(self, group: str, user: str | None = None, client_salt: str | None = None) -> str:
        """A user or a client's own salt subdivides its group's cache, and reaches no other."""
        parts = {
            "group": group,
            "rotation": self._stored.rotations.get(group),
            "user": user,
            "client": client_salt,
        }
        # Labels and lengths leave only one way to read the message.
        message = "".join(f"{label}:{len(part)}:{part}" for label, part in parts.items() if part)
        return hmac.digest(self._stored.secret.encode(), message.encode(), "sha256").hex()

    def rotate(self, groups: list[str]) -> None:
        rotations = self._stored.rotations | {group: secrets.token_hex(16) for group in groups}
        stored = self._stored.model_copy(update={"rotations": rotations})
        self._save(stored)
        self._stored = stored

    def _save(self, stored: _Stored) -> None:
        write_private(self._path, stored.model_dump_json())


def write_private(path: Path, text: str) -> None:
    """Replace a file whole or not at all, readable by this user only."""
    draft = path.with_suffix(".tmp")
    with os.fdopen(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "w") as file:
        file.write(text)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)
