import asyncio
import json
from contextlib import closing

import openai
import pytest

from gateway.batch import purge
from gateway.store import usage
from gateway.store.database import Database
from gateway.web.exchange import Exchange
from tests.batch.clients import FORM_END, begin_upload, begun, ended, rows, stored, submit, upload
from tests.batch.commands import command, write_config
from tests.harness import simulated, until


async def tenants_in_usage(site):
    await site.gateway.meter.flush()
    return {row[1] for row in await site.gateway.database.run(usage.report)}


async def test_a_purge_ends_all_work_and_leaves_nothing(tmp_path):
    async with simulated(state_dir=str(tmp_path / "state")) as site:
        acme, globex = site.openai(), site.openai("globex")
        kept = await ended(globex, await submit(globex, rows(2)))
        others = stored(site)
        await site.chat()
        salt = site.sim.requests[-1].body["cache_salt"]
        await upload(acme, b"x", "merger-plans.jsonl")
        batch = await begun(acme, await submit(acme, rows(2000)))
        assert await tenants_in_usage(site) == {"acme", "globex"}
        site.sim.faults.hang = True
        chat = asyncio.create_task(site.chat())
        reader, writer = await begin_upload(site, sent=10, promised=10)
        await until(lambda: len(stored(site)) == len(others) + 4)
        await until(
            lambda: any(r.record.lane == "interactive" for r in site.gateway.pipeline.active)
        )

        done = await command("tenants", "purge", "acme", "--config", write_config(tmp_path))
        site.sim.faults.hang = False
        assert done.exit_code == 0
        for line in (
            "Requests cancelled: 2",
            "Batches deleted: 1 (1 unfinished)",
            "Files deleted: 2",
        ):
            assert line in done.stdout
        assert stored(site) == others
        writer.write(FORM_END)
        assert b" 410 " in await reader.readline() and (await chat).status_code == 410
        writer.close()

        await site.event("tenant_purged", tenant="acme")
        assert stored(site) == others and await tenants_in_usage(site) == {"globex"}
        assert {each["tenant"] for each in site.records()} == {"globex"}
        assert await site.metric("gateway_requests_total", tenant="acme") == 0
        for path in (tmp_path / "state").glob("gateway.db*"):
            assert b"merger-plans" not in path.read_bytes()
        with pytest.raises(openai.NotFoundError):
            await acme.batches.retrieve(batch.id)
        assert await globex.batches.retrieve(kept.id) == kept
        await site.chat()
        assert site.sim.requests[-1].body["cache_salt"] != salt
        assert (await ended(acme, await submit(acme, rows(1)))).status == "completed"


async def test_a_reply_that_outlasts_the_purge_is_recorded_for_nobody(site, monkeypatch):
    replying, read = asyncio.Event(), asyncio.Event()
    reply = Exchange.reply

    async def reply_slowly(*arguments):
        replying.set()
        await read.wait()
        await reply(*arguments)

    monkeypatch.setattr(Exchange, "reply", reply_slowly)
    monkeypatch.setattr(purge, "PATIENCE_S", 0.01)
    chat = asyncio.create_task(site.chat())
    await replying.wait()
    (await site.admin.post("/tenants/acme/purge")).raise_for_status()
    read.set()
    await chat
    await site.settled()
    assert site.records() == [] and await tenants_in_usage(site) == set()


async def test_only_an_admin_may_purge(site):
    as_tenant = site.client(site.gateway.admin_url, "key-acme")
    assert (await as_tenant.post("/tenants/acme/purge")).status_code == 401
    assert (await site.http.post("/tenants/acme/purge")).status_code == 404


async def test_a_removed_tenant_is_purged_with_no_gateway_running(tmp_path):
    state = tmp_path / "state"
    async with simulated(state_dir=str(state)) as site:
        await begun(site.openai(), await submit(site.openai(), rows(2000)))
        await site.gateway.batches.close()
    config = write_config(tmp_path, tenants={})
    report = json.loads(
        (await command("tenants", "purge", "acme", "--config", config, "--json")).stdout
    )
    removed = report["removed"]
    assert (removed["files"], removed["batches"], removed["usage_rows"]) == (1, 1, 1)
    assert list((state / "files").iterdir()) == []
    assert "tenant:acme" in json.loads((state / "salt.json").read_text())["rotations"]
    with closing(Database(state)) as database:
        assert database.call(usage.report) == []
    assert (await command("tenants", "purge", "acme", "--config", config)).exit_code == 2
