"""The scheduling rules, in virtual time."""

import random
from dataclasses import asdict, replace

import pytest

from gateway.simulator.model import EngineModel, EngineSpec, Output, Sampling
from gateway.simulator.tokenizer import EOS, Detokenizer, decode, encode

SPYRE = EngineSpec(max_model_len=1024, max_batch_size=4, chunk_tokens=128, step_s=1, chunk_s=8)
STOCK = replace(SPYRE, platform="stock")


def prompt(tokens: int, first: int = 1000) -> list[int]:
    return list(range(first, first + tokens))


def run(model: EngineModel, steps: int = 100_000) -> list[tuple[float, list[Output]]]:
    done = []
    while len(done) < steps and (duration_s := model.begin_step()) is not None:
        done.append((duration_s, model.finish_step()))
    return done


def answer(context: list[int], max_tokens: int, **options) -> list[int]:
    model = EngineModel(STOCK)
    model.add("a", context, max_tokens, **options)
    return [output.token for _, outputs in run(model) for output in outputs]


def speakers(steps: list[tuple[float, list[Output]]]) -> list[str]:
    return ["".join(sorted(output.id for output in outputs)) for _, outputs in steps]


@pytest.mark.parametrize(
    ("length", "seats", "blocks", "volume"),
    [(1024, 4, 68, 4096), (3072, 16, 784, 49152), (32768, 32, 16416, 131072)],
)
def test_pool_and_volume_are_derived_as_the_plugin_does(length, seats, blocks, volume):
    spec = EngineSpec(max_model_len=length, max_batch_size=seats)
    assert (spec.total_blocks, spec.volume_limit) == (blocks, volume)


@pytest.mark.parametrize(
    "change", [{"chunk_tokens": 100}, {"host_blocks": 1}, {"max_batch_tkv": 64}, {"plugin": "3"}]
)
def test_impossible_specs_are_refused(change):
    with pytest.raises(ValueError):
        replace(SPYRE, **change)


def test_chunks_alternate_with_decodes_and_one_prompt_holds_the_slot():
    model = EngineModel(SPYRE)
    for id, tokens in (("a", 10), ("b", 300), ("c", 10)):
        model.add(id, prompt(tokens), 50, id)
    steps = run(model, 10)
    assert [duration_s for duration_s, _ in steps] == [8, 1] * 5
    assert speakers(steps) == ["a", "a", "", "a", "", "a", "b", "ab", "c", "abc"]
    assert model.truths["c"].queue_s == 36


def test_a_reservation_holds_back_everything_behind_it():
    model = EngineModel(replace(SPYRE, blocks=21))
    for id, max_tokens in (("a", 900), ("b", 900), ("c", 1)):
        model.add(id, prompt(10), max_tokens)
    assert set(speakers(run(model, 20))) == {"a"}
    assert (model.gauges.blocks_used, model.gauges.blocks_reserved) == (1, 14)
    run(model)
    assert not any(model.gauges)


