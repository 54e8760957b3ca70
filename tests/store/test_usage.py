import csv
import json

import pytest

from gateway.store import usage
from gateway.store.database import open_database, storage_error
from tests.batch.commands import command, write_config
from tests.harness import simulated, words


async def test_usage_matches_the_replies_whether_or_not_the_gateway_runs(tmp_path):
    config, prompt = write_config(tmp_path), words(400)
    assert json.loads((await command("usage", "--config", config, "--json")).stdout) == []
    async with simulated(state_dir=str(tmp_path / "state")) as site:
        used = [(await site.chat(prompt)).json()["usage"]]
        await site.gateway.meter.flush()
        used.append((await site.chat(prompt)).json()["usage"])
        await site.chat(words(3000))
        await site.chat(model="no such model")
        await site.settled()
        running = json.loads((await command("usage", "--config", config, "--json")).stdout)
        await site.chat(name="globex")
    assert running == [
        {
            "day": site.records()[0]["time"][:10],
            "tenant": "acme",
            "model": "m",
            "requests": 3,
            "failed": 1,
            "prompt_tokens": sum(each["prompt_tokens"] for each in used),
            "cached_tokens": used[1]["prompt_tokens_details"]["cached_tokens"],
            "completion_tokens": 16,
        }
    ]
    stopped = json.loads((await command("usage", "--config", config, "--json")).stdout)
    assert stopped[0] == running[0] and stopped[1]["tenant"] == "globex"


async def test_usage_that_cannot_be_written_is_kept(monkeypatch):
    def fail(*_):
        raise storage_error("full")

    async with simulated() as site:
        meter = site.gateway.meter
        with monkeypatch.context() as patch:
            patch.setattr(usage, "add", fail)
            await site.chat()
            await site.settled()
            await meter.flush()
        await site.event("usage_not_saved")
        await meter.flush()
        assert [row[3] for row in await site.gateway.database.run(usage.report)] == [1]


@pytest.fixture
def report(tmp_path):
    (tmp_path / "state").mkdir()
    days = ("2026-01-30", "2026-01-31", "2026-02-01")
    sums = {(day, "acme", "m"): [1000, 1, 2, 3, 4] for day in days}
    with open_database(tmp_path / "state") as database:
        database.call(usage.add, sums | {(days[0], "globex", '=1+1,"x"'): [5, 0, 0, 0, 0]})
    return lambda *options: command("usage", "--config", write_config(tmp_path), *options)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ("--tenant globex", [("2026-01-30", 5)]),
        ("--since 2026-01-31 --until 2026-01-31", [("2026-01-31", 1000)]),
        ("--model m --by month", [("2026-01", 2000), ("2026-02", 1000)]),
        ("--by year", [("2026", 3000), ("2026", 5)]),
        ("--tenant nobody", []),
    ],
)
async def test_filters(report, options, expected):
    rows = list(csv.reader((await report("--csv", *options.split())).stdout.splitlines()))
    assert [(row[0], int(row[3])) for row in rows[1:]] == expected


async def test_csv_holds_no_formula(report):
    rows = csv.DictReader((await report("--csv")).stdout.splitlines())
    assert {row["model"] for row in rows} == {"m", '\'=1+1,"x"'}


async def test_the_table_lines_up_and_has_a_total(report):
    lines = (await report()).stdout.splitlines()
    assert lines[-1].split() == ["total", "3,005", "3", "6", "9", "12"]
    assert len(set(map(len, lines))) == 1


@pytest.mark.parametrize(
    "options", ["--json --csv", "--since 1/2/26", "--since 2026-02-01 --until 2026-01-01"]
)
async def test_bad_options(report, options):
    assert (await report(*options.split())).exit_code == 2
