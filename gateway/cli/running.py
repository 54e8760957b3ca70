"""The gateway as a process: its event loop, its limits and its signals."""

import asyncio
import logging
import resource
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from gateway.app import Gateway, open_gateway
from gateway.cli.garbage import collect_garbage
from gateway.config.schema import Config

Companion = Callable[[Gateway], Awaitable[None]]


def run(config: Config, path: Path | None, companion: Companion | None = None) -> None:
    """Serve until told to stop, or until `companion` raises."""
    # A companion shows the engine's progress in place of its whole output.
    logging.basicConfig(level=logging.WARNING if companion else logging.INFO, format="%(message)s")
    _raise_file_limit()
    # Threads do the heavy work, and must give the event loop its turn promptly.
    sys.setswitchinterval(0.0002)
    with asyncio.Runner(loop_factory=_loop_factory()) as runner:
        runner.run(_serve(config, path, companion))


async def _serve(config: Config, path: Path | None, companion: Companion | None) -> None:
    loop, stop = asyncio.get_running_loop(), asyncio.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        loop.add_signal_handler(number, stop.set)
    async with open_gateway(config, path) as gateway:
        loop.add_signal_handler(signal.SIGHUP, gateway.watcher.ask if gateway.watcher else stop.set)
        collecting = asyncio.create_task(collect_garbage(gateway.pipeline.active))
        stopping = asyncio.create_task(stop.wait())
        if companion:
            accompanying = asyncio.ensure_future(companion(gateway))
            await asyncio.wait([stopping, accompanying], return_when=asyncio.FIRST_COMPLETED)
            if accompanying.done():
                accompanying.result()
            accompanying.cancel()
        await stopping
        collecting.cancel()
        for number in (signal.SIGTERM, signal.SIGINT):
            loop.add_signal_handler(number, gateway.hurry)


def _loop_factory() -> Callable[[], asyncio.AbstractEventLoop]:
    try:
        factory: Callable[[], asyncio.AbstractEventLoop] = import_module("uvloop").new_event_loop
    except ImportError:  # it has no wheel for Power
        return asyncio.new_event_loop
    return factory


def _raise_file_limit() -> None:
    """Each stream takes two descriptors, and the usual soft limit is 1,024."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 20)), hard))
