"""The batching engine: the same bits in any crowd, and the sampler's options."""

import gc
import io
import json
import sys
from collections import Counter
from functools import cache
from itertools import pairwise, product

import numpy as np
import pytest

import greta
from greta.diagnostics.random_model import random_checkpoint
from greta.llm import progress
from greta.llm.engine import Job, Request, Sampling, Update
from greta.llm.engine.batch import bucket
from greta.llm.engine.grammar import Grammars
from greta.llm.engine.text import Text
from greta.llm.model import Model
from tests.support import scripted
from tests.support.devices import shared_device
from tests.support.models import EOS, edit_weights, log_softmax, random_ids

NEEDLE = random_ids(83)
GREEDY = dict(max_tokens=40, top_logprobs=2, ignore_eos=True)
SAMPLED = GREEDY | dict(temperature=1.3, top_p=0.9, seed=7)
STEERED = SAMPLED | dict(frequency_penalty=0.5, repetition_penalty=1.2, prompt_logprobs=True)


@pytest.fixture
def llm(tiny, cpu):
    return greta.LLM(tiny, cpu)


def counted(name):
    return greta.telemetry.counters().get(f"llm.{name}", 0)


def submit(llm, prompt, **options):
    updates = []
    job = llm._prompter.job(prompt, Sampling(**options))
    (request,) = llm._engine.requests([job], [updates.append])
    llm._engine.submit([request])
    return request, updates


@cache
def crowded_llm(tiny, dev):
    """A real GPU gets real sizes, as its kernels choose their tiles by them."""
    is_gpu = dev.kind != "cpu" and not dev._info.software
    model = random_checkpoint("random:1b") if is_gpu else tiny
    return greta.LLM(model, dev, context=512, cache_tokens=4096, max_batch=65, prefill_chunk=256)


def emptied(llm):
    """With NaN in every slot of the cache, so that reading an unused one shows."""
    engine = llm._engine
    while engine.busy:
        engine.step()
    engine.scheduler.reset()
    for pool in engine.cache.pools:
        greta.fill(pool, np.nan)
    for dev in llm._placement.all_devices:
        dev.synchronize()
    return llm


def among_others(llm, others, options):
    """The needle's answer, from a cache too small for all, with arrivals at random steps."""
    engine, random = llm._engine, np.random.default_rng(others)
    scheduler, room = engine.scheduler, 8 + 2 * others
    scheduler.cache_manager.pages.acquire(scheduler.cache_manager.pages.count - room)
    arrivals = [(0, NEEDLE[:50], dict(max_tokens=110, ignore_eos=True))]
    for i in range(1, others):
        prompt = NEEDLE[: random.choice([0, 20])] + random_ids(random.integers(1, 14), seed=i)
        own = {1: SAMPLED, 2: STEERED}.get(i, dict(temperature=i % 2, ignore_eos=True))
        own = own | dict(max_tokens=int(random.integers(35, 55)), seed=i)
        arrivals.append((random.integers(12), prompt, own))
    arrivals.append((random.integers(2, 6), NEEDLE, options))

    preemptions, reused, forced = counted("preemptions"), counted("prefix_tokens_reused"), {5, 23}
    for step in range(12):
        for _, prompt, own in (arrival for arrival in arrivals if arrival[0] == step):
            submitted = submit(llm, prompt, **own)
            if prompt is NEEDLE:
                needle, updates = submitted
        engine.step()
    while engine.busy:
        if needle in scheduler.running and forced and needle.drawn >= min(forced):
            forced.remove(min(forced))
            scheduler.preempt(needle)
        engine.step()

    assert not forced
    assert counted("preemptions") > preemptions + 2, "the pages never ran out"
    assert counted("prefix_tokens_reused") >= reused + 48
    assert scheduler.cache_manager.pages.idle == room
    return Update.joined(updates)._replace(reused=0)  # That count is no part of the answer.


