import json
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from gateway.lab.experiment.runner import Experiment
from tests.harness import FAKE_VLLM
from tests.lab.commands import configure, invoke, launched, refusal, write, write_lines

SHEET = {
    "hypothesis": "Caching <helps>.",
    "owner": "Platform team",
    "threshold": {"metric": "ttft_p50", "improves_by": 0.2},
    "stop": {"max_error_rate": 0, "max_duration_s": 600},
    "config": "gateway.yaml",
    "baseline": {"prefix_caching": False},
    "change": {"prefix_caching": True},
    "repeats": 2,
    "generation": {"max_tokens": 8},
    "traffic": [
        {"count": 2, "words": [250, 300]},
        {"tenant": "globex", "lane": "background", "count": 1, "words": 150, "language": "ro"},
    ],
}
SIMULATED = launched(
    context=1024,
    seats=4,
    chunk_tokens=128,
    launch={"cpu": True, "command": FAKE_VLLM, "args": ["--chunk-s", "0.01", "--step-s", "0.002"]},
)
COMMAND = [sys.executable, "-m", "gateway", "experiment"]


def worksheet(folder, engine=SIMULATED, /, **changes):
    configure(folder, engine)
    return write(folder / "experiment.yaml", SHEET | changes)


def test_a_whole_experiment(tmp_path):
    private = "Contract ZX-90210 binds Zanzibar Quarries to pay 7,654.32 by 2026-03-09."
    write_lines(tmp_path / "own.jsonl", [{"prompt": private, "tenant": "initech"}])
    engine = SIMULATED | {"launch": SIMULATED["launch"] | {"env": {"HF_TOKEN": "hunter2"}}}
    path = worksheet(tmp_path, engine, traffic=[*SHEET["traffic"], {"file": "own.jsonl"}])
    page = tmp_path / "report.html"
    done = subprocess.run(
        [*COMMAND, path, "--json", "--html", page], capture_output=True, check=True
    )
    found = json.loads(done.stdout)

    cycle = [[f"{arm} cold", f"{arm} warm"] for arm in ("baseline", "change")]
    assert found["order"] == cycle[0] + cycle[1] * 2 + cycle[0]
    assert [arm["prefix_caching"] for arm in found["arms"].values()] == ["False", "True"]
    assert found["arms"]["change"]["engine_version"] and found["hardware"]
    reuse = {(each["arm"], each["cache"]): each["reuse"] for each in found["figures"]}
    assert reuse.pop(("change", "warm")) > 0.4
    assert max(reuse.values()) < 0.05  # though the background prompt's slices hit each other
    for each in found["figures"]:
        assert [lane["requests"] for lane in each["lanes"].values()] == [6, 2]
        interval = each["lanes"]["background"]["seconds"]["total_p95"]
        assert interval["low"] <= interval["value"] <= interval["high"]
    assert found["same_answers"] == 1 and found["owner"] == "Platform team"
    assert found["roll_back_to"]["engines"][0]["prefix_caching"] is False
    written = done.stdout.decode() + done.stderr.decode() + page.read_text()
    for text in ("Zanzibar", "ZX-90210", "warehouse", "Factura", "hunter2"):
        assert text not in written
    assert "Caching &lt;helps&gt;." in written


def test_a_change_that_breaks_requests_stops_the_experiment(tmp_path):
    found = Experiment(
        worksheet(tmp_path, change={"max_model_len": 256}, return_to_baseline=False), None
    ).run()
    assert (found.verdict, found.finished, found.order[-1]) == ("reject", False, "change cold")
    assert "http_400" in found.reason


def test_an_engine_that_cannot_start_ends_it(tmp_path):
    path = worksheet(tmp_path, baseline=SHEET["baseline"] | {"launch.args": ["--step-s", "soon"]})
    done = subprocess.run([*COMMAND, path], capture_output=True, text=True)
    assert done.returncode == 1
    assert "inconclusive. Stopped: the baseline engine cannot serve" in done.stdout


