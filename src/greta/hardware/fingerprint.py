"""What decides the bits of a result on this machine."""

from collections.abc import Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from greta import config
from greta.config import Arguments
from greta.drivers.cpu import kernels_path
from greta.drivers.vulkan import adapters
from greta.errors import Error
from greta.hardware import detection, opening, parsing, selection, software
from greta.hardware.records import Gpu
from greta.version import __version__

if TYPE_CHECKING:
    from typing_extensions import Unpack


def identity(
    device: str | Sequence[str] = "auto", **arguments: "Unpack[Arguments]"
) -> dict[str, Any]:
    """The facts to compare before expecting the same bits of two runs on that device.

    Every key is always there, and no value changes with the machine's load.
    """
    settings, warnings = config.lenient_settings(arguments)
    found = detection.survey(settings, warnings)
    automatic = device == "auto"
    gpu = found.find(found.selected) if automatic else selection.resolve(device, settings).gpu
    target, compiler = _gpu_code(gpu) if gpu else _cpu_code()
    return {
        "platform": found.platform,
        "accelerator": gpu.backend if gpu else "cpu",
        "cuda_version": found.cuda and found.cuda.version,
        "cudnn_version": found.cuda and found.cuda.cudnn_version,
        "gpu_count": found.gpu_count,
        "cpu_features": list(found.cpu.features),
        "cpu_kernels": None if gpu else target,
        "gpu_name": gpu and gpu.name,
        "gpu_architecture": target if gpu else None,
        "driver_version": gpu and gpu.driver_version,
        "compiler_version": compiler,
        "greta_version": __version__,
    }


def _gpu_code(gpu: Gpu) -> tuple[str | None, str | None]:
    """What the kernels are built for, and what builds them."""
    if gpu.backend in ("cuda", "rocm"):
        capability = gpu.compute_capability and f"sm_{gpu.compute_capability.replace('.', '')}"
        return capability or gpu.effective_gfx_target, f"triton {software.triton_version()}"
    adapter = adapters()[gpu.index or 0]
    matrices = f"matrices of {adapter.matrix_size}" if adapter.matrix_size else "no matrices"
    slang = software.distribution_version("slangpy")
    target = f"{gpu.pci_id}, subgroups of {adapter.subgroup_size}, {matrices}"
    return target, slang and f"slangpy {slang}"


def _cpu_code() -> tuple[str | None, str | None]:
    """The CPU's instruction set, and the compiler version that is embedded in its library."""
    with suppress(Error, OSError):
        kernels = opening.cpu_kernels()
        text = kernels_path(kernels).read_bytes().decode("latin-1")
        clang = parsing.find(r"clang version ([0-9.]+)", text)
        gcc = parsing.find(r"GCC: \([^\0]*\) ([0-9.]+)", text)
        return kernels, f"clang {clang}" if clang else gcc and f"gcc {gcc}"
    return None, None