def test_a_step_says_which_rows_are_one_sequence_and_has_them_in_order(tiny, cpu, monkeypatch):
    llm, seen = greta.LLM(tiny, cpu, context=512, max_batch=4, prefill_chunk=256), []
    forward, llm._engine.runner.eager = llm._engine.model.forward, True

    def spy(inputs, *rest):
        offsets, ids, positions = (x.numpy() for x in (inputs.offsets, *inputs[:2]))
        for rows in (slice(*ends) for ends in pairwise(offsets) if ends[0] < ends[1]):
            real = positions[rows] >= 0
            seen.append((ids[rows][real].tolist(), positions[rows][real].tolist()))
        return forward(inputs, *rest)

    monkeypatch.setattr(llm._engine.model, "forward", spy)
    prompts = [random_ids(count, seed=count) for count in (150, 7, 40)]
    llm.generate(prompts, max_tokens=1)
    assert sorted(seen) == sorted((ids, list(range(len(ids)))) for ids in prompts)


def alone(llm, options):
    return Update.joined(u for _, u in llm._run([llm._prompter.job(NEEDLE, Sampling(**options))]))


@pytest.mark.parametrize(
    ("others", "kind"),
    [
        pytest.param(others, kind, marks=[pytest.mark.slow] * (others == 64))
        for others, kind in [*product((1, 9, 64), ("greedy", "sampled")), (12, "steered")]
    ],
)
def test_one_prompt_among_others_gets_the_same_bits(backend, tiny, others, kind):
    llm = crowded_llm(tiny, shared_device(backend))
    options = dict(greedy=GREEDY, sampled=SAMPLED, steered=STEERED)[kind]
    want = alone(emptied(llm), options)
    assert len(want.scores) == 40
    assert among_others(emptied(llm), others, options) == want


def test_negative_control_a_phase_chosen_by_the_crowd_is_caught(tiny, cpu, monkeypatch):
    forward = Model.forward

    def by_rows(self, inputs, cache, phase, *rest):
        return forward(self, inputs, cache, "prefill" if inputs.ids.size > 4 else phase, *rest)

    monkeypatch.setattr(Model, "forward", by_rows)
    llm = greta.LLM(tiny, cpu)
    assert among_others(llm, 9, GREEDY) != alone(emptied(llm), GREEDY)


def test_a_batch_shares_its_steps_and_a_step_is_one_graph_launch(llm):
    before = Counter(greta.telemetry.counters())
    llm.generate([random_ids(30, seed=i) for i in range(16)], max_tokens=10, ignore_eos=True)
    taken = Counter(greta.telemetry.counters()) - before
    assert (taken["llm.prefill_steps"], taken["llm.decode_steps"]) == (1, 9)
    before = Counter(greta.telemetry.counters())
    llm.generate([random_ids(31, seed=i + 20) for i in range(13)], max_tokens=10, ignore_eos=True)
    taken = Counter(greta.telemetry.counters()) - before
    assert (taken["runtime.graph_launches"], taken["runtime.barriers"]) == (10, 0)


def test_a_calls_own_prompts_all_run_before_it_decodes(tiny, cpu):
    llm = greta.LLM(tiny, cpu, prefill_chunk=32)
    before = Counter(greta.telemetry.counters())
    llm.generate([random_ids(30, seed=i) for i in range(8)], max_tokens=10, ignore_eos=True)
    taken = Counter(greta.telemetry.counters()) - before
    assert (taken["llm.prefill_steps"], taken["llm.decode_steps"]) == (8, 9)


def submit_together(llm, prompts, **options):
    jobs = [llm._prompter.job(prompt, Sampling(**options)) for prompt in prompts]
    requests = llm._engine.requests(jobs, [len] * len(jobs))
    llm._engine.submit(requests)
    return requests


def test_the_first_calls_prefill_steps_are_queued_ahead(tiny, cpu):
    llm, before = greta.LLM(tiny, cpu, prefill_chunk=32), counted("prefill_steps")
    submit_together(llm, [random_ids(30, seed=i) for i in range(8)], ignore_eos=True)
    for _ in range(8):
        llm._engine.step()
    assert counted("prefill_steps") == before + 8


def test_calls_that_share_prefill_steps_decode_between_them(tiny, cpu):
    llm, options = greta.LLM(tiny, cpu, prefill_chunk=128, max_batch=32), dict(ignore_eos=True)
    first, *_ = submit_together(llm, [random_ids(10, seed=i) for i in range(16)], **options)
    long = submit_together(llm, [random_ids(100, seed=20 + i) for i in range(16)], **options)
    while first.drawn < 2:
        llm._engine.step()
    assert sum(request.cached for request in long) <= 128


