"""`greta run --receipt`, `greta check --receipt` and `greta check --against`."""

import hashlib
import json
import os
import pty
import signal
import subprocess
import sys
from itertools import count

import numpy as np
import pytest

import greta
from greta.cli import terminal
from greta.diagnostics import lockstep, replay
from greta.diagnostics.random_model import small_checkpoint
from greta.intents import RoPECache
from greta.llm.checkpoints import open_checkpoint
from greta.llm.engine import Sampling
from greta.llm.model import Model
from greta.llm.receipts import file as receipt
from greta.llm.receipts import settings, witness
from greta.ops.planner import Plan
from tests.support.commands import ENVIRONMENT, GRETA
from tests.support.devices import public_name
from tests.support.models import edit_json, edit_weights, save_random
from tests.support.paths import DATA
from tests.support.receipts import check, command, edit

VERSION_1 = DATA / "receipt_v1.json"  # Never change it.


@pytest.fixture(autouse=True)
def _nothing_is_piped(monkeypatch):
    monkeypatch.setattr(terminal, "piped_text", lambda patience: "")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "receipt.json"


def record(model, path, *options, device="cpu"):
    sampling = ["--max-tokens", 6, "--temperature", 1, "--top-k", 50, "--seed", 2**63 - 1]
    done = command(
        "run", "hi", "--model", model, "--receipt", path, *sampling, *options, device=device
    )
    assert done.exit_code == 0, done.output
    return done


def test_a_receipt_holds_the_run_and_replays(backend, tiny, path):
    device = public_name(backend)
    done = record(tiny, path, device=device)
    llm, found = greta.LLM(tiny, device), json.loads(path.read_text())
    sampling = dict(max_tokens=6, temperature=1, top_k=50, seed=2**63 - 1)
    answer = llm.chat([{"role": "user", "content": "hi"}], **sampling)
    assert done.stdout == answer.text + "\n"

    ((prompt, steps),) = (each.values() for each in found["answers"])
    assert [step["token"] for step in steps] == answer.token_ids
    first = hashlib.sha256(llm.logits(prompt)[-1].tobytes()).hexdigest()
    assert steps[0]["logits"] == f"sha256:{first}"
    assert len({step["logits"] for step in steps}) == 6
    weights = hashlib.sha256((tiny / "model.safetensors").read_bytes()).hexdigest()
    assert found["model"]["files"]["model.safetensors"] == f"sha256:{weights}"
    assert found["settings"]["seed"] == "9223372036854775807"
    assert check("--receipt", path, device=device) == (0, "identical\n")


def test_a_receipt_holds_the_format_of_the_cache(tiny, path):
    record(tiny, path, "--cache-format", "Q8_0")
    for more in ([], ["--against", "cpu"]):
        assert check("--receipt", path, *more) == (0, "identical\n")
    path.write_text(path.read_text().replace('"cache_format": "q8_0"', '"cache_format": null'))
    assert check("--receipt", path)[0] == 1


def test_one_ulp_in_one_logit_is_found_at_its_step(tiny, path, monkeypatch):
    record(tiny, path, "--quantize", "Q8_0")
    assert check("--receipt", path) == (0, "identical\n")
    logits = Model.logits

    def faulty(model, x, phase):
        factors = np.ones(model.config.vocabulary, np.float32)
        factors[7] += 2**-23 * (phase == "decode")
        return greta.mul(logits(model, x, phase), model.device.tensor(factors))

    monkeypatch.setattr(Model, "logits", faulty)
    status, report = check("--receipt", path)
    assert status == 1
    assert report.startswith("step 2 differs: the logits have other bits, though the token is")
    assert "a device computes wrongly" in report


@pytest.mark.parametrize(
    ("place", "value", "report"),
    [
        ("answers.0.steps.5.token", 299, "step 6 differs: the logits are the same, and the token"),
        ("answers.0.steps.3.logits", "sha256:" + "0" * 64, "step 4 differs: the logits have other"),
        ("answers.0.prompt.1", 0, "step 1 differs: the logits have other bits"),
        ("settings.seed", 1, "step 1 differs: the logits are the same"),
        ("version", 3, "has version 3, but this greta knows versions 1 and 2"),
        ("version", 2, "has settings.min_p, which this greta does not know"),
        ("settings.presence_penalty", 1, "presence_penalty, which this greta does not know"),
        ("format", None, "is not a receipt"),
        ("answers", [], "has answers = [], which must be a list that is not empty"),
        ("answers.0.steps", [], "has answers[0].steps = []"),
        ("answers.0.steps.1.token", 1.5, "has answers[0].steps[1].token = 1.5, which must be a"),
        ("answers.0.steps.1.logits", "sha256:12", "64 hexadecimal digits"),
        ("answers.0.prompt.0", 300, "token id 300 is outside the vocabulary"),
        ("settings.context", 5, "beyond its context of 5"),
        ("settings.top_p", 2, "has a wrong setting"),
        ("settings.top_k", None, "lacks settings.top_k"),
        ("settings.numerics", "fast", "numerics is 'fast'"),
        ("settings.typical_p", 0.5, "settings.typical_p, which this greta does not know"),
        ("model", "x", 'has model = "x", which must be an object'),
    ],
)
def test_a_changed_receipt(tiny, path, place, value, report):
    record(tiny, path)
    edit(path, place, value)
    status, said = check("--receipt", path)
    assert status == 1
    assert report in said


