"""The commands, the pool, locks, receipts and the profiler, with a model on several devices."""

import json
import os
import signal
from dataclasses import replace

import pytest
from typer.testing import CliRunner

import greta
from greta.cli import application, terminal
from greta.serve import WorkerPool, cluster, fingerprint
from greta.serve.pool import replicas_of
from tests.support import families, models
from tests.support.devices import NAMES, public_name
from tests.support.servers import until

SAMPLED = dict(max_tokens=8, temperature=1, top_logprobs=2, ignore_eos=True)


@pytest.fixture(autouse=True)
def _in_a_folder_of_its_own(monkeypatch, tmp_path):
    monkeypatch.setattr(terminal, "piped_text", lambda patience: "")
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=[name for name in NAMES if "-" not in name and name != "cpu"])
def gpu(request):
    return greta.device(public_name(request.param)).id


@pytest.fixture(scope="module")
def three(tmp_path_factory):
    """A model of three layers, with experts."""
    folder = tmp_path_factory.mktemp("three")
    models.save_random(folder, **families.CASES["qwen3-moe"], num_hidden_layers=3)
    return folder


def command(*arguments):
    done = CliRunner().invoke(application(), list(map(str, arguments)), catch_exceptions=False)
    return done.exit_code, done.stdout + done.stderr


def run(*arguments):
    return command("run", "hi", "--max-tokens", 2, *arguments)


@pytest.mark.slow_on_vulkan
def test_a_receipt_replays_where_it_was_made_and_explains_another_split(gpu, three, tmp_path):
    split = "--split", f"{gpu},cpu"
    status, output = run("--model", three, *split, "--layers", "2,1", "--receipt", "r.json")
    assert (status, "with 2 layers, cpu:0" in output) == (0, True)
    placement = json.loads((tmp_path / "r.json").read_text())["placement"]
    assert placement == dict(split=[gpu, "cpu:0"], layers=[2, 1], experts_device=None)
    assert command("check", "--receipt", "r.json")[0] == 0
    status, output = command("check", "--receipt", "r.json", *split, "--layers", "1,2")
    assert (status, "shows no fault" in output, "stages: 2 layers on" in output) == (1, True, True)


def test_an_unsplit_receipt_keeps_its_form_and_replays_on_like_devices(tiny, tmp_path):
    run("--model", tiny, "--device", "cpu", "--receipt", "r.json")
    keys = [*json.loads((tmp_path / "r.json").read_text())]
    assert keys == ["format", "version", "model", "settings", "machine", "answers"]
    status, output = command(
        "check", "--receipt", "r.json", "--split", "cpu,cpu", "--layers", "1,1"
    )
    assert (status, "with 1 layer" in output) == (0, True)


def test_a_lock_holds_unlike_devices_to_their_layers(gpu, three):
    split = "--split", f"{gpu},cpu"
    assert "add --layers" in command("lock", "--model", three, *split)[1]
    assert command("lock", "--model", three, *split, "--layers", "2,1")[0] == 0
    status, output = run("--locked")
    assert (status, "with 2 layers, cpu:0" in output) == (0, True)
    for other in ([*split, "--layers", "1,2"], ["--device", gpu]):
        assert 'identity.stages: locked "2 layers on' in run("--locked", *other)[1]

    command("lock", "--device", gpu)
    assert command("lock", "--check", "--device", gpu)[0] == 0
    assert command("lock", "--check", "--split", f"{gpu},{gpu}")[0] == 0
    moved = command("lock", "--check", "--device", gpu, "--experts-device", "cpu")
    assert moved[1].startswith("identity.experts: locked null, found")


def test_the_fingerprint_follows_the_split_only_over_unlike_devices(gpu, three):
    def of(**options):
        return fingerprint.of_run(greta.LLM(three, **options), "", {})

    whole = of(device=gpu)
    assert of(split=[gpu, gpu]) == whole
    others = [of(split=[gpu, "cpu"], layers=layers) for layers in ([1, 2], [2, 1])]
    assert len({whole, *others, of(device=gpu, experts_device="cpu")}) == 4


def test_the_profile_has_each_device(gpu, three):
    llm = greta.LLM(three, gpu, experts_device="cpu")
    want = llm.generate([[1, 2]], **SAMPLED)
    with greta.profile() as profile:
        assert llm.generate([[1, 2]], **SAMPLED) == want
    assert {k.device for k in profile.kernels if "expert_linear" in k.name} == {"cpu:0"}
    assert {k.device for k in profile.kernels if "attention" in k.name} == {gpu}


def test_bench_takes_a_split(tiny, monkeypatch):
    monkeypatch.setattr("greta.diagnostics.bench._BANDWIDTH_BYTES", 1 << 22)
    arguments = "bench", "--model", tiny, "--split", "cpu,cpu", "--prefill", 8, "--decode", 4
    report = json.loads(command(*arguments, "--json")[1])
    assert report["placement"].count("with 1 layer") == 2
    assert report["bytes_per_token"] == greta.LLM(tiny, "cpu")._engine.model.bytes_per_token
    assert "--tune times one device" in command(*arguments, "--tune")[1]


def test_a_worker_splits_its_model_and_keeps_the_split_when_it_restarts(three):
    want = greta.LLM(three, "cpu").generate([[1, 2]], **SAMPLED)
    with WorkerPool(three, "cpu+cpu", layers=[1, 2], max_batch=1, prefill_chunk=16) as pool:
        (worker,) = pool.workers
        assert (pool.checkout("cpu:0"), worker.device) == (worker, "cpu:0+cpu:0")
        os.kill(worker.pid, signal.SIGKILL)
        until(lambda: worker.restarts and worker.state == "ready")
        assert worker._facts.layout.layers == (1, 2)
        assert worker.generate([[1, 2]], **SAMPLED) == want


def test_replicas_may_each_have_several_devices(machine):
    for card in range(4):
        machine.amd(card, 90402, 196_000)
        machine.offer("rocm", "MI300X", card, 196_000)
    ids = [f"rocm:{index}" for index in range(4)]
    assert replicas_of("rocm:0+rocm:1,rocm:2+rocm:3") == [ids[:2], ids[2:]]
    assert replicas_of("rocm:all") == [[id] for id in ids]
    assert replicas_of("auto", "rocm:all") == [ids]
    with pytest.raises(greta.InvalidArgument, match=r"as in rocm:0\+rocm:1"):
        replicas_of("rocm:all", "rocm:0,rocm:1")


def test_a_ray_replica_splits_its_model_over_the_visible_cards(monkeypatch):
    cards = tuple(greta.hardware.Gpu(backend="rocm", index=i, name="MI300X") for i in (0, 1))
    found = replace(greta.hardware.detect(), cuda=None, rocm=greta.hardware.Rocm(devices=cards))
    monkeypatch.setattr(greta.hardware, "detect", lambda: found)
    monkeypatch.setenv("HIP_VISIBLE_DEVICES", "4,5")
    assert cluster.assigned("auto", 2) == "rocm:0+rocm:1"
    with pytest.raises(greta.DeviceUnavailable, match=r"exactly 4 .* num_gpus=4"):
        cluster.assigned("auto", 4)