def test_the_next_step_is_queued_before_the_last_is_read(llm):
    llm.generate([[1]], max_tokens=2, ignore_eos=True)  # captures the decode step
    request, updates = submit(llm, [1, 2, 3], ignore_eos=True)
    for step in range(1, 5):
        llm._engine.step()
        assert (request.drawn, len(updates)) == (step, step - 1)


def test_a_long_prompt_does_not_hold_up_the_others(tiny, cpu):
    llm = greta.LLM(tiny, cpu, prefill_chunk=32)
    _, short = submit(llm, [1, 2, 3], ignore_eos=True)
    _, long = submit(llm, random_ids(320), max_tokens=1)
    while not long:
        llm._engine.step()
    assert len(short) >= 10


@pytest.mark.parametrize(("max_batch", "cache_tokens"), [(4, 4096), (32, 512)])
def test_a_call_of_many_sequences_does_not_starve_another(tiny, cpu, max_batch, cache_tokens):
    """load-large-n: it would fill the batch, or hold every page."""
    llm = greta.LLM(tiny, cpu, max_batch=max_batch, cache_tokens=cache_tokens)
    job = llm._prompter.job(NEEDLE, Sampling(ignore_eos=True, temperature=1))
    many = llm._engine.requests([job._replace(choice=i) for i in range(16)], [len] * 16)
    llm._engine.submit(many)
    for _ in range(150):
        llm._engine.step()
    short, updates = submit(llm, NEEDLE[::-1], **GREEDY)
    for _ in range(GREEDY["max_tokens"] + 8):
        llm._engine.step()
    assert short.outcome == "length"
    assert not any(request.outcome for request in many)
    (alone,) = llm.generate([NEEDLE[::-1]], **GREEDY)
    assert list(Update.joined(updates).tokens) == alone.token_ids


def test_a_short_prompt_passes_a_long_one(tiny, cpu):
    llm = greta.LLM(tiny, cpu, prefill_chunk=32)
    long, _ = submit(llm, random_ids(480), max_tokens=1)
    llm._engine.step()
    _, short = submit(llm, [1, 2, 3], max_tokens=1)
    while not short:
        llm._engine.step()
    assert long.cached <= 96


@pytest.mark.parametrize("numerics", ["invariant", "portable"])
@pytest.mark.parametrize("together", [False, True])
def test_a_request_that_fails_spoils_no_other(runtime, tiny_copy, numerics, together):
    """load-poisoned-prefix"""

    def spoil(tensors):
        tensors["model.embed_tokens.weight"][299] = np.inf

    edit_weights(tiny_copy, spoil)
    llm, shared = greta.LLM(tiny_copy, runtime, numerics=numerics), random_ids(113)
    bad, _ = submit(llm, [*shared, 299], max_tokens=2)
    while llm._engine.busy and not together:
        llm._engine.step()
    found = llm.generate([[*shared, 5]], **GREEDY | dict(max_tokens=3))
    assert "not finite" in str(bad.outcome)
    assert found == emptied(llm).generate([[*shared, 5]], **GREEDY | dict(max_tokens=3))


def test_a_schema_is_compiled_once_for_all_its_answers(llm, monkeypatch):
    """load-schema-per-choice"""
    compiled, compile = [], Grammars._compile
    monkeypatch.setattr(Grammars, "_compile", lambda *given: compiled.append(1) or compile(*given))
    answers = llm.generate("a", n=12, temperature=2, json_schema={"enum": ["ab", "cd", "ef"]})
    assert {json.loads(answer.text) for answer in answers} == {"ab", "cd", "ef"}
    assert len(compiled) == 1


def test_a_cancelled_request_frees_its_pages_in_one_step(llm):
    pages = llm._engine.scheduler.cache_manager.pages
    request, _ = submit(llm, NEEDLE, ignore_eos=True)
    for _ in range(4):
        llm._engine.step()
    assert pages.idle < pages.count
    llm._engine.cancel(request)
    llm._engine.step()
    assert (pages.idle, llm._engine.busy) == (pages.count, False)


