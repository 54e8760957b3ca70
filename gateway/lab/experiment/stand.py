"""One arm at work: a gateway and an engine of its own, and what they report."""

import asyncio
import copy
import hashlib
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import httpx

from gateway import state
from gateway.engines.readings import Readings, parse_readings
from gateway.lab import load, processes
from gateway.lab.experiment.arms import Arm, ArmName
from gateway.lab.experiment.traffic import Ask
from gateway.lab.experiment.worksheet import Cache, Generation
from gateway.lab.progress import Notify
from gateway.lab.workload import Arrival, Result

SAMPLE_S = 0.2
ASK_TIMEOUT_S = 30


class StoppedError(Exception):
    """Why the experiment cannot go on."""


@dataclass
class Run:
    """One pass of the traffic. Of the answers it keeps only which facts they held."""

    arm: ArmName
    repeat: int
    cache: Cache
    results: list[Result] = field(default_factory=list)
    facts_kept: dict[str, list[bool]] = field(default_factory=dict)
    reserved_blocks: list[int] = field(default_factory=list)
    used_blocks: list[int] = field(default_factory=list)
    counters: dict[str, float] = field(default_factory=dict)  # the engine's, over the run


class Stand:
    def __init__(self, arm: Arm, server: processes.GatewayServer, engine_port: int) -> None:
        self.arm, self._server = arm, server
        self._engine_url = f"http://127.0.0.1:{engine_port}"
        self._status_url = f"{server.admin_url}/engines/{arm.plan.engine.name}"
        key = state.find_owner(server.config_file.parent / "state")[1]
        self._admin = {"authorization": f"Bearer {key}"}

    def wait_until_serving(self, deadline: float, notify: Notify) -> None:
        while (status := self._status())["state"] != "serving":
            if status["restarts"] or status["state"] == "unisolated":
                raise StoppedError(f"the {self.arm.name} engine cannot serve: {status['problem']}")
            if time.monotonic() > deadline:
                raise TimeoutError
            notify(f"Starting the {self.arm.name} engine: {status['state']}", 0, 1)
            time.sleep(SAMPLE_S)

    def describe(self) -> dict[str, Any]:
        """What the running engine says of itself."""
        readings = self._readings()
        return {
            "engine_version": _get(f"{self._engine_url}/version").json().get("version"),
            "chat_template": self._template_digest(),
            "kv_blocks": self._status()["blocks"],
            "prefix_caching": readings.cache_config.get("enable_prefix_caching"),
            "kv_cache_dtype": readings.cache_config.get("cache_dtype"),
        }

    def play(
        self,
        run: Run,
        asks: Sequence[Ask],
        generation: Generation,
        salt: str,
        months: Sequence[str],
        deadline: float,
    ) -> None:
        # An arrival's one piece is the number of its ask.
        arrivals = [
            Arrival(a.at_s, a.tenant, a.lane, ((n, 0),), 0, None) for n, a in enumerate(asks)
        ]
        settings = generation.model_dump(exclude_none=True) | {"cache_salt": salt}

        def check_facts(result: Result, answer: str) -> None:
            for kind, kept in (
                asks[result.arrival.pieces[0][0]].facts.kept_in(answer, months).items()
            ):
                run.facts_kept.setdefault(kind, []).extend(kept)

        target = load.Target(
            self._server.url,
            self.arm.plan.engine.model,
            load.gateway_headers(self._server.keys),
            lambda arrival: settings | {"messages": asks[arrival.pieces[0][0]].messages},
            check_facts,
        )
        before = self._readings()
        run.results = asyncio.run(self._send(run, target, arrivals, deadline))
        with suppress(httpx.HTTPError):  # the engine has died, which the errors show
            after = self._readings()
            names = "prompt_tokens", "prefix_hits", "host_hits", "interruptions"
            run.counters = {name: getattr(after, name) - getattr(before, name) for name in names}

    async def _send(
        self, run: Run, target: load.Target, arrivals: Sequence[Arrival], deadline: float
    ) -> list[Result]:
        sampling = asyncio.create_task(self._sample_memory(run))
        try:
            async with asyncio.timeout(deadline - time.monotonic()):
                return await load.send_all(target, arrivals)
        finally:
            sampling.cancel()

    async def _sample_memory(self, run: Run) -> None:
        async with httpx.AsyncClient(trust_env=False) as http:
            while True:
                with suppress(httpx.HTTPError):
                    status = (await http.get(self._status_url, headers=self._admin)).json()
                    usage = parse_readings((await http.get(f"{self._engine_url}/metrics")).content)
                    run.reserved_blocks.append(status["blocks_reserved"])
                    run.used_blocks.append(round(usage.kv_usage * status["blocks"]))
                await asyncio.sleep(SAMPLE_S)

    def _status(self) -> dict[str, Any]:
        return dict(_get(self._status_url, self._admin).json())

    def _readings(self) -> Readings:
        return parse_readings(_get(f"{self._engine_url}/metrics").content)

    def _template_digest(self) -> str:
        """The engine does not show its template, but does show what it makes of a conversation."""
        messages = [{"role": role, "content": "."} for role in ("system", "user")]
        reply = httpx.post(
            f"{self._engine_url}/tokenize", json={"messages": messages}, trust_env=False
        )
        tokens = reply.json().get("tokens") if reply.is_success else None
        if not tokens:
            return "unknown"
        return (
            f"{len(tokens)} tokens, SHA-256 {hashlib.sha256(str(tokens).encode()).hexdigest()[:12]}"
        )


@contextmanager
def open_stand(arm: Arm, tenants: Sequence[str]) -> Iterator[Stand]:
    """On ports of its own, so that it disturbs no gateway on the same machine."""
    settings, port = copy.deepcopy(arm.settings), processes.free_port()
    launch = settings["engines"][0]["launch"]
    launch["port"] = port
    launch["env"] = launch.get("env", {}) | {"MASTER_PORT": str(processes.free_port())}
    settings["server"] = {"shutdown_timeout_s": 1}
    # The schema is served at once, whereas `/health` would hide an engine that keeps failing.
    with processes.gateway(settings, tenants, probe="/openapi.json") as server:
        yield Stand(arm, server, port)


def _get(url: str, headers: dict[str, str] | None = None) -> httpx.Response:
    reply = httpx.get(url, headers=headers, timeout=ASK_TIMEOUT_S, trust_env=False)
    return reply.raise_for_status()
