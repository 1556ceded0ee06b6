"""Work on each element alone."""

import sys
from dataclasses import dataclass
from functools import cache
from numbers import Real
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.expressions import Function, Kind, function, kind_of, program
from greta.intents.base import Intent, Result
from greta.runtime import internal
from greta.runtime.tensor import Tensor

MOST_OPERANDS = 16


@dataclass(frozen=True, kw_only=True)
class Elementwise(Intent):
    """A function of tensors and numbers, broadcast. Its reductions run along the last axis.

    `dtype` is the result's. Floats are computed in float32 and rounded to nearest even. Integers
    wrap around, and a float becomes an integer by dropping its fraction. A mask is the integers 0
    and 1.
    """

    function: Function

    any_strides = True
    element_types = tuple(dtypes.CODES)

    def _validate(self) -> None:
        if self.function.result.kind != kind_of(self.dtype):
            raise self._fail(f"{self.function} is not of the kind of {self.dtype}")
        self._number("the number of operands", len(self.function.inputs), 1, MOST_OPERANDS)
        self._set("operands", self.function.names)
        self._set("required", len(self.function.names))
        self._set("in_place", self.function.names)

    @property
    def is_copy(self) -> bool:
        return self.function.inputs == (self.function.result,)

    def result(self, **operands: Tensor | float) -> Result:
        for variable in self.function.inputs:
            self._operand(operands[str(variable.name)], variable.kind)
        shapes = [x.shape for x in operands.values() if isinstance(x, Tensor)]
        try:
            shape = np.broadcast_shapes(*shapes)
        except ValueError:
            raise self._fail(f"shapes {' and '.join(map(str, shapes))} do not broadcast") from None
        if self.function.reduces and not shape:
            raise self._fail(f"{self.function} needs operands that have an axis")
        if self.function.reduces:
            outside = (operands[name] for name in self.function.outside)
            widths = (x.shape[-1:] for x in outside if isinstance(x, Tensor))
            shape = (*shape[:-1], *np.broadcast_shapes((1,), *widths))
        return Result(shape, self.dtype, [self.dtype])

    def _operand(self, x: Any, kind: Kind) -> None:
        if not isinstance(x, Tensor | Real):
            raise self._fail(
                f"an operand must be a greta.Tensor or a number, not {type(x).__name__}"
            )
        if isinstance(x, int) and kind == "float" and abs(x) > sys.float_info.max:
            raise self._fail(f"{named(x)} is too large for a float")

    def reference(self, **operands: Any) -> Any:
        return program.reference(self.function, *(operands[name] for name in self.operands))


def named(value: object) -> str:
    """`repr` for an error message. Python refuses to print a very long integer."""
    long = isinstance(value, int) and value.bit_length() > 128
    return (
        f"a number of {value.bit_length()} bits" if isinstance(value, int) and long else repr(value)
    )


@cache
def copy_as(dtype: DType) -> Elementwise:
    return Elementwise(function=function(lambda a: a, kind_of(dtype)), dtype=dtype)


@dataclass(frozen=True, kw_only=True)
class Fill(Intent):
    """One value in every element of `out`."""

    operands = ("value",)
    required = 1
    element_types = tuple(dtypes.CODES)
    any_strides = True
    uniform = True

    def result(self, value: float) -> Result:
        self.bits(value)
        return Result(None, self.dtype, [self.dtype])

    def bits(self, value: Any) -> int:
        """The value's bit pattern in this dtype."""
        fits = isinstance(value, Real)
        if fits and self.dtype == dtypes.bool_:
            fits = value in (0, 1)
        elif fits and self.dtype in dtypes.INTEGERS:
            fits = np.iinfo(self.dtype).min <= value <= np.iinfo(self.dtype).max and value == int(
                value
            )
        if not fits:
            raise self._fail(f"a tensor of {self.dtype} cannot hold {named(value)}")
        if self.dtype in dtypes.FLOATS:
            try:
                value = float(value)
            except OverflowError:
                raise self._fail(
                    f"a tensor of {self.dtype} cannot hold so large a number"
                ) from None
        with np.errstate(over="ignore"):
            return int(np.array(value, self.dtype).view(f"u{self.dtype.itemsize}"))

    def reference(self, value: float) -> Any:
        return value


@dataclass(frozen=True, kw_only=True)
class Checksum(Intent):
    """The exclusive or of each row of words. It does nothing but read, so it measures bandwidth."""

    dtype: Any = "uint32"

    operands = ("x",)
    required = 1
    element_types = (dtypes.uint32,)
    WORDS = 16384

    def result(self, x: Tensor) -> Result:
        self._tensor("x", x, ("rows", self.WORDS), [self.dtype])
        if not x.is_contiguous() or not internal.is_aligned(x, 16):
            raise self._fail("x must be contiguous, and aligned to 16 bytes")
        return Result(x.shape[:1], self.dtype, [self.dtype])

    def reference(self, x: Array) -> Any:
        return np.bitwise_xor.reduce(x, axis=1)
