"""The released interface. Whatever is added here has to be kept."""

import builtins
import re
from importlib import import_module

import pytest
import typer

import greta
from greta.cli import application
from tests.support.paths import ROOT

NAMES = {
    "greta": """
        Attention Blocks CaptureError Closed CompileError Completion Device DeviceLost
        DeviceUnavailable Error Event GEMM GatedMLP Graph GretaAttention GretaGEMM GretaGraph
        GretaMemory GretaNorm GretaStream InvalidArgument KVCache Kernel LLM Linear Memory
        MixtureOfExperts ModelError Norm OutOfMemory Plan Profile Stream Tensor Unsupported Weight
        add attention cast copy device embedding fill from_dlpack gated_mlp gemm hardware layer_norm
        linear mixture_of_experts mul paged_attention plan profile rms_norm rope rope_cache sample
        softmax telemetry
        argmax clip concat cumulative_sum equal erf exp fuse gelu isfinite log maximum mean minimum
        relu rsqrt sigmoid silu sqrt stack take tanh top_k where""",
    "greta.hardware": """
        Cpu Cuda Gpu Hardware Mps Rocm Vulkan
        capabilities clear_cache detect identity info select select_with_fallback""",
    "greta.telemetry": "counters subscribe",
    "greta.serve": "Worker WorkerLost WorkerPool ray_app",
    "greta.interop.torch": "attention layer_norm linear rms_norm switch",
    "greta.interop.jax": "attention layer_norm linear rms_norm",
}
MODEL = "--model --device --revision --quantize --numerics --split --layers --experts-device "
FLAGS = {
    "run": MODEL
    + """prompt --context --system --max-tokens --temperature --top-k --top-p --min-p --seed
        --no-think --no-graphs --locked --profile --receipt --cache-format --speculate""",
    "serve": MODEL
    + """--replicas --host --port --api-key --locked --context --max-batch --prefill-chunk
        --cache-tokens --max-queue --max-body --drain-seconds --allow-origin --no-graphs
        --cache-format --speculate --receipt""",
    "bench": MODEL + "--prefill --decode --repeats --tune --json --profile",
    "devices": "--json --markdown",
    "check": MODEL + "--receipt --against --all",
    "lock": MODEL + "--check --file --cache-format",
}


@pytest.mark.parametrize("name", NAMES)
def test_the_exported_names_are_these_and_are_in_the_reference(name):
    module, wanted = import_module(name), set(NAMES[name].split())
    assert set(module.__all__) == wanted
    assert [each for each in wanted if not getattr(module, each).__doc__] == []
    reference = ROOT.joinpath("docs/api.md").read_text("utf-8")
    assert wanted <= set(re.findall(r"`(\w+)`", reference))


def test_importing_everything_hides_no_builtin():
    assert set(dir(greta)) - set(greta.__all__) == {"abs", "max", "min", "sum"}
    assert not set(greta.__all__) & set(dir(builtins))


def test_the_commands_and_their_flags_are_these():
    def flags(command):
        return {flag for parameter in command.params for flag in parameter.opts}

    root = typer.main.get_command(application())
    assert flags(root) == {"--version"}
    assert {name: flags(command) for name, command in root.commands.items()} == {
        name: set(listed.split()) for name, listed in FLAGS.items()
    }
