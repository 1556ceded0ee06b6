"""The primitives of expressions/language.py, for the code that ../expressions.py writes.

Portable mode's own primitives are in arithmetic.py.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Scalar, Tile


@triton.jit
def constant(BITS: tl.constexpr, STORED: tl.constexpr, TYPE: tl.constexpr) -> Scalar:
    return tl.cast(BITS, STORED).to(TYPE, bitcast=True)


@triton.jit
def add(x: Tile, y: Tile) -> Tile:
    return x + y


@triton.jit
def subtract(x: Tile, y: Tile) -> Tile:
    return x - y


@triton.jit
def multiply(x: Tile, y: Tile) -> Tile:
    return x * y


@triton.jit
def multiply_add(x: Tile, y: Tile, z: Tile) -> Tile:
    return tl.fma(x, y, z)


@triton.jit
def divide(x: Tile, y: Tile) -> Tile:
    return x / y


@triton.jit
def quotient(x: Tile, y: Tile) -> Tile:
    return x // y


@triton.jit
def less(x: Tile, y: Tile) -> Tile:
    return x < y


@triton.jit
def equal(x: Tile, y: Tile) -> Tile:
    return x == y


@triton.jit
def where(condition: Tile, x: Tile, y: Tile) -> Tile:
    return tl.where(condition, x, y)


@triton.jit
def absolute(x: Tile) -> Tile:
    return tl.abs(x)


@triton.jit
def to_float(x: Tile) -> Tile:
    return x.to(tl.float32)


@triton.jit
def to_int(x: Tile) -> Tile:
    """A float that fits neither int64 nor uint64 gives 0."""
    if x.dtype.is_floating():
        x = x.to(tl.float32)
        x = tl.where(
            (x >= 2.0**63) & (x < 2.0**64), x - 2.0**64, tl.where(tl.abs(x) <= 2.0**63, x, 0.0)
        )
    return x.to(tl.int64)


@triton.jit
def to_float16(x: Tile) -> Tile:
    return x.to(tl.float16).to(tl.float32)


@triton.jit
def to_bfloat16(x: Tile) -> Tile:
    return x.to(tl.bfloat16).to(tl.float32)


@triton.jit
def exp(x: Tile) -> Tile:
    return tl.exp(x)


@triton.jit
def log(x: Tile) -> Tile:
    return tl.log(x)


@triton.jit
def sqrt(x: Tile) -> Tile:
    return tl.sqrt(x)


@triton.jit
def decay(x: Tile) -> Tile:
    return tl.exp2(tl.abs(x) * -1.0)


@triton.jit
def reciprocal(x: Tile) -> Tile:
    root = tl.rsqrt(x)  # A division takes ten times as long.
    return root * root
