"""The clients that people use, unchanged, on the simulator and on real engines."""

import asyncio
import json
from contextlib import AsyncExitStack

import anthropic
import openai
import pytest
from langchain_openai import ChatOpenAI, OpenAI, OpenAIEmbeddings
from pydantic import BaseModel

from gateway.simulator.server import serve
from tests.apis.test_text import FORCED, TOOLS
from tests.harness import BACKGROUND, attached, entry, say, simulated, spec, until, words


def claude(site, key="key-acme"):
    return anthropic.AsyncAnthropic(base_url=site.url, api_key=key, max_retries=0)


async def test_responses(site_of):
    async with site_of() as site:
        responses = site.openai().responses
        ask = {
            "model": "m",
            "instructions": "Be brief.",
            "input": words(300),
            "max_output_tokens": 4,
            "temperature": 0,
        }
        whole = await responses.create(**ask, service_tier="flex")
        assert (whole.model, whole.service_tier, whole.usage.output_tokens) == ("m", "flex", 4)
        assert whole.usage.input_tokens_details.cached_tokens == 0
        assert site.records()[-1]["reserved_blocks"] == -(-(whole.usage.input_tokens + 4) // 64)
        async with responses.stream(**ask) as stream:
            streamed = await stream.get_final_response()
        assert streamed.output_text == whole.output_text
        assert streamed.usage.input_tokens_details.cached_tokens >= 256
        assert site.records()[-1]["ttft_s"] > 0

        with pytest.raises(openai.BadRequestError, match="stores no responses"):
            await responses.create(**ask, previous_response_id=whole.id)
        with pytest.raises(openai.NotFoundError, match="stores no responses"):
            await responses.retrieve(whole.id)
        with pytest.raises(openai.BadRequestError, match="function tools"):
            await responses.create(**ask, tools=[{"type": "web_search"}])


async def test_anthropic_messages(site_of):
    async with site_of() as site, claude(site) as client, claude(site, "wrong") as stranger:
        ask = {"model": "m", "system": "Be brief.", "messages": say(words(300))}
        counted = await client.messages.count_tokens(**ask)
        ask |= {"max_tokens": 4, "extra_body": {"temperature": 0}}
        whole = await client.messages.create(**ask, extra_headers=BACKGROUND)
        assert (whole.model, whole.stop_reason) == ("m", "max_tokens")
        assert not whole.usage.cache_read_input_tokens
        assert site.records()[-1]["prompt_tokens"] == counted.input_tokens
        async with client.messages.stream(**ask) as stream:
            streamed = await stream.get_final_message()
        assert streamed.content[0].text == whole.content[0].text
        assert site.records()[-1]["cached_tokens"] >= 256

        with pytest.raises(anthropic.AuthenticationError) as refusal:
            await stranger.messages.create(**ask)
        assert refusal.value.body["type"] == "error"
        with pytest.raises(anthropic.BadRequestError) as refusal:
            await client.messages.create(**ask | {"max_tokens": 2000})
        assert refusal.value.body["error"]["type"] == "invalid_request_error"


def claude_code_turn(turn, instructions):
    """Its first system block differs in every request."""
    texts = [f"x-anthropic-billing-header: cc_version=2.1; cch={turn:05x};", instructions]
    messages = [*say("Begin."), {"role": "assistant", "content": "Done."}] * turn + say("Begin.")
    system = [{"type": "text", "text": text} for text in texts]
    return {"model": "m", "max_tokens": 2, "system": system, "messages": messages}


async def test_claude_codes_attribution_does_not_defeat_the_cache(site_of):
    async with site_of() as site, claude(site) as client:
        instructions = words(300)
        for turn in range(2):
            await client.messages.create(**claude_code_turn(turn, instructions))
        assert site.records()[-1]["cached_tokens"] >= 256


async def test_claude_code_returns_to_the_engine_that_has_its_conversation():
    async with simulated(spec(), spec()) as site, claude(site) as client:
        instructions = words(300)
        await client.messages.create(**claude_code_turn(0, instructions))
        busy = asyncio.create_task(site.chat(max_tokens=900, ignore_eos=True))
        await until(lambda: any(sim.model.gauges.decoding for sim in site.sims))
        first = next(sim for sim in site.sims if sim.model.gauges.decoding)
        assert site.records()[-1]["engine"] == f"sim{site.sims.index(first)}"
        await client.messages.create(**claude_code_turn(1, instructions))
        assert site.records()[-1]["cached_tokens"] >= 256
        busy.cancel()


async def test_a_cut_event_stream_makes_each_sdk_raise():
    async with simulated() as site, claude(site) as client:
        site.sim.faults.close_after_tokens = 6
        with pytest.raises(anthropic.APIError, match="engine failed"):
            async with client.messages.stream(
                model="m", messages=say("hi"), max_tokens=20
            ) as stream:
                await stream.get_final_message()
        with pytest.raises(openai.APIError, match="engine failed"):
            async for _ in await site.openai().responses.create(model="m", input="hi", stream=True):
                pass


class Verdict(BaseModel):
    wet: bool


async def test_tools_schemas_choices_and_the_tokenizer(site_of):
    async with site_of() as site:
        client, ask = (
            site.openai(),
            {"model": "m", "messages": say("Is a river wet?"), "temperature": 0},
        )
        called = await client.chat.completions.create(
            **ask, tools=TOOLS, tool_choice=FORCED, max_tokens=40
        )
        assert json.loads(called.choices[0].message.tool_calls[0].function.arguments)["city"]
        parsed = await client.chat.completions.parse(**ask, response_format=Verdict, max_tokens=40)
        assert isinstance(parsed.choices[0].message.parsed, Verdict)
        several = await client.chat.completions.create(
            **ask | {"temperature": 1}, n=2, max_tokens=2, logprobs=True
        )
        assert [choice.index for choice in several.choices] == [0, 1]

        assert [each.id async for each in client.models.list()] == ["m"]
        assert (await client.models.retrieve("m")).max_model_len == 1024
        tokens = (await site.http.post("/tokenize", json={"prompt": "țară"})).json()["tokens"]
        assert (await site.http.post("/detokenize", json={"tokens": tokens})).json()[
            "prompt"
        ] == "țară"


async def test_langchain(site_of):
    async with site_of() as site:
        where = {"base_url": f"{site.url}/v1", "api_key": "key-acme", "model": "m"}
        chat = ChatOpenAI(**where, max_tokens=4, temperature=0)
        whole = await chat.ainvoke("Name a river.")
        assert whole.content == "".join(
            [each.content async for each in chat.astream("Name a river.")]
        )
        assert len(await OpenAI(**where, max_tokens=1).abatch(list("abcde"))) == 5


@pytest.fixture
async def pooling_site(kind):
    """An embedder and a reranker. The real ones are started by the gateway."""
    async with AsyncExitStack() as stack:
        models = {
            "embed": "ibm-granite/granite-embedding-30m-english",
            "rerank": "cross-encoder/ms-marco-MiniLM-L6-v2",
        }
        engines = []
        for task, path in models.items():
            if kind == "real":
                shape = {"task": task, "max_model_len": 64, "max_batch_size": 4}
                engines.append(
                    {
                        "name": task,
                        "model": task,
                        "launch": {"model_path": path, "cpu": True},
                        **shape,
                    }
                )
            else:
                engines.append(
                    entry(await stack.enter_async_context(serve(spec(task=task))), task, task)
                )
        yield await stack.enter_async_context(attached(engines))


async def test_embeddings_rerank_and_score(pooling_site):
    site, texts = pooling_site, [f"text number {n}" for n in range(10)]
    many = await site.openai().embeddings.create(model="embed", input=texts)
    one = await site.openai().embeddings.create(
        model="embed", input=texts[9], encoding_format="float"
    )
    assert [each.index for each in many.data] == list(range(10))
    assert many.data[9].embedding == pytest.approx(one.data[0].embedding, abs=0.01)
    assert many.usage.prompt_tokens == 10 * one.usage.prompt_tokens

    where = {"base_url": f"{site.url}/v1", "api_key": "key-acme", "model": "embed"}
    assert await OpenAIEmbeddings(**where, check_embedding_ctx_length=False).aembed_query("hi")
    with pytest.raises(openai.BadRequestError, match="check_embedding_ctx_length"):
        await site.openai().embeddings.create(model="embed", input=[[1, 2]])

    documents = [*texts[:6], "the river is wide", *texts[6:]]
    ask = {"model": "rerank", "query": "the river is wide", "documents": documents, "top_n": 3}
    ranked = (await site.http.post("/v2/rerank", json=ask)).json()["results"]
    ask = {"model": "rerank", "text_1": ask["query"], "text_2": documents}
    scores = [each["score"] for each in (await site.http.post("/score", json=ask)).json()["data"]]
    assert [each["relevance_score"] for each in ranked] == pytest.approx(
        sorted(scores)[:-4:-1], abs=0.01
    )
    assert documents[ranked[0]["index"]] == ranked[0]["document"]["text"]
    assert (await site.chat(model="embed")).status_code == 400


async def test_a_bulk_embedding_job_does_not_hold_up_a_query():
    async with simulated(spec(task="embed", step_s=0.01, chunk_s=0.01)) as site:
        embed = site.openai().embeddings.create
        bulk = asyncio.create_task(embed(model="m", input=["document"] * 200))
        await until(lambda: site.sim.requests)
        await embed(model="m", input="query")
        assert len(site.sim.requests) < 25
        assert len((await bulk).data) == 200
        assert site.sim.model.totals.peak_waiting <= 4
