"""A kernel's parameters, and checking arguments against them."""

import inspect
from collections.abc import Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from greta import dtypes
from greta.dtypes import DType
from greta.errors import InvalidArgument
from greta.runtime import internal
from greta.runtime.tensor import Tensor
from greta.runtime.work import Argument, Out


class Parameter(NamedTuple):
    name: str
    declared: str  # its type, as the source has it
    dtype: DType | None  # None for a pointer that may point to anything
    pointer: bool = False
    const: bool = False
    lanes: int = 1  # the number of elements, if it is a vector
    alignment: int = 1  # of a pointer's address

    def take(self, kernel: str, value: Any) -> Argument:
        """The value, as a launch packs it."""
        wanted = self._pointer_problem(value) if self.pointer else self._scalar_problem(value)
        if wanted:
            given = repr(value) if isinstance(value, Tensor | Real) else f"a {type(value).__name__}"
            raise InvalidArgument(
                f"{kernel}: {self.name} is declared {self.declared}, so it takes {wanted}; "
                f"got {given}"
            )
        if self.pointer:
            return value if self.const or value is None else Out(value)
        return tuple(number.tobytes() for number in np.array(value, self.dtype).reshape(-1))

    def _pointer_problem(self, value: Any) -> str | None:
        if value is None:
            return None
        if not isinstance(value, Tensor):
            return "a greta.Tensor, as from greta.from_dlpack, or None"
        if self.dtype is not None and _stored(value.dtype) != _stored(self.dtype):
            return f"a tensor of {self.dtype}"
        if not internal.is_aligned(value, self.alignment):
            return f"a tensor that is aligned to {self.alignment} bytes"
        return None

    def _scalar_problem(self, value: Any) -> str | None:
        assert self.dtype is not None
        if self.lanes > 1:
            if not isinstance(value, Sequence) or len(value) != self.lanes:
                return f"{self.lanes} numbers"
            return next(filter(None, map(self._replace(lanes=1)._scalar_problem, value)), None)
        if self.dtype.kind == "b":
            return None if isinstance(value, bool | np.bool_) else "True or False"
        if self.dtype.kind not in "iu":
            return None if isinstance(value, Real) else "a number"
        least, most = np.iinfo(self.dtype).min, np.iinfo(self.dtype).max
        fits = isinstance(value, Integral) and least <= int(value) <= most
        return None if fits else f"a whole number from {least} to {most}"


def _stored(dtype: DType) -> DType:
    """Pointers to bool and to uint8 are interchangeable, as Slang has no bool of one byte."""
    return dtypes.uint8 if dtype == dtypes.bool_ else dtype


def bind(
    kernel: str, signature: inspect.Signature, positional: Sequence[Any], named: Mapping[str, Any]
) -> dict[str, Any]:
    """The arguments by name, in the kernel's order."""
    try:
        bound = signature.bind(*positional, **named)
    except TypeError as error:
        raise InvalidArgument(
            f"{kernel} takes ({', '.join(signature.parameters)}): {error}"
        ) from None
    bound.apply_defaults()
    return dict(bound.arguments)
