"""CUDA C, on NVIDIA and on AMD."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from greta import dtypes
from greta.compilers import rtc
from greta.compilers.programs import program
from greta.compilers.source import Source
from greta.custom.language import Prepared
from greta.custom.signature import Parameter
from greta.drivers.protocol import Binary
from greta.dtypes import DType
from greta.errors import InvalidArgument, Unsupported
from greta.runtime.work import Work

# Keyed by the compiler's type names, in which typedefs are resolved.
_SCALARS: dict[str, DType] = {
    **dict.fromkeys(("__half", "_Float16", "half"), dtypes.float16),
    **dict.fromkeys(("__nv_bfloat16", "__hip_bfloat16", "hip_bfloat16"), dtypes.bfloat16),
    **{name: np.dtype(code) for name, code in dict(float="f4", double="f8", bool="?").items()},
    **{
        f"{sign}{name}": np.dtype(f"{kind}{size}")
        for name, size in {"char": 1, "short": 2, "int": 4, "long": 8, "long long": 8}.items()
        for sign, kind in (("", "i"), ("signed ", "i"), ("unsigned ", "u"), ("u", "u"))
    },
}
_VECTOR = re.compile(r"(?:HIP_vector_type<)?(.+?)(?:, )?([1-4])(?:u>)?")  # such as float4
_FUNCTION = re.compile(r"__global__\b[^;{]*?\b(?!__\w+__\b)(\w+)\s*\(")


class CudaC:
    title = "CUDA C"
    backends = ("cuda", "rocm")

    def __init__(self, source: Source, name: str | None, flags: Sequence[str]) -> None:
        found = list(dict.fromkeys(_FUNCTION.findall(source.code())))
        if name is None and len(found) != 1:
            raise InvalidArgument(
                f"{source.name} has {len(found)} __global__ functions {found}; name one"
            )
        self.name = name or found[0]
        self._source, self._flags = source, flags
        self._built: dict[str, tuple[Binary, list[Parameter]]] = {}

    def bind(
        self, positional: tuple[Any, ...], named: dict[str, Any], work: Work
    ) -> dict[str, Any]:
        _, parameters = self._build(work.info.target)
        if named or len(positional) != len(parameters):
            raise InvalidArgument(
                f"{self.name} takes ({', '.join(p.declared for p in parameters)}), by position; "
                f"got {len(positional)} arguments" + f", and {', '.join(named)}" * bool(named)
            )
        return {p.name: value for p, value in zip(parameters, positional, strict=True)}

    def prepare(self, arguments: dict[str, Any], work: Work) -> Prepared:
        binary, parameters = self._build(work.info.target)
        packed = {p.name: p.take(self.name, arguments[p.name]) for p in parameters}
        loaded = program(work.device, binary, lambda: binary)
        loaded.name = self.name
        return Prepared(loaded, packed)

    def _build(self, target: str) -> tuple[Binary, list[Parameter]]:
        if target not in self._built:
            code, symbol, types = rtc.build(self._source, self.name, target, self._flags)
            parameters = [self._parameter(f"argument {i}", t) for i, t in enumerate(types, 1)]
            self._built[target] = Binary(symbol, code), parameters
        return self._built[target]

    def _parameter(self, name: str, declared: str) -> Parameter:
        if not declared.endswith("*"):
            if declared not in _SCALARS:
                raise Unsupported(
                    f"{self.name}: {name} is a {declared}, but greta passes only numbers and "
                    "pointers; pass its members one by one"
                )
            return Parameter(name, declared, _SCALARS[declared])
        const = bool(re.search(r" const( volatile)?\*$", declared))
        element, count = re.sub(r"( const)?( volatile)?\*$", "", declared), 1
        if element not in _SCALARS and (vector := _VECTOR.fullmatch(element)):
            element, count = vector[1], int(vector[2])
        dtype = None if element == "char" else _SCALARS.get(element)
        alignment = 1 if dtype is None else min(16, dtype.itemsize * (count & -count))
        return Parameter(name, declared, dtype, pointer=True, const=const, alignment=alignment)
