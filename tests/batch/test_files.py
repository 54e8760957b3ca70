import asyncio
import errno
import os
import stat

import openai
import pytest

from gateway.config.schema import MIB
from gateway.store.folder import Folder
from tests.batch.clients import (
    FORM,
    FORM_END,
    FORM_START,
    begin_upload,
    ended,
    reconfigure,
    results,
    rows,
    stored,
    submit,
    upload,
)
from tests.harness import simulated, until


async def test_a_file_is_stored_listed_read_and_deleted(site):
    client, data = site.openai(), os.urandom(MIB) + b"\r\n--"
    file = await upload(client, data, expires_after={"anchor": "created_at", "seconds": 3600})
    assert (file.bytes, file.filename, file.purpose) == (len(data), "in.jsonl", "batch")
    assert file.expires_at == pytest.approx(file.created_at + 3600, abs=1)
    assert await client.files.retrieve(file.id) == file
    assert (await client.files.list()).data == [file]
    assert (await client.files.content(file.id)).content == data
    assert (await client.files.delete(file.id)).deleted
    assert stored(site) == []
    with pytest.raises(openai.NotFoundError):
        await client.files.retrieve(file.id)


async def test_a_list_goes_on_after_a_deleted_file(site):
    client = site.openai()
    ids = [(await upload(client, b"x")).id for _ in range(5)]
    assert [file.id async for file in client.files.list(limit=2, order="asc")] == ids
    assert (await client.files.list(purpose="batch_output")).data == []
    deleted = [(await client.files.delete(file.id)).id async for file in client.files.list(limit=2)]
    assert deleted == ids[::-1]


async def test_another_tenant_finds_nothing(site):
    acme, globex = site.openai(), site.openai("globex")
    batch = await ended(acme, await submit(acme, rows(1)))
    for file_id in (batch.input_file_id, batch.output_file_id):
        for call in (globex.files.retrieve, globex.files.content, globex.files.delete):
            with pytest.raises(openai.NotFoundError):
                await call(file_id)
    for call in (globex.batches.retrieve, globex.batches.cancel):
        with pytest.raises(openai.NotFoundError):
            await call(batch.id)
    with pytest.raises(openai.NotFoundError):
        await globex.batches.create(
            input_file_id=batch.input_file_id, endpoint=batch.endpoint, completion_window="24h"
        )
    assert (await globex.files.list()).data == (await globex.batches.list()).data == []


async def test_state_is_private_to_the_service(site):
    client = site.openai()
    await ended(client, await submit(client, rows(1)))
    paths = list(site.gateway.database.path.parent.rglob("*"))
    assert {"gateway.db", "gateway.db-wal", "files"} <= {path.name for path in paths}
    for path in paths:
        assert stat.S_IMODE(path.stat().st_mode) == (0o700 if path.is_dir() else 0o600), path


@pytest.mark.parametrize("name", ["../../salt.json", "ședință 🙂.jsonl", 'a"; x=\r\nset-cookie: b'])
async def test_a_filename_is_only_text(site, name):
    file = await upload(site.openai(), b"<script>", name)
    reply = await site.http.get(f"/v1/files/{file.id}/content")
    assert stored(site) == [file.id]
    assert file.filename == name or '"' in name
    assert reply.headers["content-disposition"].startswith("attachment; filename")
    assert reply.headers["content-type"] == "application/octet-stream"
    assert "set-cookie" not in reply.headers


async def test_the_key_is_checked_before_the_body_is_read(site):
    reader, writer = await begin_upload(site, sent=0, promised=MIB, key="wrong")
    assert b" 401 " in await reader.readline()
    assert stored(site) == []
    writer.close()


async def test_the_size_limit_is_exact_with_or_without_a_length(site):
    async def chunks():
        for part in (FORM_START, b"x" * (MIB + 1), FORM_END):
            yield part

    client = site.openai()
    reconfigure(site, max_file_mib=1)
    for size in (MIB + 1, 8 * MIB):
        with pytest.raises(openai.APIStatusError, match="over the limit of 1 MiB"):
            await upload(client, b"x" * size)
    assert (await site.http.post("/v1/files", content=chunks(), headers=FORM)).status_code == 413
    assert stored(site) == []
    assert (await upload(client, b"x" * MIB)).bytes == MIB


