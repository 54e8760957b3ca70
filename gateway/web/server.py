"""Serves an ASGI app on one port, inside a process that has several."""

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

import uvicorn
from starlette.concurrency import run_in_threadpool
from starlette.types import ASGIApp

from gateway.config.schema import Server, Tls
from gateway.errors import ConfigError
from gateway.web.connection import Connection

# Longer than the idle limits of common clients and proxies (Go's is 90 s), so they close first.
KEEP_ALIVE_S = 120
BACKLOG = 4096


class Port(uvicorn.Server):
    """A uvicorn server that leaves signals to the gateway."""

    number = 0

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield

    def reload_certificate(self, tls: Tls) -> None:
        if self.config.ssl:
            self.config.ssl.load_cert_chain(tls.cert_file, tls.key_file)


def check_certificate(tls: Tls) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(tls.cert_file, tls.key_file, "")
    except OSError as error:
        raise ConfigError(f"server.tls: cannot load the certificate and key: {error}") from error


@asynccontextmanager
async def listen(
    app: ASGIApp, host: str, number: int, limits: Callable[[], Server], tls: Tls | None = None
) -> AsyncIterator[Port]:
    config = uvicorn.Config(
        app,
        interface="asgi3",
        http=Connection.limited_by(limits),
        ws="none",
        lifespan="off",
        log_config=None,
        log_level="error",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        backlog=BACKLOG,
        timeout_keep_alive=KEEP_ALIVE_S,
        timeout_graceful_shutdown=2,
        ssl_certfile=tls.cert_file if tls else None,
        ssl_keyfile=tls.key_file if tls else None,
    )
    # Starlette's first streamed reply would otherwise stall every stream to import its backend.
    await run_in_threadpool(config.load)
    port, listener = Port(config), _bind(host, number)
    port.number = listener.getsockname()[1]
    serving = asyncio.create_task(port.serve([listener]))
    try:
        yield port
    finally:
        port.should_exit = True
        await serving


def _bind(host: str, number: int) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server(
            (host, number), family=family, backlog=BACKLOG, dualstack_ipv6=host == "::"
        )
    except OSError as error:
        raise ConfigError(f"cannot listen on {host}:{number}: {error.strerror}") from error
    # Connections inherit this. Without it each token could wait 40 ms for the last one's ack.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener
