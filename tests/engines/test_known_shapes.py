from importlib.util import find_spec
from pathlib import Path

import pytest

from gateway.config.load import read_yaml
from gateway.engines.known_shapes import MODELS, KnownShape, identify
from tests.lab.commands import configure, invoke, launched, write


def plugin_shapes(entry):
    for each in entry.get("continuous_batching_configs", ()):
        device = each.get("device_config", {})
        volume = device.get("env_vars", {}).get("VLLM_DT_MAX_BATCH_TKV_LIMIT")
        sizes = each["tp_size"], each["max_model_len"], each["max_num_seqs"]
        yield KnownShape(*sizes, device.get("num_gpu_blocks_override"), volume)
    for each in entry.get("static_batching_configs", ()):
        for warmup in each["warmup_shapes"]:
            yield KnownShape(each["tp_size"], warmup["prompt_len"], warmup["batch_size"])


@pytest.mark.real
def test_the_table_is_the_installed_plugins():
    folder = Path(find_spec("sendnn_inference").origin).parent
    listed = read_yaml(folder / "config" / "model_configs.yaml")["models"]
    theirs = {name: (e["architecture"], tuple(plugin_shapes(e))) for name, e in listed.items()}
    assert {model.name: (model.architecture, model.shapes) for model in MODELS} == theirs


@pytest.mark.parametrize("model", MODELS, ids=lambda model: model.name)
def test_a_model_is_known_by_name_or_by_architecture(model):
    assert identify(f"/models/{Path(model.name).name.upper()}/", None) is model
    assert identify(model.name, model.architecture | {"torch_dtype": "bfloat16"}) is model


def test_the_architecture_counts_for_more_than_the_name():
    granite, fp8 = MODELS[:2]
    assert identify(granite.name, fp8.architecture) is fp8
    assert identify(granite.name, granite.architecture | {"num_hidden_layers": 2}) is None


@pytest.mark.parametrize(
    ("shape", "nearest"),
    [
        ((1, 4096, 16), (1, 3072, 16)),
        ((8, 32768, 32), (4, 32768, 32)),
        ((2, 8192, 8), (2, 8192, 4)),
    ],
)
def test_check_names_the_nearest_supported_shape(tmp_path, shape, nearest):
    write(tmp_path / "config.json", MODELS[0].architecture)
    result = invoke("check", "--config", configure(tmp_path, launched(*shape, tmp_path)))
    assert result.exit_code == 0
    assert f"nearest supported shape is {KnownShape(*nearest)}" in result.output


@pytest.mark.parametrize("engine", [launched(), launched(1, 1024, 4, launch={"cpu": True})])
def test_check_is_quiet_about_listed_shapes_and_the_cpu(tmp_path, engine):
    output = invoke("check", "--config", configure(tmp_path, engine)).output
    assert "is valid" in output and "nearest" not in output
