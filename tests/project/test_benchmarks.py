"""The side-by-side benchmark, shrunk and on the CPU. No test here judges a speed."""

import json
import os
import subprocess
import sys
import time
from dataclasses import replace
from xml.etree import ElementTree

import pytest
import torch

import greta
from benchmarks import reference, report, results, schedule, shapes, speculation
from benchmarks.forward import Forward
from benchmarks.models import Model
from benchmarks.rows import NEWER, SUITES
from benchmarks.sides import base
from benchmarks.sides.greta_model import GretaModel
from benchmarks.works import Prefill, Trial
from greta.diagnostics.random_model import random_checkpoint
from greta.intents.blocks import Blocks
from tests.support.models import edit_json
from tests.support.paths import ROOT

# Stands in for llama-bench: every run takes half a second.
LLAMA_BENCH = """
import json, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
assert open(options["-m"], "rb").read(4) == b"GGUF"
sizes = [(int(p), 0) for p in options["-p"].split(",")]
sizes += [(0, int(n)) for n in options["-n"].split(",")]
facts = dict(build_number=1, backends="CPU", samples_ns=[5e8] * int(options["-r"]))
print(json.dumps([dict(facts, n_prompt=p, n_gen=n) for p, n in sizes if p or n]))
"""


def benchmark(*arguments):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", "--device", "cpu", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    folder = tmp_path_factory.mktemp("benchmark")
    (program := folder / "llama-bench").write_text(f"#!{sys.executable}{LLAMA_BENCH}")
    program.chmod(0o755)
    options = "--suite", "cuda", "--tiny", "--repeats", 3, "--llama-bench", program
    return benchmark(*options, "--scratch", folder, "--out", folder / "out.json"), folder


def test_every_row_is_run_and_a_missing_peer_spoils_only_its_own(finished):
    done, folder = finished
    rows = {row["name"]: row for row in json.loads((folder / "out.json").read_text())["rows"]}
    assert list(rows) == [row.name for row in SUITES["cuda"]]
    sides = [s for row in rows.values() for c in row["cases"] for s in (c["ours"], *c["peers"])]
    failed = {side["side"] for side in sides if side.get("error") not in (None, results.TOO_BUSY)}
    assert failed == {base.CUDNN}, done.stderr
    assert done.returncode == 1
    assert rows["attention/prefill/cudnn"]["met"] is None
    (case,) = rows["prefill/8b-q4_k_m/4096"]["cases"]
    assert case["peers"][0]["median"] == 64 / 0.5
    assert case["ratio"] == case["ours"]["median"] / case["peers"][0]["median"]
    assert sorted(path.name for path in folder.iterdir()) == ["llama-bench", "out.json"]


def test_the_report_has_every_row_in_its_table_and_the_measured_in_its_chart(finished, capsys):
    _, folder = finished
    chart = folder.parent / "chart.svg"
    report.main([str(folder / "out.json"), "--chart", str(chart)])
    table, labels = capsys.readouterr().out, set(ElementTree.parse(chart).getroot().itertext())
    assert all(f"| `{row.name}` |" in table for row in SUITES["cuda"])
    assert "gemm/1-16" in labels
    assert "attention/prefill/cudnn" not in labels


def test_a_ratio_is_against_the_fastest_peer_and_is_not_judged_without_all_of_them():
    row = next(row for row in SUITES["cuda"] if row.name == "decode/1b-bf16")
    times = [0.9, 1.0, 9.0], [2.0], [1.1]
    outcomes = {t: schedule.Outcome(t, s) for t, s in zip(row.trials, times, strict=True)}
    whole = results.summary(row, outcomes)
    assert (whole["ratio"], whole["met"]) == (pytest.approx(1.1), False)
    outcomes.popitem()
    partial = results.summary(row, outcomes)
    assert (partial["ratio"], partial["met"]) == (pytest.approx(2), None)


def _checked_models():
    """256 does not divide the first rows, so Q4_K_M has its stand-ins there."""
    for family in shapes.LLAMA, shapes.QWEN3_MOE:
        for format in "bf16", "f16", "q8_0", "q4_k_m":
            yield Model(replace(shapes.TINY[family], hidden=320), format)
    yield from (model.tiny() for model in NEWER)


@pytest.mark.parametrize("model", list(_checked_models()), ids=lambda model: model.name)
def test_the_checks_pass_right_results_and_refuse_wrong_ones(tmp_path, model):
    prompt = [5, 900, 77, 1200, 31, 640, 5, 412]  # longer than the window and the convolution
    with greta.LLM(model.file(tmp_path), "cpu", context=64) as llm:
        logits = torch.from_numpy(llm.logits(prompt))
        answer = llm.generate(prompt, max_tokens=8)[0].token_ids
    reference.check_greedy(model, prompt + answer[:-1], answer)
    with pytest.raises(reference.WrongResult):
        reference.check_greedy(model, prompt + answer[:-1], [token + 1 for token in answer])
    expected = Forward(model).logits(prompt, last=len(prompt))
    assert (logits - expected).norm() < 0.02 * expected.norm()
    for wrong in expected.roll(1, 0), expected.index_fill(1, torch.tensor(0), torch.nan):
        with pytest.raises(reference.WrongResult):
            reference.check_rows(wrong, expected)


