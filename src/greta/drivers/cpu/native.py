"""The ctypes binding of `runtime.cpp`."""

import ctypes
import hashlib
import importlib.util
from ctypes import POINTER, c_bool, c_char_p, c_double, c_size_t, c_uint64, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from greta import host
from greta.errors import DeviceUnavailable


class Command(ctypes.Structure):
    """`Command` of thread_pool.h."""

    _fields_ = (
        ("kernel", c_void_p),
        ("arguments", c_void_p),
        ("end", c_uint64),
        ("after", c_uint64),
    )


class Relocatable(ctypes.Structure):
    """`Relocatable` of relocatable.h. It keeps its arrays alive."""

    _fields_ = (
        ("commands", POINTER(Command)),
        ("words", POINTER(c_uint64)),
        ("pointers", POINTER(c_uint64)),
        ("command_count", c_size_t),
        ("word_count", c_size_t),
        ("pointer_count", c_size_t),
        ("brief", c_bool),
    )


_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the parameters
    "greta_instruction_sets": (c_char_p,),
    "greta_allocate": (c_void_p, c_size_t, c_size_t),
    "greta_free": (None, c_void_p),
    "greta_pool_create": (c_void_p, c_size_t),
    "greta_pool_abandon": (None, c_void_p),
    "greta_pool_destroy": (None, c_void_p),
    "greta_queue_create": (c_void_p, c_void_p),
    "greta_queue_stop": (None, c_void_p),
    "greta_queue_destroy": (None, c_void_p),
    "greta_queue_follow": (None, c_void_p, c_void_p, c_uint64),
    "greta_queue_submit": (None, c_void_p, c_void_p, c_size_t, c_uint64),
    "greta_queue_run": (None, c_void_p, c_void_p, c_size_t, c_uint64),
    "greta_queue_replay": (c_bool, c_void_p, c_void_p, c_char_p, c_uint64),
    "greta_queue_completed": (c_uint64, c_void_p),
    "greta_queue_wait": (c_bool, c_void_p, c_uint64, c_double),
}


def library_path(name: str) -> Path:
    """One of the shared libraries that were built when greta was installed."""
    package = importlib.util.find_spec("greta")
    assert package is not None
    # An editable install spreads the package over the source tree and site-packages.
    file = f"libgreta_{name}{host.LIBRARY_SUFFIX}"
    for folder in package.submodule_search_locations or ():
        if (path := Path(folder, "lib", file)).exists():
            return path
    raise DeviceUnavailable(
        f"the CPU library {file} was not built; run `pip install .` in the checkout"
    )


def kernels_path(instruction_set: str) -> Path:
    """The kernel library of an instruction set. avx512_bf16, for example, is in avx512's."""
    return library_path(f"kernels_{instruction_set.partition('_')[0]}")


def check_sources(package: Path, digests: Path) -> None:
    """Only an editable install has C++ sources, which may have changed since they were built."""
    found = {
        f"{hashlib.sha256(path.read_bytes()).hexdigest()} {path.relative_to(package).as_posix()}"
        for path in package.glob("*/cpu/*")
        if path.suffix in (".cpp", ".h")
    }
    built = set(digests.read_text("utf-8").splitlines()) if found and digests.exists() else found
    if changed := sorted(line.partition(" ")[2] for line in found ^ built):
        raise DeviceUnavailable(
            f"{package / changed[0]} has changed since the CPU libraries were built; run "
            "`pip install -e .` in the checkout again"
        )


@cache
def library() -> ctypes.CDLL:
    path = library_path("runtime")
    check_sources(Path(__file__).parents[2], path.with_name("sources.txt"))
    loaded = ctypes.CDLL(str(path))
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, parameters
    return loaded


def instruction_sets() -> tuple[str, ...]:
    """The instruction sets that this processor can run, the default first."""
    return tuple(library().greta_instruction_sets().decode().split())
