"""All engines, grouped by model, kept in step with the configuration and with DNS."""

import asyncio
import socket
from dataclasses import dataclass, replace

from yarl import URL

from gateway.apis.call import Call
from gateway.config.engine import EngineConfig
from gateway.config.schema import Config
from gateway.config.tenant import TenantConfig
from gateway.engines.client import Access
from gateway.engines.engine import POLL_S, Engine
from gateway.engines.launch import LaunchPlan
from gateway.errors import GatewayError, Outcome, invalid
from gateway.scheduling.scheduler import Scheduler
from gateway.serving.pool import Pool
from gateway.telemetry.log import Log
from gateway.tenants.keys import Caller

DISCOVERY_S = 5


@dataclass(frozen=True)
class Member:
    """An engine as the configuration, or DNS, lists it."""

    config: EngineConfig
    access: Access
    audience: frozenset[str]
    plan: LaunchPlan | None = None


class Fleet:
    def __init__(self, log: Log) -> None:
        self.pools: dict[str, Pool] = {}
        self.engines: dict[str, Engine] = {}
        self._log = log
        self._models: dict[str, str] = {}
        self._members: list[Member] = []
        self._addresses: dict[str, set[str]] = {}  # by the name of the entry that asks for them
        self._runs: dict[Engine, asyncio.Task[None]] = {}
        self._chores: set[asyncio.Task[None]] = set()
        self._reconfigured = asyncio.Event()

    @property
    def ready(self) -> bool:
        return any(pool.serving for pool in self.pools.values())

    @property
    def schedulers(self) -> dict[str, Scheduler]:
        return {model: pool.scheduler for model, pool in self.pools.items()}

    def apply(self, config: Config, members: list[Member]) -> None:
        self._models, self._members = config.models, members
        for engine in config.engines:
            if engine.model not in self.pools:
                self.pools[engine.model] = Pool(engine.model, engine.task, config.lanes)
            self.pools[engine.model].task = engine.task
            self.pools[engine.model].scheduler.lanes = config.lanes
        self._reconcile()
        self._reconfigured.set()

    def route(self, call: Call, caller: Caller, tenant: TenantConfig) -> Pool:
        """The pool for a call. A model that the tenant may not use does not exist for it."""
        call.model = call.model or self._default_model(call, caller, tenant)
        model = self._models.get(call.model)
        if model is None or not tenant.may_use(model):
            message = f"The model `{call.model[:200]}` does not exist. See `/v1/models`."
            raise GatewayError(Outcome.UNKNOWN_MODEL, message, param="model")
        pool = self.pools[model]
        # vLLM can also score pairs with an embedding model.
        if call.task not in (None, pool.task) and (call.task, pool.task) != ("rerank", "embed"):
            raise invalid(f"The task of `{model}` is {pool.task}, not {call.task}.", "model")
        if call.has_token_inputs and not all(e.config.allow_token_inputs for e in pool.engines):
            raise invalid(
                "Token ids are refused, as they are usually another tokenizer's. In LangChain, "
                "set `check_embedding_ctx_length=False`. For this model's own ids, the operator "
                "can set `allow_token_inputs`.",
                "input",
            )
        return pool

    def _default_model(self, call: Call, caller: Caller, tenant: TenantConfig) -> str:
        default = self._models.get(caller.default_model or "")
        if default and call.task in (None, self.pools[default].task):
            return default
        models = set(filter(tenant.may_use, self._models.values()))
        able = [each for each in models if self.pools[each].task == (call.task or "generate")]
        if len(able) != 1:
            raise invalid("`model` is required. See `/v1/models`.", "model")
        return able[0]

    async def discover(self) -> None:
        """Follow the DNS names that stand for several engines, as a headless Service's does."""
        while True:
            self._reconfigured.clear()
            for member in self._members:
                if member.config.discover:
                    await self._resolve(member.config)
            timer = asyncio.get_running_loop().call_later(DISCOVERY_S, self._reconfigured.set)
            await self._reconfigured.wait()
            timer.cancel()

    async def close(self) -> None:
        tasks = [*self._runs.values(), *self._chores]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)

    async def _resolve(self, config: EngineConfig) -> None:
        host = URL(str(config.url)).host
        try:
            found = await asyncio.to_thread(socket.getaddrinfo, host, None, type=socket.SOCK_STREAM)
        except OSError:
            return  # a failing resolver must not empty the pool; dead engines drop out anyway
        # An engine with an address of each family is still one engine.
        ipv4 = [each for each in found if each[0] == socket.AF_INET]
        self._addresses[config.name] = {str(each[4][0]) for each in ipv4 or found}
        self._reconcile()

    def _expand(self, member: Member) -> list[Member]:
        config = member.config
        if not config.discover:
            return [member]
        url = URL(str(config.url))
        access = replace(member.access, server_name=url.host if url.scheme == "https" else None)
        return [
            replace(member, access=access, config=config.model_copy(update=found))
            for address in sorted(self._addresses.get(config.name, ()))
            for found in [{"name": f"{config.name}-{address}", "url": str(url.with_host(address))}]
        ]

    def _reconcile(self) -> None:
        wanted = {each.config.name: each for one in self._members for each in self._expand(one)}
        for name, engine in list(self.engines.items()):
            new = wanted[name].config if name in wanted else None
            if not new or (new.url, new.model) != (engine.config.url, engine.config.model):
                self._retire(engine)
        for name, member in wanted.items():
            engine = self.engines.get(name) or self._add(member)
            engine.open_to(member.audience)
            if not member.plan:
                engine.reconfigure(member.config, member.access)
        for pool in self.pools.values():
            pool.engines_changed()

    def _add(self, member: Member) -> Engine:
        pool = self.pools[member.config.model]
        engine = Engine(member.config, pool, self._log.event, member.access, member.plan)
        self.engines[engine.name] = engine
        pool.engines.append(engine)
        self._runs[engine] = asyncio.create_task(engine.run())
        return engine

    def _retire(self, engine: Engine) -> None:
        del self.engines[engine.name]
        self.pools[engine.config.model].engines.remove(engine)
        self._log.event("engine_removed", engine=engine.name)
        chore = asyncio.create_task(self._stop_when_idle(engine))
        self._chores.add(chore)
        chore.add_done_callback(self._chores.discard)

    async def _stop_when_idle(self, engine: Engine) -> None:
        while engine.busy:
            await asyncio.sleep(POLL_S)
        self._runs[engine].cancel()
        await asyncio.wait([self._runs[engine]])
        del self._runs[engine]
