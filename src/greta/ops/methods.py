"""The ops behind the operators of tensors and the constructors of devices."""

import operator
from collections.abc import Callable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from greta import dtypes
from greta.errors import InvalidArgument
from greta.expressions import functions, language
from greta.ops import maths, terms
from greta.ops.elementwise import cast, fill
from greta.ops.indexing import assign, index
from greta.ops.maths import binary, unary
from greta.ops.products import gemm, linear
from greta.ops.replay import op
from greta.ops.terms import arithmetic, comparison, of_floats, of_integers, of_masks
from greta.ops.weight import Transposed, Weight
from greta.runtime import internal, layout
from greta.runtime.device import Device
from greta.runtime.operators import Operators
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor

__all__ = ["OPERATORS", "arange", "assign", "cast", "full", "index"]


def _matmul(a: Any, b: Any) -> Any:
    """`a @ b`, written in terms of other ops so that `fuse` sees the matmul."""
    if isinstance(b, Transposed):
        return linear(a, b.weight)
    if not isinstance(b, Operators):
        hint = "; write x @ weight.T" * isinstance(b, Weight)
        raise InvalidArgument(f"@ takes two tensors, not a tensor and a {type(b).__name__}{hint}")
    return _of_tensors(a, b)


def _of_tensors(a: Any, b: Any) -> Any:
    """A vector counts as one row on the left, and as one column on the right."""
    if not (a.ndim and b.ndim):
        raise InvalidArgument(
            f"@ needs an axis on each side, but got shapes {a.shape} and {b.shape}"
        )
    dtype = terms.promoted(a.dtype, b.dtype)
    left, right = (x if x.dtype == dtype else cast(x, dtype) for x in (a, b))
    y = gemm(left[None] if a.ndim == 1 else left, right[:, None] if b.ndim == 1 else right)
    y = y[..., 0, :] if a.ndim == 1 else y
    return y[..., 0] if b.ndim == 1 else y


OPERATORS: dict[str, Callable[..., Any]] = {
    "+": binary("add", arithmetic(operator.add)),
    "-": binary("subtract", arithmetic(operator.sub, on_masks=False)),
    "*": binary("multiply", arithmetic(operator.mul)),
    "/": binary("divide", of_floats(operator.truediv)),
    "//": binary("floor_divide", of_integers(functions.floor_divide)),
    "%": binary("remainder", of_integers(functions.remainder)),
    "**": binary("pow", terms.power),
    "<": binary("less", comparison(operator.lt)),
    "<=": binary("less_equal", comparison(operator.le)),
    ">": binary("greater", comparison(operator.gt)),
    ">=": binary("greater_equal", comparison(operator.ge)),
    "&": binary("logical_and", of_masks(operator.and_)),
    "|": binary("logical_or", of_masks(operator.or_)),
    "^": binary("logical_xor", of_masks(lambda x, y: language.where(x, ~y, y))),
    "~x": unary("logical_not", of_masks(operator.invert)),
    "-x": unary("negative", arithmetic(operator.neg, on_masks=False)),
    "abs": maths.abs,
    "@": _matmul,
}


def _own_type(*values: Any) -> dtypes.DType:
    if all(isinstance(value, bool) for value in values):
        return dtypes.bool_
    return dtypes.int64 if all(isinstance(value, Integral) for value in values) else dtypes.float32


@op
def full(
    device: Device,
    shape: int | Sequence[int],
    value: float,
    dtype: DTypeLike | None,
    *,
    stream: Stream | None = None,
) -> Tensor:
    dtype, stream = (
        dtypes.resolve(_own_type(value) if dtype is None else dtype),
        internal.stream_for(device, stream),
    )
    return fill(internal.empty(stream, layout.as_shape(shape), dtype), value, stream=stream)


@op
def arange(
    device: Device,
    start: float,
    stop: float | None,
    step: float,
    dtype: DTypeLike | None,
    *,
    stream: Stream | None = None,
) -> Tensor:
    bounds = (0, start, step) if stop is None else (start, stop, step)
    dtype = dtypes.resolve(_own_type(0, *bounds) if dtype is None else dtype)
    try:
        if not all(isinstance(value, Real) for value in bounds):
            raise TypeError("they must be numbers")
        values = np.arange(*bounds).astype(dtype)
    except (TypeError, ValueError, ArithmeticError, MemoryError) as error:
        raise InvalidArgument(f"arange: there is no range of {bounds}: {error}") from None
    # A copy, so that each launch of a graph starts from these values.
    return cast(device.tensor(values), dtype, stream=stream)
