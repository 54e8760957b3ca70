import asyncio
import json
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest

from gateway.config.schema import Lanes
from gateway.lab.plan.request_log import read_log, to_arrivals
from gateway.lab.replay import Replay
from gateway.lab.workload import Traffic, generate, percentile
from gateway.simulator.model import EngineSpec
from tests.harness import simulated, spec, until, words
from tests.lab.commands import answer, configure, launched, refusal, write, write_lines

START = datetime(2026, 1, 1, tzinfo=UTC)


def record(at_s=0, **fields):
    return {
        "time": (START + timedelta(seconds=at_s)).isoformat(),
        "request_id": "r",
        "route": "/v1/chat/completions",
        "tenant": "acme",
        "model": "m",
        "engine": "main",
        "lane": "interactive",
        "outcome": "completed",
        "prompt_tokens": 300,
        "completion_tokens": 20,
    } | fields


def shared_tokens(first, second):
    pairs = enumerate(zip(first.ids(), second.ids(), strict=False))
    return next((n for n, (a, b) in pairs if a != b), None)


async def test_the_timings_that_the_gateway_measured_reach_the_plan(tmp_path):
    async with simulated(spec(step_s=0.02, step_token_s=0.00005, chunk_s=0.05)) as site:
        long = {"max_tokens": 12, "ignore_eos": True}
        await site.chat(**long)
        await asyncio.gather(*(site.chat(words(n * 100), **long) for n in (3, 4, 5, 5)))
        for _ in range(6):
            await site.chat(max_tokens=1)
        pace = site.ledger.timing.pace
    (tmp_path / "log").write_bytes(site.output.getvalue())
    config = configure(tmp_path, launched())
    found = await asyncio.to_thread(answer, "plan", "--config", config, "--log", tmp_path / "log")
    timing = found["traffic"]["timings"]["main"]
    assert timing["source"] == "measured"
    assert timing["step_token_s"] == pace.step_token_s > 0


def test_timings_from_a_log_predict_other_traffic(tmp_path):
    pace = {"step_s": 0.04, "step_token_s": 2e-6, "chunk_s": 0.5}
    early = {"step_s": 0.09, "step_token_s": 0, "chunk_s": 0.7}
    entries = [record(n, engine_pace=early if n < 5 else pace) for n in range(9)]
    log = write_lines(tmp_path / "log", entries)
    second = Traffic(count=200, per_s=0.4, prompt_tokens=(900, 2000), output_tokens=(50, 200))
    workload = write(tmp_path / "next.yaml", {"traffic": [second.model_dump(mode="json")]})
    config = configure(tmp_path, launched())
    found = answer("plan", "--config", config, "--log", log, "--workload", workload, "--cards", 1)
    ranking = found["traffic"]["ranking"]
    assert {each["split"]: each["timings"] for each in ranking} == {
        "1 x 1/3072/16": "measured",
        "1 x 1/8192/4": "assumed",
    }
    predicted = next(each for each in ranking if each["configured"])["lanes"]["interactive"]
    real = [each.ttft_s for each in Replay([EngineSpec(**pace)], Lanes()).run(generate([second]))]
    for rank in (50, 95):
        assert predicted[f"ttft_p{rank}_s"] == pytest.approx(percentile(real, rank), rel=0.1)


def test_a_log_without_times_leaves_the_timings_assumed(tmp_path):
    log = write_lines(tmp_path / "log", [record(n) for n in range(9)])
    found = answer("plan", "--config", configure(tmp_path, launched()), "--log", log, "--no-rank")
    assert found["traffic"]["timings"]["main"]["source"] == "assumed"


async def test_the_gateways_own_log_shows_shared_prefixes_and_no_text(tmp_path):
    opening, middle = words(200), words(200)
    prompts = [f"{opening} {middle} {words(99)}", f"{opening} {middle} {words(99)}"]
    prompts += [f"{opening} {words(99)}"]
    async with simulated(telemetry={"log_prefix_digests": True}) as site:
        replies = [await site.chat(prompt) for prompt in prompts]
        await site.chat(prompts[0], name="globex")
        await until(lambda: site.output.getvalue().count(b"prefix_digests") == 4)
    (tmp_path / "log").write_bytes(site.output.getvalue())
    assert opening[:40].encode() not in site.output.getvalue()
    first, *others = to_arrivals(read_log(tmp_path / "log", ["m"]).records)
    cached = [
        each.json()["usage"]["prompt_tokens_details"]["cached_tokens"] for each in replies[1:]
    ]
    assert cached[0] > cached[1] > 0
    assert [shared_tokens(first, each) for each in others] == [*cached, 0]


async def test_digests_are_logged_only_when_asked_for():
    async with simulated() as site:
        assert site.record(await site.chat(words(400)))["prefix_digests"] is None


def test_records_are_found_among_other_output(tmp_path):
    lines = [
        "\ufeff" + json.dumps(record(5)),
        json.dumps({"event": "started"}),
        "INFO engine args {'model': 'm'}",
        "Jan 01 00:00:00 host gateway[7]: " + json.dumps(record(1, prompt_tokens=111)),
        json.dumps(record(2, outcome="unauthorized", lane=None, tenant=None)),
        json.dumps(record(3, model="other")),
        json.dumps(record(4))[:99],
    ]
    (tmp_path / "log").write_bytes("\r\n".join(lines).encode() + b"\n\xff\xfe\n")
    log = read_log(tmp_path / "log", ["m"])
    assert [(a.at_s, a.prompt_tokens) for a in to_arrivals(log.records)] == [(0, 111), (4, 300)]
    assert log.skipped["damaged records"] == 1 and log.skipped.total() == 6


def test_requests_that_were_turned_away_still_count_as_demand(tmp_path):
    unsized = {"prompt_tokens": None, "completion_tokens": 0}
    entries = [
        record(0, outcome="queue_timeout", **unsized),
        record(1, sequences=2, completion_tokens=40),
        record(2, outcome="client_gone", total_s=7, **unsized),
    ]
    arrivals = to_arrivals(read_log(write_lines(tmp_path / "log", entries), ["m"]).records)
    assert [(a.prompt_tokens, a.output_tokens) for a in arrivals] == [(300, 20)] * 4
    assert replace(arrivals[-1], hang_up_s=7) == arrivals[-1]


@pytest.mark.parametrize(
    ("entries", "message"),
    [
        ([], "no completed request for `m`"),
        ([record(model="other")], "1 requests for other models"),
        ([record(), record(prompt_tokens="many")], "line 2: prompt_tokens"),
        ([record(time="yesterday")], "line 1: time"),
    ],
)
def test_an_unusable_log_is_explained(tmp_path, entries, message):
    log = write_lines(tmp_path / "log", entries)
    assert message in refusal("plan", "--config", configure(tmp_path, launched()), "--log", log)
