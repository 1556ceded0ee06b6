"""Settings, as people really write them."""

import pytest

import greta
from greta.config import Settings, settings

TOML = """# Our machines
prefer = ["cuda:1", "cpu"]
cuda_visible_devices = "0,1"
min_gpu_memory_mb = 4096
cache_detection = false
"""
MEANT = Settings(("cuda:1", "cpu"), "0,1", None, 4096, False, False)


def test_the_defaults(machine):
    assert settings() == Settings((), None, None, 2048, False, True)


def test_arguments_then_variables_then_the_nearest_file(machine):
    machine.write({"greta.toml": TOML, "a/b/keep": ""})
    machine.patch.chdir(machine.path("a/b"))
    assert settings() == MEANT
    machine.set(GRETA_MIN_GPU_MEMORY_MB=" 1 ", GRETA_PREFER="ROCm, cpu", GRETA_CACHE_DETECTION="")
    assert settings() == Settings(("rocm", "cpu"), "0,1", None, 1, False, False)
    assert settings({"min_gpu_memory_mb": 0, "prefer": None}).min_gpu_memory_mb == 0
    assert settings({"prefer": "auto", "cuda_visible_devices": 3}).prefer == ()


@pytest.mark.parametrize(
    "data",
    [
        TOML.encode("utf-8-sig"),
        TOML.encode("utf-16"),
        TOML.replace("\n", "\r\n").encode(),
        TOML.replace("\n", "\r").encode(),
        TOML.replace(" = ", "\xa0= "),
        f"[hardware]\n{TOML}",
        TOML.replace("prefer", "Prefer").replace("min_gpu_", "min-gpu-"),
        TOML.replace('["cuda:1", "cpu"]', '" CUDA:1, Cpu"').replace('"0,1"', "[0, 1]"),
        TOML.replace("4096", '"4096"').replace("false", '"Off"'),
        TOML.replace("false", "False  # for now"),
    ],
)
def test_a_file_reads_the_same_however_it_was_saved(machine, data):
    machine.write({"greta.toml": data})
    assert settings() == MEANT


@pytest.mark.parametrize(
    ("data", "message"),
    [
        ('prefers = "cpu"', r"prefers in .*greta.toml is no setting; did you mean prefer\?"),
        ('[hardwre]\nprefer = "cpu"', "hardwre in .* is no setting"),
        ('prefer = "gpu"', "prefer in .* is 'gpu'; set it to one or more of auto"),
        ("min_gpu_memory_mb = -1", "is -1; set it to a whole number of MiB"),
        ('min_gpu_memory_mb = "2 GB"', "is '2 GB'"),
        ("min_gpu_memory_mb = true", "is True"),
        ('cuda_visible_devices = "first"', "indices or UUIDs"),
        ('cache_detection = "maybe"', "true or false"),
        ('prefer = "cpu"\n[hardware]\nprefer = "cuda"', "gives prefer two values"),
        ("prefer = cpu", r"not valid TOML.*line 1.*'prefer = cpu'.*straight quotes"),
        ("prefer = \u201ccpu\u201d", "straight quotes"),
        (b"# caf\xe9", "not UTF-8"),
    ],
)
def test_a_mistake_in_the_file_is_named(machine, data, message):
    machine.write({"greta.toml": data})
    with pytest.raises(greta.InvalidArgument, match=message) as refusal:
        greta.device("cpu")
    assert greta.hardware.detect().warnings == (str(refusal.value),)


def test_a_mistake_in_a_variable_or_an_argument_is_named(machine):
    with pytest.raises(greta.InvalidArgument, match="argument min_gpu_memory is no setting"):
        greta.hardware.detect(min_gpu_memory=1)
    with pytest.raises(greta.InvalidArgument, match=r"pass it to greta\.LLM"):
        greta.device("cpu", graphs=False)
    machine.set(GRETA_SOMEONE_ELSES="1", GRETA_DETECT_ON_STARTUP="2")
    with pytest.raises(greta.InvalidArgument, match="GRETA_DETECT_ON_STARTUP is '2'"):
        greta.device()
    machine.set(GRETA_DETECT_ON_STARTUP=None, GRETA_PREFFER="cpu")
    with pytest.raises(greta.InvalidArgument, match=r"GRETA_PREFFER .* mean GRETA_PREFER\?"):
        greta.device()
