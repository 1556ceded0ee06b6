"""What all kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor
Several: TypeAlias = tl.tuple

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def begin(OVERLAP: tl.constexpr) -> None:
    """Where launches overlap: let the next kernel start, and wait for the last one's writes."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def wide(x: Tile) -> Tile:
    return tl.cast(x, tl.int64)


@triton.jit
def nan() -> Scalar:
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def power_of_two(exponent: Tile) -> Tile:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def excess(peak: Tile) -> Tile:
    """The exponent whose power of two, divided out, leaves `peak` just under 2^15."""
    exponent = (peak.to(tl.int32, bitcast=True) >> 23 & 255) - 127 - 14
    return tl.minimum(tl.maximum(exponent, -100), 113)


@triton.jit
def tree_sum(x: Tile) -> Scalar:
    """Neighbours in pairs, then pairs in pairs. The order of tl.sum follows the tile's layout,
    which the compiler picks by a tensor's alignment."""
    for _ in tl.static_range(16):
        if x.shape[0] > 2:
            x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2)), 1)
    return tl.sum(x, 0)


@triton.jit
def tree_sums(x: Tile) -> Tile:
    """The same tree, along the second axis."""
    for _ in tl.static_range(8):
        if x.shape[1] > 2:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.sum(x, 1)
