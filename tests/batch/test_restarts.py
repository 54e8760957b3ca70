"""Real processes, stopped in every state."""

import asyncio
import json
import shutil
import signal
import sqlite3
import subprocess
import sys
from contextlib import asynccontextmanager, closing, suppress

import openai
import pytest

from gateway.simulator.server import serve
from gateway.store import batches, usage
from gateway.store.database import Database
from tests.batch.clients import begun, ended, results, rows, stored, submit, upload
from tests.harness import attached, base_settings, entry, spec, until


class Host:
    """A configuration and its `state_dir`, which one gateway after another runs on."""

    def __init__(self, folder, sim):
        self.folder, self.state, self.sim = folder, folder / "state", sim
        self.config = folder / "gateway.yaml"
        self.config.write_text(json.dumps(base_settings([entry(sim)])))

    @asynccontextmanager
    async def process(self, *death):
        log = self.folder / "log"
        command = [sys.executable, "-m", "tests.batch.doomed", self.config, *map(str, death)]
        with log.open("wb") as output, subprocess.Popen(command, stdout=output) as process:
            try:
                await until(lambda: '"started"' in log.read_text() or process.poll() is not None)
                events = map(json.loads, log.read_text().splitlines())
                url = next((each["url"] for each in events if each.get("event") == "started"), "")
                async with openai.AsyncOpenAI(
                    base_url=f"{url}/v1", api_key="key-acme", max_retries=0
                ) as client:
                    yield process, client
            finally:
                process.kill()

    async def run_until_killed(self, function, calls=1, act=None):
        async with self.process(function, calls) as (process, client):
            with suppress(openai.APIConnectionError):
                await (act(client) if act else asyncio.sleep(0))
            await until(lambda: process.poll() is not None)
            assert process.returncode == -signal.SIGKILL

    def query(self, *query):
        with closing(Database(self.state)) as database:
            return database.call(*query)

    @property
    def batch(self):
        return self.query(batches.page, "acme", None, 1)[0]

    async def finish(self, state=None):
        """Let a last gateway end the batch."""
        async with attached([entry(self.sim)], state_dir=str(state or self.state)) as site:
            batch = await ended(site.openai(), self.batch)
            output, errors = await results(site.openai(), batch)
            assert len(stored(site)) == len((await site.openai().files.list()).data)
            return batch.status, len(output), len(errors)


@pytest.fixture
async def host(tmp_path):
    async with serve(spec()) as sim:
        yield Host(tmp_path, sim)


async def test_one_batch_survives_a_kill_in_every_state(host):
    lines = [*rows(100), *({**line, "custom_id": f"bad{n}"} for n, line in enumerate(rows(5, n=0)))]
    await host.run_until_killed("gateway.store.files.add", act=lambda client: upload(client, lines))
    await host.run_until_killed(
        "gateway.batch.validation.Validation.read", act=lambda client: submit(client, lines)
    )
    assert host.batch.status == "validating"

    await host.run_until_killed("gateway.batch.checkpoint.save", calls=3)
    name, size = host.batch.result_files["output"]
    assert host.batch.status == "in_progress" and host.batch.completed
    assert (host.state / "files" / name).stat().st_size > size

    await host.run_until_killed("gateway.store.batches.end")
    assert host.batch.status == "finalizing"
    assert await host.finish() == ("completed", 100, 5)


async def test_cancelling_survives_a_kill(host):
    async def cancel(client):
        await client.batches.cancel((await begun(client, await submit(client, rows(5000)))).id)

    await host.run_until_killed("gateway.batch.source.Source.custom_ids", calls=2, act=cancel)
    assert host.batch.status == "cancelling" and 0 < host.batch.failed < 4000
    status, output, errors = await host.finish()
    assert (status, output + errors) == ("cancelled", 5000)


async def test_sigterm_saves_every_finished_row_and_its_usage(host):
    async with host.process() as (process, client):
        await begun(client, await submit(client, rows(200)))
        process.terminate()
        await until(lambda: process.poll() is not None)
    records = map(json.loads, (host.folder / "log").read_text().splitlines())
    finished = sum(each.get("outcome") == "completed" for each in records)
    assert process.returncode == 0 and host.batch.completed == finished < 200
    assert (
        sum(requests - failed for _, _, _, requests, failed, *_ in host.query(usage.report))
        == finished
    )
    assert await host.finish() == ("completed", 200, 0)


@pytest.mark.parametrize("files_first", [False, True], ids=["as documented", "in the wrong order"])
async def test_a_backup_of_a_running_gateway_restores(host, files_first):
    backup = host.folder / "backup"
    backup.mkdir()

    def copy_database():
        with closing(sqlite3.connect(host.state / "gateway.db")) as database:
            database.execute("VACUUM INTO ?", [str(backup / "gateway.db")])

    def copy_files():
        shutil.copy2(host.state / "salt.json", backup)
        shutil.copytree(host.state / "files", backup / "files")

    async with attached([entry(host.sim)], state_dir=str(host.state)) as site:
        await begun(site.openai(), await submit(site.openai(), rows(100)))
        for copy in (copy_files, copy_database) if files_first else (copy_database, copy_files):
            copy()
            seen = host.batch.completed
            await until(lambda seen=seen: host.batch.completed > seen or host.batch.ended_at)
        await site.gateway.batches.close()
    salt = host.sim.requests[-1].body["cache_salt"]
    host.sim.requests.clear()
    assert await host.finish(backup) == ("completed", 100, 0)
    assert host.sim.requests[-1].body["cache_salt"] == salt
