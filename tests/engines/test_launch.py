import json
import subprocess
import sys

import pytest

from gateway.config.load import parse_config
from gateway.engines.launch import plan_launches
from gateway.errors import ConfigError
from tests.harness import base_settings

SHAPE = {"model": "granite", "max_model_len": 32768, "max_batch_size": 32, "world_size": 4}
CARDS = [f"0233:7{n}:00.0" for n in range(6)]


@pytest.fixture
def plan(tmp_path):
    def plan(launch=None, more=(), tenants=None, **settings):
        launch = {"model_path": "/models/g", "command": "/opt/vllm serve"} | (launch or {})
        engines = [SHAPE | {"name": "a", "launch": launch} | settings]
        engines += [engines[0] | {"name": f"more{n}"} | each for n, each in enumerate(more)]
        given = {"tenants": tenants} if tenants else {}
        plans = plan_launches(parse_config(base_settings(engines, **given), tmp_path))
        return list(plans.values()) if more else plans["a"]

    return plan


def test_plugin_2(plan):
    made = plan({"cards": CARDS[:4], "args": ["--seed", 1], "env": {"HF_HOME": "/hf"}})
    assert " ".join(made.command()) == (
        "/opt/vllm serve /models/g --host 127.0.0.1 --port 18000 --served-model-name granite "
        "--max-model-len 32768 --max-num-seqs 32 --tensor-parallel-size 4 "
        "--max-num-batched-tokens 512 --disable-uvicorn-access-log --enable-prefix-caching "
        "--enable-prompt-tokens-details --seed 1"
    )
    expected = {"VLLM_PLUGINS": "sendnn_inference", "AIU_PCIE_IDS": " ".join(CARDS[:4])}
    expected |= {"VLLM_API_KEY": "key", "HF_HOME": "/hf"}
    assert expected.items() <= made.environment("key").items()


def test_plugin_1_caches_prefixes_only_for_a_single_tenant(plan):
    shared, alone = plan(plugin="1.x"), plan(plugin=1.1, tenants={"acme": {}})
    assert "--no-enable-prefix-caching" in shared.command()
    assert "--enable-prefix-caching" in alone.command()
    expected = {"VLLM_PLUGINS": "spyre", "VLLM_SPYRE_USE_CB": "1", "VLLM_DT_CHUNK_LEN": "1024"}
    assert expected.items() <= shared.environment("").items()
    with pytest.raises(ConfigError, match="ignores `cache_salt`"):
        plan(plugin="1", prefix_caching=True)


def test_the_plugin_is_found_beside_the_program(plan, tmp_path):
    info = tmp_path / "lib/python3.12/site-packages/vllm_spyre-1.10.0.dist-info"
    info.mkdir(parents=True)
    (info / "METADATA").write_text("Name: vllm-spyre\nVersion: 1.10.0\n")
    assert plan({"command": [str(tmp_path / "bin/vllm"), "serve"]}).engine.plugin == "1.10.0"


def test_stock_and_pooling_engines_and_a_vendors_entrypoint(plan):
    assert not any(
        "SPYRE" in name or "AIU" in name for name in plan(platform="stock").environment("")
    )
    pooling = plan(task="embed", max_model_len=512, max_batch_size=4)
    assert pooling.environment("")["SENDNN_INFERENCE_WARMUP_PROMPT_LENS"] == "512"
    vendor = plan({"command": "/opt/app-root/spyre_entrypoint.sh"})
    assert vendor.command()[:3] == ["/opt/app-root/spyre_entrypoint.sh", "--model", "/models/g"]


def test_engines_get_cards_and_ports_of_their_own(plan, monkeypatch):
    monkeypatch.setenv("AIU_PCIE_IDS", " ".join(CARDS))
    named = {"world_size": 1, "launch": {"model_path": "x", "cards": CARDS[:1]}}
    plans = plan(more=[named, {"world_size": 1}])
    assert [each.cards for each in plans] == [CARDS[1:5], CARDS[:1], CARDS[5:]]
    assert len({port for each in plans for port in (each.port, each.master_port)}) == 6
    with pytest.raises(ConfigError, match="needs 4 cards, and only 2"):
        plan(more=[{}])


@pytest.mark.parametrize(
    "args",
    [
        "--scheduling-policy priority",
        "--scheduling_policy=priority",
        "--scheduling-pol priority",
        "--host 0.0.0.0",
        "-tp 2",
        "--enable-lora",
        "--kv-events-config {}",
        "--max-num-batched-tokens 100",
    ],
)
def test_harmful_arguments_are_refused(plan, args):
    with pytest.raises(ConfigError, match=r"engines\.a: "):
        plan({"args": args})


def test_arguments_that_change_capacity_reach_the_ledger(plan):
    made = plan(
        {"args": "--max-num-batched-tokens 128", "env": {"VLLM_DT_MAX_BATCH_TKV_LIMIT": 65536}}
    )
    assert (made.engine.chunk_tokens, made.engine.max_batch_tkv) == (128, 65536)
    assert "priority" in plan({"args": "--scheduling-policy priority"}, platform="stock").command()
    with pytest.raises(ConfigError, match="contradicts `chunk_tokens`"):
        plan({"args": "--max-num-batched-tokens 128"}, chunk_tokens=256)


@pytest.mark.real
def test_vllms_own_parser_takes_every_command_and_knows_every_refused_flag(plan):
    from gateway.engines import flags

    plans = [plan(), plan(platform="stock"), plan(task="rerank"), plan(prefix_caching=False)]
    script = """
import json, sys
from vllm.entrypoints.openai.cli_args import make_arg_parser
from vllm.utils.argparse_utils import FlexibleArgumentParser
parser = make_arg_parser(FlexibleArgumentParser())
seats = [parser.parse_args(words).max_num_seqs for words in json.loads(sys.argv[1])]
print(json.dumps([seats, list(parser._option_string_actions)]))
"""
    commands = json.dumps([each.command()[2:] for each in plans])
    ran = subprocess.run([sys.executable, "-c", script, commands], capture_output=True, check=True)
    seats, known = json.loads(ran.stdout.splitlines()[-1])
    assert seats == [32] * 4
    named = {*flags._OWNED, *flags._NOT_ON_SPYRE, *flags._SETTINGS, *flags._SWITCHES}
    assert {each for each in named if each.startswith("-")} <= set(known)