def test_no_request_is_kept_once_it_has_ended(llm):
    def alive():
        gc.collect()
        return sum(type(thing) is Request for thing in gc.get_objects())

    before = alive()
    llm.generate([[i] for i in range(200)], max_tokens=2)
    for request, _ in [submit(llm, [i]) for i in range(100)]:
        llm._engine.cancel(request)
    del request
    llm._engine.step()
    assert alive() <= before


def test_prompts_that_arrive_together_share_their_prefix(llm):
    reused = counted("prefix_tokens_reused")
    answers = llm.generate([NEEDLE] * 4, **SAMPLED)
    assert counted("prefix_tokens_reused") == reused + 3 * 80
    assert answers == answers[:1] * 4


def test_the_page_table_grows_with_the_sequence(tiny, cpu, llm, monkeypatch):
    want = llm.generate([NEEDLE[:20]], **GREEDY | dict(max_tokens=120))
    monkeypatch.setattr("greta.llm.engine.batch._COLUMNS", 2)
    other = greta.LLM(tiny, cpu)
    assert other.generate([NEEDLE[:20]], **GREEDY | dict(max_tokens=120)) == want
    assert {shape.columns for shape in other._engine.runner._steps} == {2, 8, 32}


def test_after_warming_up_nothing_is_left_to_capture(tiny, cpu):
    llm = greta.LLM(tiny, cpu, max_batch=10, prefill_chunk=300)
    llm._engine.runner.warm_up()
    shapes = set(llm._engine.runner._steps)
    prompts = [random_ids(n, seed=n) for n in range(1, 400, 29)]
    llm.generate(prompts, max_tokens=15, ignore_eos=True)
    assert set(llm._engine.runner._steps) == shapes
    assert [bucket(n, 10) for n in range(1, 11)] == [1, 2, 3, 4, 6, 6, 8, 8, 10, 10]


def test_log_probabilities_are_those_of_the_logits(runtime, tiny):
    llm = greta.LLM(tiny, runtime, prefill_chunk=64)
    llm.generate([NEEDLE], max_tokens=1)  # A warm prefix cache must not hide any token.
    (answer,) = llm.generate([NEEDLE], **STEERED | dict(max_tokens=4, top_logprobs=3))
    ids = NEEDLE + answer.token_ids
    rows = log_softmax(llm.logits(ids[:-1]))
    want = rows[np.arange(len(rows)), ids[1:]]
    np.testing.assert_allclose(answer.prompt_logprobs, want[:82], atol=1e-5)
    np.testing.assert_allclose(answer.logprobs, want[82:], atol=2e-2)  # another phase
    assert list(answer.top_logprobs[0]) == np.argsort(-rows[82])[:3].tolist()


@pytest.mark.parametrize(
    "options",
    [
        dict(presence_penalty=-2),
        dict(frequency_penalty=-0.7),
        dict(repetition_penalty=0.3),
        dict(logit_bias={5: 100, 6: 99}, frequency_penalty=2, presence_penalty=1),
        dict(logit_bias={31: 4, 299: 4}, repetition_penalty=3),
    ],
    ids=str,
)
def test_penalties_and_bias_follow_their_definitions(llm, options):
    ids, scale = NEEDLE[:20], options.get("repetition_penalty", 1)
    (answer,) = llm.generate([ids], max_tokens=16, ignore_eos=True, **options)
    assert answer != llm.generate([ids], max_tokens=16, ignore_eos=True)[0]
    for token in answer.token_ids:
        row, seen = llm.logits(ids)[-1], list(set(ids))
        row[seen] = np.where(row[seen] > 0, row[seen] / scale, row[seen] * scale)
        for used, count in Counter(ids[20:]).items():
            row[used] -= options.get("presence_penalty", 0)
            row[used] -= count * options.get("frequency_penalty", 0)
        for biased, bias in options.get("logit_bias", {}).items():
            row[biased] += bias
        assert token == row.argmax()
        ids = [*ids, token]