@pytest.mark.parametrize(
    "shape",
    [shapes.QWEN_08B, shapes.QWEN_9B, shapes.QWEN_35B, shapes.GPT_OSS_20B],
    ids=lambda shape: shape.name,
)
def test_a_file_has_the_tensors_of_the_random_model_of_its_name(shape):
    stored = random_checkpoint(f"random:{shape.name}:q4_k_m").tensors
    assert stored.keys() == shape.tensors().keys()
    for name, matrix in Model(shape, "q4_k_m").matrices.items():
        values = stored[name].values
        format = values.format if isinstance(values, Blocks) else "f32"
        assert (format, values.shape) == (matrix.kind.name.lower(), matrix.shape), name


def test_a_prefill_is_not_timed_if_its_tokens_take_the_wrong_experts(tmp_path, monkeypatch):
    trial = Trial(base.GRETA, Prefill(NEWER[-1].tiny(), 40))
    team = GretaModel(base.Setup("cpu:0", tmp_path, 1, llama_bench=None, tiny=True), [trial])
    team.prepare(trial)
    route = Forward.route
    monkeypatch.setattr(Forward, "route", lambda self, x, layer: route(self, x.roll(1, 0), layer))
    with pytest.raises(reference.WrongResult):
        team.prepare(trial)


def test_a_process_that_hangs_or_dies_loses_only_its_own_trials(tmp_path):
    class Sound(base.Team):
        def prepare(self, trial):
            pass

        def seconds(self, trial):
            return iter([1.0, 2.0])

    class Hanging(Sound):
        def prepare(self, trial):
            os.read(os.pipe()[0], 1)

    class Dying(Sound):
        def seconds(self, trial):
            os._exit(3)

    trials = SUITES["cuda"][1].trials
    wave = [
        schedule.Job(team, [t]) for team, t in zip((Hanging, Dying, Sound), trials, strict=True)
    ]
    setup = base.Setup("cpu:0", tmp_path, repeats=2, llama_bench=None, tiny=True)
    hung, dead, sound = schedule.run(wave, setup, patience=5)
    assert "--patience" in hung.error
    assert "status 3" in dead.error
    assert (sound.seconds, sound.error) == ([1.0, 2.0], None)


@pytest.mark.parametrize(("device", "order"), [("cpu:0", [0, 1, 0, 1]), ("vulkan:0", [0, 0, 1, 1])])
def test_on_the_cpu_the_sides_take_turns_run_by_run(tmp_path, device, order):
    class Stamping(base.Team):
        def prepare(self, trial):
            pass

        def seconds(self, trial):
            return iter(time.monotonic, None)

    wave = [schedule.Job(Stamping, [trial]) for trial in SUITES["cpu"][0].trials]
    setup = base.Setup(device, tmp_path, repeats=2, llama_bench=None, tiny=True)
    outcomes = enumerate(schedule.run(wave, setup, patience=60))
    stamps = sorted((stamp, side) for side, outcome in outcomes for stamp in outcome.seconds)
    assert [side for _, side in stamps] == order


def test_on_the_cpu_the_sides_of_a_work_meet_in_one_wave(tmp_path):
    setup = base.Setup("cpu:0", tmp_path, repeats=2, llama_bench=None, tiny=False)
    trials = [trial for row in SUITES["cpu"] for trial in row.trials]
    for wave in schedule.waves(trials, setup, memory_bytes=64 << 30, processes=4):
        here = {trial for job in wave for trial in job.trials}
        works = {trial.work for trial in here}
        assert here == {trial for trial in trials if trial.work in works}


def test_an_unknown_row_is_refused():
    done = benchmark("--only", "decod")
    assert done.returncode == 2
    assert "no row matches decod" in done.stderr


def test_speculation_is_measured_on_steps_that_have_drafts(tiny_copy, capsys):
    def measured(*arguments):
        common = ["--model", str(tiny_copy), "--device", "cpu", "--repeats", "1", "--depth", "20"]
        speculation.main([*arguments, *common])
        return json.loads(capsys.readouterr().out)

    edit_json(tiny_copy / "config.json", max_position_embeddings=2048)
    gain = measured("gain", "--speculate", str(tiny_copy), "--only", "copy", "--tokens", "20")
    assert gain["copy"]["accepted"] > 5
    before = greta.telemetry.counters()["llm.draft_tokens"]
    counts = map(int, measured("cost")["by_drafts"])
    assert greta.telemetry.counters()["llm.draft_tokens"] - before == 5 * sum(counts)
