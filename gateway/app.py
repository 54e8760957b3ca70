"""Builds the gateway, runs it, and closes it in the right order."""

import asyncio
import sys
from collections.abc import AsyncIterator, Coroutine
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from fastapi import APIRouter
from starlette.types import ASGIApp

from gateway import state
from gateway.batch.batches import Batches
from gateway.batch.files import Files
from gateway.batch.run import Shared
from gateway.batch.window import Window
from gateway.config.schema import Config, Tls, local_url
from gateway.errors import ConfigError, GatewayError, Outcome
from gateway.reload import Settings, Watcher, read_again
from gateway.serving.fleet import Fleet
from gateway.serving.pipeline import Pipeline
from gateway.store.database import open_database
from gateway.store.folder import Folder
from gateway.store.usage import Meter
from gateway.telemetry.log import Log
from gateway.telemetry.metrics import RequestMetrics
from gateway.tenants.keys import new_key
from gateway.tenants.salt import Salts
from gateway.tenants.tenants import Tenants
from gateway.web import admin, batches, callers, files, public, purge, status
from gateway.web.server import Port, listen


class Gateway:
    """The running parts. `open_gateway` makes one."""

    url: str
    admin_url: str
    public_port: Port

    def __init__(self, settings: Settings, log: Log, stack: AsyncExitStack) -> None:
        config = settings.config
        self.log = log
        self.metrics = RequestMetrics()
        self.tenants = Tenants(config, settings.keyring, Salts(config.state_dir))
        self.fleet = Fleet(log)
        self.pipeline = Pipeline(self.tenants, self.fleet)
        self.database = stack.enter_context(open_database(config.state_dir))
        self.meter = Meter(self.database, log)
        self.files = Files(self.database, Folder(config.state_dir), self.tenants)
        window = Window(self.tenants, self.fleet)
        self.batches = Batches(Shared(self.files, self.pipeline, self.tenants, window, log))
        self.pipeline.observers += [log.record, self.metrics.observe, self.meter.observe]
        self.listener_urls: list[str] = []
        self.watcher: Watcher | None = None
        self._stack = stack

    async def start(self, settings: Settings, path: Path | None) -> None:
        """The stack unwinds in reverse: batches, requests, ports, usage, and engines last."""
        config, stack = settings.config, self._stack
        if endpoint := config.telemetry.otlp_endpoint:
            from gateway.telemetry.tracing import open_tracing  # slow to import, and optional

            self.pipeline.observers.append(stack.enter_context(open_tracing(str(endpoint))))
        stack.push_async_callback(self.fleet.close)
        stack.push_async_callback(self.meter.flush)
        await self._open_ports(config)
        stack.push_async_callback(self._finish_requests)
        self.fleet.apply(config, settings.members)
        stack.push_async_callback(self.batches.close)
        self.batches.resume()
        self._spawn(self.fleet.discover())
        self._spawn(self.meter.flush_regularly())
        self._spawn(self.batches.sweep_regularly())
        if path:
            self.watcher = Watcher(path, config)
            self._spawn(self._reload_on_change(path, self.watcher))
        self.log.event("started", url=self.url, admin_url=self.admin_url)

    def hurry(self) -> None:
        """Stop waiting for the requests in flight. Each is told why it ends."""
        self.pipeline.cancel(GatewayError(Outcome.SHUTTING_DOWN, "The gateway is shutting down."))

    async def _open_ports(self, config: Config) -> None:
        pipeline, tenants, fleet, server = self.pipeline, self.tenants, self.fleet, config.server
        for_tenants: list[APIRouter] = [
            public.tenant_routes(pipeline, tenants, fleet, self.log),
            files.file_routes(self.files, tenants),
            batches.batch_routes(self.batches, tenants),
        ]
        open_to_all = [admin.probe_routes(pipeline, fleet, self.metrics), status.page_routes()]
        for_admins = [
            admin.control_routes(tenants, fleet, self.log),
            status.data_routes(fleet, self.log),
            purge.storage_routes(self.batches, self.meter, self.metrics),
        ]

        local_key = new_key()
        app: ASGIApp = admin.admin_app(tenants, local_key, open_to_all, for_admins)
        _, self.admin_url = await self._listen(app, server.admin_host, server.admin_port)
        self._stack.enter_context(state.announce(config.state_dir, self.admin_url, local_key))

        app = public.public_app(pipeline, tenants, callers.by_key(tenants), for_tenants)
        self.public_port, self.url = await self._listen(app, server.host, server.port, server.tls)
        for each in config.listeners:
            identify = callers.by_listener(tenants, each.host, each.port)
            app = public.public_app(pipeline, tenants, identify, for_tenants)
            self.listener_urls.append((await self._listen(app, each.host, each.port))[1])

    async def _listen(
        self, app: ASGIApp, host: str, number: int, tls: Tls | None = None
    ) -> tuple[Port, str]:
        port = await self._stack.enter_async_context(
            listen(app, host, number, lambda: self.tenants.config.server, tls)
        )
        return port, local_url(host, port.number, tls)

    async def _reload_on_change(self, path: Path, watcher: Watcher) -> None:
        async for _ in watcher.changes():
            try:
                settings, pending = await asyncio.to_thread(read_again, path, self.tenants.config)
            except ConfigError as error:
                self.log.event("reload_failed", detail=str(error), kept="the previous settings")
                continue
            config = settings.config
            self.tenants.apply(config, settings.keyring)
            self.fleet.apply(config, settings.members)
            if config.server.tls:
                self.public_port.reload_certificate(config.server.tls)
            watcher.follow(config)
            self.log.event("reloaded", needs_restart=pending)

    async def _finish_requests(self) -> None:
        self.pipeline.closing = True
        self.log.event("stopping", requests=len(self.pipeline.active))
        for patience_s in (self.tenants.config.server.shutdown_timeout_s, 2):
            with suppress(TimeoutError):
                async with asyncio.timeout(patience_s):
                    while self.pipeline.active:
                        await asyncio.sleep(0.05)
            self.hurry()

    def _spawn(self, chore: Coroutine[Any, Any, None]) -> None:
        self._stack.callback(asyncio.create_task(chore).cancel)


@asynccontextmanager
async def open_gateway(
    config: Config, path: Path | None = None, output: BinaryIO | None = None
) -> AsyncIterator[Gateway]:
    """Serve until the block ends. `path` is watched for changes; the log goes to `output`."""
    settings = Settings.prepare(config)
    async with AsyncExitStack() as stack:
        stack.enter_context(state.own(config.state_dir))
        log = Log(output or sys.stdout.buffer)
        stack.callback(log.close)
        gateway = Gateway(settings, log, stack)
        await gateway.start(settings, path)
        yield gateway