def test_an_interrupt_still_gives_a_report(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    found = Experiment(worksheet(tmp_path), None).run(interrupt)
    assert (found.verdict, found.finished) == ("inconclusive", False)


def test_running_out_of_time_leaves_no_process(tmp_path):
    before = set(psutil.Process().children(recursive=True))
    path = worksheet(tmp_path, stop={"max_error_rate": 0, "max_duration_s": 0.01})
    found = Experiment(path, None).run()
    assert found.verdict == "inconclusive" and "max_duration_s" in found.reason
    assert set(psutil.Process().children(recursive=True)) <= before


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"change": {"prefix_caching": True, "max_batch_size": 8}}, "one change at a time"),
        ({"change": {"launch": {"cpu": False, "model_path": "x"}}}, "one change at a time"),
        ({"change": {"launch.args": ["--chunk-s=1", "--step-s=1"]}}, "one change at a time"),
        ({"change": {}}, "name the one setting"),
        ({"baseline": {}}, "as they are in the baseline"),
        ({"change": {"max_batchsize": 8}}, "`max_batch_size`"),
        ({"change": {"host_kv_cache_gib": 8}}, "no KV offload"),
        ({"hypothesis": None}, "hypothesis"),
        ({"threshold": None}, "threshold"),
        ({"stop": None}, "stop"),
        ({"owner": " "}, "owner"),
        ({"repeats": 1}, "repeats"),
        ({"engine": "other"}, "name one that generates text: main"),
        ({"traffic": SHEET["traffic"][1:]}, "no traffic is in the interactive lane"),
        ({"traffic": [{"count": 1, "words": 9, "language": "xx"}]}, "one of en, ro"),
        ({"traffic": [{"file": "missing.jsonl"}]}, "cannot read"),
    ],
)
def test_a_faulty_worksheet_starts_nothing(tmp_path, changes, message):
    assert message in refusal("experiment", worksheet(tmp_path, **changes), "--check")


def test_an_attached_engine_is_refused(tmp_path):
    engine = {"name": "a", "model": "m", "url": "http://engine.invalid", "max_batch_size": 4}
    assert "needs an engine with `launch`" in refusal("experiment", worksheet(tmp_path, engine))


@pytest.mark.parametrize(
    "change",
    [{"lanes.background.min_share": 0.3}, {"launch.args": "--chunk-s=0.01 --step-s 0.5"}],
)
def test_a_lane_or_one_flag_may_be_the_change(tmp_path, change):
    assert "is valid" in invoke("experiment", worksheet(tmp_path, change=change), "--check").output


@pytest.mark.parametrize("path", sorted(Path("config/experiments").glob("*.yaml")), ids=str)
def test_the_shipped_experiments_change_the_engines_command(path):
    baseline, change = Experiment(path, None).arms
    assert baseline.plan.command() != change.plan.command()


def test_warm_runs_ask_anew_about_repeated_documents_only(tmp_path):
    kind = {"count": 1, "words": 200, "shared_words": 50}
    script = Experiment(
        worksheet(tmp_path, traffic=[kind, kind | {"repeated": False}]), None
    ).script
    cold, warm = script.asks(0, "cold"), script.asks(0, "warm")
    assert cold == script.asks(0, "cold") != script.asks(1, "cold")
    assert [a.facts == b.facts for a, b in zip(cold, warm, strict=True)] == [True, False]
    assert cold[0].messages[1] != warm[0].messages[1]
    assert cold[1].messages[0] == warm[1].messages[0]


def test_a_faulty_traffic_line_is_named_and_not_quoted(tmp_path):
    (tmp_path / "own.jsonl").write_text('{"prompt": "fine"}\n\n{"prompt": "Zanzibar", "lane": 3}\n')
    message = refusal("experiment", worksheet(tmp_path, traffic=[{"file": "own.jsonl"}]))
    assert "line 3: lane" in message and "Zanzibar" not in message
