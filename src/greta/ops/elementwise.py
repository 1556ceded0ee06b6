"""Copies, fills, casts and arithmetic. All are asynchronous and take any strides."""

import operator
from functools import partial

import numpy as np
from numpy.typing import DTypeLike

from greta import dtypes
from greta.dtypes import Array
from greta.errors import CaptureError, InvalidArgument
from greta.intents import Fill
from greta.intents.elementwise import copy_as
from greta.ops import terms
from greta.ops.describe import check_out, shape_of
from greta.ops.formula import Formula, apply, fusable
from greta.ops.planner import plan
from greta.ops.replay import op
from greta.runtime import internal
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor


def copy(dst: Tensor | Array, src: Tensor | Array, *, stream: Stream | None = None) -> None:
    """Copy between tensors of one shape, type and device, in any kinds of memory.

    One side may be a NumPy array. As with CUDA's pageable memory, a source array is read at once,
    and a destination array makes the call wait.
    """
    tensor = src if isinstance(dst, np.ndarray) else dst
    if not isinstance(tensor, Tensor) or not all(
        isinstance(x, Tensor | np.ndarray) for x in (dst, src)
    ):
        raise InvalidArgument(
            "copy: needs two tensors, or a tensor and a NumPy array, "
            f"but got {type(dst).__name__} and {type(src).__name__}"
        )
    if (dst.shape, dst.dtype) != (src.shape, src.dtype):
        raise InvalidArgument(
            f"copy: dst is {dst.dtype} of shape {dst.shape}, but src is {src.dtype} of shape "
            f"{src.shape}; they must match, and greta.cast converts"
        )
    device = tensor.device
    stream = internal.stream_for(device, stream)
    if stream._capture and not (isinstance(dst, Tensor) and isinstance(src, Tensor)):
        raise CaptureError(
            "a graph capture cannot copy to or from a NumPy array; use a tensor with "
            'memory="pinned"'
        )
    if isinstance(dst, np.ndarray):
        if not dst.flags.writeable:
            raise InvalidArgument("copy: the destination array is read-only")
        pinned = device.empty(dst.shape, dst.dtype, "pinned")
        dst[...] = cast(tensor, dst.dtype, out=pinned, stream=stream).numpy()
    else:
        source = src if isinstance(src, Tensor) else device.tensor(src, memory="pinned")
        cast(source, dst.dtype, out=dst, stream=stream)


@op
def fill(x: Tensor, value: float, *, stream: Stream | None = None) -> Tensor:
    """Set every element."""
    shape_of("fill", "x", x)
    return plan(Fill(dtype=x.dtype), x.device)(value, out=x, stream=stream)


@op
@fusable
def cast(
    x: Tensor, dtype: DTypeLike, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """A contiguous copy in another type, or the same. Floats round to nearest even."""
    wanted = dtypes.resolve(dtype)
    if not isinstance(x, Formula):
        shape = shape_of("cast", "x", x)
        check_out("cast", out, shape, [wanted], x.device)
        if wanted != dtypes.bool_ or x.dtype == wanted:
            return plan(copy_as(wanted), x.device)(x, out=out, stream=stream)
    return apply("cast", partial(terms.cast, dtype=wanted), (x,), out, stream)


@op
@fusable
def add(
    a: Tensor | float, b: Tensor | float, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """`a + b`, with PyTorch's broadcasting and result type."""
    return apply("add", terms.arithmetic(operator.add), _counting_bools(a, b), out, stream)


@op
@fusable
def mul(
    a: Tensor | float, b: Tensor | float, *, out: Tensor | None = None, stream: Stream | None = None
) -> Tensor:
    """`a * b`, with PyTorch's broadcasting and result type."""
    return apply("mul", terms.arithmetic(operator.mul), _counting_bools(a, b), out, stream)


def _counting_bools(*operands: Tensor | float) -> list[Tensor | float]:
    """`add` and `mul` take a Python bool as 0 or 1, though the operators refuse one."""
    return [int(x) if isinstance(x, bool) else x for x in operands]