def test_a_slot_of_the_steering_tables_keeps_nothing_of_its_last_request(tiny, cpu, llm):
    single = greta.LLM(tiny, cpu, max_batch=1)
    single.generate("a", json_schema={"type": "null"}, logit_bias={7: 100}, repetition_penalty=9)
    assert single.generate([NEEDLE], **STEERED) == llm.generate([NEEDLE], **STEERED)


def test_a_schema_is_followed_even_by_random_weights(runtime, tiny):
    schema = {
        "type": "object",
        "properties": {"colour": {"enum": ["red", "grün"]}, "ok": {"type": "boolean"}},
        "required": ["colour", "ok"],
        "additionalProperties": False,
    }
    options = dict(json_schema=schema, temperature=2, logit_bias={EOS: 100})
    for answer in greta.LLM(tiny, runtime).generate(["a", "b", "c"], **options):
        value = json.loads(answer.text)
        assert (answer.finish_reason, list(value)) == ("stop", ["colour", "ok"])
        assert value["colour"] in ("red", "grün")


def test_a_stop_string_ends_the_answer_at_its_last_token(llm):
    options = dict(json_schema={"const": "one, two, three"}, logprobs=True)
    (answer,) = llm.generate("a", stop=["three", ", tw"], **options)
    assert (answer.text, answer.finish_reason) == ('"one', "stop")
    assert len(answer.token_ids) == len(answer.logprobs) == len('"one, tw')
    assert "".join(llm.stream("a", stop=", tw", **options)) == '"one'
    assert llm.generate("a", stop="e, x", max_tokens=5, **options)[0].text == '"one,'


@pytest.mark.parametrize(
    ("pieces", "stops", "want"),
    [
        (["a", "a", "a", "b", "c"], ["aab"], ["", "", "a", ""]),
        (["x</", "a>y", "</b>z"], ["</b>"], ["x", "</a>y", ""]),
        (["one two"], ["two", "ne"], ["o"]),
    ],
)
def test_text_is_held_back_only_while_it_may_begin_a_stop_string(tmp_path, pieces, stops, want):
    tokenizer = scripted.save_tokenizer(tmp_path, "", pieces={p for p in pieces if len(p) > 1})
    ids = [tokenizer.token_id(piece.replace(" ", "Ġ")) for piece in pieces]
    text = Text(tokenizer, Job([0], Sampling(stop=stops), 9))
    assert list(map(text.push, ids[: len(want)])) == want
    assert text.stop in stops


@pytest.mark.parametrize(
    ("cause", "options"),
    [
        ("presence_penalty is 3", dict(presence_penalty=3)),
        ("repetition_penalty is 0", dict(repetition_penalty=0)),
        ("frequency_penalty is nan", dict(frequency_penalty=float("nan"))),
        ("token id 300 is outside", dict(logit_bias={300: 1})),
        ("logit_bias of token 1 is inf", dict(logit_bias={1: float("inf")})),
        ("top_logprobs is 21", dict(top_logprobs=21)),
        ("none empty", dict(stop=["a", ""])),
        ("must be a JSON object", dict(json_schema="{}")),
        ("schema cannot be enforced", dict(json_schema={"type": "colour"})),
    ],
)
def test_bad_options(llm, cause, options):
    with pytest.raises(greta.InvalidArgument, match=cause):
        llm.generate("a", **options)


@pytest.mark.parametrize(("terminal", "patience"), [(True, 0), (True, 600), (False, 0)])
def test_a_progress_bar_shows_for_long_work_on_a_terminal(llm, monkeypatch, terminal, patience):
    screen = io.StringIO()
    screen.isatty = lambda: terminal
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "_PATIENCE", patience)
    monkeypatch.setenv("TERM", "xterm")
    llm.generate(["a", "b"], max_tokens=3, ignore_eos=True)
    assert ("6 tokens" in screen.getvalue()) == (terminal and not patience)


def test_the_first_token_does_not_wait_for_the_decode_step_to_be_captured(llm):
    pieces = llm._engine.run([llm._prompter.job(NEEDLE, Sampling(**GREEDY))])
    before = counted("decode_steps")
    next(pieces)
    assert counted("decode_steps") == before
    next(pieces)
    assert counted("decode_steps") == before + 2  # From then on, a step is always queued ahead.
