"""Recurrent slots and their snapshots, and layers that keep only their window."""

from functools import cache, partial

import numpy as np
import pytest

import greta
from greta.intents.formats import FORMATS
from greta.llm import budget
from greta.llm.engine import Update
from greta.llm.families.gemma4 import GEMMA4
from greta.llm.layers.state import PAGE_SIZE, Capacity
from greta.llm.settings import Settings
from tests.llm.test_engine import GREEDY, SAMPLED, counted, emptied, submit
from tests.support import models
from tests.support.devices import open_device, shared_device
from tests.support.families import CONVERTED
from tests.support.models import random_ids

CASES = ["qwen3.5-moe", "gemma4-small", "gpt-oss", "deepseek-v3"]
SYSTEM = random_ids(140, seed=99)
GIB = 2**30


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @cache
    def make(case):
        path = tmp_path_factory.mktemp(case)
        models.save_random(path, **CONVERTED[case] | dict(max_position_embeddings=2048))
        return path

    return make


def answer(llm, prompt, **options):
    """With how many of the prompt's tokens came from the cache."""
    _, updates = submit(llm, prompt, **options)
    while llm._engine.busy:
        llm._engine.step()
    whole = Update.joined(updates)
    return whole._replace(reused=0), whole.reused


def assert_nothing_is_held(llm):
    assert all(pool.idle == pool.count for pool in llm._engine.scheduler.cache_manager.pools)


@pytest.mark.parametrize("case", CASES)
@pytest.mark.slow_on_vulkan
def test_a_crowd_with_prefix_hits_and_preemption_changes_no_bit(backend, folder, case, monkeypatch):
    monkeypatch.setattr(budget, "_TOKENS_A_SLOT", 64)  # Four sequences leave two for snapshots.
    sizes = dict(context=256, cache_tokens=400, max_batch=4, prefill_chunk=96)
    llm = greta.LLM(folder(case), shared_device(backend), **sizes)
    prompts = [SYSTEM[: (140, 140, 0, 70)[i % 4]] + random_ids(9 + 7 * i, seed=i) for i in range(6)]
    options = SAMPLED | dict(max_tokens=20)
    want = [answer(emptied(llm), prompt, **options)[0] for prompt in prompts[-2:]]

    scheduler, submitted = emptied(llm)._engine.scheduler, []
    for prompt in prompts:
        submitted.append(submit(llm, prompt, **options))
        llm._engine.step()
    forced = [(request, drawn) for request, _ in submitted[-2:] for drawn in (3, 12)]
    while llm._engine.busy:
        for request, drawn in [x for x in forced if x[0].allocation and x[0].drawn >= x[1]]:
            forced.remove((request, drawn))
            if request.allocation:
                scheduler.preempt(request)
        llm._engine.step()
    found = [Update.joined(updates) for _, updates in submitted[-2:]]
    assert not forced
    first = 64 if case == "qwen3.5-moe" else 128  # A delta net goes back to a snapshot.
    assert [each.reused for each in found] == [first, 128]
    assert [each._replace(reused=0) for each in found] == want
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("case", CASES[:2])
def test_random_traffic_through_a_small_cache_changes_no_bit(cpu, folder, case, seed):
    random = np.random.default_rng(seed)
    sizes = dict(cache_tokens=(400, 1024, 4096)[seed], prefill_chunk=(7, 200, 64)[seed])
    llm = greta.LLM(folder(case), cpu, context=400, max_batch=8, **sizes)
    plain = greta.LLM(folder(case), cpu, max_batch=1)
    prompts, submitted = [SYSTEM], []
    for i in range(24):
        earlier = prompts[random.integers(len(prompts))]
        own = random_ids(random.integers(1, 90), seed=i)
        prompts.append(earlier[: random.choice([0, 70, 130, 270])] + own)
        submitted.append(submit(llm, prompts[-1], **GREEDY))
        for _ in range(random.integers(8)):
            llm._engine.step()
            if (running := llm._engine.scheduler.running) and random.random() < 0.1:
                llm._engine.scheduler.preempt(running[random.integers(len(running))])
    while llm._engine.busy:
        llm._engine.step()
    for prompt, (_, updates) in zip(prompts[1:], submitted, strict=True):
        want, _ = answer(emptied(plain), prompt, **GREEDY)
        assert Update.joined(updates)._replace(reused=0) == want
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("case", CASES[:3])
def test_the_next_turn_of_a_long_chat_goes_on_from_the_last(cpu, folder, case):
    """A template may drop the end of the last prompt, as Qwen's does its opening of reasoning."""
    llm, chat = greta.LLM(folder(case), cpu, max_batch=1, prefill_chunk=128), random_ids(700)
    for turn in range(3):
        found, reused = answer(llm, chat, **GREEDY | dict(max_tokens=200))
        assert reused >= (len(chat) - 250 - 80 if turn else 0)
        last, chat = chat, [*chat[:-4], *found.tokens, *random_ids(54, seed=turn)]
    assert found == answer(emptied(llm), last, **GREEDY | dict(max_tokens=200))[0]


