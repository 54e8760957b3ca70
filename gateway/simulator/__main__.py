"""`python -m gateway.simulator serve MODEL ...` stands in for the `vllm` executable."""

import argparse
import os
import sys
from collections.abc import Mapping, Sequence
from typing import get_args

from gateway.simulator.engine import Serving
from gateway.simulator.faults import Faults
from gateway.simulator.model.spec import STOCK_BLOCK_TOKENS, EngineSpec, Platform, Plugin, Task
from gateway.simulator.process import run

# Granite 8B at 16 bits: 40 layers, keys and values, 8 heads of 128.
KV_BYTES_PER_TOKEN = 40 * 2 * 8 * 128 * 2


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="python -m gateway.simulator",
        description="Serve a simulated engine. Flags of `vllm serve` not listed here are ignored.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("command", choices=["serve"])
    add("model")
    add("--host", default="127.0.0.1")
    add("--port", type=int, default=8000)
    add("--api-key")
    add("--served-model-name", nargs="+")
    add("--max-model-len", type=int, default=EngineSpec.max_model_len)
    add("--max-num-seqs", type=int, default=EngineSpec.max_batch_size)
    add("--max-num-batched-tokens", type=int, default=EngineSpec.chunk_tokens)
    add("--enable-prefix-caching", action=argparse.BooleanOptionalAction, default=True)
    add("--enable-prompt-tokens-details", action="store_true")
    add("--enable-per-request-metrics", action="store_true")
    add("--num-gpu-blocks-override", type=int)
    add("--block-size", type=int)
    add("--kv-offloading-size", type=float, default=0.0, metavar="GIB")
    add("--runner", default="auto")
    add("--scheduling-policy", choices=["fcfs", "priority"], default="fcfs")

    add = parser.add_argument_group("the simulator's own").add_argument
    add("--platform", choices=get_args(Platform), default=EngineSpec.platform)
    add("--plugin", choices=get_args(Plugin), default=EngineSpec.plugin)
    add("--task", choices=get_args(Task))
    add("--step-s", type=float, default=EngineSpec.step_s)
    add("--step-token-s", type=float, default=EngineSpec.step_token_s)
    add("--chunk-s", type=float, default=EngineSpec.chunk_s)
    add("--fault", action="append", default=[], metavar="NAME[=VALUE]")
    return parser


def spec_from(flags: argparse.Namespace, env: Mapping[str, str]) -> EngineSpec:
    volume_limit = env.get("VLLM_DT_MAX_BATCH_TKV_LIMIT")
    block_bytes = KV_BYTES_PER_TOKEN * (flags.block_size or STOCK_BLOCK_TOKENS)
    return EngineSpec(
        platform=flags.platform,
        plugin=flags.plugin,
        task=flags.task or _task(flags),
        max_model_len=flags.max_model_len,
        max_batch_size=flags.max_num_seqs,
        chunk_tokens=flags.max_num_batched_tokens,
        blocks=flags.num_gpu_blocks_override,
        block_tokens=flags.block_size,
        max_batch_tkv=int(volume_limit) if volume_limit else None,
        prefix_caching=flags.enable_prefix_caching,
        host_blocks=int(flags.kv_offloading_size * 2**30 / block_bytes),
        step_s=flags.step_s,
        step_token_s=flags.step_token_s,
        chunk_s=flags.chunk_s,
    )


def serving_from(flags: argparse.Namespace, env: Mapping[str, str]) -> Serving:
    return Serving(
        names=flags.served_model_name or [flags.model],
        root=flags.model,
        api_key=flags.api_key or env.get("VLLM_API_KEY"),
        prompt_tokens_details=flags.enable_prompt_tokens_details,
        per_request_metrics=flags.enable_per_request_metrics,
        priority_scheduling=flags.scheduling_policy == "priority",
    )


def _task(flags: argparse.Namespace) -> Task:
    """vLLM tells a reranker from an embedder by its weights. Here the name has to do."""
    if flags.runner != "pooling":
        return "generate"
    return "rerank" if "rerank" in flags.model.lower() else "embed"


def main(arguments: Sequence[str]) -> int:
    parser = build_parser()
    flags, _ = parser.parse_known_args(arguments)
    try:
        spec, serving = spec_from(flags, os.environ), serving_from(flags, os.environ)
        return run(spec, serving, Faults.parse(flags.fault), flags.host, flags.port)
    except ValueError as error:
        parser.error(str(error))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
