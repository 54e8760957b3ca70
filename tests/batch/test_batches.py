import asyncio
import json
import os

import openai
import pytest

from gateway.batch import batches, run, window
from gateway.errors import GatewayError, Outcome
from gateway.serving.relay import Relay
from gateway.simulator.server import serve
from gateway.store import folder
from gateway.store.schema import now
from gateway.tenants.keys import hash_key
from tests.batch.clients import (
    CHAT,
    begun,
    create,
    ended,
    jsonl,
    reconfigure,
    results,
    row,
    rows,
    stored,
    submit,
    upload,
    watch,
)
from tests.harness import attached, entry, simulated, spec, tenant, until, words


async def test_rows_get_the_answers_that_direct_calls_do(site):
    client = site.openai()
    lines = [*rows(20), row("long", words(3000)), row("stream", stream=True, stream_options={})]
    batch = await submit(client, lines, metadata={"night": "monday"})
    assert batch.status == "validating"
    batch = await ended(client, batch)
    output, errors = await results(client, batch)

    assert (batch.status, batch.model, batch.metadata) == ("completed", "m", {"night": "monday"})
    assert batch.created_at <= batch.in_progress_at <= batch.finalizing_at <= batch.completed_at
    assert list(errors) == ["long"] and errors["long"]["error"] is None
    assert errors["long"]["response"]["status_code"] == 400
    assert errors["long"]["response"]["body"]["error"]["code"] == "context_length_exceeded"
    direct = (await site.chat("hello", max_tokens=4)).json()
    assert output["stream"]["response"]["body"]["choices"] == direct["choices"]
    used = [line["response"]["body"]["usage"]["total_tokens"] for line in output.values()]
    assert batch.usage.total_tokens == sum(used)
    record = site.record(output["0"]["response"]["request_id"])
    assert (record["tenant"], record["key_name"], record["lane"]) == ("acme", "main", "background")
    assert (await client.files.retrieve(batch.output_file_id)).purpose == "batch_output"


@pytest.mark.parametrize(
    ("task", "url", "body", "field"),
    [
        ("generate", "/v1/completions", {"prompt": "hi", "max_tokens": 2}, "choices"),
        ("generate", "/v1/responses", {"input": "hi", "stream": True}, "output"),
        ("embed", "/v1/embeddings", {"input": ["a", "b"]}, "data"),
        ("rerank", "/v1/rerank", {"query": "a", "documents": ["a", "b"]}, "results"),
    ],
)
async def test_other_endpoints(task, url, body, field):
    async with simulated(spec(task=task)) as site:
        client = site.openai()
        batch = await submit(client, [row("a", url=url) | {"body": body}], url)
        output, _ = await results(client, await ended(client, batch))
        assert output["a"]["response"]["body"][field]


async def test_a_row_has_its_creators_salt_and_no_priority():
    key = {"sha256": hash_key("key-acme"), "user_header": "x-user"}
    async with simulated(tenants={"acme": {"keys": [key]}, "globex": tenant("globex")}) as site:
        await site.chat(headers={"x-user": "ann"})
        own = site.sim.requests[-1].body["cache_salt"]
        ann = site.openai(default_headers={"x-user": "ann"})
        salts = []
        for client, fields in (
            (ann, {}),
            (site.openai(), {}),
            (site.openai("globex"), {"cache_salt": own, "priority": -9}),
        ):
            await ended(client, await submit(client, rows(1, **fields)))
            sent = site.sim.requests[-1].body
            salts.append(sent["cache_salt"])
            assert "priority" not in sent
        assert salts[0] == own and len(set(salts)) == 3


async def test_a_file_saved_on_windows_runs(site):
    client = site.openai()
    text = jsonl([row("a\u2028b", "x\u2028y\x85"), row("c")]).replace(b"\n", b"\r\n \r\n")
    output, _ = await results(
        client, await ended(client, await submit(client, b"\xef\xbb\xbf" + text))
    )
    assert set(output) == {"a\u2028b", "c"}


