"""The commands, as processes."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from gateway.config.load import load_config
from gateway.lab import processes
from gateway.tenants.keys import hash_key
from tests.harness import free_port, say, spec, streamed_text, until, words

ROOT = Path(__file__).parents[2]
PROGRAM = str(Path(sys.executable).with_name("spyre-gateway"))


def run(*arguments, **options):
    return subprocess.run(
        [PROGRAM, *map(str, arguments)], capture_output=True, text=True, **options
    )


@pytest.fixture(scope="module")
def engine():
    with processes.simulator(spec()) as running:
        yield running


@pytest.fixture
def gateway(engine):
    with processes.gateway({"engines": [processes.entry_for(spec(), engine.url)]}) as running:
        yield running


async def chat(gateway, content="hi", **fields):
    async with httpx.AsyncClient(trust_env=False, timeout=60) as client:
        body = {"model": "sim", "messages": say(content), "max_tokens": 4} | fields
        headers = {"x-api-key": gateway.keys["acme"]}
        return await client.post(f"{gateway.url}/v1/chat/completions", json=body, headers=headers)


def test_check_prints_the_launch_and_a_bad_file_exits_2(tmp_path):
    checked = run("check", "--config", ROOT / "config/retrieval.yaml")
    assert checked.returncode == 0
    assert "--max-model-len 32768 --max-num-seqs 32 --tensor-parallel-size 4" in checked.stdout
    assert "VLLM_PLUGINS=sendnn_inference" in checked.stdout
    for command in ("check", "serve"):
        refused = run(command, "--config", tmp_path / "missing.yaml")
        assert (refused.returncode, "missing.yaml" in refused.stderr) == (2, True)


def test_keys_new_prints_a_key_and_its_hash():
    printed = run("keys", "new", "acme").stdout
    assert f'- sha256: "{hash_key(re.search("sk-.+", printed)[0])}"' in printed


def test_the_printed_line_can_be_pasted_into_the_example(tmp_path):
    printed = run("keys", "new", "acme").stdout
    example = (ROOT / "config/extraction.yaml").read_text()
    (tmp_path / "g.yaml").write_text(example + printed.splitlines()[-1])
    (key,) = load_config(tmp_path / "g.yaml").tenants["acme"].keys
    assert key.sha256 in printed


def test_check_live_with_and_without_a_gateway(gateway, tmp_path):
    abilities = "isolate: yes; yield: yes; follow a schema: yes"
    assert abilities in run("check", "--live", "--config", gateway.config_file).stdout
    with processes.simulator(spec(plugin="1.10")) as old:
        settings = json.loads(gateway.config_file.read_text())
        settings["engines"][0]["url"] = old.url
        (tmp_path / "g.yaml").write_text(json.dumps(settings))
        checked = run("check", "--live", "--config", tmp_path / "g.yaml")
    assert checked.returncode == 1 and abilities.replace("yes", "no") in checked.stdout


def test_a_second_gateway_on_one_state_dir_is_refused(gateway):
    ports = {"GATEWAY_SERVER__PORT": "0", "GATEWAY_SERVER__ADMIN_PORT": "0"}
    second = run("serve", "--config", gateway.config_file, env=os.environ | ports)
    assert second.returncode == 2 and "another gateway" in second.stderr


async def test_rotating_a_salt_draining_an_engine_and_reloading(gateway):
    config, prompt = ("--config", gateway.config_file), words(200)

    async def cached():
        return (await chat(gateway, prompt)).json()["usage"]["prompt_tokens_details"][
            "cached_tokens"
        ]

    assert await cached() == 0 < await cached()
    assert run("tenants", "rotate-salt", "acme", *config).returncode == 0
    assert await cached() == 0
    assert run("tenants", "rotate-salt", "nobody", *config).returncode == 2

    running = asyncio.create_task(chat(gateway, max_tokens=900, ignore_eos=True))
    assert "is drained" in (await asyncio.to_thread(run, "engines", "drain", "sim", *config)).stdout
    assert (await running).status_code == 200
    assert (await chat(gateway)).status_code == 503
    run("engines", "resume", "sim", *config, check=True)
    assert (await chat(gateway)).status_code == 200

    os.kill(gateway.pid, signal.SIGHUP)
    await until(lambda: '"reloaded"' in gateway.output.read_text())


async def test_sigterm_goes_unready_and_loses_no_answer(gateway):
    async with httpx.AsyncClient(trust_env=False, base_url=gateway.admin_url) as admin:
        fields = {"max_tokens": 500, "ignore_eos": True, "stream": True}
        calls = asyncio.gather(*(chat(gateway, **fields) for _ in range(8)))
        while not re.search("queued_requests.*interactive.* 4", (await admin.get("/metrics")).text):
            await asyncio.sleep(0.01)
        os.kill(gateway.pid, signal.SIGTERM)
        await until(lambda: '"stopping"' in gateway.output.read_text())
        assert (await admin.get("/readyz")).status_code == 503
        assert (await chat(gateway)).json()["error"]["code"] == "shutting_down"
    assert all('"finish_reason":"length"' in each.text for each in await calls)
    assert os.waitid(os.P_PID, gateway.pid, os.WEXITED | os.WNOWAIT).si_status == 0


def paste_the_curl_line(command, folder, env=None):
    """Start `serve` with no file, and run the line that it prints."""
    ports = {"GATEWAY_SERVER__PORT": str(free_port()), "GATEWAY_SERVER__ADMIN_PORT": "0"}
    options = {"cwd": folder, "env": os.environ | ports | (env or {}), "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **options) as process:
        try:
            line = next(line for line in process.stdout if line.startswith("curl "))
            return streamed_text(subprocess.check_output(line, shell=True, text=True))
        finally:
            process.terminate()
            process.communicate()


@pytest.mark.real
def test_serve_with_no_file_launches_the_real_engine(tmp_path):
    assert len(paste_the_curl_line([PROGRAM, "serve"], tmp_path).split()) > 2


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_serves(source, engine, tmp_path):
    """With no extras, and without uvloop, as on Power."""
    uv, python = Path(sys.executable).with_name("uv"), tmp_path / "env/bin/python"
    subprocess.run([uv, "venv", "--python", sys.executable, tmp_path / "env"], check=True)
    package = f"git+file://{ROOT}"
    if source == "wheel":
        subprocess.run([uv, "build", "--wheel", "--out-dir", tmp_path, ROOT], check=True)
        (package,) = tmp_path.glob("*.whl")
    pins = ("--constraint", ROOT / "constraints.txt")
    subprocess.run([uv, "pip", "install", "--python", python, *pins, package], check=True)
    subprocess.run([uv, "pip", "uninstall", "--python", python, "uvloop"], check=True)

    program = python.with_name("spyre-gateway")
    no_engine = subprocess.run([program, "serve"], capture_output=True, text=True, cwd=tmp_path)
    assert no_engine.returncode == 1 and "serve --attach" in no_engine.stderr
    assert paste_the_curl_line([program, "serve", "--attach", engine.url], tmp_path)
