"""Slang, on Vulkan. A kernel's parameters are its push constants."""

import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

from greta.compilers import reflection, slang
from greta.compilers.programs import program
from greta.compilers.source import Source
from greta.custom.language import Prepared, Triple
from greta.custom.signature import Parameter, bind
from greta.drivers.protocol import Binary
from greta.errors import Unsupported
from greta.runtime.work import Work

_MOST_BYTES = 124


class _Built(NamedTuple):
    binary: Binary
    parameters: list[Parameter]
    signature: inspect.Signature
    block: Triple


class Slang:
    title = "Slang"
    backends = ("vulkan",)

    def __init__(self, source: Source, name: str | None, flags: Sequence[str]) -> None:
        self.name = name or slang.entry_point(source)
        self._source, self._flags = source, flags
        self._built: _Built | None = None

    def bind(
        self, positional: tuple[Any, ...], named: dict[str, Any], work: Work
    ) -> dict[str, Any]:
        return bind(self.name, self._build().signature, positional, named)

    def prepare(self, arguments: dict[str, Any], work: Work) -> Prepared:
        binary, parameters, _, block = self._build()
        packed = {p.name: p.take(self.name, arguments[p.name]) for p in parameters}
        return Prepared(program(work.device, binary, lambda: binary), packed, block)

    def _build(self) -> _Built:
        if self._built is None:
            code = slang.build_source(self._source, self.name, self._flags)
            shader = reflection.reflect(code)
            if shader.resources:
                raise Unsupported(
                    f"{self.name} binds {', '.join(shader.resources)}, but greta passes tensors by "
                    "address; make each a parameter of the function, such as `uniform float* x`"
                )
            parameters = self._parameters(shader.constants)
            names = (
                inspect.Parameter(p.name, inspect.Parameter.POSITIONAL_OR_KEYWORD)
                for p in parameters
            )
            self._built = _Built(
                Binary(self.name, code), parameters, inspect.Signature(list(names)), shader.block
            )
        return self._built

    def _parameters(self, members: Sequence[reflection.Member]) -> list[Parameter]:
        parameters, end = [], 0
        for name, offset, (declared, dtype, count, pointer) in members:
            if not pointer and dtype is None:
                raise Unsupported(
                    f"{self.name}: {name} is a {declared}, but greta passes only numbers, vectors "
                    "and pointers"
                )
            size = 8 if pointer or dtype is None else dtype.itemsize
            start = end + -end % size
            end = start + size * (1 if pointer else count)
            if offset != start or end > _MOST_BYTES:
                raise Unsupported(
                    f"{self.name}: {name} lies at byte {offset}, but parameters must follow one "
                    f"another within {_MOST_BYTES} bytes"
                )
            parameters.append(Parameter(name, declared, dtype, pointer, lanes=count))
        return parameters
