"""Converting rows of x to the form that a matmul reads."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Tile,
    begin,
    excess,
    named,
    power_of_two,
    prefetch,
    tree_sum,
    wide,
)
from greta.kernels.triton.source.fragments import arranged


@triton.jit
def stage(
    x: Pointer,
    stride: Scalar,
    gain: Pointer,
    out: Pointer,
    scales: Pointer,
    depth: Scalar,
    width: Scalar,
    eps: Scalar,
    FLOAT8: tl.constexpr,
    ORDER: tl.constexpr,
    BLOCK: tl.constexpr,
    BLOCKS: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Write x * `gain` in the matmul's operand type, and a per-row scale for the epilogue.

    The scale holds RMSNorm's factor. Real activations exceed the range of float16 and FLOAT8, so
    there a row is divided by a power of two, which the scale also undoes. With an ORDER, rows are
    `arranged` for quantised weights, and padded to `width`.
    """
    if OVERLAP and gain is not None:
        prefetch(gain, tl.where(tl.program_id(0) == 0, depth // 4 * 16, 0))
    begin(OVERLAP)
    row = wide(tl.program_id(0))
    x += row * stride
    k = tl.arange(0, BLOCK)

    # Nearly every row is one block, which stays in registers.
    value, gained = _gained(x, gain, k, depth)
    squares, peaks = value * value, tl.abs(gained)
    for done in tl.static_range(BLOCK, BLOCKS * BLOCK, BLOCK):
        value, further = _gained(x, gain, done + k, depth)
        squares, peaks = tl.fma(value, value, squares), tl.maximum(peaks, tl.abs(further))
    scale, fit = 1.0, 1.0
    if out.dtype.element_ty == tl.float16 or FLOAT8 is not None:
        peak = tl.max(peaks, 0)
        exponent = excess(peak) + (0 if FLOAT8 is None else 7 if FLOAT8 == "fp8e4nv" else 8)
        # FP8 has no infinity, so `0 * peak` makes the scale NaN if the row has one.
        scale, fit = power_of_two(exponent) + 0 * peak, power_of_two(-exponent)

    for done in tl.static_range(0, BLOCKS * BLOCK, BLOCK):
        if done:
            gained = _gained(x, gain, done + k, depth)[1]
        if FLOAT8 is None:
            stored = (gained * fit).to(out.dtype.element_ty)
        else:
            stored = (gained * fit).to(named(FLOAT8)).to(tl.uint8, bitcast=True)
        if ORDER:
            stored = arranged(stored, ORDER)
        tl.store(out + row * width + done + k, stored, done + k < width)
    if gain is not None:
        scale *= rms_factor(tree_sum(squares), depth, eps)
    if scales is not None:
        tl.store(scales + row, scale)


@triton.jit
def _gained(x: Pointer, gain: Pointer, k: Tile, depth: Scalar) -> tuple[Tile, Tile]:
    value = tl.load(x + k, k < depth, 0.0).to(tl.float32)
    return value, value if gain is None else value * tl.load(gain + k, k < depth, 0.0)


@triton.jit
def rms_factor(squares: Scalar, depth: Scalar, eps: Scalar) -> Scalar:
    """`depth` must not be a constant, whose reciprocal the compiler would round differently."""
    return tl.rsqrt(squares / depth + eps)
