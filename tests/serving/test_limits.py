import asyncio

import pytest

from tests.harness import BACKGROUND, simulated, tenant, until, words


def limited(**limits):
    return simulated(
        tenants={"acme": tenant("acme", limits={"interactive": limits}), "globex": tenant("globex")}
    )


@pytest.mark.parametrize("fields", [{"max_tokens": 400}, {"max_tokens": 200, "n": 2}], ids=str)
async def test_simultaneous_calls_cannot_overspend(fields):
    async with limited(tokens_per_minute=2300) as site:
        replies = await asyncio.gather(*(site.chat(ignore_eos=True, **fields) for _ in range(30)))
        refused = [each for each in replies if each.status_code == 429]
        assert len(refused) == 25
        assert all(1 <= int(each.headers["retry-after"]) <= 60 for each in refused)
        assert refused[0].json()["error"]["code"] == "rate_limit_exceeded"
        assert (await site.chat(headers=BACKGROUND, **fields)).status_code == 200
        assert (await site.chat(name="globex", **fields)).status_code == 200


async def test_a_reservation_is_settled_on_real_use():
    async with limited(tokens_per_minute=1000, requests_per_minute=60) as site:
        reply = await site.chat(max_tokens=900, stop=[" "])
        used = reply.json()["usage"]["total_tokens"]
        assert reply.headers["x-ratelimit-limit-tokens"] == "1000"
        assert 1000 - used <= int(reply.headers["x-ratelimit-remaining-tokens"]) <= 1000
        assert reply.headers["x-ratelimit-remaining-requests"] == "59"
        assert reply.headers["x-ratelimit-reset-requests"] == "1s"
        assert (await site.chat(max_tokens=900, stop=[" "])).status_code == 200


async def test_requests_per_minute():
    async with limited(requests_per_minute=2) as site:
        assert [(await site.chat()).status_code for _ in range(3)] == [200, 200, 429]


async def test_a_cancelled_call_gives_its_concurrency_back():
    async with limited(max_concurrent_requests=1) as site:
        first = asyncio.create_task(site.chat(max_tokens=900, ignore_eos=True))
        await until(lambda: site.sim.model.gauges.decoding)
        assert (await site.chat()).status_code == 429
        first.cancel()
        await site.settled()
        assert (await site.chat()).status_code == 200


async def test_what_a_limit_could_never_allow_is_a_400():
    async with limited(max_prompt_tokens=100, tokens_per_minute=500) as site:
        assert (await site.chat(words(50))).status_code == 200
        assert "limit is 100" in (await site.chat(words(150))).json()["error"]["message"]
        assert (await site.chat(max_tokens=600)).status_code == 400


async def test_a_default_limit_shrinks_to_the_room_that_a_long_prompt_leaves():
    async with limited(default_max_tokens=800) as site:
        reply = await site.chat(words(900), max_tokens=None, ignore_eos=True)
        usage = reply.json()["usage"]
        assert 1024 - 64 < usage["total_tokens"] <= 1024


async def test_open_ended_chats_are_cut_only_if_the_operator_says_so():
    async with limited(default_max_tokens=5) as site:
        open_ended = {"max_tokens": None, "ignore_eos": True}
        assert (await site.chat(**open_ended)).json()["usage"]["completion_tokens"] == 5
        assert (await site.chat(max_tokens=9)).json()["usage"]["completion_tokens"] == 9
        uncut = await site.chat(name="globex", max_tokens=None)
        assert uncut.json()["choices"][0]["finish_reason"] == "stop"
        assert site.record(uncut)["reserved_blocks"] == 16
        assert await site.metric("gateway_open_ended_requests_total") == 1
