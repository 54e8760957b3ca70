"""Plays scenarios through vLLM's and the Spyre plugin's own schedulers, with no model behind them.

Run by test_real_schedulers.py as `python real_schedulers.py FOLDER`, because importing vLLM changes
a process for good. It reads FOLDER/scenarios.json and writes FOLDER/traces.json.
"""

import json
import sys
from pathlib import Path

import sendnn_inference.envs
import torch
from vllm import EngineArgs, SamplingParams
from vllm.utils.hashing import sha256
from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import FullAttentionSpec, KVCacheConfig, KVCacheGroupSpec
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager

TINY_MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "max_position_embeddings": 4096,
}


def build_scheduler(config, spec: dict) -> Scheduler:
    from sendnn_inference.v1.core.scheduler import ChunkedPrefillSpyreScheduler

    block = spec["block_tokens"]
    config.scheduler_config.max_num_seqs = spec["max_batch_size"]
    config.scheduler_config.max_num_batched_tokens = spec["chunk_tokens"]
    config.scheduler_config.max_num_scheduled_tokens = spec["chunk_tokens"]
    config.scheduler_config.long_prefill_token_threshold = 0
    config.cache_config.block_size = block
    config.cache_config.num_gpu_blocks = spec["blocks"]
    config.cache_config.enable_prefix_caching = spec["prefix_caching"]
    layer = FullAttentionSpec(block_size=block, num_kv_heads=1, head_size=1, dtype=torch.float16)
    cache = KVCacheConfig(spec["blocks"], [], [KVCacheGroupSpec(["layer"], layer)])
    kind = ChunkedPrefillSpyreScheduler if spec["platform"] == "spyre" else Scheduler
    scheduler = kind(config, cache, StructuredOutputManager(config), block, log_stats=True)
    scheduler.max_batch_tkv_limit = spec["max_batch_tkv"]
    # With pausing off, the current plugin applies the worst-case check of plugin 2.0.
    sendnn_inference.envs.SENDNN_INFERENCE_PAUSING_ENABLED = spec["plugin"] == "2.6"
    return scheduler


def as_request(arrival: dict, block_tokens: int) -> Request:
    return Request(
        arrival["id"],
        arrival["prompt"],
        SamplingParams(max_tokens=arrival["max_tokens"], ignore_eos=True),
        None,
        cache_salt=arrival["salt"],
        block_hasher=get_request_block_hasher(block_tokens, sha256),
    )


def run_model(batch: list[Request], answers: dict):
    """What the model runner would return: a token for each complete context, and the width."""
    from sendnn_inference.v1.worker.spyre_model_runner import SpyreModelRunnerOutput

    ids = [r.request_id for r in batch]
    tokens = [
        [answers[r.request_id][r.num_output_tokens]] * (r.num_computed_tokens == r.num_tokens)
        for r in batch
    ]
    lengths = [r.num_tokens for r in batch]
    blocks = max((-(-length // 64) for length in lengths), default=0)
    tkv = max((length + (blocks + -length // 64) * 64 for length in lengths), default=0)
    index = {id: i for i, id in enumerate(ids)}
    return SpyreModelRunnerOutput(ids, index, sampled_token_ids=tokens, tkv=tkv)


def play(scheduler: Scheduler, scenario: dict) -> list[dict]:
    answers, trace, hits = {}, [], 0
    for tick in scenario["ticks"]:
        for arrival in tick["arrivals"]:
            answers[arrival["id"]] = arrival["answer"]
            scheduler.add_request(as_request(arrival, scheduler.block_size))
        scheduler.finish_requests(tick["aborts_between"], RequestStatus.FINISHED_ABORTED)
        step = scheduler.schedule()
        if not step.num_scheduled_tokens:
            # An empty step takes no time, so the simulator goes straight to the next.
            scheduler.update_from_output(step, run_model([], answers))
            step = scheduler.schedule()
        result = run_model([scheduler.requests[id] for id in step.num_scheduled_tokens], answers)
        scheduler.finish_requests(tick["aborts_during"], RequestStatus.FINISHED_ABORTED)
        reply = scheduler.update_from_output(step, result)[0]
        hits += reply.scheduler_stats.prefix_cache_stats.hits
        pool = scheduler.kv_cache_manager.block_pool
        trace.append(
            {
                "outputs": sorted(o.request_id for o in reply.outputs if o.new_token_ids),
                "waiting": len(scheduler.waiting),
                "running": len(scheduler.running),
                "paused": len(getattr(scheduler, "paused_decoding_requests", [])),
                "used": pool.num_gpu_blocks - 1 - pool.get_num_free_blocks(),
                "reserved": getattr(scheduler, "total_reserved_blocks", 0),
                "hits": hits,
            }
        )
    return trace


def main(folder: Path) -> None:
    (folder / "config.json").write_text(json.dumps(TINY_MODEL))
    arguments = EngineArgs(
        model=str(folder), skip_tokenizer_init=True, max_model_len=1024, max_num_seqs=4
    )
    config = arguments.create_engine_config()
    init_none_hash(sha256)
    scenarios = json.loads((folder / "scenarios.json").read_text())
    traces = {
        name: play(build_scheduler(config, scenario["spec"]), scenario)
        for name, scenario in scenarios.items()
    }
    (folder / "traces.json").write_text(json.dumps(traces))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