async def test_a_malformed_line_fails_the_batch_before_any_row_runs(site):
    client = site.openai()
    batch = await ended(client, await submit(client, jsonl(rows(1)) + b"\n{oops\n"))
    assert (batch.status, batch.output_file_id) == ("failed", None) and batch.failed_at
    assert [(each.line, each.code) for each in batch.errors.data] == [(3, "invalid_json_line")]
    assert site.sim.requests == []


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"endpoint": "/tokenize"}, "endpoint"),
        ({"completion_window": "1h"}, "completion_window"),
        ({"metadata": {"a": "x" * 513}}, "metadata.a"),
        ({"output_expires_after": {"seconds": 1}}, "output_expires_after.seconds"),
        ({"input_file_id": "\ud800"}, None),
    ],
)
async def test_a_bad_order_is_refused(site, change, param):
    order = {"input_file_id": "file-1", "endpoint": CHAT, "completion_window": "24h"} | change
    reply = await site.http.post("/v1/batches", content=json.dumps(order))
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


async def test_batches_are_listed_newest_first_and_bounded(site, monkeypatch):
    monkeypatch.setattr(batches, "MAX_UNFINISHED", 3)
    client, site.sim.faults.hang = site.openai(), True
    file = await upload(client, rows(1))
    ids = [(await create(client, file)).id for _ in range(3)]
    with pytest.raises(openai.RateLimitError):
        await create(client, file)
    assert [batch.id async for batch in client.batches.list(limit=2)] == ids[::-1]
    site.sim.faults.hang = False


@pytest.mark.parametrize("status", ["cancelled", "expired"])
async def test_an_early_end_keeps_finished_results(site, status, monkeypatch):
    client = site.openai()
    batch = await begun(client, await submit(client, rows(3000)))
    if status == "cancelled":
        assert (await client.batches.cancel(batch.id)).status == "cancelling"
    else:
        monkeypatch.setattr(run, "now", lambda: now() + batches.COMPLETION_WINDOW_S)
    batch = await ended(client, batch)
    output, errors = await results(client, batch)
    assert batch.status == status and getattr(batch, f"{status}_at") and output
    assert {(e["response"], e["error"]["code"]) for e in errors.values()} == {
        (None, f"batch_{status}")
    }


async def test_a_completed_batch_cannot_be_cancelled(site):
    client = site.openai()
    batch = await ended(client, await submit(client, rows(1)))
    with pytest.raises(openai.BadRequestError, match="completed"):
        await client.batches.cancel(batch.id)


async def test_an_outage_delays_rows():
    first = serve(spec())
    sim = await first.__aenter__()
    async with attached([entry(sim)], lanes={"background": {"max_wait_s": 0.05}}) as site:
        client = site.openai()
        batch = await begun(client, await submit(client, rows(60)))
        await first.__aexit__(None, None, None)
        await until(lambda: sum(each["outcome"] == "no_engine" for each in site.records()) > 50)
        async with serve(spec(), port=sim.port):
            output, errors = await results(client, await ended(client, batch))
        assert (len(output), errors) == (60, {})


async def test_a_quota_delays_rows():
    limits = {"background": {"requests_per_minute": 3}}
    lanes = {"background": {"max_wait_s": 5}}
    async with simulated(tenants={"acme": tenant("acme", limits=limits)}, lanes=lanes) as site:
        client = site.openai()
        batch = await submit(client, rows(6))
        await until(lambda: sum(each["status"] == 429 for each in site.records()) > 12)
        reconfigure(site, "acme", limits=site.gateway.tenants.config.tenant_defaults.limits)
        assert (await ended(client, batch)).request_counts.completed == 6


@pytest.mark.parametrize(("final", "attempts"), [(False, 3), (True, 1)])
async def test_engine_errors_are_retried_a_few_times(site, monkeypatch, final, attempts):
    async def fail(*_):
        raise GatewayError(Outcome.ENGINE_ERROR, "It failed.", final=final)

    monkeypatch.setattr(Relay, "run", fail)
    client = site.openai()
    batch = await ended(client, await submit(client, rows(1)))
    _, errors = await results(client, batch)
    assert (batch.status, batch.output_file_id) == ("completed", None)
    assert errors["0"]["response"]["status_code"] == 502
    assert len(site.records()) == attempts


