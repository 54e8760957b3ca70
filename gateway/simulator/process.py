"""The simulator as a process of its own, for both command lines."""

import asyncio
import signal
import sys

from gateway.simulator.engine import Engine, Serving
from gateway.simulator.faults import Faults
from gateway.simulator.model import EngineSpec
from gateway.simulator.server import serve_engine

_LAST_WORDS_S = 0.1


def run(spec: EngineSpec, serving: Serving, faults: Faults, host: str, port: int) -> int:
    """Serve until a signal arrives or the engine dies, and return the exit status."""
    try:
        return asyncio.run(_serve(Engine(spec, serving, faults), host, port))
    except OSError as error:
        print(f"Cannot listen on {host}:{port}: {error.strerror}", file=sys.stderr)
        return 1


async def _serve(engine: Engine, host: str, port: int) -> int:
    death = asyncio.create_task(engine.dead.wait())
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, death.cancel)
    async with serve_engine(engine, host, port) as sim:
        name, platform = engine.serving.names[0], engine.spec.platform
        print(f"Simulating {name} on a {platform} engine at {sim.url}", flush=True)
        await asyncio.wait([death])
        if death.cancelled():
            return 0
        print(f"EngineCore encountered a fatal error: {engine.cause_of_death}", file=sys.stderr)
        # vLLM tells its callers before it exits.
        await asyncio.sleep(_LAST_WORDS_S)
        return 1
