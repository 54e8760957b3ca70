import asyncio

import pytest

from gateway.engines.known_shapes import MODELS
from gateway.lab.machine import shape_of
from gateway.lab.plan import ranking
from gateway.lab.plan.capacity import fit
from gateway.simulator.model import EngineModel, EngineSpec
from gateway.simulator.server import serve
from tests.harness import entry, spec
from tests.lab.commands import answer, configure, invoke, launched, refusal, write

CHATS = {"count": 120, "per_s": 0.5, "prompt_tokens": [300, 900], "output_tokens": [10, 30]}


def sized(folder, engine, *options):
    return answer("plan", "--config", configure(folder, engine), "--offline", *options)["engines"][
        0
    ]


def forecast(folder, traffic, *options, engine=None):
    workload = write(folder / "workload.yaml", {"traffic": traffic})
    config = configure(folder, engine or launched())
    return answer("plan", "--config", config, "--workload", workload, *options)["traffic"]


@pytest.mark.parametrize(
    ("engine", "token_bytes", "blocks"),
    [
        (launched(), 163840, 783),
        (launched(2, 8192, 4), 163840, 515),
        (launched(4, 32768, 32), 163840, 8191),
        (launched(4, 32768, 32, "ibm-granite/granite-3.3-8b-instruct-FP8"), 81920, 8191),
        (launched(4, 32768, 32, "/models/granite-4.1-30b"), 262144, 2079),
        (launched(launch={"args": ["--num-gpu-blocks-override=810"]}), 163840, 799),
        (launched(model_path="/models/unheard-of"), None, 783),
    ],
)
def test_sizes_need_no_card_and_no_weights(tmp_path, engine, token_bytes, blocks):
    found = sized(tmp_path, engine)
    assert (found["kv_bytes_per_token"], found["shape"]["blocks"]) == (token_bytes, blocks)


@pytest.mark.parametrize(
    ("changes", "token_bytes"),
    [
        ({}, 4 * 2 * 2 * 64 * 2),
        ({"head_dim": 128}, 4 * 2 * 2 * 128 * 2),
        ({"num_key_value_heads": None}, 4 * 2 * 8 * 64 * 2),
        ({"layer_types": ["mamba", "attention", "mamba", "mamba"]}, 2 * 2 * 64 * 2),
        ({"kv_lora_rank": 512, "qk_rope_head_dim": 64}, 4 * 576 * 2),
        ({"num_attention_heads": "many"}, None),
    ],
)
def test_the_models_own_config_is_used(tmp_path, changes, token_bytes):
    sizes = {"num_hidden_layers": 4, "hidden_size": 512, "num_attention_heads": 8}
    write(tmp_path / "config.json", sizes | {"num_key_value_heads": 2} | changes)
    found = sized(tmp_path, launched(model_path=tmp_path))
    assert (found["kv_bytes_per_token"], found["model_source"]) == (token_bytes, "config.json")
    assert found["supported"] is False


def test_an_fp8_cache_doubles_a_stock_engines_blocks(tmp_path):
    given = [
        "--model-config",
        write(tmp_path / "a.json", MODELS[0].architecture),
        "--kv-cache-gib",
        10,
    ]
    engines = [
        launched(model_path="x", platform="stock", kv_cache_dtype=d) for d in ("auto", "fp8")
    ]
    assert [sized(tmp_path, each, *given)["shape"]["blocks"] for each in engines] == [4095, 8191]


async def test_a_running_attached_engine_is_asked(tmp_path):
    async with serve(spec(platform="stock", blocks=123)) as sim:
        config = configure(tmp_path, entry(sim))
        [found] = (await asyncio.to_thread(answer, "plan", "--config", config))["engines"]
        assert (found["shape"]["context"], found["shape"]["blocks"]) == (1024, 122)
    assert "max_model_len" in invoke("plan", "--config", config, "--offline").output


@pytest.mark.parametrize(
    ("size", "requests", "binds"),
    [
        (["--prompt-tokens", 1000, "--max-tokens", 200], 32, ["seats"]),
        (["--prompt-tokens", 16000, "--max-tokens", 384], 8, ["volume"]),
        (["--prompt-tokens", 1000], 15, ["blocks"]),
        (["--prompt-tokens", 32768, "--max-tokens", 1], 0, ["context"]),
    ],
)
def test_the_binding_limit_is_named(tmp_path, size, requests, binds):
    [found] = sized(tmp_path, launched(4, 32768, 32), *size)["fits"]
    assert (found["requests"], found["binds"]) == (requests, binds)


