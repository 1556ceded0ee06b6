"""Copies, casts, sums, products and activations, over four axes with any strides."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, activate, begin, wide


@triton.jit
def elementwise(
    out: Pointer,
    a: Pointer,
    b: Pointer,
    constant: Scalar,
    shape: Several,
    strides: Several,
    count: Scalar,
    OPERATION: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """No `a` reads as zero, and `constant` stands in for no `b`."""
    begin(OVERLAP)
    at = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)
    TYPE: tl.constexpr = tl.float32 if out.dtype.element_ty.is_floating() else tl.int64

    value = tl.zeros((BLOCK,), TYPE)
    if a is not None:
        value = tl.load(a + _offsets(at, shape, strides[1]), at < count).to(TYPE)
    if OPERATION != "copy":
        if b is None:
            other = constant.to(TYPE)
        else:
            other = tl.load(b + _offsets(at, shape, strides[2]), at < count).to(TYPE)
        value = value + other if OPERATION == "add" else value * other
    if tl.float32 == TYPE:
        value = activate(value, ACTIVATION)
    tl.store(out + _offsets(at, shape, strides[0]), value, at < count)


@triton.jit
def _offsets(at: Tile, shape: Several, strides: Several) -> Tile:
    """`shape` lacks the outermost axis, whose size does not matter."""
    offsets = tl.zeros(at.shape, tl.int64)
    for axis in tl.static_range(len(shape), 0, -1):
        offsets += wide(at % shape[axis - 1]) * strides[axis]
        at //= shape[axis - 1]
    return offsets + wide(at) * strides[0]