def test_other_hardware_excuses_a_difference_and_is_named(tiny, path):
    record(tiny, path)
    edit(path, "machine.gpu_name", "NVIDIA H100")
    assert check("--receipt", path) == (0, "identical\n")
    edit(path, "answers.0.steps.0.logits", "sha256:" + "0" * 64)
    status, report = check("--receipt", path)
    assert status == 1
    assert "shows no fault" in report
    assert [line for line in report.splitlines() if line.startswith(" ")] == [
        "  gpu_name: NVIDIA H100, against none"
    ]


def test_other_hardware_is_no_excuse_for_a_portable_receipt(tiny, path):
    record(tiny, path, "--numerics", "portable")
    edit(path, "machine.gpu_name", "NVIDIA H100")
    edit(path, "answers.0.steps.1.logits", "sha256:" + "0" * 64)
    status, report = check("--receipt", path)
    assert status == 1
    assert report.startswith("step 2 differs")
    assert "every device must agree" in report


def test_a_model_may_move_but_not_change(tiny_copy, path):
    record(tiny_copy, path)
    moved = tiny_copy.rename(tiny_copy.with_name("moved"))
    assert "add --model" in check("--receipt", path)[1]
    assert check("--receipt", path, "--model", moved) == (0, "identical\n")
    edit_weights(moved, lambda t: t.update({"model.norm.weight": -t["model.norm.weight"]}))
    status, report = check("--receipt", path, "--model", moved)
    assert status == 1
    assert "is not the receipt's model, as they differ in model.safetensors;" in report


def test_a_replay_takes_a_short_context_unless_that_would_change_rope(tiny, tmp_path, path):
    record(tiny, path)
    assert replay.context_for(receipt.read(path), open_checkpoint(tiny)) == 27
    model = tmp_path / "dynamic"
    scaling = {"rope_type": "dynamic", "factor": 4.0}
    save_random(model, max_position_embeddings=64, rope_scaling=scaling)
    record(model, path, "--context", 200)
    assert check("--receipt", path) == (0, "identical\n")
    edit(path, "settings.context", 64)
    assert check("--receipt", path)[1].startswith("step 1 differs")


def test_every_turn_of_a_chat_is_recorded(tiny, path):
    keyboard, typed = pty.openpty()
    os.write(keyboard, b"one\ntwo\n\x04")
    options = ["--model", tiny, "--device", "cpu", "--max-tokens", "12", "--receipt", path]
    subprocess.run([*GRETA, "run", *options], stdin=typed, env=ENVIRONMENT, check=True)
    assert [len(answer.steps) for answer in receipt.read(path).answers] == [12, 12]
    assert check("--receipt", path) == (0, "identical\n")
    edit(path, "answers.1.steps.2.token", 299)
    assert check("--receipt", path)[1].startswith("step 3 of answer 2 differs")


def test_an_interrupted_answer_keeps_its_steps(tiny_copy, path):
    edit_json(tiny_copy / "tokenizer_config.json", eos_token=None)
    edit_json(tiny_copy / "generation_config.json", eos_token_id=None)
    edit_json(tiny_copy / "config.json", eos_token_id=None, max_position_embeddings=200_000)
    options = ["--model", tiny_copy, "--device", "cpu", "--context", "200000", "--receipt", path]
    pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, env=ENVIRONMENT)
    with subprocess.Popen([*GRETA, "run", "hi", "--temperature", "2", *options], **pipes) as run:
        assert run.stdout.read(1)
        run.send_signal(signal.SIGINT)
        assert run.wait(timeout=120) == 130
    assert check("--receipt", path) == (0, "identical\n")


def test_a_run_without_a_receipt_does_not_import_them(tiny):
    options = ["hi", "--model", tiny, "--device", "cpu", "--max-tokens", "1"]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", *GRETA[1:], "run", *options],
        input=b"",
        capture_output=True,
    )
    assert b"greta.llm.api" in done.stderr
    assert b"greta.diagnostics" not in done.stderr
    assert b"greta.llm.receipts" not in done.stderr


@pytest.mark.parametrize("name", ["", "missing/receipt.json", "pipe", "model/config.json"])
def test_a_receipt_never_replaces_what_it_should_not(tiny_copy, tmp_path, name):
    os.mkfifo(tmp_path / "pipe")
    before = (tiny_copy / "config.json").read_bytes()
    done = command("run", "hi", "--model", tiny_copy, "--receipt", tmp_path / name)
    assert (done.exit_code, done.stdout) == (1, "")
    assert "; name a" in done.stderr
    assert (tiny_copy / "config.json").read_bytes() == before


