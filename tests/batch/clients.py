"""Batch files, and the SDK calls that most tests make with them."""

import asyncio
import json

from tests.harness import say

CHAT = "/v1/chat/completions"
ENDED = ("completed", "failed", "expired", "cancelled")


def row(custom_id, content="hello", url=CHAT, **fields):
    body = {"model": "m", "messages": say(content), "max_tokens": 4} | fields
    return {"custom_id": str(custom_id), "method": "POST", "url": url, "body": body}


def rows(count, content="hello", **fields):
    return [row(n, f"{content} {n}", **fields) for n in range(count)]


def jsonl(lines):
    return "".join(json.dumps(line, ensure_ascii=False) + "\n" for line in lines).encode()


async def upload(client, data, filename="in.jsonl", **options):
    data = data if isinstance(data, bytes) else jsonl(data)
    return await client.files.create(file=(filename, data), purpose="batch", **options)


async def create(client, file, endpoint=CHAT, **options):
    return await client.batches.create(
        input_file_id=file.id, endpoint=endpoint, completion_window="24h", **options
    )


async def submit(client, data, endpoint=CHAT, **options):
    return await create(client, await upload(client, data), endpoint, **options)


async def watch(client, batch, condition):
    """Poll until the condition holds. The limit only ends a test that has failed."""
    async with asyncio.timeout(120):
        while not condition(batch := await client.batches.retrieve(batch.id)):
            assert batch.status not in ENDED, batch
            await asyncio.sleep(0.02)
    return batch


async def ended(client, batch):
    return await watch(client, batch, lambda found: found.status in ENDED)


async def begun(client, batch):
    return await watch(client, batch, lambda found: found.request_counts.completed)


async def results(client, batch):
    """The output and the errors, by `custom_id`. Every row must have exactly one result."""
    found = []
    for file_id in (batch.output_file_id, batch.error_file_id):
        text = (await client.files.content(file_id)).text if file_id else ""
        found.append([json.loads(line) for line in text.splitlines()])
    output, errors = ({line["custom_id"]: line for line in lines} for lines in found)
    counts = batch.request_counts
    assert [len(lines) for lines in found] == [counts.completed, counts.failed]
    assert len(output | errors) == counts.completed + counts.failed == counts.total
    return output, errors


def stored(site):
    """The names in the folder of files."""
    return sorted(path.name for path in site.gateway.files.folder.path.iterdir())


def reconfigure(site, tenant=None, **changes):
    """Change a tenant's settings, or else those of `batches`, as a reload does."""
    tenants = site.gateway.tenants
    config = tenants.config
    if tenant:
        update = {
            "tenants": config.tenants | {tenant: config.tenants[tenant].model_copy(update=changes)}
        }
    else:
        update = {"batches": config.batches.model_copy(update=changes)}
    tenants.apply(config.model_copy(update=update), tenants.keyring)


async def begin_upload(site, sent, promised, key="key-acme"):
    """Send the start of an upload on a socket of its own."""
    reader, writer = await asyncio.open_connection("127.0.0.1", site.gateway.public_port.number)
    form = FORM_START + b"x" * sent
    length = len(FORM_START) + promised + len(FORM_END)
    head = (
        f"POST /v1/files HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {key}\r\n"
        f"content-type: {FORM['content-type']}\r\ncontent-length: {length}\r\n\r\n"
    )
    writer.write(head.encode() + form)
    await writer.drain()
    return reader, writer


FORM = {"content-type": "multipart/form-data; boundary=B"}
FORM_START = (
    b'--B\r\nContent-Disposition: form-data; name="purpose"\r\n\r\nbatch\r\n'
    b'--B\r\nContent-Disposition: form-data; name="file"; filename="a.jsonl"\r\n\r\n'
)
FORM_END = b"\r\n--B--\r\n"
