"""An answer that is stopped and continued equals one that was not, wherever the cut falls."""

import asyncio
from contextlib import asynccontextmanager

import pytest

from gateway.apis.carried import CARRIED
from gateway.serving.relay import Relay
from tests.harness import (
    BACKGROUND,
    attached,
    events,
    say,
    simulated,
    spec,
    streamed_text,
    until,
    words,
)

# The small model goes on repeating this, and most of its characters take several tokens.
REFRAIN = "și țară 🙂 " * 6
ASK = {"messages": [*say("Repeat."), {"role": "assistant", "content": REFRAIN + "și"}]}
ASK |= {"continue_final_message": True, "add_generation_prompt": False}
GREEDY = {"model": "m", "temperature": 0, "ignore_eos": True}
STREAM = {"stream": True, "stream_options": {"include_usage": True}}


@pytest.fixture
def cuts(monkeypatch):
    """Answer lengths at which the request is stopped, as a yield stops it."""
    lengths, follow = set(), Relay._follow

    def follow_and_cut(relay, reservation):
        follow(relay, reservation)
        length = len(getattr(relay._answer, "output_ids", ()))
        if length in lengths and not relay._answer.ended:
            lengths.discard(length)
            relay._pool.requeue(reservation)

    monkeypatch.setattr(Relay, "_follow", follow_and_cut)
    return lengths


def summary(reply):
    """The text, the finish reason and the token counts."""
    if reply.headers["content-type"] == "application/json":
        choice, usage = reply.json()["choices"][0], reply.json()["usage"]
        text = choice["text"] if "text" in choice else choice["message"]["content"]
        endings = [choice["finish_reason"]]
    else:
        chunks = events(reply.text)
        assert len({(each["id"], each["object"], each["created"]) for each in chunks}) == 1
        assert reply.text.count('"role"') <= 1 and reply.text.endswith("data: [DONE]\n\n")
        text, usage = streamed_text(reply.text), chunks[-1]["usage"]
        endings = [c["finish_reason"] for e in chunks for c in e["choices"] if c["finish_reason"]]
    return text, endings, usage["prompt_tokens"], usage["completion_tokens"]


@pytest.mark.parametrize(
    ("path", "fields"),
    [("chat/completions", ASK | STREAM), ("completions", {"prompt": REFRAIN + "și"})],
    ids=["streamed chat", "whole completion"],
)
async def test_every_cut_of_romanian_and_emoji(site_of, cuts, path, fields):
    body = GREEDY | fields | {"max_tokens": 24}
    async with site_of() as site:
        length = body["max_tokens"] = 24 if site.engine.name == "real" else 150
        expected = summary(await site.http.post(f"/v1/{path}", json=body))
        assert not expected[0].isascii() and any(ord(each) > 0xFFFF for each in expected[0])
        cuts.update(range(1, length))
        reply = await site.http.post(f"/v1/{path}", json=body, headers=BACKGROUND)
        assert summary(reply) == expected
        record = site.record(reply)
        assert record["preemptions"]["yield"] >= 0.8 * length
        assert record["completion_tokens"] == length and record["stalled_s"] > 0


async def test_cuts_near_the_context_limit(site_of, cuts):
    """The answer may fill the context, so a padded continuation would come out short."""
    async with site_of() as site:
        ids = (await site.http.post("/tokenize", json={"prompt": REFRAIN * 30})).json()["tokens"]
        while (await site.http.post("/detokenize", json={"tokens": ids[:896]})).text.count(
            "\ufffd"
        ):
            ids.insert(0, 288)  # until the prompt ends on a whole character
        body = GREEDY | STREAM | {"prompt": ids[:896], "max_tokens": 128}
        expected = summary(await site.http.post("/v1/completions", json=body))
        assert expected[1:] == (["length"], 896, 128)
        for lengths in ({9, 30}, {70}):  # legs up to the last block; a replay from inside it
            cuts.update(lengths)
            assert summary(await site.http.post("/v1/completions", json=body)) == expected
            assert not cuts


@pytest.mark.real
async def test_each_carried_field_holds_across_a_cut(real_engine, cuts):
    """Every field on the list is tried here, in a form that leaves no choice to chance."""
    variants = [
        {"repetition_penalty": 1.8, "logit_bias": {"260": 4}, "min_tokens": 8},
        {"temperature": 1, "top_k": 1},
        {"temperature": 1, "top_p": 0.0001},
        {"temperature": 1, "min_p": 1},
        {"ignore_eos": False, "stop_token_ids": [28]},
    ]
    assert {"cache_salt"}.union(*variants) >= CARRIED
    async with attached([real_engine.entry]) as site:
        for fields in variants:
            body = GREEDY | {"prompt": "one two three four", "max_tokens": 10} | fields
            if "stop_token_ids" in fields:
                body["prompt"] = "The days are Monday and Tuesday. The days are Monday and"
                body["stop_token_ids"] = (
                    await site.http.post("/tokenize", json={"prompt": " days"})
                ).json()["tokens"]
            expected = summary(await site.http.post("/v1/completions", json=body))
            cuts.add(2)
            assert summary(await site.http.post("/v1/completions", json=body)) == expected, fields
            assert not cuts


