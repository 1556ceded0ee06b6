"""Slang to SPIR-V, through the C interface of the compiler library in the slangpy wheel.

slangpy itself is never imported: its Python API wants a device of its own.
"""

import ctypes
import importlib.util
import os
import re
import threading
from collections.abc import Mapping, Sequence
from ctypes import c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any

from greta import telemetry
from greta.compilers import cache as disk
from greta.compilers import spirv
from greta.compilers.source import Source
from greta.errors import CompileError, InvalidArgument

_OPTIONS = ("-O1", "-force-glsl-scalar-layout")
_PRECISE_OPTIONS = ("-O0", *_OPTIONS[1:])  # The optimiser folds (x * a) * b, in any float mode.
_TARGET_SPIRV, _LANGUAGE_SLANG, _STAGE_COMPUTE = 6, 1, 6
_SIGNATURES: dict[str, tuple[Any, ...]] = {  # the result, then the parameters
    "spCreateSession": (c_void_p, c_char_p),
    "spCreateCompileRequest": (c_void_p, c_void_p),
    "spDestroyCompileRequest": (None, c_void_p),
    "spAddCodeGenTarget": (c_int, c_void_p, c_int),
    "spProcessCommandLineArguments": (c_int, c_void_p, c_void_p, c_int),
    "spAddTranslationUnit": (c_int, c_void_p, c_int, c_char_p),
    "spAddTranslationUnitSourceString": (None, c_void_p, c_int, c_char_p, c_char_p),
    "spAddEntryPoint": (c_int, c_void_p, c_int, c_char_p, c_int),
    "spCompile": (c_int, c_void_p),
    "spGetDiagnosticOutput": (c_char_p, c_void_p),
    "spGetEntryPointCode": (c_void_p, c_void_p, c_int, ctypes.POINTER(c_size_t)),
}
_ENTRY_POINT = re.compile(r"\[\s*numthreads\b[^;{]*?\bvoid\s+(\w+)")
_lock = threading.Lock()  # A Slang session serves one thread at a time.


def build(
    source: Path,
    defines: Mapping[str, object],
    precise: bool = False,
    generated: str = "",
    steady: bool = False,
) -> bytes:
    """The SPIR-V of a file's `main`, from the cache if possible. Includes lie beside the file.

    If `precise`, neither Slang nor the driver may fuse or reorder float operations. `steady`
    forbids only the driver to do so, which gives a file's variants the same bits. `generated` is
    appended to the file's text, as the order of declarations does not matter in Slang.
    """
    symbols = (f"-D{name}={value}" for name, value in sorted(defines.items()))
    options = (*(_PRECISE_OPTIONS if precise else _OPTIONS), *symbols)
    name = disk.key(source.name, _sources(source.parent), generated, _library_path().name, *options)
    text = source.read_text("utf-8") + generated
    code = _cached(name, Source(text, str(source)), "main", options)
    return spirv.forbid_contraction(code) if precise or steady else code


def build_source(source: Source, entry: str, flags: Sequence[str]) -> bytes:
    """The SPIR-V of a user's kernel."""
    options = (*_OPTIONS, *flags)
    name = disk.key(source.digest(), entry, _library_path().name, *options)
    return _cached(name, source, entry, options)


def version(folder: Path) -> str:
    """A hash of the compiler's version and of the Slang sources in `folder`."""
    return disk.key(_sources(folder), _library_path().name)


def entry_point(source: Source) -> str:
    found: list[str] = _ENTRY_POINT.findall(source.code())
    if len(found) != 1:
        raise InvalidArgument(
            f"{source.name} has {len(found)} functions with [numthreads] {found}; name one"
        )
    return found[0]


def _cached(name: str, source: Source, entry: str, options: tuple[str, ...]) -> bytes:
    code = disk.read(name)
    if code is None:
        kernel = Path(source.name).stem if entry == "main" else entry
        with _lock, telemetry.timer("kernel.compiled", kernel=kernel):
            code = _compile(source, entry, options)
        disk.write(name, code)
    return spirv.share_workgroup_memory(code)


@cache
def _sources(folder: Path) -> str:
    return disk.key(*(path.read_bytes() for path in sorted(folder.glob("*.slang"))))


@cache
def _library_path() -> Path:
    """The file's name carries the compiler's version."""
    package = importlib.util.find_spec("slangpy")
    for folder in (package and package.submodule_search_locations) or ():
        for path in Path(folder).glob("*slang-compiler*"):
            return path
    raise CompileError(
        "Vulkan kernels need the Slang compiler, which is not installed; "
        'run `pip install slangpy`, or use the device "cpu"'
    )


@cache
def _session() -> tuple[ctypes.CDLL, int]:
    for optimizer in _library_path().parent.glob("*slang-glslang*"):
        # Slang loads it by name, from paths that on Windows omit this folder.
        ctypes.CDLL(str(optimizer))
    library = ctypes.CDLL(str(_library_path()))
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    return library, library.spCreateSession(None)


def _compile(source: Source, entry: str, options: tuple[str, ...]) -> bytes:
    slang, session = _session()
    request = slang.spCreateCompileRequest(session)
    try:
        slang.spAddCodeGenTarget(request, _TARGET_SPIRV)  # The "-target" option yields no code.
        arguments = (c_char_p * len(options))(*map(str.encode, options))
        status = slang.spProcessCommandLineArguments(request, arguments, len(options))
        unit = slang.spAddTranslationUnit(
            request, _LANGUAGE_SLANG, os.fsencode(Path(source.name).stem)
        )
        slang.spAddTranslationUnitSourceString(
            request, unit, *map(os.fsencode, (source.name, source.text))
        )
        slang.spAddEntryPoint(request, unit, entry.encode(), _STAGE_COMPUTE)
        if status < 0 or slang.spCompile(request) < 0:
            report = slang.spGetDiagnosticOutput(request).decode(errors="replace")
            raise CompileError(f"{source.name} did not compile with {' '.join(options)}:\n{report}")
        size = c_size_t()
        code = slang.spGetEntryPointCode(request, 0, ctypes.byref(size))
        return ctypes.string_at(code, size.value)
    finally:
        slang.spDestroyCompileRequest(request)
