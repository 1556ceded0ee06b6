"""Speculation changes no bit, whatever the drafts are, and `score` gives generation's bits."""

import gc
import itertools
import json
import weakref
from functools import cache

import numpy as np
import pytest

import greta
from greta.llm import budget, drafting
from greta.llm.engine import Sampling, Update, runner
from greta.llm.engine.cache_manager import CacheManager
from greta.llm.engine.speculation import model as model_drafter
from greta.llm.engine.speculation.costs import MeasuredCosts
from greta.llm.engine.speculation.guesses import AcceptanceRates, Drafter, Guess, Quota
from greta.llm.engine.speculation.lookup import Lookup
from greta.llm.receipts import witness
from tests.llm.test_engine import GREEDY, SAMPLED, STEERED, counted, emptied, submit
from tests.llm.test_split import twin
from tests.llm.test_state import assert_nothing_is_held
from tests.support import heads, models
from tests.support.devices import shared_device
from tests.support.families import CONVERTED
from tests.support.models import random_ids

PROMPT = random_ids(37)
SCHEMA = {"type": "array", "items": {"enum": ["ab", "cde", 12]}, "minItems": 5, "maxItems": 6}
OPTIONS = {
    "greedy": GREEDY,
    "sampled": SAMPLED,
    "steered": STEERED | dict(presence_penalty=0.4, logit_bias={7: 3}),
    "schema": dict(json_schema=SCHEMA, temperature=1, logprobs=True, max_tokens=60),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(case):
        """Its folder, its reference and its head."""
        folder, options = tmp_path_factory.mktemp(case), CONVERTED.get(case, {})
        reference = models.save_random(folder, "float32", **options)
        return folder, reference, heads.add(folder, reference) if "qwen" in case else None

    return make


class Oracle(Drafter):
    """It knows the answers, and spoils a share of its guesses. Each further size of step would
    cost a software driver seconds of compiling, so there it makes three at a time."""

    sequences, priors = 8, (0.9,)

    def __init__(self, answers, most, spoils):
        self.answers, self.most, self.spoils = answers, most, spoils
        self.random = np.random.default_rng(0)

    def guess(self, quotas):
        return {request: self._guess(request, quota.most) for request, quota in quotas.items()}

    def watch(self, running):
        pass

    def _guess(self, request, most):
        right = self.answers[tuple(request.job.prompt)][len(request.ids) - request.prompt_length :]
        return [
            Guess(t ^ (self.random.random() < self.spoils), 0)
            for t in [*right, 1, 2][: min(most, self.most)]
        ]


def with_oracle(llm, prompts, answers, spoils=0.25):
    known = {tuple(p): list(a) for p, a in zip(prompts, answers, strict=True)}
    llm._engine.speculator.drafter = Oracle(known, 3 if llm.device._info.software else 15, spoils)
    return llm


def plainly(llm, prompt, options):
    """As with "off", but through the same graphs."""
    speculator = llm._engine.speculator
    drafter, speculator.drafter = speculator.drafter, None
    (answer,) = emptied(llm).generate([prompt], **options)
    speculator.drafter = drafter
    return answer


def drafts_in(llm, prompt, options):
    """The answer, with how many drafts were right and how many were not."""
    before = llm.draft_tokens_accepted, llm.draft_tokens
    (answer,) = emptied(llm).generate([prompt], **options)
    right = llm.draft_tokens_accepted - before[0]
    return answer, right, llm.draft_tokens - before[1] - right


@pytest.mark.slow_on_vulkan
@pytest.mark.parametrize("case", ["llama", "qwen3.5-moe"])
def test_right_and_wrong_drafts_change_no_bit(backend, made, case):
    llm = greta.LLM(made(case)[0], shared_device(backend), speculate="lookup", max_batch=2)
    for name, options in OPTIONS.items():
        options = options | dict(max_tokens=24) if name != "schema" else options
        want = plainly(llm, PROMPT, options)
        got, right, wrong = drafts_in(with_oracle(llm, [PROMPT], [want.token_ids]), PROMPT, options)
        assert got == want, name
        assert min(right, wrong) >= 4, name
    assert 5 <= len(json.loads(got.text)) <= 6


def test_portable_numerics_take_drafts_too(tiny, cpu):
    llm = greta.LLM(tiny, cpu, numerics="portable", speculate=tiny)
    got, right, _ = drafts_in(llm, PROMPT, GREEDY)
    assert (got, right > 15) == (plainly(llm, PROMPT, GREEDY), True)


def test_negative_control_a_draft_that_is_kept_unchecked_is_caught(tiny, cpu, monkeypatch):
    llm = greta.LLM(tiny, cpu, speculate="lookup")
    want = plainly(llm, PROMPT, GREEDY)
    monkeypatch.setattr(runner, "_is_confirmed", lambda row: row.draft is not None)
    assert drafts_in(with_oracle(llm, [PROMPT], [want.token_ids]), PROMPT, GREEDY)[0] != want


def test_negative_control_a_state_that_is_not_undone_is_caught(made, cpu, monkeypatch):
    llm = greta.LLM(made("qwen3.5")[0], cpu, speculate="lookup")
    want = plainly(llm, PROMPT, GREEDY)

    def in_place(cache_manager, request):
        request.allocation.trail.append(request.allocation.slot)
        return cache_manager.advance(request, request.cached + 1)

    monkeypatch.setattr(CacheManager, "advance_tentatively", in_place)
    assert drafts_in(with_oracle(llm, [PROMPT], [want.token_ids]), PROMPT, GREEDY)[0] != want


def test_an_answer_ends_in_the_middle_of_a_draft(tiny, cpu):
    llm = greta.LLM(tiny, cpu, speculate="lookup", context=64)
    letters = dict(logit_bias=dict.fromkeys(llm.tokenize("abcdefgh")[1:], 100), temperature=5)
    whole = plainly(llm, PROMPT, letters)
    assert len(whole.token_ids) == 64 - len(PROMPT)
    with_oracle(llm, [PROMPT], [whole.token_ids])
    assert drafts_in(llm, PROMPT, letters)[0] == whole
    for at in range(8, 16):
        for end in (dict(stop=whole.text[at : at + 3]), dict(max_tokens=at)):
            assert drafts_in(llm, PROMPT, letters | end)[0] == plainly(llm, PROMPT, letters | end)
    assert llm.draft_tokens_accepted > 40
    assert_nothing_is_held(llm)


@pytest.mark.parametrize(
    ("case", "source"),
    [
        *itertools.product(["qwen3.5-moe", "gemma4-small", "deepseek-v3"], ["oracle", "itself"]),
        ("qwen3.5-moe", "mtp"),
    ],
)
def test_a_crowd_with_drafts_and_preemption_changes_no_bit(cpu, made, case, source, monkeypatch):
    monkeypatch.setattr(budget, "_TOKENS_A_SLOT", 32)
    monkeypatch.setattr(drafting, "_CONTEXT", 96)  # Shadows outgrow it, and start again.
    folder, random = made(case)[0], np.random.default_rng(1)
    speculate = dict(oracle="lookup", itself=folder, mtp="mtp")[source]
    sizes = dict(context=192, cache_tokens=384, max_batch=6, prefill_chunk=64)
    llm = greta.LLM(folder, cpu, speculate=speculate, **sizes)
    prompts = [random_ids(70)[: 70 * (i % 2)] + random_ids(3 + 5 * i, seed=i) for i in range(9)]
    options = [[GREEDY, SAMPLED, STEERED][i % 3] | dict(max_tokens=20 + 7 * i) for i in range(9)]
    want = [plainly(llm, *pair) for pair in zip(prompts, options, strict=True)]
    if source == "oracle":
        with_oracle(llm, prompts, [answer.token_ids for answer in want])

    engine, submitted, preemptions = emptied(llm)._engine, [], counted("preemptions")
    due, turns = list(zip(prompts, options, strict=True)), itertools.cycle(range(10))
    while due or engine.busy:
        if due and random.random() < 0.12:
            prompt, own = due.pop(0)
            submitted.append(submit(llm, prompt, **own)[1])
        if (running := engine.scheduler.running) and next(turns) == 5:
            engine.scheduler.preempt(running[random.integers(len(running))])
        engine.step()
    for answer, got in zip(want, map(Update.joined, submitted), strict=True):
        assert got.tokens == answer.token_ids
        assert [score.logprob for score in got.scores] == answer.logprobs
    assert llm.score(prompts, [a.token_ids for a in want]) == [a.logprobs for a in want]
    assert counted("preemptions") > preemptions + 3
    assert llm.draft_tokens > llm.draft_tokens_accepted >= (0 if source == "mtp" else 30)
    assert_nothing_is_held(llm)


@pytest.mark.parametrize("case", ["llama", "qwen3.5", "gpt-oss"])
def test_a_model_that_drafts_for_itself_is_always_right(cpu, made, case, monkeypatch):
    """Even after wrong guesses, which sampling causes and which its state must forget."""
    folder = made(case)[0]
    llm, plain = (greta.LLM(folder, cpu, speculate=mode) for mode in (folder, "off"))
    _, right, wrong = drafts_in(llm, PROMPT, GREEDY)
    assert (right >= 25, wrong) == (True, 0)

    monkeypatch.setattr(model_drafter, "_GOES_ON_FROM", 0.02)
    seen = spied_guesses(llm)
    _, right, wrong = drafts_in(llm, PROMPT, SAMPLED | dict(temperature=0.25, max_tokens=60))
    assert min(right, wrong) >= 5
    for ids, guesses in seen:
        (want,) = plain.generate([ids], max_tokens=len(guesses), ignore_eos=True)
        assert [token for token, _ in guesses] == want.token_ids


def spied_guesses(llm):
    """Gets a request's tokens and what was drawn after them, whenever the drafter is asked."""
    drafter, seen = llm._engine.speculator.drafter, []
    guess, take = drafter.guess, drafter._take

    def guessing(quotas):
        (request,) = quotas
        seen.append((list(request.ids), []))
        return guess(quotas)

    def taking(shadow):
        seen[-1][1].extend((u.tokens[0], u.scores[0].logprob) for u in shadow.updates)
        return take(shadow)

    drafter.guess, drafter._take = guessing, taking
    return seen


def assert_head_matches(llm, reference, head, monkeypatch):
    monkeypatch.setattr(model_drafter, "_GOES_ON_FROM", 0.03)
    seen, options = spied_guesses(llm), GREEDY | dict(max_tokens=8)
    assert drafts_in(llm, PROMPT, options)[0] == plainly(llm, PROMPT, options)
    assert len(seen) > 3
    assert len(seen[0][1]) >= 2
    for ids, guesses in seen:
        want = heads.guesses(reference, head, ids, len(guesses))
        np.testing.assert_allclose(guesses, want, atol=2e-4)


def test_an_mtp_head_guesses_as_transformers_does(backend, made, monkeypatch):
    folder, reference, head = made("qwen3.5-moe")
    llm = greta.LLM(folder, shared_device(backend), speculate="mtp")
    assert_head_matches(llm, reference, head, monkeypatch)


def test_a_head_of_a_split_model_goes_with_its_last_layer(made, cpu, monkeypatch):
    folder, reference, head = made("qwen3.5")
    layers = [1, len(reference.model.layers) - 1]
    llm = greta.LLM(folder, split=[cpu, twin("cpu")], layers=layers, speculate="mtp")
    assert_head_matches(llm, reference, head, monkeypatch)


def test_auto_takes_a_head_that_is_whole_and_else_the_look_up(made, cpu, tmp_path):
    def source(folder):
        return type(greta.LLM(folder, cpu)._engine.speculator.drafter)

    folder, reference, _ = made("qwen3.5")
    assert (source(folder), source(made("llama")[0])) == (model_drafter.ModelDrafter, Lookup)
    reference.save_pretrained(tmp_path)
    assert source(tmp_path) is Lookup
    heads.add(tmp_path, reference)
    models.edit_weights(tmp_path, lambda tensors: tensors.pop("mtp.fc.weight"))
    assert source(tmp_path) is Lookup
    with pytest.raises(greta.ModelError, match=r"the MTP head of .* lacks .*nextn\.eh_proj"):
        greta.LLM(tmp_path, cpu, speculate="mtp")


def test_auto_goes_on_without_a_head_that_cannot_load_or_run(made, cpu, tmp_path, monkeypatch):
    folder, reference, _ = made("qwen3.5")
    reference.save_pretrained(tmp_path)
    heads.add(tmp_path, reference)
    models.edit_weights(tmp_path, lambda tensors: tensors["mtp.fc.weight"].fill(np.nan))
    assert type(greta.LLM(tmp_path, cpu, quantize="q8_0")._engine.speculator.drafter) is Lookup

    def no_memory(*_):
        raise greta.OutOfMemory("for a step")

    llm = greta.LLM(folder, cpu)
    monkeypatch.setattr(llm._engine.speculator.drafter._runner, "_build", no_memory)
    assert llm.generate([PROMPT], **GREEDY) == [plainly(llm, PROMPT, GREEDY)]
    assert type(llm._engine.speculator.drafter) is Lookup


def test_no_mode_changes_the_default_context_or_the_layers(made, cpu, tmp_path, monkeypatch):
    reference = made("qwen3.5")[1]
    reference.save_pretrained(tmp_path)
    heads.add(tmp_path, reference)
    models.edit_json(tmp_path / "config.json", max_position_embeddings=2**20)
    monkeypatch.setattr(budget, "room", lambda _: budget.own_room(60_000_000, False, 2**32))
    for placing in (dict(device=cpu), dict(split=[cpu, twin("cpu")])):
        llms = [greta.LLM(tmp_path, speculate=mode, **placing) for mode in drafting.MODES]
        assert len({(llm.context, llm._placement.layers) for llm in llms}) == 1
        assert type(llms[0]._engine.speculator.drafter) is model_drafter.ModelDrafter
        assert llms[0].context < 2**20


def test_a_newcomer_does_not_make_the_drafter_start_again(tiny, cpu):
    llm = greta.LLM(tiny, cpu, speculate=tiny)
    request, _ = submit(llm, PROMPT, **GREEDY | dict(max_tokens=400))
    shadows = []
    for i in range(30):
        llm._engine.step()
        shadows.append(llm._engine.speculator.drafter._shadows.get(request))
        if i % 5 == 4:
            submit(llm, [i], max_tokens=1)
    assert len({id(shadow) for shadow in shadows if shadow}) == 1


@pytest.mark.parametrize("speculate", ["off", "mtp"])
def test_closing_frees_the_models_at_once(made, cpu, speculate):
    llm = greta.LLM(made("qwen3.5")[0], cpu, speculate=speculate)
    llm.generate([PROMPT], **STEERED)
    held = [weakref.ref(x) for x in (llm._engine.model, llm._engine.speculator)]
    gc.disable()
    try:
        llm.close()
        assert [each() for each in held] == [None, None]
    finally:
        gc.enable()


def test_a_draft_model_whose_numbers_overflow_is_only_useless(tiny, tiny_copy, cpu):
    models.edit_weights(tiny_copy, lambda tensors: tensors["model.norm.weight"].fill(np.inf))
    llm = greta.LLM(tiny, cpu, speculate=tiny_copy)
    assert drafts_in(llm, PROMPT, GREEDY) == (plainly(llm, PROMPT, GREEDY), 0, 0)


def test_a_wrong_draft_whose_numbers_overflow_spoils_nothing(backend, tiny_copy):
    def spoil(tensors):
        tensors["model.embed_tokens.weight"][298:] = np.inf

    models.edit_weights(tiny_copy, spoil)
    llm = greta.LLM(tiny_copy, shared_device(backend), speculate="lookup")
    options = GREEDY | dict(max_tokens=12)
    want = plainly(llm, PROMPT, options)
    spoilt = [298 if i % 4 == 3 else token for i, token in enumerate(want.token_ids)]
    got, right, _ = drafts_in(with_oracle(llm, [PROMPT], [spoilt]), PROMPT, options)
    assert got == want
    assert right


def test_a_receipt_gets_the_logits_of_each_token_and_of_no_wrong_draft(tiny, cpu):
    def witnessed():
        run = witness.run(llm._engine, [llm._prompter.job(PROMPT, Sampling(**SAMPLED))])
        return [step for _, _, evidence in run for step in evidence.steps]

    llm = greta.LLM(tiny, cpu, speculate="off")
    want = witnessed()
    llm = with_oracle(
        greta.LLM(tiny, cpu, speculate="lookup"), [PROMPT], [[step.token for step in want]]
    )
    assert witnessed() == want
    assert llm.draft_tokens > llm.draft_tokens_accepted > 10


def test_the_look_up_copies_from_the_latest_of_the_longest_matches(tiny, cpu):
    llm = greta.LLM(tiny, cpu, speculate="lookup")

    def guesses(ids):
        request, _ = submit(llm, ids, max_tokens=1)
        return [
            token for token, _ in Lookup().guess({request: Quota(5, AcceptanceRates(()))})[request]
        ]

    assert guesses([1, 2, 3, 4, 9, 1, 2, 5, 6, 8, 2, 7, 1, 2]) == [5, 6, 8, 2, 7]
    assert guesses([4, 1, 2, 3, 1, 2]) == [3, 1, 2, 3, 1]
    assert guesses([1, 2, 3]) == guesses([1]) == []

    emptied(llm)
    cycle, steps = dict(logit_bias={5: 100}, max_tokens=200), counted("decode_steps")
    assert drafts_in(llm, PROMPT, cycle)[0].token_ids == [5] * 200
    assert counted("decode_steps") - steps < 25


def test_acceptance_rates_follow_the_outcomes_both_ways():
    rates, guess = AcceptanceRates([0.5]), [Guess(1, 0)]
    for token, low, high in [(2, 0, 0.15), (1, 0.8, 1)]:
        for _ in range(30):
            rates.note([], guess)
            rates.learn([token])
        assert low < rates.chances(guess)[0] < high


@pytest.mark.parametrize(
    ("gained", "cost", "least", "most"), [(0, 2, 0.985, 1), (0, 20, 0.985, 1), (2, 2, 1.45, 1.5)]
)
def test_under_auto_drafts_lose_at_most_a_hundredth(gained, cost, least, most):
    """On a made-up clock, by which a step without drafts takes 1."""
    costs, tokens, seconds = MeasuredCosts(), 0, 0
    while tokens < 10_000:
        if costs.margin(is_free=False) < np.inf:
            costs.drafted(1, 4, gained, cost - 1.5, cost)
            tokens, seconds = tokens + 1 + gained, seconds + cost
        else:
            costs.plain_step(1)
            tokens, seconds = tokens + 1, seconds + 1
    assert least < tokens / seconds <= most
    assert costs.cost(1, 4) == 1.5


def test_auto_drafts_for_few_requests_and_not_for_many(tiny, cpu, monkeypatch):
    monkeypatch.setattr("time.perf_counter", itertools.count(step=0.001).__next__)
    llm, options = greta.LLM(tiny, cpu), dict(logit_bias={5: 100}, max_tokens=50)
    llm.generate([PROMPT] * 9, **options)
    assert llm.draft_tokens == 0
    llm.generate([PROMPT] * 2, **options)
    assert llm.draft_tokens_accepted > 50


def test_a_draft_model_that_does_not_match_or_fit_is_refused(tiny, tiny_copy, cpu, monkeypatch):
    path = tiny_copy / "tokenizer.json"
    definition = json.loads(path.read_text())
    vocabulary = definition["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    path.write_text(json.dumps(definition))
    with pytest.raises(greta.InvalidArgument, match=f"{tiny_copy.name} cannot draft .* is 'b' in"):
        greta.LLM(tiny, cpu, speculate=tiny_copy)

    room = budget.own_room(5_000_000, False, 2**32)
    monkeypatch.setattr(budget, "room", lambda device: room)
    assert greta.LLM(tiny, cpu, speculate="lookup").context >= 256
    with pytest.raises(greta.OutOfMemory, match=f"asks for .*{tiny.name}, which does not fit"):
        greta.LLM(tiny, cpu, speculate=tiny)


@pytest.mark.parametrize(
    ("speculate", "error", "message"),
    [
        (True, greta.InvalidArgument, "must be auto, off, lookup, mtp or a model"),
        ("", greta.InvalidArgument, "must be auto, off, lookup, mtp or a model"),
        ("./lokup", greta.ModelError, "must be auto, off, lookup, mtp or a model: .*lokup"),
        ("mtp", greta.InvalidArgument, "has no MTP head"),
    ],
)
def test_a_wrong_source_is_named(tiny, cpu, speculate, error, message):
    with pytest.raises(error, match=message):
        greta.LLM(tiny, cpu, speculate=speculate)


@pytest.mark.parametrize("case", ["llama", "qwen3.5-moe"])
def test_score_gives_the_bits_of_generating_many_rows_at_a_time(backend, made, case):
    llm = greta.LLM(made(case)[0], shared_device(backend), speculate="off", max_batch=1)
    (answer,) = llm.generate([PROMPT], **STEERED | dict(max_tokens=33))
    steps = counted("decode_steps")
    assert emptied(llm).score(PROMPT, answer.token_ids) == answer.logprobs
    assert counted("decode_steps") == steps + 2
    assert llm.score(PROMPT, answer.token_ids[:1]) == answer.logprobs[:1]


def test_negative_control_prefill_does_not_give_those_bits(made, cpu):
    llm = greta.LLM(made("llama")[0], cpu)
    (answer,) = llm.generate([PROMPT], **SAMPLED)
    (whole,) = llm.generate([PROMPT + answer.token_ids], max_tokens=0, prompt_logprobs=True)
    assert whole.prompt_logprobs[-40:] != answer.logprobs
    assert whole.prompt_logprobs[-40:] == pytest.approx(answer.logprobs, abs=1e-4)


def test_score_takes_batches_and_survives_preemption(tiny, cpu):
    llm = greta.LLM(tiny, cpu, context=128, cache_tokens=256, max_batch=4)
    prompts = [PROMPT[: 5 + 4 * i] for i in range(8)]
    answers = llm.generate(prompts, **SAMPLED | dict(max_tokens=90))
    want, tokens = [a.logprobs for a in answers], np.array([a.token_ids for a in answers])
    assert llm.score(prompts, tokens) == want

    engine, updates = llm._engine, []
    (request,) = engine.requests(
        [llm._prompter.scoring_job(prompts[7], tokens[7])], [updates.append]
    )
    engine.submit([request])
    for step in itertools.takewhile(lambda _: engine.busy, itertools.count()):
        if step in (3, 8):
            engine.scheduler.preempt(request)
        engine.step()
    assert [score.logprob for score in Update.joined(updates).prompt_scores] == want[7]
    assert llm.score(PROMPT, []) == []


@pytest.mark.parametrize(
    ("prompt", "answer", "message"),
    [
        ([1], "text", "an answer is a list of token ids"),
        ([1], [300], "in the answer, token id 300 is outside"),
        ([], [1], "0 prompts"),
        ([[1], [2]], [[1]], "there are 2 prompts"),
        ([1] * 500, [1] * 13, "513 tokens, but the context is 512"),
    ],
)
def test_score_names_bad_input(tiny, cpu, prompt, answer, message):
    with pytest.raises(greta.InvalidArgument, match=message):
        greta.LLM(tiny, cpu).score(prompt, answer)
