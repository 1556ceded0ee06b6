"""`greta.LLM(receipt=...)`, and the replay of what it records."""

import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import numpy as np
import pytest

import greta
from greta import telemetry
from greta.diagnostics import lockstep, replay
from greta.llm.chat import Chat
from greta.llm.dialects import AnswerFormat
from greta.llm.engine import Job, Sampling, Update
from greta.llm.receipts import file, recorder, witness
from tests.support import scripted
from tests.support.commands import ENVIRONMENT
from tests.support.models import edit_weights, random_ids
from tests.support.receipts import IDENTICAL, check, edit
from tests.support.servers import until

DRAWN = dict(max_tokens=8, temperature=1, ignore_eos=True)
HELLO = [{"role": "user", "content": "Hello"}]
SCHEMA = {
    "type": "object",
    "properties": {"z": {"enum": ["left", "right"]}, "a": {"type": "boolean"}},
    "required": ["z", "a"],
}
ZEROS = "sha256:" + "0" * 64


@pytest.fixture
def path(tmp_path):
    return tmp_path / "receipt.json"


def tokens_in(path):
    return [[step.token for step in answer.steps] for answer in file.read(path).answers]


def evaluate(llm):
    """Answers 0 to 3 are plain, and each of the others has options of its own."""
    tools = [{"name": "turn", "parameters": SCHEMA}]
    penalties = dict(presence_penalty=-2, frequency_penalty=-1, repetition_penalty=1.5)
    return [
        *llm.generate(["a", "bc"], n=2, seed=[1, 2**63 - 1], **DRAWN),
        *llm.generate("d", **penalties, **DRAWN),
        *llm.generate("e", logit_bias={np.int64(7): 100}, **DRAWN),
        *llm.generate("f", json_schema=SCHEMA, temperature=1),
        llm.chat(HELLO, tools=tools, tool_choice="required", **DRAWN | dict(max_tokens=40)),
        *llm.generate([random_ids(40)], prompt_logprobs=True, top_logprobs=2, max_tokens=0),
        *llm.generate("ghi", prompt_logprobs=True, **DRAWN),
    ]


@pytest.fixture(scope="module")
def evaluation(tiny, tmp_path_factory):
    path = tmp_path_factory.mktemp("evaluation") / "receipt.json"
    with greta.LLM(tiny, "cpu", receipt=path, prefill_chunk=16) as llm:
        return path, evaluate(llm)


def test_an_evaluation_is_recorded_as_it_was_and_replays(tiny, evaluation):
    path, completions = evaluation
    assert completions == evaluate(greta.LLM(tiny, "cpu"))
    assert tokens_in(path) == [completion.token_ids for completion in completions]
    scores = [[score.logprob for score in answer.scores] for answer in file.read(path).answers]
    assert scores == [completion.prompt_logprobs or [] for completion in completions]
    assert json.loads(path.read_text())["version"] == 2
    assert check("--receipt", path) == IDENTICAL


def test_devices_in_step_follow_steered_tokens_and_scored_prompts(tiny, path, monkeypatch):
    with greta.LLM(tiny, "cpu", receipt=path) as llm:
        llm.generate([1], logit_bias={7: 100}, max_tokens=2)
        llm.generate([2, 3], prompt_logprobs=True, max_tokens=0)
    fed, run = [], lockstep._Side.run
    monkeypatch.setattr(lockstep._Side, "run", lambda *a: fed.append(a[2]) or run(*a))
    assert check("--receipt", path, "--against", "cpu") == IDENTICAL
    assert fed[::2] == [[1], [7], [2, 3]]


@pytest.mark.parametrize(
    ("place", "value", "report"),
    [
        ("1.settings.choice", None, "of answer 2 differs: the logits are the same"),
        ("2.settings.seed", 1, "of answer 3 differs: the logits are the same"),
        ("3.steps.6.logits", ZEROS, "step 7 of answer 4 differs: the logits have other bits"),
        ("4.settings.presence_penalty", 2, "of answer 5 differs: the logits are the same"),
        ("5.settings.logit_bias", {"8": 100}, "step 1 of answer 6 differs"),
        ("6.settings.json_schema", json.dumps(SCHEMA, sort_keys=True), "of answer 7 differs"),
        ("7.settings.format", None, "step 1 of answer 8 differs"),
        ("8.scores.20.logprob", "-inf", "score 21 of answer 9 differs: the log probability is -"),
        ("8.scores.38.alternatives", ZEROS, "score 39 of answer 9 differs: the log probability"),
        ("8.prompt", random_ids(30), "score 30 of answer 9 differs: there is no token"),
        ("9.steps.7.token", 299, "step 8 of answer 10 differs: the logits are the same"),
        ("8.scores", [], "lacks answers[8].steps"),
        ("0.settings", None, "lacks answers[0].settings"),
        ("0.settings.typical_p", 1, "answers[0].settings.typical_p, which this greta does not"),
        ("0.settings.choice", -1, "has a wrong setting in answers[0].settings"),
        ("5.settings.logit_bias", {"300": 1}, "answer 6 of the receipt is wrong: in logit_bias"),
        ("6.settings.json_schema", SCHEMA, "must be a text that holds a JSON object"),
        ("7.settings.format.forced", "maybe", "must be true or false"),
    ],
)
def test_a_change_is_caught(evaluation, path, place, value, report):
    edit(shutil.copy(evaluation[0], path), f"answers.{place}", value)
    status, said = check("--receipt", path)
    assert status == 1
    assert report in said