@asynccontextmanager
async def full_of_background(site, **fields):
    """Every seat taken by a background answer under way."""
    fields = {"max_tokens": 300, "ignore_eos": True, "headers": BACKGROUND} | fields
    calls = [asyncio.create_task(site.chat(f"job {n}", name="globex", **fields)) for n in range(4)]
    await until(lambda: site.sim.model.gauges.decoding == 4 and not site.ledger.prefilling)
    await until(
        lambda: all(each.generated > 5 or not each.job.streamed for each in site.ledger.running)
    )
    yield calls
    await asyncio.gather(*calls)


@pytest.mark.parametrize("fields", [{}, STREAM, {"stop": ["never"]}, {"logprobs": True}], ids=str)
async def test_background_work_steps_aside_for_a_chat_and_loses_nothing(fields):
    async with simulated() as site:
        async with full_of_background(site, **fields) as calls:
            chat = await site.chat()
            assert chat.status_code == 200 and not any(call.done() for call in calls)
        records = [site.record(call.result()) for call in calls]
        assert sum(each["preemptions"]["yield"] for each in records) == 1
        assert sum(each["recomputed_tokens"] > 0 for each in records) == 1
        assert await site.metric("gateway_preemptions_total", kind="yield", tenant="globex") == 1
        for n, call in enumerate(calls):
            calm = await site.chat(f"job {n}", max_tokens=300, ignore_eos=True)
            assert summary(call.result()) == summary(calm)


async def test_long_answers_step_aside_where_they_make_a_chats_steps_slow():
    growing = spec(step_s=0.005, step_token_s=0.0001)
    async with simulated(growing) as site:
        fields = {"max_tokens": 40, "ignore_eos": True, "name": "globex"}
        prompts = [words(450) for _ in range(2)]
        calls = [
            asyncio.create_task(site.chat(each, headers=BACKGROUND, **fields)) for each in prompts
        ]
        await until(lambda: sum(each.generated > 10 for each in site.ledger.running) == 2)
        chat = asyncio.create_task(site.chat(max_tokens=60, ignore_eos=True))
        await until(lambda: any(each.generated > 5 for each in site.ledger.interactive))
        assert site.sim.model.gauges.decoding == 1
        await chat
        for prompt, reply in zip(prompts, await asyncio.gather(*calls), strict=True):
            assert site.record(reply)["preemptions"]["yield"] == 1
            assert summary(reply)[0] == summary(await site.chat(prompt, **fields))[0]


async def test_answers_that_cannot_yield_leave_a_seat_free_instead():
    fields = STREAM | {"stop": ["never"], "max_tokens": 200, "ignore_eos": True}
    async with simulated() as site:
        calls = [
            asyncio.create_task(site.chat(f"job {n}", headers=BACKGROUND, **fields))
            for n in range(4)
        ]
        await until(lambda: sum(each.generated > 20 for each in site.ledger.running) == 3)
        assert site.ledger.seats == 3
        chats = await asyncio.gather(site.chat(), site.chat())
        assert sorted(str(site.record(each)["waited_for"]) for each in chats) == ["None", "seats"]
        records = [site.record(reply) for reply in await asyncio.gather(*calls)]
        assert not any(each["preemptions"]["yield"] for each in records)


async def test_a_long_prompt_is_prefilled_in_slices_that_the_client_never_sees(site_of):
    async with site_of() as site:
        fields = {"content": words(500), "max_tokens": 3, "temperature": 0}
        sliced = await site.chat(headers=BACKGROUND, **fields)
        whole = await site.chat(
            name="globex", cache_salt="other", **fields | {"content": words(300)}
        )
        again = await site.chat(headers=BACKGROUND, **fields)
        cached = [
            each.json()["usage"]["prompt_tokens_details"]["cached_tokens"]
            for each in (sliced, whole, again)
        ]
        assert cached[:2] == [0, 0] and cached[2] >= 384
        assert summary(again) == summary(sliced)
        if site.sims:
            slices = [each.body for each in site.sim.requests if each.body.get("max_tokens") == 1]
            assert len(slices) == 3 and all(len(each["prompt"]) % 64 == 0 for each in slices)
            assert site.sim.model.totals.finished["abort"] == 0


async def test_several_answers_to_one_long_prompt_share_its_slices():
    async with simulated() as site:
        reply = await site.chat(words(500), n=3, headers=BACKGROUND)
        assert len(reply.json()["choices"]) == 3
        assert len(site.sim.requests) == 5  # the count, three slices and the request


async def test_heartbeats_keep_a_yielded_stream_alive():
    async with simulated(server={"heartbeat_s": 0.02}) as site:
        async with full_of_background(site, **STREAM) as calls:
            await asyncio.gather(*(site.chat(max_tokens=100, ignore_eos=True) for _ in range(4)))
        texts = [call.result().text for call in calls]
        assert any(": keep-alive\n" in text for text in texts)
        assert not any(": keep-alive\n\n" in text for text in texts)
        assert all(summary(call.result())[1] == ["length"] for call in calls)