async def test_a_disabled_tenants_rows_wait(site):
    client = site.openai()
    batch = await begun(client, await submit(client, rows(100)))
    reconfigure(site, "acme", disabled=True)
    await site.event("batch_held", batch=batch.id)
    await site.settled()
    served = len(site.records())
    globex = site.openai("globex")
    await ended(globex, await submit(globex, rows(20)))
    assert len(site.records()) == served + 20
    reconfigure(site, "acme", disabled=False)
    assert len((await results(client, await ended(client, batch)))[0]) == 100


async def test_results_count_against_the_storage_cap(site):
    client = site.openai()
    reconfigure(site, "acme", max_storage_mib=1)
    ballast = await upload(client, b"x" * 1_010_000)
    batch = await watch(client, await submit(client, rows(120)), lambda found: found.errors)
    assert batch.status == "in_progress" and "storage cap" in batch.errors.data[0].message
    await client.files.delete(ballast.id)
    batch = await ended(client, batch)
    assert batch.errors is None and len((await results(client, batch))[0]) == 120


async def test_a_full_disk_holds_a_batch_and_tears_no_result(site, monkeypatch):
    def fail_after_writing(descriptor):
        raise OSError(28, os.strerror(28))

    client = site.openai()
    batch = await begun(client, await submit(client, rows(100)))
    with monkeypatch.context() as patch:
        patch.setattr(folder.os, "fsync", fail_after_writing)
        batch = await watch(client, batch, lambda found: found.errors)
        assert "No space" in batch.errors.data[0].message
    assert len((await results(client, await ended(client, batch)))[0]) == 100


async def test_a_lost_input_fails_the_batch_and_keeps_its_results(site):
    client = site.openai()
    batch = await begun(client, await submit(client, rows(500)))
    site.gateway.files.folder.remove([batch.input_file_id])
    batch = await ended(client, batch)
    assert (batch.status, batch.errors.data[0].code) == ("failed", "input_file_lost")
    assert stored(site) == [(await client.files.retrieve(batch.output_file_id)).filename]


async def test_tenants_share_the_engine_and_a_tenants_batches_take_turns(site):
    acme, globex = site.openai(), site.openai("globex")
    file = await upload(acme, rows(1000))
    large = [await create(acme, file) for _ in range(5)]
    await begun(acme, large[-1])
    for client, most_of_others in ((globex, 2 * 40), (acme, 7 * 40)):
        small = await watch(
            client, await submit(client, rows(40)), lambda found: found.in_progress_at
        )
        assert len(site.gateway.pipeline.active) <= 2 * (
            4 * window.ROWS_PER_SEAT + window.SPARE_ROWS
        )
        output, _ = await results(client, await ended(client, small))
        ours = {line["response"]["request_id"] for line in output.values()}
        places = [n for n, each in enumerate(site.records()) if each["request_id"] in ours]
        assert places[-1] - places[0] < 40 + most_of_others
    await site.gateway.batches.close()


async def test_large_rows_are_bounded_in_bytes(site, monkeypatch):
    monkeypatch.setattr(window, "MAX_BYTES", 50_000)
    client, most = site.openai(), []
    site.gateway.pipeline.observers.append(lambda _: most.append(len(site.gateway.pipeline.active)))
    lines = [
        line | {"padding": "x" * size}
        for line, size in zip(rows(10), [10_000] * 9 + [90_000], strict=True)
    ]
    assert (await ended(client, await submit(client, lines))).request_counts.completed == 10
    assert max(most) <= 2


async def test_cancelling_at_once_ends_cleanly(site):
    client = site.openai()
    file = await upload(client, rows(2000))

    async def create_and_cancel():
        return await ended(client, await client.batches.cancel((await create(client, file)).id))

    for batch in await asyncio.gather(*(create_and_cancel() for _ in range(4))):
        assert batch.status == "cancelled"
        await results(client, batch)


@pytest.mark.real
async def test_a_batch_on_the_real_engine(real_engine):
    async with attached([real_engine.entry]) as site:
        client = site.openai()
        batch = await submit(client, [*rows(3), row("long", words(1500))])
        output, errors = await results(client, await ended(client, batch))
        assert sorted(output) == ["0", "1", "2"] and list(errors) == ["long"]
        for line in output.values():
            assert line["response"]["body"]["choices"][0]["message"]["content"]