def test_version_2_survives_other_json_tools(evaluation, path):
    document = json.loads(
        evaluation[0].read_text(), parse_int=str, parse_float=lambda x: float(f"{float(x):.12g}")
    )
    path.write_text(json.dumps(document, sort_keys=True))
    assert file.read(path) == file.read(evaluation[0])


@pytest.mark.parametrize("at_once", [1024, 3])
def test_the_earliest_answer_that_differs_is_named(evaluation, path, monkeypatch, at_once):
    """In one batch, the later answer is found to differ first."""
    monkeypatch.setattr(replay, "_AT_ONCE", at_once)
    edit(shutil.copy(evaluation[0], path), "answers.4.steps.7.token", 299)
    edit(path, "answers.5.steps.0.token", 299)
    assert check("--receipt", path)[1].startswith("step 8 of answer 5 differs")


def test_another_llguidance_is_named_only_for_an_answer_with_a_grammar(evaluation, path):
    edit(shutil.copy(evaluation[0], path), "machine.llguidance_version", "0.1")
    edit(path, "answers.6.steps.0.token", 299)
    assert "llguidance_version: 0.1" in check("--receipt", path)[1]
    edit(path, "answers.0.steps.0.token", 299)
    assert "llguidance" not in check("--receipt", path)[1]


def test_recording_and_replay_run_in_batches(tiny, path):
    def steps():
        return telemetry.counters().get("llm.decode_steps", 0)

    before = steps()
    with greta.LLM(tiny, "cpu", receipt=path) as llm:
        llm.generate([[token] for token in range(40)], **DRAWN)
    assert check("--receipt", path) == IDENTICAL
    assert steps() - before < 40  # One by one, each of the two would take 280.


def test_version_1_is_written_while_it_can_say_all(tiny, path):
    with greta.LLM(tiny, "cpu", receipt=path) as llm:
        whole, *_ = llm.generate(["a", "b"], seed=[1, 2], n=2, max_tokens=9, logprobs=True)
        stop = next(letter for letter in whole.text if letter.isascii())
        (cut,) = llm.generate("a", max_tokens=9, stop=stop)
        llm.chat(HELLO, tools=[{"name": "turn"}], max_tokens=3)
    assert cut.finish_reason == "stop"
    assert json.loads(path.read_text())["version"] == 1
    assert check("--receipt", path) == IDENTICAL


def test_a_limit_on_reasoning_replays_with_the_stops_that_delay_it(tmp_path, path):
    answer = ["<think>", *(f" {n}," for n in range(10, 20)), "</think>Done."]
    model = scripted.by_cue(tmp_path / "model", "{{ '</think>'[:0] }}Hi", {"": answer}, 64)
    with greta.LLM(model, "cpu", receipt=path) as llm:
        for stop in ([], ["<think> 10, 11, 12, never"]):
            sampling = Sampling(max_tokens=12, stop=stop)
            llm._gather([Chat(messages=HELLO, reasoning_limit=2).job(llm._prompter, sampling)])
    prompt, delayed = tokens_in(path)
    assert prompt != delayed
    assert check("--receipt", path) == IDENTICAL
    edit(path, "answers.1.settings.stop", ["<think> 10"])
    assert check("--receipt", path)[1].startswith("step 3 of answer 2 differs: the answer ends")
    edit(path, "answers.0.settings.format.reasoning_limit", 3)
    assert "of answer 1 differs" in check("--receipt", path)[1]


def test_threads_and_streams_share_a_receipt(tiny, path):
    with greta.LLM(tiny, "cpu", receipt=path, max_batch=3) as llm, ThreadPoolExecutor(4) as threads:
        dropped, unfinished = (llm.stream(x, temperature=1, ignore_eos=True) for x in "ab")
        next(dropped), next(unfinished)
        dropped.close()
        made = threads.map(lambda seed: llm.generate("c", seed=seed, **DRAWN)[0], range(8))
        wanted = sorted(completion.token_ids for completion in made)
    assert sorted(tokens_in(path)[2:]) == wanted
    assert check("--receipt", path) == IDENTICAL
    with pytest.raises(greta.Closed, match="takes no more answers"):
        next(unfinished)


def test_answers_that_fail_leave_a_receipt_that_replays(tiny_copy, path):
    edit_weights(tiny_copy, lambda t: t["model.embed_tokens.weight"][299].fill(np.inf))
    with greta.LLM(tiny_copy, "cpu", receipt=path) as llm:
        for prompt, bias in (([299], {}), ([1], {299: 100})):
            with pytest.raises(greta.ModelError, match="not finite"):
                llm.generate(prompt, logit_bias=bias, **DRAWN)
        (later,) = llm.generate([2], logit_bias={299: -100}, **DRAWN)
    assert tokens_in(path) == [[299], later.token_ids]
    assert check("--receipt", path) == IDENTICAL


