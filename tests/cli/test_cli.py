"""The commands, as a user runs them."""

import json
import os
import pty
import shlex
import signal
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import greta
from greta.cli import application
from tests.support import scripted
from tests.support.commands import ENVIRONMENT, GRETA, run
from tests.support.devices import public_name
from tests.support.models import edit_json


def answer(tiny, *turns):
    roles = ["user", "assistant"] * len(turns)
    messages = [{"role": role, "content": text} for role, text in zip(roles, turns, strict=False)]
    return greta.LLM(tiny, "cpu").chat(messages, max_tokens=12).text


@pytest.mark.slow_on_vulkan
def test_the_default_model_says_why_the_sky_is_blue(backend):
    tokens = 40 if backend == "cpu" else 8
    done = run(
        "run", "Why is the sky blue?", "--device", public_name(backend), "--max-tokens", tokens
    )
    assert done.stdout.startswith(b"The sky is blue because"), done.stderr
    assert backend != "cpu" or b"scatter" in done.stdout


@pytest.mark.parametrize(
    ("arguments", "stdin", "prompt"),
    [
        (["é?"], b"", "é?"),
        ([], b"one\r\ntwo\n", "one\ntwo"),
        (["Sum up:"], b"\xef\xbb\xbftext", "Sum up:\n\ntext"),
    ],
)
def test_prompts_from_the_argument_and_the_pipe(tiny, arguments, stdin, prompt):
    done = run(
        "run", *arguments, "--model", tiny, "--device", "cpu", "--max-tokens", 12, stdin=stdin
    )
    assert done.stdout.decode() == answer(tiny, prompt) + "\n"


def test_on_a_terminal_it_is_a_chat_with_a_memory(tiny):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\ntwo\n\x04")
    command = [*GRETA, "run", "--model", tiny, "--device", "cpu", "--max-tokens", "12"]
    done = subprocess.run(command, stdin=terminal, capture_output=True, timeout=120)
    first = answer(tiny, "one")
    assert (done.returncode, done.stdout.decode()) == (
        0,
        f"{first}\n{answer(tiny, 'one', first, 'two')}\n",
    )


def test_the_chats_commands(tiny):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one\n/clear\n/help\n/quit\n/etc/hosts\n/bye\nnever\n")
    command = [*GRETA, "run", "--model", tiny, "--device", "cpu", "--max-tokens", "12"]
    done = subprocess.run(command, stdin=terminal, capture_output=True, timeout=120)
    assert done.stdout.decode() == f"{answer(tiny, 'one')}\n{answer(tiny, '/etc/hosts')}\n"
    said = done.stderr.decode()
    assert (said.count("/clear"), said.count("tokens/s"), "no command /quit" in said) == (
        2,
        2,
        True,
    )


def test_reasoning_is_dimmed_on_standard_error_and_can_be_turned_off(tmp_path):
    source = "{{ messages[0].content }}{{ '<think>' if enable_thinking != false else 'Hurry' }}"
    answers = {"": ["Well.", "</think>", "Four."], "Hurry": ["Five."]}
    command = [
        "run",
        "2+2?",
        "--model",
        scripted.by_cue(tmp_path, source, answers),
        "--device",
        "cpu",
    ]
    screen, terminal = pty.openpty()
    pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=terminal)
    done = subprocess.run(
        [*GRETA, *command], **pipes, env=ENVIRONMENT | {"NO_COLOR": "", "TERM": "dumb"}
    )
    assert done.stdout == b"Four.\n"
    assert b"\x1b[2mWell.\x1b[0m" in os.read(screen, 1 << 16)
    assert run(*command, "--no-think").stdout == b"Five.\n"


def test_a_run_takes_the_checkpoints_sampling_and_its_receipt_replays(tiny_copy, tmp_path):
    """mod-sampling-defaults"""
    advice = {"temperature": 0.8, "top_k": 7, "repetition_penalty": 3.0}
    edit_json(tiny_copy / "generation_config.json", **advice)
    command = ["run", "hi", "--model", tiny_copy, "--device", "cpu", "--max-tokens", 12]
    done = run(*command, "--top-k", 40, "--receipt", receipt := tmp_path / "receipt.json")
    hi = [{"role": "user", "content": "hi"}]
    want = greta.LLM(tiny_copy, "cpu").chat(hi, max_tokens=12, **advice | {"top_k": 40})
    assert done.stdout.decode() == want.text + "\n"
    assert json.loads(receipt.read_text())["settings"]["repetition_penalty"] == 3
    assert run("check", "--receipt", receipt, "--device", "cpu").stdout == b"identical\n"


