"""The model decides as the real schedulers do, step by step, on random traffic."""

import importlib.util
import json
import os
import random
import subprocess
import sys
from dataclasses import asdict, replace
from pathlib import Path

import pytest

from gateway.simulator.model import EngineModel, EngineSpec

pytestmark = pytest.mark.real

SPYRE = EngineSpec(
    max_model_len=1024,
    max_batch_size=4,
    chunk_tokens=128,
    blocks=68,
    block_tokens=64,
    max_batch_tkv=4096,
)
STOCK = replace(SPYRE, platform="stock", block_tokens=16, blocks=300)
SPECS = {
    "spyre": SPYRE,
    "short-of-blocks": replace(SPYRE, blocks=24, chunk_tokens=256),
    "pausing": replace(SPYRE, max_batch_size=8, max_batch_tkv=1536),
    "leaking": replace(SPYRE, blocks=32),
    "worst-case": replace(SPYRE, plugin="2.0", max_batch_tkv=2048),
    "uncached": replace(SPYRE, prefix_caching=False),
    "stock": STOCK,
    "stock-preempting": replace(STOCK, blocks=66, max_batch_size=8),
}
SEEDS = range(3)
TICKS = 1200


def arrival(rng: random.Random, id: str, documents: list[list[int]]) -> dict:
    """A prompt that starts like earlier ones and ends in its own way."""
    prompt = rng.choice(documents)[: rng.randrange(700)] + [rng.randrange(1 << 20)] * 8
    max_tokens = rng.randint(1, 150)
    alone = EngineModel(STOCK)
    alone.add(id, prompt, max_tokens)
    answer = []
    while alone.begin_step() is not None:
        answer += [output.token for output in alone.finish_step()]
    salt = rng.choice(["a", "b", None])
    return {"id": id, "prompt": prompt, "max_tokens": max_tokens, "salt": salt, "answer": answer}


def simulate(name: str, seed: int) -> tuple[list[dict], list[dict], EngineModel]:
    """Make up traffic while running it, and return it with the trace that it left."""
    rng, model = random.Random(seed), EngineModel(SPECS[name])
    documents = [[rng.randrange(1 << 20) for _ in range(700)] for _ in range(3)]
    ticks, trace = [], []
    for number in range(TICKS):
        arrivals = [arrival(rng, str(number), documents)] if rng.random() < 0.05 else []
        for new in arrivals:
            model.add(new["id"], new["prompt"], new["max_tokens"], new["salt"])
        live = [id for id, truth in model.truths.items() if not truth.finish_reason]
        aborts = [rng.choice(live)] if live and rng.random() < 0.015 else []
        between, during = (aborts, []) if name == "leaking" else ([], aborts)
        ticks.append({"arrivals": arrivals, "aborts_between": between, "aborts_during": during})
        trace.append(step(model, between, during))
    return ticks, trace, model


def step(model: EngineModel, aborts_between: list[str], aborts_during: list[str]) -> dict:
    for id in aborts_between:
        model.abort(id, leak=True)
    busy = model.begin_step() is not None
    for id in aborts_during:
        model.abort(id)
    outputs = model.finish_step() if busy else []
    now = model.gauges
    return {
        "outputs": sorted(output.id for output in outputs),
        "waiting": now.waiting,
        "running": now.running,
        "paused": now.paused,
        "used": now.blocks_used,
        "hits": model.totals.prefix_hits,
        **({"reserved": now.blocks_reserved} if model.spec.plugin == "2.6" else {}),
    }


@pytest.fixture(scope="module")
def real_traces(tmp_path_factory: pytest.TempPathFactory) -> dict[str, list[dict]]:
    if importlib.util.find_spec("sendnn_inference") is None:
        pytest.skip("needs the engine extra")
    folder = tmp_path_factory.mktemp("schedulers")
    scenarios = {
        f"{name}/{seed}": {"spec": asdict(spec), "ticks": simulate(name, seed)[0]}
        for name, spec in SPECS.items()
        for seed in SEEDS
    }
    (folder / "scenarios.json").write_text(json.dumps(scenarios))
    env = {
        **os.environ,
        "VLLM_PLUGINS": "sendnn_inference",
        "SENDNN_INFERENCE_DYNAMO_BACKEND": "eager",
        "VLLM_NO_USAGE_STATS": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "HF_HUB_OFFLINE": "1",
    }
    script = Path(__file__).with_name("real_schedulers.py")
    done = subprocess.run([sys.executable, script, folder], env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return json.loads((folder / "traces.json").read_text())


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("name", SPECS)
def test_every_step_matches(real_traces, name, seed):
    _, trace, _ = simulate(name, seed)
    for number, (ours, real) in enumerate(zip(trace, real_traces[f"{name}/{seed}"], strict=True)):
        assert ours == {key: real[key] for key in ours}, f"step {number}"


@pytest.mark.parametrize(
    ("name", "counter"),
    [
        ("spyre", "prefix_hits"),
        ("pausing", "pauses"),
        ("leaking", "leaked_blocks"),
        ("stock-preempting", "preemptions"),
    ],
)
def test_the_traffic_reaches_the_rule_it_is_named_for(name, counter):
    assert all(getattr(simulate(name, seed)[2].totals, counter) for seed in SEEDS)
