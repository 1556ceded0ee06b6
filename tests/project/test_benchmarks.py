"""The side-by-side benchmark, shrunk and on the CPU. No test here judges a speed."""

import json
import os
import select
import subprocess
import sys
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from xml.etree import ElementTree

import pytest
import torch

import greta
from benchmarks import (
    first_token,
    record,
    reference,
    report,
    results,
    schedule,
    shapes,
    speculation,
)
from benchmarks.forward import Forward
from benchmarks.models import Model
from benchmarks.rows import LARGE, LARGE_FP8, LARGE_Q4, NEWER, SUITES
from benchmarks.sides import base
from benchmarks.sides.greta_model import GretaModel
from benchmarks.sides.vllm import Vllm, WorkerExtension
from benchmarks.works import Decode, Prefill, Requests, Trial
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

# Stands in for vLLM. Like the real one, it quantises only the modules that a GPTQ config lists.
VLLM = """
import json, os, pkgutil
from pathlib import Path
from types import SimpleNamespace as Fields
import torch

__version__ = "0.26.0"
SamplingParams = dict
print("a line of its log", flush=True)

class LLM:
    def __init__(self, model, *, quantization, worker_extension_cls, **options):
        config = json.loads(Path(model, "config.json").read_text())
        self.calls, self.options = Path(model, "calls"), options
        self.calls.write_text("")
        d, width, layers = (
            config[key] for key in ("hidden_size", "intermediate_size", "num_hidden_layers")
        )
        kv = config["num_key_value_heads"] * config["head_dim"]
        self.cache_tokens = options["kv_cache_memory_bytes"] // (4 * kv * layers)
        listed = config.get("quantization_config", {}).get("modules_in_block_to_quantize", [])
        bits = 8 if quantization == "fp8" else 4 if len(listed) == 7 else 16
        bits = 16 if os.environ.get("IGNORES_QUANTISATION") else bits
        sizes = 4 * config["vocab_size"] * d, layers * d * (2 * d + 2 * kv + 3 * width) * bits // 8
        held = [torch.empty(n, dtype=torch.uint8) for n in sizes]
        model = Fields(parameters=lambda: held, named_parameters=tuple)
        self.worker = pkgutil.resolve_name(worker_extension_cls)()
        self.worker.get_model = lambda: model

    def collective_rpc(self, method, args=()):
        return [getattr(self.worker, method)(*args)]

    def generate(self, requests, sampling, use_tqdm):
        prompts, count = [each["prompt_token_ids"] for each in requests], sampling["max_tokens"]
        lengths = [len(prompt) + count for prompt in prompts]
        assert max(lengths) <= self.options["max_model_len"] and sum(lengths) < self.cache_tokens
        with self.calls.open("a") as calls:
            print(json.dumps([prompts, sampling]), file=calls)
        return [Fields(outputs=[Fields(token_ids=[0] * count)]) for _ in prompts]
"""
ROWS = {row.name: row for row in SUITES["cuda"]}


