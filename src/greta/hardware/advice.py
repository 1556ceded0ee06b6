"""What to install for the GPUs that a machine has."""

import re
from collections.abc import Sequence

from greta.hardware import parsing
from greta.hardware.records import Cuda, Gpu, Rocm

_TORCH_TARGETS = re.compile(r"gfx(908|90a|942|950|1030|110[012]|115[01]|120[01])")


def extra(gpus: Sequence[Gpu]) -> str | None:
    """The pip extra that these GPUs need. Vulkan, which serves every other GPU, needs none."""
    for gpu in gpus:
        capability = parsing.version(gpu.compute_capability) or (8, 0)
        if gpu.backend == "cuda" and capability >= (8, 0):
            return "cuda"
    return "rocm" if any(gpu.is_instinct for gpu in gpus) else None


def torch_variant(platform: str, cuda: Cuda | None, rocm: Rocm | None) -> str:
    """The name of a build of PyTorch. Its wheels bring their own runtime, so the driver decides."""
    if platform.startswith("macos"):
        return "default"
    if cuda and (cards := (*cuda.devices, *cuda.hidden)):
        driver = parsing.version(cuda.version) or (12, 0)
        capabilities = [parsing.version(gpu.compute_capability) or (8, 0) for gpu in cards]
        if driver >= (13, 0) and min(capabilities) >= (7, 5):
            return "cu130"
        if driver >= (12, 0):
            return "cu128" if max(capabilities) >= (10, 0) else "cu126"
        return "cu118"
    if rocm and platform.startswith("linux"):
        targets = (gpu.effective_gfx_target or "" for gpu in (*rocm.devices, *rocm.hidden))
        if any(map(_TORCH_TARGETS.fullmatch, targets)):
            return f"rocm{rocm.version or ''}"
    return "cpu"
