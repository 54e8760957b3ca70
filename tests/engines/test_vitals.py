"""Pauses and lost blocks, on a real engine that has less room than the gateway believes."""

import asyncio

import pytest

from gateway.apis.answer import Answer
from gateway.lab.bench import real
from tests.harness import attached, words

pytestmark = pytest.mark.real


@pytest.fixture(scope="module")
def cramped():
    env = {"VLLM_DT_MAX_BATCH_TKV_LIMIT": "1024", "SENDNN_INFERENCE_BENCH_METRICS_ENABLED": "1"}
    with real.engine(["--num-gpu-blocks-override", "28"], env) as engine:
        yield {"name": "real", "model": "m", "url": engine.url, **real.SHAPE}


async def test_pauses_match_the_plugins_own_account(cramped, monkeypatch):
    truths, relabel = {}, Answer.relabel

    def keep_the_account(answer, reply):
        if account := reply.get("spyre_metrics"):
            truths[reply["id"]] = sum(account["pause_latencies_s"])
        return relabel(answer, reply)

    monkeypatch.setattr(Answer, "relabel", keep_the_account)
    async with attached([cramped]) as site:
        fields = {"max_tokens": 40, "ignore_eos": True}
        replies = await asyncio.gather(*(site.chat(words(330), **fields) for _ in range(3)))
        replies.append(await site.chat(words(330), max_tokens=8))
        records = list(map(site.record, replies))
    paused_s = [truths[reply.json()["id"]] for reply in replies]
    print("Paused, by the plugin and by us:", paused_s, [each["stalled_s"] for each in records])
    assert [each["preemptions"]["pause"] > 0 for each in records] == [each > 0 for each in paused_s]
    assert any(paused_s) and not any("spyre_metrics" in reply.text for reply in replies)


async def test_blocks_that_the_engine_does_not_have_are_noticed(cramped):
    """To the gateway, this is what a leak looks like."""
    async with attached([cramped]) as site:
        site.ledger.total_blocks = 67
        calls = [asyncio.create_task(site.chat(max_tokens=900, ignore_eos=True)) for _ in range(2)]
        leak = await site.event("engine_leaking")
        assert 27 <= leak["usable_blocks"] < 30
        for call in calls:
            call.cancel()
