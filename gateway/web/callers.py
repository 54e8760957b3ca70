"""Who is on the other end of a connection."""

from collections.abc import Callable
from functools import lru_cache
from ipaddress import IPv4Address, IPv6Address, ip_address

from starlette.types import Scope

from gateway.config.fields import Lane
from gateway.errors import GatewayError, Outcome, invalid
from gateway.tenants.keys import Caller
from gateway.tenants.tenants import Tenants

Identify = Callable[[Scope], Caller]


def presented_key(headers: dict[bytes, bytes]) -> str:
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    key = token if scheme.lower() == b"bearer" else headers.get(b"x-api-key", b"")
    return key.strip().decode("latin-1")


def by_key(tenants: Tenants) -> Identify:
    def identify(scope: Scope) -> Caller:
        headers = dict(scope["headers"])
        tenant, key = tenants.keyring.find(presented_key(headers))
        user = headers.get(key.user_header.encode(), b"") if key.user_header else b""
        return Caller(tenant, key.name, _lane(headers, key.lane), user.decode("latin-1") or None)

    return identify


def by_listener(tenants: Tenants, host: str, port: int) -> Identify:
    """A listener's port names the tenant, and any key sent is ignored."""

    def identify(scope: Scope) -> Caller:
        address = _address(scope["client"][0])
        for listener in tenants.config.listeners:
            ours = (listener.host, listener.port) == (host, port)
            if ours and any(address in network for network in listener.allow_from):
                headers = dict(scope["headers"])
                _refuse_web_pages(headers, tenants.config.server.cors_origins)
                return Caller(
                    listener.tenant,
                    key_name=f"listener:{port}",
                    lane=_lane(headers, listener.lane),
                    default_model=listener.default_model,
                    waits_for_quota=True,
                )
        raise GatewayError(Outcome.FORBIDDEN, f"{address} is not in this listener's `allow_from`.")

    return identify


def _refuse_web_pages(headers: dict[bytes, bytes], origins: list[str]) -> None:
    """With no key to ask for, any page open in a browser on an allowed host could call."""
    origin = headers.get(b"origin")
    if origin and origin.decode("latin-1") not in origins:
        raise GatewayError(Outcome.FORBIDDEN, "This origin is not in `server.cors_origins`.")


def _lane(headers: dict[bytes, bytes], pinned: Lane | None) -> Lane | None:
    asked = headers.get(b"x-gateway-lane", b"interactive").lower()
    if asked not in (b"interactive", b"background"):
        raise invalid("The `x-gateway-lane` header must be `interactive` or `background`.")
    return Lane.BACKGROUND if asked == b"background" else pinned


@lru_cache(maxsize=1024)
def _address(text: str) -> IPv4Address | IPv6Address:
    address = ip_address(text)
    return getattr(address, "ipv4_mapped", None) or address