@pytest.mark.parametrize("case", CASES[:2])
def test_a_request_that_fails_leaves_no_snapshot_or_window_behind(cpu, folder, case, tmp_path):
    models.load(folder(case)).save_pretrained(tmp_path)
    models.edit_json(tmp_path / "config.json", tie_word_embeddings=False)

    def spoil(tensors):
        table = tensors["model.embed_tokens.weight"]
        tensors["lm_head.weight"], table[299] = table.copy(), np.inf

    models.edit_weights(tmp_path, spoil)
    llm = greta.LLM(tmp_path, cpu, prefill_chunk=128)
    bad, _ = answer(llm, [*SYSTEM[:120], 299, *SYSTEM], max_tokens=2)
    assert "not finite" in str(bad.outcome)
    found = [answer(llm, SYSTEM, **GREEDY)[0] for _ in range(2)]
    assert found == [answer(emptied(llm), SYSTEM, **GREEDY)[0]] * 2


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("case", CASES)
def test_tokens_that_nobody_reads_skip_the_last_blocks_and_no_bit_changes(backend, folder, case):
    llm = greta.LLM(folder(case), shared_device(backend), speculate="off")
    options = GREEDY | dict(max_tokens=1)
    short, _ = answer(llm, SYSTEM, **options)
    whole, _ = answer(emptied(llm), SYSTEM, prompt_logprobs=True, **options)
    assert whole.scores == list(short.scores)
    skipping, reading = llm._engine.runner._steps.values()
    assert skipping.hidden.shape[1] == 1 < reading.hidden.shape[1]


def test_a_long_sequence_holds_only_its_window(cpu, folder):
    llm = greta.LLM(folder("gpt-oss"), cpu, context=2048, max_batch=1, prefill_chunk=64)
    pages, window_pages, _ = llm._engine.cache.capacity
    assert (pages, window_pages) == (128, 11)
    before = counted("preemptions")
    assert len(answer(llm, random_ids(1900), **GREEDY)[0].tokens) == 40
    assert counted("preemptions") == before


def test_gemma_4_31b_at_32768_tokens_takes_under_a_third_of_what_full_layers_would():
    shape = dict(hidden_size=5376, intermediate_size=21504, num_hidden_layers=60)
    shape |= dict(num_attention_heads=32, num_key_value_heads=16, num_global_key_value_heads=4)
    shape |= dict(attention_k_eq_v=True, sliding_window=1024, hidden_size_per_layer_input=0)
    needs = budget.Needs(GEMMA4.read(Settings("31b", shape)), 18 * GIB, FORMATS["f16"], 2048, 64)
    room = budget.Room(80 * GIB, 80 * GIB, False, 4 * GIB)
    pages = 32768 // PAGE_SIZE
    capacity, full = budget.capacity(needs, room, 32768, 32768), Capacity(pages, pages, 0)
    assert needs.cache_bytes(full) == 32768 * 2 * 2 * (50 * 16 * 256 + 10 * 4 * 512)
    assert capacity.pages == pages
    assert needs.cache_bytes(capacity) < needs.cache_bytes(full) / 3


@pytest.mark.parametrize("cache_format", [None, "q8_0"])
@pytest.mark.parametrize("case", CASES)
def test_the_budget_counts_the_bytes_that_the_cache_takes(cpu, folder, case, cache_format):
    engine = greta.LLM(folder(case), cpu, cache_format=cache_format)._engine
    needs = budget.Needs(engine.model.config, 0, engine.model.cache_format, 512, 64)
    assert needs.cache_bytes(engine.cache.capacity) == sum(x.nbytes for x in engine.cache.pools)


def test_a_model_whose_slots_cannot_fit_is_refused_before_it_loads(tmp_path):
    """Its weights are small, but each of its slots takes 33 MB."""
    wide = dict(linear_num_value_heads=256, linear_key_head_dim=128, linear_value_head_dim=128)
    models.save_random(tmp_path, **CONVERTED["qwen3.5"] | wide | dict(hidden_size=32))
    with open_device("cpu", memory_bytes=100 * 10**6) as dev:
        with pytest.raises(greta.OutOfMemory):
            greta.LLM(tmp_path, dev, context=16)
        assert dev.memory_stats().peak == 0


@pytest.mark.parametrize("case", CASES[1::2])
@pytest.mark.slow_on_vulkan
def test_an_8_bit_cache_is_half_the_size_and_invariant_too(backend, cpu, folder, case):
    dev = shared_device(backend)
    sized = partial(greta.LLM, folder(case), cache_tokens=4096, prefill_chunk=512)
    plain, llm = sized(cpu), sized(dev, cache_format="Q8_0")
    before, after = (sum(x.nbytes for x in m._engine.cache.pools) for m in (plain, llm))
    assert after * 64 == before * 34
    assert 0 < models.mean_kl(plain.logits(SYSTEM), llm.logits(SYSTEM)) < 0.01
    options = GREEDY | dict(max_tokens=4)
    among = llm.generate([SYSTEM[:100], random_ids(9), SYSTEM], **options)[-1]
    other = greta.LLM(folder(case), dev, cache_format="q8_0", prefill_chunk=33)
    assert other.generate([SYSTEM], **options) == [among]


@pytest.mark.parametrize(
    ("options", "head_dim", "cause"),
    [
        (dict(cache_format="q4_0"), 32, "'q4_0', but must be q8_0"),
        (dict(cache_format="q8_0", numerics="portable"), 32, "does not cover a q8_0 cache"),
        (dict(cache_format="q8_0"), 24, "multiple of 32"),
    ],
)
def test_a_cache_format_that_cannot_serve_is_refused_early(tmp_path, options, head_dim, cause):
    models.save_random(tmp_path, head_dim=head_dim)
    with open_device("cpu") as dev:
        with pytest.raises(greta.Error, match=cause):
            greta.LLM(tmp_path, dev, **options)
        assert dev.memory_stats().peak == 0
