"""The two command lines."""

import os
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest

from gateway.simulator.__main__ import build_parser, main, spec_from
from gateway.simulator.faults import Faults

VLLM = ["-m", "gateway.simulator", "serve", "/models/granite", "--port", "0"]
SIMULATE = ["-c", "import typer, gateway.cli.simulate as s; typer.run(s.simulate)", "--port", "0"]


@contextmanager
def started(*arguments: str, **env: str):
    with subprocess.Popen(
        [sys.executable, *arguments],
        env={**os.environ, **env},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as process:
        try:
            yield process, process.stdout.readline().split()[-1]
        finally:
            process.kill()


def spec(*flags: str, **env: str):
    return spec_from(build_parser().parse_args(["serve", *flags]), env)


def test_it_stands_in_for_vllm():
    flags = "--tensor-parallel-size 4 --served-model-name a b --max-model-len 2048 --fault=hang"
    with started(*VLLM, *flags.split(), VLLM_API_KEY="k") as (process, url):
        assert httpx.get(f"{url}/v1/models").status_code == 401
        cards = httpx.get(f"{url}/v1/models", headers={"Authorization": "Bearer k"}).json()["data"]
        assert [card["id"] for card in cards] == ["a", "b"]
        assert (cards[0]["root"], cards[0]["max_model_len"]) == ("/models/granite", 2048)
        process.terminate()
        assert process.wait() == 0


def test_priority_scheduling_kills_it_at_the_first_request():
    with started(*VLLM, "--scheduling-policy", "priority") as (process, url):
        assert httpx.post(f"{url}/v1/completions", json={"prompt": "a"}).status_code == 500
        assert process.wait() == 1
        assert "popleft" in process.stderr.read()


def test_simulate():
    with started(*SIMULATE, "--platform", "stock", "--blocks", "99") as (_, url):
        assert 'num_gpu_blocks="99"' in httpx.get(f"{url}/metrics").text


def test_flags_and_environment_shape_the_engine():
    assert spec("m", VLLM_DT_MAX_BATCH_TKV_LIMIT="8192").volume_limit == 8192
    assert not spec("m", "--no-enable-prefix-caching").prefix_caching
    assert spec("m", "--runner", "pooling").task == "embed"
    assert spec("bge-reranker", "--runner", "pooling").task == "rerank"
    assert spec("m", "--platform", "stock", "--kv-offloading-size", "10").host_blocks == 4096


def test_faults_are_parsed_by_type():
    parsed = Faults.parse(["hang", "reset-after-tokens=0", "die-on-text=a=b", "startup-s=1.5"])
    assert parsed == Faults(hang=True, reset_after_tokens=0, die_on_text="a=b", startup_s=1.5)


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fault nope", "choose from ignore-salt"),
        ("--fault startup-s", "takes a value"),
        ("--kv-offloading-size 4", "no host KV cache"),
    ],
)
def test_bad_usage_exits_with_two(flags, words, capsys):
    with pytest.raises(SystemExit) as stopped:
        main(["serve", "m", "--port", "0", *flags.split()])
    assert stopped.value.code == 2
    assert words in capsys.readouterr().err