def benchmark(*arguments, **environment):
    return subprocess.run(
        [sys.executable, "-m", "benchmarks", "--device", "cpu", *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | {"TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"} | environment,
        capture_output=True,
        text=True,
    )


@pytest.fixture(scope="module")
def with_vllm(tmp_path_factory):
    """The environment in which the stand-in is installed."""
    site = tmp_path_factory.mktemp("site")
    (site / "vllm.py").write_text(VLLM)
    path = os.pathsep.join(filter(None, [str(site), os.environ.get("PYTHONPATH")]))
    return {"PYTHONPATH": path, "GRETA_CACHE_DIR": str(site / "cache")}


@pytest.fixture
def time_vllm(with_vllm, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(with_vllm["PYTHONPATH"].split(os.pathsep)[0])
    monkeypatch.setenv("GRETA_CACHE_DIR", str(tmp_path))

    def outcome(work):
        setup = base.Setup("cpu:0", tmp_path, repeats=2, llama_bench=None, tiny=True)
        (outcome,) = schedule.run([schedule.Job(Vllm, [Trial(base.VLLM, work)])], setup, 60)
        return outcome

    return outcome


@pytest.fixture(scope="module")
def finished(tmp_path_factory, with_vllm):
    folder = tmp_path_factory.mktemp("benchmark")
    (program := folder / "llama-bench").write_text(f"#!{sys.executable}{LLAMA_BENCH}")
    program.chmod(0o755)
    options = "--suite", "cuda", "--tiny", "--repeats", 3, "--llama-bench", program
    options += "--scratch", folder, "--out", folder / "out.json"
    return benchmark(*options, **with_vllm), folder


def test_every_row_is_run_and_a_missing_peer_spoils_only_its_own(finished):
    done, folder = finished
    rows = {row["name"]: row for row in json.loads((folder / "out.json").read_text())["rows"]}
    assert list(rows) == list(ROWS)
    sides = [s for row in rows.values() for c in row["cases"] for s in (c["ours"], *c["peers"])]
    failed = {side["side"] for side in sides if side.get("error") not in (None, results.TOO_BUSY)}
    assert failed == {base.CUDNN}, done.stderr
    assert done.returncode == 1
    assert rows["attention/prefill/cudnn"]["met"] is None
    (case,) = rows["prefill/8b-q4_k_m/512/llama.cpp"]["cases"]
    assert case["peers"][0]["median"] == 8 / 0.5
    assert case["ratio"] == case["ours"]["median"] / case["peers"][0]["median"]
    assert not done.stdout
    assert sorted(path.name for path in folder.iterdir()) == ["llama-bench", "out.json"]


def test_the_report_has_every_row_in_its_table_and_the_measured_in_its_chart(finished, capsys):
    _, folder = finished
    chart = folder.parent / "chart.svg"
    report.main([str(folder / "out.json"), "--chart", str(chart)])
    table, labels = capsys.readouterr().out, set(ElementTree.parse(chart).getroot().itertext())
    assert all(f"| `{name}` |" in table for name in ROWS)
    assert "vLLM 0.26.0" in table
    assert "gemm/1-16" in labels
    assert "attention/prefill/cudnn" not in labels


def test_the_published_tables_and_chart_are_those_of_the_kept_results(tmp_path):
    page, chart = tmp_path / "performance.md", tmp_path / "performance.svg"
    published = (ROOT / "docs" / page.name).read_text("utf-8")
    page.write_text(published.replace(" tokens/s ±", "0 tokens/s ±", 1), "utf-8")
    report.main(["--page", str(page), "--chart", str(chart)])
    assert page.read_text("utf-8") == published
    assert [file.name for file in report.FIGURES.iterdir() if file.name not in published] == []

    def labels(path):
        return [text.text for text in ElementTree.parse(path).iterfind(".//{*}text")]

    assert labels(chart) == labels(ROOT / "docs" / chart.name)


def test_a_ratio_is_against_the_fastest_peer_and_is_not_judged_without_all_of_them():
    row = ROWS["decode/1b-bf16/peers"]
    times = [0.9, 1.0, 9.0], [2.0], [1.1]
    outcomes = {t: schedule.Outcome(t, s) for t, s in zip(row.trials, times, strict=True)}
    whole = results.summary(row, outcomes)
    assert (whole["ratio"], whole["met"]) == (pytest.approx(1.1), False)
    outcomes.popitem()
    partial = results.summary(row, outcomes)
    assert (partial["ratio"], partial["met"]) == (pytest.approx(2), None)


def test_a_share_of_the_bandwidth_has_the_target_of_its_card():
    row = ROWS["decode/8b-q4_k_m/bandwidth"]
    assert [row.on(name).target for name in ("NVIDIA H200", "NVIDIA H100 80GB")] == [0.52, 0.65]
    assert ROWS["norm"].on("NVIDIA H100 80GB") == ROWS["norm"]


def test_a_shared_row_is_over_greta_on_the_same_work():
    shared = {name: row for name, row in ROWS.items() if name.startswith("shared/")}
    for ours, peers in (case for row in shared.values() for case in row.cases):
        assert (ours.side, peers) == (base.GRETA_SHARED, (Trial(base.GRETA, ours.work),))
    assert shared["shared/requests/8b-q4_k_m"].target == 0.85
    assert shared["shared/prefill/8b-bf16/4096"].target == 0.75


def test_vllm_gets_new_prompts_of_the_same_lengths_in_each_run(time_vllm, tmp_path):
    work = Requests(LARGE.tiny())
    assert len(time_vllm(work).seconds) == 2
    (log,) = tmp_path.rglob("calls")
    calls = [json.loads(line) for line in log.read_text().splitlines()]
    assert len({tuple(prompt) for prompts, _ in calls for prompt in prompts}) == 3 * 192
    for prompts, sampling in calls:
        assert list(map(len, prompts)) == work.prompt_lengths
        assert sampling.items() >= {"max_tokens": 128, "temperature": 0.8, "top_p": 0.9}.items()


@pytest.mark.parametrize("work", [Prefill(LARGE.tiny(), 32768), Decode(LARGE.tiny(), 64, 64, 1024)])
def test_vllm_has_room_for_its_work(time_vllm, work):
    assert time_vllm(work).error is None


@pytest.mark.parametrize("model", [LARGE_Q4, LARGE_FP8], ids=lambda model: model.name)
def test_vllm_is_not_timed_with_weights_that_it_left_unquantised(time_vllm, monkeypatch, model):
    work = Prefill(model, 512).tiny()
    assert time_vllm(work).error is None
    monkeypatch.setenv("IGNORES_QUANTISATION", "1")
    assert "left weights unquantised" in time_vllm(work).error


def test_vllm_gets_weights_with_the_spread_of_gretas():
    held = {
        "norm.weight": torch.zeros(256),
        "plain.weight": torch.zeros(256, 256, dtype=torch.bfloat16),
        "fp8.weight": torch.zeros(256, 256, dtype=torch.float8_e4m3fn).T,
        "fp8.weight_scale": torch.zeros(1),
        "int4.qweight": torch.zeros(32, 256, dtype=torch.int32),
        "int4.scales": torch.zeros(256, dtype=torch.float16),
    }
    worker = WorkerExtension()
    worker.get_model = lambda: SimpleNamespace(named_parameters=held.items)
    worker.benchmark_randomise(1 / 16)
    codes = held["int4.qweight"][..., None] >> torch.arange(0, 32, 4) & 15
    weights = (
        held["plain.weight"].float(),
        held["fp8.weight"].float() * held["fp8.weight_scale"],
        (codes - 8) * held["int4.scales"][:, None].float(),
    )
    assert [float(each.std()) for each in weights] == pytest.approx([1 / 16] * 3, rel=0.02)
    assert (held["norm.weight"] == 1).all()


def test_without_vllm_its_side_says_so(time_vllm, monkeypatch):
    monkeypatch.setitem(sys.modules, "vllm", None)
    assert "vLLM is not installed" in time_vllm(Requests(LARGE).tiny()).error


def test_the_engines_of_vllm_start_together_as_far_as_the_card_holds_them(tmp_path):
    setup = base.Setup("cuda:0", tmp_path, repeats=2, llama_bench=None, tiny=False)
    trials = [trial for row in SUITES["cuda"] for trial in row.trials]
    for gib, expected in (139, [3, 0]), (79, [2, 1]):
        waves = schedule.waves(trials, setup, gib << 30, processes=32)
        assert [sum(job.team is Vllm for job in wave) for wave in waves[:2]] == expected


def test_a_model_that_is_quantised_as_it_loads_takes_the_16_bit_file(tmp_path):
    model = LARGE_FP8.tiny()
    trials = [Trial(base.GRETA, work) for work in (Prefill(model, 64), Requests(model).tiny())]
    team = GretaModel(base.Setup("cpu:0", tmp_path, 1, llama_bench=None, tiny=True), trials)
    for trial in trials:
        team.prepare(trial)
        assert next(team.seconds(trial)) > 0
    assert team._llm._engine.model.formats[0] == "fp8"
    assert [path.stem for path in tmp_path.glob("*.gguf")] == [LARGE.tiny().name]


def test_requests_are_not_timed_if_they_are_sampled_wrongly(tmp_path, monkeypatch):
    trial = Trial(base.GRETA, Requests(LARGE.tiny(), count=4, shortest=4, longest=32))
    team = GretaModel(base.Setup("cpu:0", tmp_path, 1, llama_bench=None, tiny=True), [trial])
    team.prepare(trial)
    right = team.generate

    def sampled_at(other, prompts, tokens, **sampling):
        return right(prompts, tokens, **sampling | {"temperature": other})

    def one_astray(*arguments, **sampling):
        answers = right(*arguments, **sampling)
        return [*answers[:-1], answers[0]]

    for wrong in partial(sampled_at, 0), partial(sampled_at, 1.5), one_astray:
        monkeypatch.setattr(team, "generate", wrong)
        with pytest.raises(reference.WrongResult):
            team.prepare(trial)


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

    trials = ROWS["decode/8b-bf16/peers"].trials
    wave = [
        schedule.Job(team, [t]) for team, t in zip((Hanging, Dying, Sound), trials, strict=True)
    ]
    setup = base.Setup("cpu:0", tmp_path, repeats=2, llama_bench=None, tiny=True)
    hung, dead, sound = schedule.run(wave, setup, patience=5)
    assert "--patience" in hung.error
    assert "status 3" in dead.error
    assert (sound.seconds, sound.error) == ([1.0, 2.0], None)


def test_a_process_that_dies_is_noticed_at_once_and_its_engine_is_ended(tmp_path):
    ended, running = os.pipe()

    class Forking(base.Team):
        def prepare(self, trial):
            if not os.fork():
                time.sleep(60)
            os._exit(3)

        seconds = None

    setup = base.Setup("cpu:0", tmp_path, repeats=1, llama_bench=None, tiny=True)
    (outcome,) = schedule.run([schedule.Job(Forking, ROWS["host"].trials[:1])], setup, patience=30)
    os.close(running)
    assert "status 3" in outcome.error
    assert select.select([ended], [], [], 5)[0]
    os.close(ended)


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


def rows_of(path):
    return {row["name"]: row for row in json.loads(path.read_text())["rows"]}


def test_a_later_run_keeps_the_whole_rows_of_a_file_and_times_the_rest(tmp_path):
    common = "--tiny", "--repeats", 1, "--add-to", tmp_path / "out.json", "--only"
    assert benchmark(*common, "host", "large/*/bandwidth", "--no-peers").returncode in (0, 1)
    first = rows_of(tmp_path / "out.json")
    assert first["host"]["ratio"] is None
    first["large/8b-q4_k_m/bandwidth"] = whole = record.row(
        "large/8b-q4_k_m/bandwidth", record.case("tokens/s", record.figure("greta", "", [7.0]))
    )
    edit_json(tmp_path / "out.json", rows=list(first.values()))
    assert benchmark(*common, "host", "large/*/bandwidth").returncode == 0
    second = rows_of(tmp_path / "out.json")
    assert second["host"]["ratio"] > 0
    assert second[whole["name"]] == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"source": "sha256:0"}, "its source is sha256:0, but this run's is sha256:"),
        ({"device": {"kind": "cpu", "name": "Z80", "kernels": ""}}, "its name is Z80"),
        ({"tiny": True}, "its work is tiny"),
        ({"rows": None}, "does not say what its rows were measured on"),
    ],
)
def test_no_rows_are_added_to_the_results_of_something_else(tmp_path, capsys, change, message):
    record.Record(record.describe("cpu"), path := tmp_path / "out.json").add([])
    edit_json(path, **change)
    before = path.read_text()
    with pytest.raises(SystemExit):
        first_token.main(["--add-to", str(path)])
    assert message in capsys.readouterr().err
    assert path.read_text() == before


