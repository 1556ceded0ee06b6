"""Work on each element alone."""

from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any, Literal, TypeAlias, get_args

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.intents.activations import ACTIVATIONS
from greta.intents.base import Intent, Result
from greta.runtime.tensor import Tensor

Operation: TypeAlias = Literal["copy", "add", "mul"]  # in the order of the kernels' enums


@dataclass(frozen=True, kw_only=True)
class Elementwise(Intent):
    """`activation(a)`, `activation(a + b)` or `activation(a * b)`, broadcast. `b` may be a number.

    `dtype` is the result's. Floats are computed in float32 and rounded to nearest even. Integers
    wrap around, and a float becomes an integer by dropping its fraction.
    """

    operation: Operation
    activation: str | None = None

    operands = ("a", "b")
    required = 1
    in_place = ("a", "b")
    any_strides = True
    element_types = tuple(dtypes.CODES)

    def _validate(self) -> None:
        self._choice("operation", self.operation, get_args(Operation))
        self._choice("activation", self.activation, tuple(ACTIVATIONS))

    def result(self, a: Tensor, b: Tensor | float = 0) -> Result:
        self._tensor("the first operand", a, (...,), self.element_types)
        if not isinstance(b, Tensor | Real):
            raise self._fail(
                f"the second operand must be a greta.Tensor or a number, not {type(b).__name__}"
            )
        other = b.shape if isinstance(b, Tensor) else ()
        try:
            return Result(np.broadcast_shapes(a.shape, other), self.dtype, [self.dtype])
        except ValueError:
            raise self._fail(f"shapes {a.shape} and {other} do not broadcast") from None

    def reference(self, a: Array, b: Any = 0) -> Any:
        value = a if self.operation == "copy" else a + b if self.operation == "add" else a * b
        return ACTIVATIONS[self.activation](value)


@dataclass(frozen=True, kw_only=True)
class Fill(Intent):
    """One value in every element of `out`."""

    operands = ("value",)
    required = 1
    element_types = tuple(dtypes.CODES)
    any_strides = True

    def result(self, value: float) -> Result:
        self.bits(value)
        return Result(None, self.dtype, [self.dtype])

    def bits(self, value: Any) -> int:
        """The value as an element stores it."""
        fits = isinstance(value, Real)
        if fits and self.dtype in dtypes.INTEGERS:
            fits = np.iinfo(self.dtype).min <= value <= np.iinfo(self.dtype).max and value == int(
                value
            )
        if not fits:
            raise self._fail(f"a tensor of {self.dtype} cannot hold {value!r}")
        with np.errstate(over="ignore"):
            return int(np.array(value, self.dtype).view(f"u{self.dtype.itemsize}"))

    def reference(self, value: float) -> Any:
        return value


def promote(a: DType, b: DType | float) -> DType:
    """The type of a sum or product, by PyTorch's rules."""
    if not isinstance(b, np.dtype):
        return a if a in dtypes.FLOATS or isinstance(b, Integral) else dtypes.float32
    floats = {dtype for dtype in (a, b) if dtype in dtypes.FLOATS}
    if floats:
        return floats.pop() if len(floats) == 1 else dtypes.float32
    wider = np.promote_types(a, b)
    return wider if wider in dtypes.INTEGERS else dtypes.int64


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
        if not x.is_contiguous() or x._span().start % 16:
            raise self._fail("x must be contiguous, and aligned to 16 bytes")
        return Result(x.shape[:1], self.dtype, [self.dtype])

    def reference(self, x: Array) -> Any:
        return np.bitwise_xor.reduce(x, axis=1)
