"""`state_dir`: its one owner, and how commands reach that owner."""

import fcntl
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from gateway.errors import ConfigError
from gateway.tenants.salt import write_private


class StateInUseError(ConfigError):
    pass


@contextmanager
def own(state_dir: Path) -> Iterator[None]:
    """Two gateways would each admit an engine's worth of work. The lock dies with its process."""
    try:
        state_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        (state_dir / "lock").touch(mode=0o600)
    except OSError as error:
        raise ConfigError(f"state_dir: cannot write to {state_dir}: {error.strerror}") from error
    with (state_dir / "lock").open("r+b") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise StateInUseError(f"another gateway is using the state_dir {state_dir}") from None
        yield


@contextmanager
def announce(state_dir: Path, admin_url: str, key: str) -> Iterator[None]:
    """Leave the admin port's address, and a key to it, for those who can read `state_dir`."""
    path = state_dir / "admin.json"
    write_private(path, json.dumps({"url": admin_url, "key": key}))
    try:
        yield
    finally:
        path.unlink(missing_ok=True)


def find_owner(state_dir: Path) -> tuple[str, str]:
    """The running gateway's admin address and key."""
    found = json.loads((state_dir / "admin.json").read_text())
    return found["url"], found["key"]
