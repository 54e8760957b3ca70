import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from gateway.batch import run
from gateway.errors import ConfigError, GatewayError
from gateway.store import schema, usage
from gateway.store.database import Database, migrate, open_database
from tests.batch.clients import ended, results
from tests.harness import simulated

FIRST_FORMAT = Path(__file__).with_name("state-0001")


def run_sql(state_dir, script):
    with closing(sqlite3.connect(state_dir / "gateway.db")) as connection:
        connection.executescript(script)


def differences(connection):
    return compare_metadata(MigrationContext.configure(connection), schema.metadata)


def test_the_migrations_build_the_schema(tmp_path):
    with closing(Database(tmp_path)) as database:
        database.call(migrate)
        assert database.is_current() and database.call(differences) == []


def test_a_start_that_needs_no_migration_does_not_import_alembic(tmp_path):
    script = (
        "import pathlib, sys, gateway.app\n"
        "for _ in range(2):\n"
        "    with gateway.app.open_database(pathlib.Path(sys.argv[1])): pass\n"
        "print('alembic' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path]) == b"False\n"


def test_a_later_releases_database_is_refused(tmp_path):
    with open_database(tmp_path):
        run_sql(tmp_path, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(ConfigError, match="later release"), open_database(tmp_path):
        pass


def test_a_damaged_database_is_named(tmp_path):
    (tmp_path / "gateway.db").write_bytes(b"not SQLite" * 100)
    with pytest.raises(ConfigError, match=r"gateway\.db: file is not a"), open_database(tmp_path):
        pass


def test_a_full_database_changes_nothing(tmp_path):
    sums = {("2026-01-01", f"tenant{n}", "m"): [1] * 5 for n in range(5000)}
    with open_database(tmp_path) as database:
        database.call(
            lambda connection: connection.exec_driver_sql("PRAGMA max_page_count = 1").all()
        )
        with pytest.raises(GatewayError, match="disk is full"):
            database.call(usage.add, sums)
        assert database.call(usage.report) == []


async def test_state_in_the_first_format_still_opens_and_resumes(tmp_path, monkeypatch):
    """That folder was written by the first release. Never regenerate it."""
    monkeypatch.setattr(run, "now", lambda: 0)  # its batch would long since have expired
    shutil.copytree(FIRST_FORMAT / "files", tmp_path / "files")
    run_sql(tmp_path, (FIRST_FORMAT / "gateway.sql").read_text())
    async with simulated(state_dir=str(tmp_path), batches={"retention_s": 1e10}) as site:
        client, database = site.openai(), site.gateway.database
        assert await database.run(differences) == []
        assert (await database.run(usage.report))[0][1:5] == ("acme", "m", 4, 1)
        half_done, finished = (await client.batches.list()).data
        assert [sorted(each) for each in await results(client, finished)] == [["0"], ["bad"]]
        output, _ = await results(client, await ended(client, half_done))
        assert sorted(output) == ["0", "1", "2", "3"]
        assert len(site.records()) == 2