def test_a_page_cannot_name_rows_that_its_file_lacks():
    name = next(report.FIGURES.iterdir()).name
    with pytest.raises(ValueError, match="no row matches decod/"):
        report.refreshed(f"<!-- {name} * decod/* -->\n\n")


def test_speculation_is_measured_on_steps_that_have_drafts(tiny_copy, tmp_path):
    def measured(*arguments):
        common = ["--model", str(tiny_copy), "--device", "cpu", "--repeats", "1", "--depth", "20"]
        speculation.main([*arguments, *common, "--add-to", str(tmp_path / "out.json")])
        return list(rows_of(tmp_path / "out.json").values())

    edit_json(tiny_copy / "config.json", max_position_embeddings=2048)
    (gain,) = measured("gain", "--speculate", str(tiny_copy), "--only", "copy", "--tokens", "20")
    assert gain["cases"][0]["ours"]["accepted"] > 5
    before = greta.telemetry.counters()["llm.draft_tokens"]
    kept, *costs = measured("cost")
    counts = [int(row["name"].rpartition("/")[2]) for row in costs]
    assert greta.telemetry.counters()["llm.draft_tokens"] - before == 5 * sum(counts) > 0
    assert kept == gain


def test_serving_and_the_first_token_add_their_rows(tiny, tmp_path, monkeypatch):
    path = tmp_path / "out.json"
    serving = "--model", tiny, "--device", "cpu", "--clients", 2, "--context", 64, "--repeats", 2
    serving += "--prompt", 4, "--generate", 4, "--add-to", path
    command = [sys.executable, ROOT / "benchmarks/serving.py", *map(str, serving)]
    printed = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    monkeypatch.setattr(first_token, "RUNS", 1)
    first_token.main([str(tiny), "--add-to", str(path)])
    _, many, first = (row["cases"][0] for row in rows_of(path).values())
    assert many["ours"]["median"] == pytest.approx(printed["http"]["many"], abs=0.05)
    assert many["peers"][0]["median"] == pytest.approx(printed["engine"]["many"], abs=0.05)
    assert (first["unit"], first["ours"]["runs"], first["ratio"]) == ("s", 1, None)
