"""A gateway in this process, on real sockets, in front of simulated or real engines."""

import asyncio
import io
import json
import random
import sys
import tempfile
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import httpx
import openai
from prometheus_client.parser import text_string_to_metric_families

from gateway.app import open_gateway
from gateway.config.load import parse_config
from gateway.lab.processes import free_port as free_port
from gateway.simulator.model import EngineSpec
from gateway.simulator.server import serve
from gateway.tenants.keys import Caller, hash_key

ADMIN_KEY = "key-admin"
FAKE_VLLM = [sys.executable, "-m", "gateway.simulator", "serve"]
BACKGROUND = {"x-gateway-lane": "background"}
_WORDS = "the of and to in is that for it as with was on be by at this have from or".split()  # noqa: SIM905


def tenant(name, **settings):
    """A tenant whose key is `key-NAME`."""
    return {"keys": [{"sha256": hash_key(f"key-{name}"), "name": "main"}], **settings}


def base_settings(engines, **settings):
    server = {"port": 0, "admin_port": 0, "admin_keys": [{"sha256": hash_key(ADMIN_KEY)}]}
    tenants = {name: tenant(name) for name in ("acme", "globex")}
    return {
        "engines": engines,
        "tenants": tenants,
        **settings,
        "server": server | settings.get("server", {}),
    }


def spec(**changes):
    """A small, quick Spyre engine."""
    shape = {"max_model_len": 1024, "max_batch_size": 4, "chunk_tokens": 128}
    return EngineSpec(**shape | {"step_s": 0.002, "chunk_s": 0.008} | changes)


def entry(sim, name="sim", model="m", **settings):
    """A simulated engine's entry under `engines`."""
    shape = sim.model.spec
    found = {"name": name, "model": model, "url": sim.url, "platform": shape.platform}
    found |= {"task": shape.task, "max_batch_size": shape.max_batch_size}
    if shape.task == "generate":
        found |= {"chunk_tokens": shape.chunk_tokens, "max_batch_tkv": shape.max_batch_tkv}
    return found | settings


def words(count, seed=None):
    """Text of about `count` tokens on a real engine. It is new each time, unless seeded."""
    return " ".join(random.Random(seed).choices(_WORDS, k=count))


def say(content):
    return [{"role": "user", "content": content}]


def ask(client, content, max_tokens=1, **options):
    return client.chat.completions.create(
        model="m", messages=say(content), max_tokens=max_tokens, **options
    )


async def until(condition, timeout_s=30):
    """Wait for something to become true. The limit only ends a test that has failed."""
    async with asyncio.timeout(timeout_s):
        while not (result := condition()):
            await asyncio.sleep(0.002)
    return result


class Site:
    """A running gateway, with clients for it."""

    def __init__(self, gateway, output, stack):
        self.gateway, self.url, self.output, self._stack = gateway, gateway.url, output, stack
        self.sims = []
        self.http = self.client(gateway.url, "key-acme")
        self.admin = self.client(gateway.admin_url, ADMIN_KEY)

    @property
    def sim(self):
        return self.sims[0]

    @property
    def engine(self):
        return next(iter(self.gateway.fleet.engines.values()))

    @property
    def ledger(self):
        return self.engine.link.ledger

    def client(self, url, key=None, **options):
        headers = {"authorization": f"Bearer {key}"} if key else {}
        limits = httpx.Limits(max_connections=None)
        client = httpx.AsyncClient(
            base_url=url, headers=headers, timeout=600, trust_env=False, limits=limits, **options
        )
        self._stack.push_async_callback(client.aclose)
        return client

    def caller(self, name):
        return Caller(name)

    def openai(self, name="acme", **options):
        client = openai.AsyncOpenAI(
            base_url=f"{self.url}/v1", api_key=f"key-{name}", max_retries=0, **options
        )
        self._stack.push_async_callback(client.close)
        return client

    async def chat(self, content="hello", *, name="acme", headers=None, **fields):
        body = {"model": "m", "messages": say(content), "max_tokens": 8} | fields
        headers = {"authorization": f"Bearer key-{name}"} | (headers or {})
        return await self.http.post("/v1/chat/completions", json=body, headers=headers)

    def record(self, reply):
        """The record of a reply, or of a request id."""
        wanted = reply if isinstance(reply, str) else reply.headers["x-request-id"]
        return next(each for each in self.records() if each["request_id"] == wanted)

    def records(self):
        return [json.loads(line) for line in reversed(self.gateway.log.latest(10_000))]

    async def event(self, kind, **fields):
        """Wait for a line of the log."""

        def find():
            lines = map(json.loads, self.output.getvalue().splitlines())
            wanted = ({"event": kind} | fields).items()
            return next((line for line in lines if wanted <= line.items()), None)

        return await until(find)

    async def metric(self, name, **labels):
        page = (await self.admin.get("/metrics")).text
        return sum(
            sample.value
            for family in text_string_to_metric_families(page)
            for sample in family.samples
            if sample.name == name and labels.items() <= sample.labels.items()
        )

    async def settled(self):
        """Nothing is left behind: no request, queue entry or reservation."""
        await until(lambda: not self.gateway.pipeline.active)
        for pool in self.gateway.fleet.pools.values():
            assert not pool.tickets
            for ledger in pool.serving:
                assert (ledger.reserved_blocks, ledger.seats, ledger.warming) == (0, 0, [])
        assert await self.metric("gateway_queued_requests") == 0


@asynccontextmanager
async def attached(engines, *, ready=True, path=None, **settings):
    """A gateway in front of these entries. It must end with nothing left behind."""
    async with AsyncExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        config = parse_config(base_settings(engines, **settings), path.parent if path else folder)
        output = io.BytesIO()
        gateway = await stack.enter_async_context(open_gateway(config, path, output))
        stack.callback(gateway.hurry)
        site = Site(gateway, output, stack)
        if ready:
            await until(lambda: all(each.link for each in gateway.fleet.engines.values()), 600)
        yield site
        await site.settled()


@asynccontextmanager
async def simulated(*specs, engine=None, faults=None, **settings):
    """A gateway whose model `m` is served by simulated engines of these specs."""
    async with AsyncExitStack() as stack:
        sims = [
            await stack.enter_async_context(serve(each, faults=faults))
            for each in specs or [spec()]
        ]
        entries = [entry(sim, f"sim{n}", **engine or {}) for n, sim in enumerate(sims)]
        site = await stack.enter_async_context(attached(entries, **settings))
        site.sims = sims
        for sim in sims:
            sim.requests.clear()
        yield site


def events(text):
    """The JSON events of a stream."""
    lines = [line[6:] for line in text.split("\n") if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def streamed_text(text):
    choices = [choice for event in events(text) for choice in event.get("choices", ())]
    return "".join(
        each.get("text") or each.get("delta", {}).get("content") or "" for each in choices
    )