@pytest.mark.parametrize("size", [(100, 150), (900, 100), (100, None)])
def test_as_many_decode_together_as_are_said_to_fit(size):
    small = EngineSpec(max_model_len=1024, max_batch_size=8, blocks=88, max_batch_tkv=4096)
    model = EngineModel(small)
    for number in range(12):
        model.add(str(number), [number] * size[0], size[1])
    most = 0
    while model.begin_step() is not None:
        most = max(most, len(model.finish_step()))
    assert most == fit(shape_of(small), *size).requests


def test_an_unlisted_shape_gets_the_nearest(tmp_path):
    found = sized(tmp_path, launched(4, 32768, 64))
    assert found["nearest_supported"]["seats"] == found["shape"]["seats"] == 32


def test_more_than_eight_cards_is_refused(tmp_path):
    three = [launched(4, 32768, 32, name=name) for name in "abc"]
    assert "12 cards" in refusal("plan", "--config", configure(tmp_path, *three))
    assert "8 cards" in refusal("plan", "--config", configure(tmp_path, launched(16)))
    assert "8 cards" in refusal("plan", "--config", configure(tmp_path, launched()), "--cards", 9)


def test_the_fewest_cards_that_meet_the_goal_come_first(tmp_path):
    found = forecast(tmp_path, [CHATS], "--html", tmp_path / "plan.html")
    best, [own] = found["ranking"][0], [each for each in found["ranking"] if each["configured"]]
    assert best["meets_goal"] and not own["meets_goal"]
    assert (
        best["lanes"]["interactive"]["ttft_p95_s"] <= 5 < own["lanes"]["interactive"]["ttft_p95_s"]
    )
    assert (
        best["cards"] == min(each["cards"] for each in found["ranking"] if each["meets_goal"]) > 1
    )
    assert max(each["cards"] for each in found["ranking"]) <= 8
    assert "defaults: acme." in found["notes"][0]
    assert {each["timings"] for each in found["ranking"]} == {"assumed"}
    assert f"Best: {best['split']}" in (tmp_path / "plan.html").read_text()


def test_long_prompts_call_for_a_long_engine(tmp_path):
    long = {"lane": "background", "count": 4, "prompt_tokens": 20000, "output_tokens": 50}
    found = forecast(tmp_path, [CHATS, long], "--step-s", 0.02, "--chunk-s", 0.1, "--cards", 5)
    assert found["ranking"][0]["split"] == "1 x 4/32768/32"
    assert found["ranking"][0]["timings"] == "given"
    assert found["ranking"][-1]["failed"] == {"too_large": 4}


def test_a_hopeless_split_is_given_up_but_the_configured_one_is_not(tmp_path, monkeypatch):
    monkeypatch.setattr(ranking, "ALWAYS_FINISH_REQUESTS", 10)
    found = forecast(tmp_path, [CHATS], "--ttft-goal-s", 0.1, "--cards", 2)["ranking"]
    assert not any(each["meets_goal"] for each in found)
    assert all((each["replayed"] == 120) == each["configured"] for each in found)


@pytest.mark.parametrize(
    ("traffic", "words"),
    [
        ([CHATS | {"per_sec": 1}], "`per_s`"),
        ([CHATS | {"prompt_tokens": [9, 1]}], "[least, most]"),
        ([CHATS | {"count": 10**9}], "at most"),
        ([], "traffic"),
    ],
)
def test_a_faulty_workload_is_explained(tmp_path, traffic, words):
    workload = write(tmp_path / "workload.yaml", {"traffic": traffic})
    assert words in refusal(
        "plan", "--config", configure(tmp_path, launched()), "--workload", workload
    )


def test_the_example_runs():
    files = "--config", "config/retrieval.yaml", "--workload", "config/workloads/office.yaml"
    output = invoke("plan", *files, "--no-rank").output
    assert "1 x 4/32768/32 (configured)" in output and "assumed" in output