def test_version_1_opens_and_is_written_as_it_always_was(path):
    setup, (answer,) = receipt.read(VERSION_1)
    assert setup.model == "HuggingFaceTB/SmolLM2-135M-Instruct"
    draw = dict(temperature=0.8, top_k=40, top_p=0.95, min_p=0.01, seed=2**60)
    assert answer.job.sampling == Sampling(**draw, ignore_eos=True)
    assert (setup.numerics, setup.quantize) == ("portable", None)
    assert (setup.context, len(answer.steps)) == (4096, 12)
    receipt.write(path, setup, [receipt.Entry.of(answer, settings.of(answer.job))])
    assert path.read_text() == VERSION_1.read_text()
    packed = bytes.fromhex("0000803f 00000080")
    assert witness.digest(np.float32([1, -0.0])) == f"sha256:{hashlib.sha256(packed).hexdigest()}"


def test_version_1_still_replays():
    assert check("--receipt", VERSION_1) == (0, "identical\n")


def test_a_receipt_survives_editors_and_other_json_tools(path):
    document = json.loads(VERSION_1.read_text(), parse_int=str)
    document |= {"comment": "from the cluster", "version": 1.0}
    document["answers"][0] |= {"settings": {"seed": 1}, "scores": "Version 1 has neither key."}
    text = json.dumps(document, indent="\t", sort_keys=True).replace("\n", "\r\n")
    path.write_bytes(text.encode("utf-16"))
    assert receipt.read(path) == receipt.read(VERSION_1)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--receipt", "no/such/file"], "cannot read no/such/file"),
        (["--receipt", __file__], "is not valid JSON"),
        (["--receipt", VERSION_1, "--quantize", "q8_0"], "has its own settings"),
        (["--model", "x"], "need --against or --receipt"),
        (["--against", "gpu"], "no device called 'gpu'"),
    ],
)
def test_mistakes(arguments, cause):
    status, said = check(*arguments)
    assert (status, said.count("\n")) == (1, 1)
    assert cause in said


def test_invariant_numerics_are_compared_only_on_like_hardware(backend):
    device = public_name(backend)
    status, said = check("--against", "cpu", "--numerics", "invariant", device=device)
    if backend == "cpu":
        assert (status, said) == (0, "identical\n")
    else:
        assert status == 1
        assert f"accelerator: {backend}, against cpu" in said


@pytest.mark.slow
def test_a_portable_run_replays_on_any_device_and_every_op_agrees(backend, tiny, path):
    record(tiny, path, "--numerics", "portable", "--quantize", "q4_0")
    for more in ([], ["--against", "cpu"]):
        assert check("--receipt", path, *more, device=public_name(backend)) == (0, "identical\n")


@pytest.mark.slow
def test_against_needs_no_model_and_takes_portable_numerics(backend):
    assert check("--against", "cpu", device=public_name(backend)) == (0, "identical\n")


def test_devices_in_step_follow_the_receipts_tokens(tiny, path, monkeypatch):
    record(tiny, path, "--system", "long " * 30)
    drawn, sample = [], lockstep.sample
    monkeypatch.setattr(lockstep, "sample", lambda *a, **k: drawn.append(sample(*a, **k)))
    assert check("--receipt", path, "--against", "cpu") == (0, "identical\n")
    tokens = [step.token for step in receipt.read(path).answers[0].steps]
    assert [x.numpy().item() for x in drawn[2::2]] == tokens  # after the prompt's first chunk


@pytest.mark.parametrize(
    ("kind", "nth", "operand", "report"),
    [
        (greta.Linear, 4, 0, "Linear of blk.1.attn_output differs, at step 1 (op 10 of 13 in"),
        (RoPECache, 5, 1, "RoPECache of blk.0 differs, at step 3 (op 3 of 13 in decode from"),
    ],
)
def test_the_first_op_that_differs_is_named(cpu, monkeypatch, kind, nth, operand, report):
    faulty, call, calls = greta.device("cpu"), Plan.__call__, count(1)

    def spoiled(plan, *operands, **named):
        operands = list(operands)
        if plan.device is faulty and type(plan.intent) is kind and next(calls) == nth:
            operands[operand] = faulty.tensor(operands[operand].numpy() * 1.01)
        return call(plan, *operands, **named)

    monkeypatch.setattr(Plan, "__call__", spoiled)
    trial = lockstep.Trial.usual(small_checkpoint(), "invariant", None)
    verdict = lockstep.compare(trial, faulty, cpu)
    assert not verdict.identical
    assert verdict.report.startswith(report)
    assert ("of its keys" in verdict.report) == (kind is RoPECache)
