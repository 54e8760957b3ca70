import json
import os
import subprocess
import sys
from dataclasses import replace

import pytest

from gateway.config.fields import Lane
from gateway.config.load import parse_config
from gateway.config.schema import Lanes
from gateway.engines.launch import plan_launches
from gateway.lab.machine import shape_of
from gateway.lab.replay import Replay
from gateway.lab.workload import Traffic, generate
from gateway.scheduling.job import Job, Wait
from gateway.scheduling.ledger import Ledger
from gateway.simulator.model import EngineSpec
from tests.harness import simulated, spec, until, words
from tests.lab.commands import answer, configure, launched, refusal, write, write_lines
from tests.lab.plan.test_request_log import record

OFFLOADING = launched(platform="stock", host_kv_cache_gib=64, kv_cache_dtype="fp8")
# 40 prefixes of 2,048 tokens are 12.5 GiB of Granite 8B's keys and values. The device has 2.5.
REPEATING = Traffic(
    count=400, per_s=1, prompt_tokens=2100, output_tokens=8, prefix_tokens=2048, prefixes=40
)
DEVICE = EngineSpec(platform="stock", blocks=1024, step_s=0.01, chunk_s=0.05)
_PARSE = """
import json, sys
from vllm.entrypoints.openai.cli_args import make_arg_parser, validate_parsed_serve_args
from vllm.utils.argparse_utils import FlexibleArgumentParser
found = make_arg_parser(FlexibleArgumentParser()).parse_args(sys.argv[1:])
validate_parsed_serve_args(found)
print(json.dumps(vars(found), default=str))
"""


def plan_of(engine, folder):
    return plan_launches(parse_config({"engines": [engine]}, folder))["main"]


def advice(folder, *options, platform="stock"):
    config = configure(folder, launched(platform=platform))
    found = answer("plan", "--config", config, "--kv-cache-gib", 2.5, "--no-rank", *options)
    return found["traffic"]["host_cache"]


def described(folder, traffic):
    return "--workload", write(folder / "load.yaml", {"traffic": [traffic.model_dump(mode="json")]})


@pytest.mark.real
def test_vllms_own_parser_takes_the_flags(tmp_path):
    flags = plan_of(OFFLOADING, tmp_path).command()[2:]
    # With no GPU, vLLM needs some platform before it will build its parser.
    env = os.environ | {"VLLM_PLUGINS": "", "VLLM_TARGET_DEVICE": "cpu", "HF_HUB_OFFLINE": "1"}
    done = subprocess.run([sys.executable, "-c", _PARSE, *flags], env=env, capture_output=True)
    assert done.returncode == 0, done.stderr.decode()[-2000:]
    found = json.loads(done.stdout.splitlines()[-1])
    assert (found["kv_offloading_size"], found["kv_offloading_backend"]) == (64, "native")
    assert (found["kv_cache_dtype"], found["enable_prefix_caching"]) == ("fp8", True)


def test_a_host_cache_gets_longer_to_start(tmp_path):
    plain = plan_of(launched(platform="stock"), tmp_path)
    assert plan_of(OFFLOADING, tmp_path).startup_s > plain.startup_s
    assert not any(word.startswith("--kv-") for word in plain.command())


@pytest.mark.parametrize(
    ("engine", "reason"),
    [
        (launched(host_kv_cache_gib=8), "the Spyre plugin has no KV offload"),
        (launched(kv_cache_dtype="fp8"), "the Spyre plugin never reads it"),
        (launched(launch={"args": ["--kv-offloading-size", "8"]}), "does not support it"),
        (OFFLOADING | {"prefix_caching": False}, "which is turned off"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(tmp_path, engine, reason):
    assert reason in refusal("check", "--config", configure(tmp_path, engine))


@pytest.mark.parametrize(("host_blocks", "remembered"), [(0, 0), (10_000, 64)])
def test_placement_counts_the_host_cache_and_admission_does_not(host_blocks, remembered):
    ledger = Ledger("a", shape_of(replace(DEVICE, blocks=200, host_blocks=host_blocks)))
    job = Job("acme", Lane.INTERACTIVE, 2000, 100, digests=b"12345678")
    ledger.prefixes.touch(job.digests, job.digest_tokens)
    ledger.prefixes.write(50_000)
    assert ledger.cached_tokens(job) == remembered
    ledger.reserve(ledger.draft(job, 0), now=0)
    assert ledger.shortage(ledger.draft(replace(job, digests=b""), 0)) is Wait.BLOCKS


async def test_host_hits_keep_to_their_tenant_and_show_in_the_metrics():
    prompt = words(400)
    engine = spec(platform="stock", blocks=70, host_blocks=2000, step_s=0, chunk_s=0)
    async with simulated(engine, engine={"host_kv_cache_gib": 5}) as site:
        before = site.sim.model.totals.host_hits
        for text in (prompt, words(700), words(700), words(700)):
            await site.chat(text)
        assert site.record(await site.chat(prompt, name="globex"))["cached_tokens"] == 0
        assert site.record(await site.chat(prompt))["cached_tokens"] > 300
        hits = site.sim.model.totals.host_hits
        assert hits - before > 300
        await until(lambda: site.engine.link.vitals.readings.host_hits == hits)
        assert await site.metric("gateway_engine_host_cache_hit_tokens_total") == hits


def test_the_advised_size_gives_the_promised_reuse_on_the_simulator(tmp_path):
    found = advice(tmp_path, *described(tmp_path, REPEATING), "--html", tmp_path / "plan.html")
    assert (found["pays"], found["host_kv_cache_gib"]) == (True, 16)
    for gib in (0, 8, 16):
        engine = replace(DEVICE, host_blocks=gib * 2**30 // (163840 * 16))
        results = Replay([engine], Lanes(), coasting=True).run(generate([REPEATING]))
        reuse = sum(each.cached_tokens for each in results) / (400 * 2100)
        assert reuse == pytest.approx(dict(found["reuse_by_gib"])[gib], abs=0.05)


@pytest.mark.parametrize("changes", [{"prefix_tokens": 0}, {"prefixes": 2}])
def test_it_does_not_pay_if_nothing_repeats_or_all_fits_the_device(tmp_path, changes):
    found = advice(tmp_path, *described(tmp_path, REPEATING.model_copy(update=changes)))
    assert (found["pays"], found["host_kv_cache_gib"]) == (False, None)


def test_a_log_tells_only_if_it_has_digests(tmp_path):
    plain = [record(n, prompt_tokens=2100) for n in range(120)]
    found = advice(tmp_path, "--log", write_lines(tmp_path / "log", plain))
    assert found["pays"] is None and "log_prefix_digests" in found["reason"]
    digests = ["".join(f"{n % 40:08x}{i:08x}" for i in range(32)) for n in range(120)]
    marked = [
        r | {"prefix_digests": d, "digest_tokens": 64} for r, d in zip(plain, digests, strict=True)
    ]
    assert (
        advice(tmp_path, "--log", write_lines(tmp_path / "log", marked))["host_kv_cache_gib"] == 16
    )


def test_on_spyre_the_advice_is_that_there_is_none(tmp_path):
    found = advice(tmp_path, *described(tmp_path, REPEATING), platform="spyre")
    assert found["pays"] is False and "no KV offload" in found["reason"]