def test_the_logits_of_a_dropped_draw_are_not_taken_for_a_tokens(tiny):
    found, job = [], Job([1], Sampling(), 3)
    engine = greta.LLM(tiny, "cpu")._engine
    (request,) = witness.requests(engine, [job], [lambda _, new: found.extend(new.steps)])
    for seen, tokens in (([np.nan, 1], [1]), ([2, 3], [2, 3]), ([4], [])):
        for value in seen:
            request.witness(np.float32([value]))
        request.deliver(Update(tokens))
    assert found == [(token, witness.digest(np.float32([token]))) for token in (1, 2, 3)]


def test_a_prompt_that_was_scored_in_part_replays(tiny, path):
    with greta.LLM(tiny, "cpu", receipt=path, prefill_chunk=16) as llm:
        next(llm._run([llm._prompter.job(random_ids(99), Sampling(prompt_logprobs=True))]))
    assert 0 < len(file.read(path).answers[0].scores) < 98
    assert check("--receipt", path) == IDENTICAL


def test_given_answers_replay_with_their_scores(tiny, path):
    with greta.LLM(tiny, "cpu", receipt=path) as llm:
        made = llm.score([random_ids(20), [1]], [[4, 5, 6], [7]])
    assert [[score.logprob for score in a.scores] for a in file.read(path).answers] == made
    assert check("--receipt", path) == IDENTICAL
    for token, report in ((8, "score 2 of answer 1 differs"), (300, "outside the vocabulary")):
        edit(path, "answers.0.settings.answer.1", token)
        assert report in check("--receipt", path)[1]


def test_drafts_leave_no_trace_in_a_receipt(tiny, path):
    texts = []
    for speculate in ("off", "lookup"):
        with greta.LLM(tiny, "cpu", receipt=path, speculate=speculate) as llm:
            llm.generate([[7] * 9, [1, 2, 3] * 5], logit_bias={7: 100}, **DRAWN)
            llm.generate([1, 2, 3] * 5, max_tokens=30)
            assert bool(llm.draft_tokens_accepted) == (speculate != "off")
        texts.append(path.read_text())
    assert texts[0] == texts[1]


def test_the_file_is_written_early_then_seldom_and_whole_at_the_end(tiny, path, monkeypatch):
    monkeypatch.setattr(recorder, "_LEAST_PAUSE", 1e6)
    with greta.LLM(tiny, "cpu", receipt=path) as llm:
        llm.generate("a", max_tokens=1)
        until(path.exists)
        for _ in range(30):
            llm.generate("b", max_tokens=1)
        assert len(tokens_in(path)) == 1
    assert len(tokens_in(path)) == 31


def test_a_write_that_fails_loses_nothing(tiny, tmp_path, monkeypatch):
    (folder := tmp_path / "folder").mkdir()
    monkeypatch.chdir(folder)
    llm = greta.LLM(tiny, "cpu", receipt="receipt.json")
    monkeypatch.chdir(tmp_path)
    folder.rmdir()
    (completion,) = llm.generate("a", **DRAWN)
    with pytest.raises(greta.Error, match="cannot write"):
        llm.close()
    folder.mkdir()
    llm.close()
    assert tokens_in(folder / "receipt.json") == [completion.token_ids]


def test_a_program_that_never_closes_its_model_loses_nothing(tiny, path):
    program = f"""
import greta, greta.llm.receipts.recorder as recorder
recorder.Recorder._keep_up = lambda self: None
greta.LLM({str(tiny)!r}, "cpu", receipt={str(path)!r}).generate(["a", "b"], max_tokens=2)
raise KeyboardInterrupt
"""
    subprocess.run([sys.executable, "-c", program], env=ENVIRONMENT, capture_output=True)
    assert list(map(len, tokens_in(path))) == [2, 2]


@pytest.mark.parametrize(
    "name", ["missing/r.json", "link", "draft.gguf", "model/added_tokens.json", "\0", 1]
)
def test_a_wrong_place_is_refused_before_loading(tiny_copy, tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("greta.llm.api.load", None)
    (tmp_path / "link").symlink_to(tiny_copy / "model.safetensors")
    (tmp_path / "draft.gguf").touch()
    with pytest.raises(greta.InvalidArgument, match="receipt"):
        greta.LLM(tiny_copy, "cpu", receipt=name)


def test_every_field_of_a_job_has_been_considered():
    """A new one that changes a token or a score belongs in `llm/receipts/settings.py`."""
    recorded = """answer prompt sampling choice format temperature top_k top_p min_p seed
        presence_penalty frequency_penalty repetition_penalty logit_bias json_schema stop
        ignore_eos top_logprobs functions forced parallel schema opened may_reason
        reasoning_limit continues"""
    implied, without_effect = "limit max_tokens ends prompt_logprobs dialect", "logprobs embed"
    found = {*Job._fields, *(f.name for kind in (Sampling, AnswerFormat) for f in fields(kind))}
    assert found == set(f"{recorded} {implied} {without_effect}".split())