async def test_uploads_under_way_share_the_storage_cap(site):
    client, data = site.openai(), b"x" * (MIB * 2 // 3)
    reconfigure(site, "acme", max_storage_mib=1)
    tried = await asyncio.gather(*(upload(client, data) for _ in range(4)), return_exceptions=True)
    kept = [each for each in tried if not isinstance(each, openai.APIStatusError)]
    assert len(stored(site)) == len(kept) <= 1
    file = kept[0] if kept else await upload(client, data)
    with pytest.raises(openai.APIStatusError, match="storage cap of 1 MiB"):
        await upload(client, data)
    await upload(site.openai("globex"), data)
    await client.files.delete(file.id)
    await upload(client, data)


async def test_an_abandoned_upload_leaves_nothing(site):
    _, writer = await begin_upload(site, sent=100_000, promised=MIB)
    await until(lambda: stored(site))
    writer.close()
    await until(lambda: not stored(site))
    assert (await site.openai().files.list()).data == []


async def test_a_stalled_upload_is_refused():
    async with simulated(server={"body_timeout_s": 0.1}) as site:
        reader, writer = await begin_upload(site, sent=100_000, promised=MIB)
        assert b" 408 " in await reader.readline()
        assert stored(site) == []
        writer.close()


async def test_a_full_disk_refuses_an_upload(site, monkeypatch):
    def open_on_full_disk(folder, name):
        (folder.path / name).touch()
        return open("/dev/full", "wb")  # noqa: PTH123

    monkeypatch.setattr(Folder, "open", open_on_full_disk)
    for size in (10, MIB):
        with pytest.raises(openai.APIStatusError, match=os.strerror(errno.ENOSPC)) as refusal:
            await upload(site.openai(), b"x" * size)
        assert refusal.value.status_code == 507
    assert stored(site) == []


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (FORM_START + b"cut short", "closing boundary"),
        (b"--B\r\nnot a header\r\n", "not valid"),
        (FORM_START.replace(b"batch", b"fine-tune") + FORM_END, "`purpose` must be"),
        (FORM_START.replace(b'"file"', b'"other"') + FORM_END, "no `file`"),
        (FORM_START + b"\r\n" + FORM_START + FORM_END, "more than one"),
        (FORM_START.replace(b"batch", b"x" * 70_000) + FORM_END, "over 64 KiB"),
        (
            FORM_START
            + b"\r\n"
            + FORM_START[:63].replace(b"purpose", b"expires_after[seconds]")
            + FORM_END,
            "from 3600",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
async def test_a_bad_form_is_refused_with_its_cause(site, body, cause):
    reply = await site.http.post("/v1/files", content=body, headers=FORM)
    assert reply.status_code in (400, 413)
    assert cause in reply.json()["error"]["message"]
    assert stored(site) == []


async def test_a_deleted_input_lasts_until_its_batch_ends(site):
    client = site.openai()
    site.sim.faults.hang = True
    batch = await submit(client, rows(30))
    await client.files.delete(batch.input_file_id)
    assert (await client.files.list()).data == []
    site.sim.faults.hang = False
    output, _ = await results(client, await ended(client, batch))
    assert len(output) == 30
    await until(lambda: batch.input_file_id not in stored(site))


async def test_retention_deletes_files_and_batches(site):
    client = site.openai()
    batch = await ended(client, await submit(client, rows(1)))
    reconfigure(site, retention_s=0.05)
    await until(lambda: not stored(site))
    async with asyncio.timeout(30):
        while (await client.batches.list()).data:
            await asyncio.sleep(0.05)
    with pytest.raises(openai.NotFoundError):
        await client.files.content(batch.output_file_id)
