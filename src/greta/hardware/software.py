"""The compilers and libraries that are installed, found without importing or loading any."""

import importlib.util
import os
import sys
from pathlib import Path

from greta.hardware import parsing, system

_TRITON_FROM, _TRITON_BEFORE = (3, 6), (3, 10)


def _package(name: str) -> Path | None:
    try:
        spec = importlib.util.find_spec(name)
    except (ImportError, ValueError):
        return None
    return Path(spec.origin).parent if spec and spec.origin else None


def distribution_version(name: str) -> str | None:
    from importlib import metadata  # It is slow to import, and seldom needed.

    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def triton_version() -> str | None:
    """Read from Triton's source, as PyTorch ships the package under several names."""
    if (folder := _package("triton")) is None:
        return None
    source = (folder / "__init__.py").read_text("utf-8", "replace")
    return parsing.find(r"""__version__ *= *["']([^"']+)""", source) or "unknown"


def missing_compiler(kind: str) -> str | None:
    """Why this installation cannot build the back end's kernels, if it cannot."""
    if kind == "vulkan":
        if importlib.util.find_spec("slangpy"):
            return None
        return "the Slang compiler is not installed; run `pip install slangpy`"
    version = triton_version()
    if version and _TRITON_FROM <= parsing.version(version) < _TRITON_BEFORE:
        return None
    found = f"is {version}" if version else "is not installed"
    return (
        f"{kind} needs Triton 3.6 to 3.9, which {found}; "
        f'run `pip install ".[{kind}]"` in greta\'s checkout'
    )


def assembler_version() -> str | None:
    """The CUDA release of the ptxas that Triton turns PTX into machine code with."""
    folder = _package("triton")
    bundled = folder and str(folder / "backends/nvidia/bin/ptxas")
    program = os.environ.get("TRITON_PTXAS_PATH") or bundled
    return parse_release(system.text_of(program, ["--version"])) if program else None


def _toolkits() -> list[str]:
    roots = os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH"), "/usr/local/cuda", "/opt/cuda"
    return [root for root in roots if root]


def toolkit_version() -> str | None:
    folders = [f"{root}/bin" for root in _toolkits()]
    return parse_release(system.text_of("nvcc", ["--version"], folders))


def parse_release(text: str) -> str | None:
    return parsing.find(r"release ([0-9]+\.[0-9]+)", text)


def cudnn_version() -> str | None:
    """The version of a cuDNN wheel in this environment, else of the system's headers or library."""
    for folder in sys.path:
        for path in system.glob(folder or ".", "nvidia_cudnn_cu*.dist-info"):
            return parsing.find(r"-([0-9]+\.[0-9]+\.[0-9]+)", os.path.basename(path))
    for root in (sys.prefix, *_toolkits(), "/usr"):
        for pattern in ("include/cudnn_version*.h", "include/*/cudnn_version*.h"):
            for path in system.glob(root, pattern):
                if version := parse_cudnn_header(system.read(path)):
                    return version
        for pattern in ("lib*/libcudnn.so.*.*.*", "lib/*-linux-gnu/libcudnn.so.*.*.*"):
            for path in reversed(system.glob(root, pattern)):
                return path.rpartition(".so.")[2]
    return None


def parse_cudnn_header(text: str) -> str | None:
    names = "MAJOR", "MINOR", "PATCHLEVEL"
    parts = [parsing.find(rf"#\s*define\s+CUDNN_{name}\s+([0-9]+)", text) for name in names]
    return ".".join(filter(None, parts)) if all(parts) else None
