"""CUDA C to cubin and hsaco, through NVRTC and hipRTC, whose interfaces differ only in names."""

import ctypes
import importlib.util
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from greta import telemetry
from greta.compilers import cache as disk
from greta.compilers.source import Source
from greta.drivers.vendor.api import open_library
from greta.drivers.vendor.hip import rocm_library, rocm_roots
from greta.errors import CompileError

# Instantiated with the kernel's type, this template's mangled name reveals the parameter types.
_PROBE = "\ntemplate <class Kernel> __device__ int greta_signature;\n"

# hipRTC has most of what these headers declare built in.
_HIP_HEADERS = {
    "cuda_runtime.h": "\n",
    "cuda_fp16.h": "\n",
    "cuda_bf16.h": "#include <hip/hip_bf16.h>\nusing __nv_bfloat16 = __hip_bfloat16;\n",
}


class Compiled(NamedTuple):
    code: bytes
    symbol: str
    parameters: list[str]  # their types, such as "float const*"


def build(source: Source, name: str, architecture: str, options: Sequence[str] = ()) -> Compiled:
    """Compile the `__global__` function `name`, which may be a template instantiation."""
    compiler = _nvrtc() if architecture.startswith("sm_") else _hiprtc()
    key = disk.key(compiler.identity, source.digest(), name, architecture, *options)
    if not (entry := disk.read(key)):
        with telemetry.timer("kernel.compiled", kernel=name):
            code, symbol, parameters = compiler.compile(source, name, architecture, options)
        entry = json.dumps([symbol, parameters]).encode() + b"\n" + code
        disk.write(key, entry)
    facts, _, code = entry.partition(b"\n")
    return Compiled(code, *json.loads(facts))


class _Compiler:
    def __init__(
        self,
        library: Any,
        prefix: str,
        target_option: str,
        product: str,
        folders: Sequence[Path],
        headers: Mapping[str, str],
    ) -> None:
        self._library, self._prefix, self._product = library, prefix, product
        self._target_option, self._folders, self._headers = target_option, folders, headers
        major, minor = c_int(), c_int()
        self._call("Version", byref(major), byref(minor))
        self.identity = f"{prefix} {major.value}.{minor.value} {_file_of(library)}"

    def compile(
        self, source: Source, name: str, architecture: str, options: Sequence[str]
    ) -> Compiled:
        program, probe = c_void_p(), f"&greta_signature<decltype({name})>"
        # With this line, messages name the user's file and not a copy of it.
        text = f"#line 1 {json.dumps(source.name, ensure_ascii=False)}\n{source.text}"
        text += f'\n#line 1 "greta"{_PROBE}'
        headers = (len(self._headers), _strings(self._headers.values()), _strings(self._headers))
        self._call("CreateProgram", byref(program), os.fsencode(text), b"kernel.cu", *headers)
        try:
            for expression in (name, probe):
                self._call("AddNameExpression", program, expression.encode())
            includes = (f"-I{folder}" for folder in (source.folder, *self._folders) if folder)
            flags = [f"{self._target_option}={architecture}", *includes, *options]
            if self._call("CompileProgram", program, len(flags), _strings(flags)):
                log = self._fetch("ProgramLog", program).rstrip(b"\0\n").decode(errors="replace")
                raise CompileError(f"{name} did not compile for {architecture}:\n{log}")
            symbol, signature = (self._lowered(program, e) for e in (name, probe))
            return Compiled(self._fetch(self._product, program), symbol, _parameters(signature))
        finally:
            self._call("DestroyProgram", byref(program))

    def _call(self, function: str, *arguments: Any) -> int:
        return int(self._library[self._prefix + function](*arguments))

    def _fetch(self, what: str, program: c_void_p) -> bytes:
        size = c_size_t()
        self._call(f"Get{what}Size", program, byref(size))
        buffer = ctypes.create_string_buffer(size.value + 1)
        self._call(f"Get{what}", program, buffer)
        return buffer.raw[: size.value]

    def _lowered(self, program: c_void_p, expression: str) -> str:
        symbol = c_char_p()
        self._call("GetLoweredName", program, expression.encode(), byref(symbol))
        if not symbol.value:
            raise CompileError(f"the compiled code has no {expression}; is it __global__?")
        return symbol.value.decode()


def _strings(texts: Any) -> Any:
    return (c_char_p * len(texts))(*map(os.fsencode, texts))


def _parameters(mangled: str) -> list[str]:
    """The parameter types in the probe's name, such as "greta_signature<void (float*, int)>"."""
    demangle = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangle.restype = c_void_p
    address = c_void_p(demangle(mangled.encode(), None, None, None))
    readable = ctypes.string_at(address).decode() if address else mangled
    ctypes.CDLL(None).free(address)
    if not (listed := re.fullmatch(r"greta_signature<void \((.*)\)( noexcept)?>", readable)):
        raise CompileError(f"a kernel is a __global__ function that returns void, not {readable}")
    parameters, depth = [""], 0
    for character in listed[1]:
        depth += (character in "<(") - (character in ">)")
        if character == "," and not depth:
            parameters.append("")
        else:
            parameters[-1] += character
    return [parameter.strip() for parameter in parameters if parameter]


def _file_of(library: Any) -> str:
    """The loaded library's file name. It has the full version, which hipRTC does not report."""
    stem = Path(library._name).name.partition(".")[0]
    with suppress(OSError):
        if found := re.search(rf"/({stem}\.so\S*)", Path("/proc/self/maps").read_text()):
            return found[1]
    return ""


def _package_folders(name: str) -> Iterator[Path]:
    if package := importlib.util.find_spec(name):
        yield from map(Path, package.submodule_search_locations or ())


@cache
def _nvrtc() -> _Compiler:
    """NVRTC from CUDA_HOME or CUDA_PATH, else from pip's packages, else from the system."""
    roots = [Path(root) for root in map(os.environ.get, ("CUDA_HOME", "CUDA_PATH")) if root]
    roots += (root for pip in _package_folders("nvidia") for root in sorted(pip.iterdir()))
    roots.append(Path("/usr/local/cuda"))
    found = [path for root in roots for path in sorted(root.glob("lib*/libnvrtc.so.*"))[:1]]
    try:
        library = open_library([*map(str, found), "libnvrtc.so.13", "libnvrtc.so.12"])
        home = Path(library._name).parent
        for builtins in home.glob("libnvrtc-builtins.so.*") if home.is_absolute() else ():
            ctypes.CDLL(str(builtins))  # NVRTC loads this library by its bare name.
    except OSError as error:
        raise CompileError(
            f"CUDA C needs NVRTC, which is not installed ({error}); run `pip install "
            "nvidia-cuda-nvrtc`, or nvidia-cuda-nvrtc-cu12 for a driver older than 580"
        ) from None
    # For cuda_fp16.h and the like. Triton's wheel has them too.
    folders = [home.parent / "include"] * home.is_absolute()
    folders += (triton / "backends/nvidia/include" for triton in _package_folders("triton"))
    return _Compiler(library, "nvrtc", "--gpu-architecture", "CUBIN", folders, {})


@cache
def _hiprtc() -> _Compiler:
    try:
        library = open_library(rocm_library("hiprtc"))
    except OSError as error:
        raise CompileError(
            f"CUDA C on an AMD GPU needs hipRTC, which is not installed ({error}); install ROCm's "
            "HIP runtime, and set ROCM_PATH if it is not in /opt/rocm"
        ) from None
    folders = [root / "include" for root in rocm_roots()]
    return _Compiler(library, "hiprtc", "--offload-arch", "Code", folders, _HIP_HEADERS)