@pytest.mark.parametrize("tokens", [100, 256, 300, 730])
def test_a_repeated_prompt_runs_only_its_last_chunk(tokens):
    model = EngineModel(SPYRE)
    model.add("cold", prompt(tokens), 1, "salt")
    assert len(run(model)) == -(-tokens // 128)
    truth = model.add("warm", prompt(tokens), 1, "salt")
    assert len(run(model)) == 1
    assert truth.cached_tokens == (tokens - 1) // 64 * 64


@pytest.mark.parametrize(("plugin", "cached"), [("2.6", 0), ("2.0", 0), ("1.10", 192)])
def test_only_the_old_plugin_shares_across_salts(plugin, cached):
    model = EngineModel(replace(SPYRE, plugin=plugin))
    for salt in "ab":
        model.add(salt, prompt(200), 1, salt)
    run(model)
    assert model.truths["b"].cached_tokens == cached


def test_live_blocks_are_shared_and_idle_ones_go_oldest_first():
    model = EngineModel(replace(SPYRE, blocks=11))
    for id in "ab":
        model.add(id, prompt(260), 20)
    run(model)
    assert model.totals.peak_blocks_used == 6
    for id, first, tokens in (("c", 5000, 260), ("d", 9000, 250), ("e", 1000, 260)):
        model.add(id, prompt(tokens, first), 1)
    run(model)
    assert model.truths["e"].cached_tokens == 128


def test_output_is_capped_by_the_padded_prompt():
    assert EngineModel(SPYRE).add("a", prompt(897), 127).max_tokens == 64
    assert EngineModel(STOCK).add("a", prompt(897), None).max_tokens == 127
    with pytest.raises(ValueError, match="at least 1"):
        EngineModel(SPYRE).add("a", prompt(961), 1)


def test_a_spell_of_rotation_is_one_episode():
    model = EngineModel(replace(SPYRE, max_batch_tkv=1024))
    for id in "ab":
        model.add(id, prompt(500), 60, id)
    heard = speakers(run(model))
    assert "a,b,a,b" in ",".join(heard)
    assert [truth.pauses for truth in model.truths.values()] == [1, 1]
    together = heard[heard.index("b") + 1 :]
    missed = together[: len(together) - together[::-1].index("a")].count("b")
    assert model.truths["a"].stalled_s == missed
    assert model.totals.pause_events == model.totals.resume_events == 1


def test_older_plugins_wait_instead_of_pausing_and_let_small_requests_pass():
    model = EngineModel(replace(SPYRE, plugin="2.0", max_batch_tkv=1024))
    for id, max_tokens in (("a", 600), ("b", 600), ("c", 5)):
        model.add(id, prompt(10), max_tokens)
    assert set("".join(speakers(run(model, 20)))) == {"a", "c"}
    run(model)
    assert (model.totals.pauses, model.totals.finished["length"]) == (0, 3)


@pytest.mark.parametrize(("plugin", "together"), [("2.0", True), ("1.10", False)])
def test_the_older_rule_keeps_a_long_answer_from_a_long_prompt(plugin, together):
    model = EngineModel(replace(SPYRE, plugin=plugin))
    model.add("a", prompt(600), 50)
    model.add("b", prompt(10), 900)
    assert ("ab" in speakers(run(model))) == together


def test_adds_and_aborts_wait_for_the_step_to_end():
    model = EngineModel(SPYRE)
    model.add("a", prompt(10), 5)
    model.begin_step()
    model.abort("a")
    model.add("b", prompt(10), 5)
    assert (model.gauges.running, model.gauges.waiting) == (1, 0)
    assert model.finish_step() == []
    assert (model.gauges.running, model.gauges.waiting) == (0, 1)
    assert model.truths["a"].finish_reason == "abort"


def test_an_aborted_prefill_leaves_its_chunks_in_the_cache():
    model = EngineModel(SPYRE)
    model.add("a", prompt(930), 5)
    run(model, 3)
    model.abort("a")
    truth = model.add("a", prompt(930), 5)
    run(model)
    assert truth.cached_tokens == 320


def test_leaks_add_up_until_nothing_is_admitted():
    model = EngineModel(SPYRE)
    for id in "abcd":
        model.add(id, prompt(10), None)
        run(model, 1)
        model.abort(id, leak=True)
    model.add("e", prompt(10), None)
    assert model.begin_step() is None
    assert (model.gauges.blocks_used, model.gauges.blocks_reserved) == (0, 60)


def test_stock_mixes_prompts_with_decodes_under_one_budget():
    model = EngineModel(STOCK)
    model.add("a", prompt(28), 9, "a")
    model.add("b", prompt(300), 9, "b")
    steps = run(model, 4)
    assert speakers(steps) == ["a", "a", "ab", "ab"]
    assert (steps[0][0], steps[3][0]) == (8, 1)


def test_stock_preempts_the_last_admitted_and_its_answer_is_unchanged():
    model = EngineModel(replace(STOCK, blocks=13, chunk_s=1))
    first, last = (model.add(id, prompt(40), 100, id) for id in "ab")
    steps = run(model)
    assert (first.preemptions, first.stalled_s, last.preemptions) == (0, 0, 1)
    assert last.stalled_s == sum("b" not in heard for heard in speakers(steps))
    tokens = [output.token for _, outputs in steps for output in outputs if output.id == "b"]
    assert tokens == answer(prompt(40), 100)


@pytest.mark.parametrize(
    ("host_blocks", "salt", "hit"), [(0, "s", 0), (99, "s", 192), (99, "t", 0)]
)
def test_the_host_cache_keeps_what_the_device_evicts(host_blocks, salt, hit):
    model = EngineModel(replace(STOCK, blocks=14, host_blocks=host_blocks))
    for id, first, each in (("a", 1000, "s"), ("b", 5000, "s"), ("c", 1000, salt)):
        model.add(id, prompt(200, first), 1, each)
        run(model)
    assert model.truths["c"].cached_tokens == model.totals.host_hits == hit


def test_pooling_runs_static_batches():
    model = EngineModel(replace(SPYRE, task="embed"))
    for id in "abcdef":
        model.add(id, prompt(1024), 1)
    assert speakers(run(model)) == ["abcd", "ef"]


def test_stop_after_ends_with_eos():
    assert answer(prompt(5), 50, stop_after=3) == [*answer(prompt(5), 2), EOS]


def test_an_answer_continues_the_same_from_every_cut():
    natural = Sampling(ignore_eos=False)
    whole = answer(prompt(5), 900, sampling=natural)
    assert whole[-1] == EOS
    for cut in range(len(whole)):
        assert answer(prompt(5) + whole[:cut], 900, sampling=natural) == whole[cut:]


def test_answers_split_characters_and_the_detokenizer_joins_them():
    tokens = answer(encode("Hello"), 900)
    pieces = list(map(Detokenizer(encode("Hello")).push, tokens))
    assert "" in pieces
    assert "".join(pieces) == decode(tokens).rstrip("\ufffd").rstrip(" ")
    assert set("ășțîâ🙂🚀") <= set("".join(pieces))


@pytest.mark.parametrize("text", ["", "a", "țară 🙂\0\n<|im_end|>x", "plain words " * 50])
def test_the_tokenizer_is_reversible(text):
    assert decode(encode(text)) == text


def test_english_takes_four_bytes_a_token():
    assert len(encode("The quick brown fox " * 6000)) == 30_000


def replay(spec: EngineSpec, seed: int, skipping: bool) -> tuple:
    rng, model = random.Random(seed), EngineModel(spec)
    answers: dict[str, list[int]] = {}
    now = skipped = 0
    for id in map(str, range(60)):
        context = prompt(rng.randint(1, 600), rng.choice([1000, 5000]))
        model.add(id, context, rng.randint(1, 300), rng.choice("ab"), rng.randint(1, 400))
        answers[id] = []
        until = now + rng.randint(0, 150) if id != "59" else 10**9
        while now < until:
            if skipping:
                jump = model.skip_steps(until - now - 1)
                now, skipped = now + jump.duration_s, skipped + jump.steps
                for each, tokens in jump.tokens.items():
                    answers[each] += tokens
            if not (steps := run(model, 1)):
                break
            now += steps[0][0]
            for output in steps[0][1]:
                answers[output.id].append(output.token)
    assert not any(model.gauges)
    assert (skipped > 0) == skipping
    return now, answers, model.truths, asdict(replace(model.totals, finished=None))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "spec",
    [
        SPYRE,
        replace(SPYRE, max_batch_tkv=1536, blocks=40),
        replace(SPYRE, max_batch_tkv=2048, plugin="2.0"),
        replace(SPYRE, plugin="1.10"),
        replace(STOCK, blocks=90, host_blocks=50),
    ],
)
def test_skipping_steps_changes_nothing(spec, seed):
    assert replay(spec, seed, skipping=True) == replay(spec, seed, skipping=False)