@pytest.mark.parametrize(("stop", "status"), [("interrupt", 130), ("close the pipe", 141)])
def test_an_endless_answer_stops_without_a_traceback(backend, tiny_copy, stop, status):
    edit_json(tiny_copy / "tokenizer_config.json", eos_token=None)
    edit_json(tiny_copy / "generation_config.json", eos_token_id=None)
    edit_json(tiny_copy / "config.json", eos_token_id=None, max_position_embeddings=200_000)
    command = [
        *GRETA,
        "run",
        "hi",
        "--model",
        tiny_copy,
        "--device",
        public_name(backend),
        "--context",
        "200000",
        "--temperature",
        "2",
    ]
    pipes = dict(stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    with subprocess.Popen(command, **pipes, env=ENVIRONMENT) as process:
        assert process.stdout.read(1)
        process.send_signal(signal.SIGINT) if stop == "interrupt" else process.stdout.close()
        assert process.wait(timeout=60) == status
        assert b"Traceback" not in process.stderr.read()


@pytest.mark.parametrize(
    ("cause", "arguments", "stdin"),
    [
        ("no device called 'gpu'", ["run", "hi", "--device", "gpu"], b""),
        ("no such folder", ["run", "hi", "--device", "cpu", "--model", "./a/[red]/b"], b""),
        ("prompt is empty", ["run"], b" \n"),
        ("not UTF-8", ["run"], b"caf\xe9"),
        ("numerics is 'fast'", ["run", "hi", "--numerics", "fast"], b""),
        ("top_p is 2.0", ["run", "hi", "--top-p", "2"], b""),
        ("use random:1b, random:8b", ["bench", "--device", "cpu", "--model", "random:9b"], b""),
    ],
)
def test_a_mistake_gets_one_line(cause, arguments, stdin):
    done = run(*arguments, stdin=stdin)
    (line,) = done.stderr.decode().splitlines()
    assert cause in line
    assert (done.returncode, done.stdout) == (1, b"")


@pytest.mark.parametrize(
    ("line", "status", "said"),
    [
        ("{run} hi >/dev/full", 1, "greta: [Errno 28] No space left on device\n"),
        ("{run} hi >&- <&-", 0, "context 512\n"),
        ("{run} hi 2>&-", 0, ""),
        ("PYTHONIOENCODING=latin-1 {run} hi", 0, "context 512\n"),
        (r"""{run} "$(printf 'caf\351')" """, 1, "caf\\udce9'; give it in UTF-8\n"),
    ],
)
def test_odd_streams_and_locales(tiny, line, status, said):
    command = shlex.join(
        [*GRETA, "run", "--model", str(tiny), "--device", "cpu", "--max-tokens=12"]
    )
    done = subprocess.run(
        line.format(run=command), shell=True, input=b"", capture_output=True, env=ENVIRONMENT
    )
    assert (done.returncode, done.stderr.decode().endswith(said)) == (status, True), done.stderr
    assert b"context" not in done.stdout


def test_a_cache_that_cannot_be_written_gets_one_notice():
    code = "greta.cli.terminal.prepare(); cache.write('a', b''); cache.write('b', b'')"
    done = subprocess.run(
        [sys.executable, "-c", f"import greta.cli; from greta.compilers import cache; {code}"],
        env=ENVIRONMENT | {"GRETA_CACHE_DIR": os.devnull},
        capture_output=True,
    )
    (line,) = done.stderr.splitlines()
    assert (done.returncode, b"GRETA_CACHE_DIR names another" in line) == (0, True)


def test_the_version():
    assert run("--version").stdout.decode() == f"greta {greta.__version__}\n"


def test_bench_reports_rates_and_the_share_of_bandwidth(tiny):
    arguments = ["bench", "--model", tiny, "--device", "cpu", "--prefill", 20, "--decode", 5]
    report = json.loads(run(*arguments, "--json").stdout)
    assert (report["prefill"]["tokens"], report["decode"]["tokens"]) == (20, 5)
    # The head, then each layer's QKV, output, gate, up and down, padded to multiples of 32.
    assert report["bytes_per_token"] == 2 * 96 * (320 + 2 * (256 + 128 + 3 * 224))
    read = report["decode"]["median"] * report["bytes_per_token"]
    assert report["bandwidth_share"] == pytest.approx(read / report["bandwidth_gb_s"] / 1e9)
    assert b"tokens/s" in run(*arguments).stdout


def test_a_run_suggests_tuning_when_that_is_due(tiny, monkeypatch):
    monkeypatch.setattr("greta.cli.terminal.piped_text", lambda patience: "")
    arguments = ["run", "hi", "--model", str(tiny), "--device", "cpu", "--max-tokens", "1"]
    assert "--tune" not in CliRunner().invoke(application(), arguments).stderr
    monkeypatch.setattr("greta.kernels.tuning.should_suggest", lambda search, device: True)
    suggestion = f"greta bench --tune --model {tiny} --device cpu:0"
    assert suggestion in CliRunner().invoke(application(), arguments).stderr
