"""An expression, or a gather, over axes with any strides.

An operand is (pointer, strides) or (number,). `shape` omits the outermost axis, whose size does not
matter.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import (
    INFINITY,
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    tree_sum,
    wide,
)


@triton.jit
def elementwise(
    out: Several,
    operands: Several,
    shape: Several,
    count: Scalar,
    FUNCTION: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    at = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)
    value = FUNCTION(_read(operands, at, shape, None, at < count), 0)
    tl.store(_locate(out, at, shape, None), value, at < count)


@triton.jit
def gather(
    out: Several,
    operands: Several,
    shape: Several,
    count: Scalar,
    missing: Scalar,
    reach: Pointer,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Copy elements of operand 0, bit for bit, from the offsets in operand 1. `reach` is unused
    here: it tells the runtime which memory may be read."""
    begin(OVERLAP)
    at = tl.program_id(0).to(count.dtype) * BLOCK + tl.arange(0, BLOCK)
    skip = tl.load(_locate(operands[1], at, shape, None), at < count, -1)
    bits = tl.load(_locate(operands[0], at, shape, None) + skip, skip >= 0)
    bits = tl.where(skip >= 0, bits, missing.to(bits.dtype))
    tl.store(_locate(out, at, shape, None), bits, at < count)


@triton.jit
def rowwise(
    out: Several,
    operands: Several,
    shape: Several,
    width: Scalar,
    out_width: Scalar,
    FUNCTION: tl.constexpr,
    REDUCTIONS: tl.constexpr,
    MAXIMA: tl.constexpr,
    INTEGERS: tl.constexpr,
    BLOCK: tl.constexpr,
    HELD: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes a row; `shape` omits the row's axis too. Bit i of MAXIMA is set if
    reduction i is a maximum, not a sum, and bit i of INTEGERS if it reduces integers. If HELD, the
    row fits one block and is loaded only once."""
    begin(OVERLAP)
    row, within = tl.program_id(0), tl.arange(0, BLOCK)
    source = (operands, row, shape, width)
    if HELD:
        source = _inputs(source, within, False)
    reduced: Several = ()
    for i in tl.static_range(REDUCTIONS):
        reduced += (
            _reduce(
                source, reduced, width, FUNCTION, i, MAXIMA >> i & 1, INTEGERS >> i & 1, BLOCK, HELD
            ),
        )
    for done in range(0, 1 if HELD else out_width, BLOCK):
        k = done + within
        value = FUNCTION(_inputs(source, k, HELD) + reduced, REDUCTIONS)
        tl.store(_locate(out, row, shape, k), value, k < out_width)


@triton.jit
def _inputs(source: Several, k: Tile, HELD: tl.constexpr) -> Several:
    """The operands' elements k, and k itself."""
    if HELD:
        return source
    else:
        operands, row, shape, width = source
        return _read(operands, row, shape, k, k < width) + (k,)  # noqa: RUF005


@triton.jit
def _reduce(
    source: Several,
    reduced: Several,
    width: Scalar,
    FUNCTION: tl.constexpr,
    SWEEP: tl.constexpr,
    LARGEST: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
    HELD: tl.constexpr,
) -> Scalar:
    if WHOLE:
        folded = tl.full((BLOCK,), -(2**63) if LARGEST else 0, tl.int64)
    else:
        folded = tl.full((BLOCK,), -INFINITY if LARGEST else 0.0, tl.float32)
    for done in range(0, 1 if HELD else width, BLOCK):
        k = done + tl.arange(0, BLOCK)
        terms = FUNCTION(_inputs(source, k, HELD) + reduced, SWEEP)
        folded = tl.where(k < width, _larger(terms, folded) if LARGEST else folded + terms, folded)
    return tl.reduce(folded, 0, _larger) if LARGEST else tree_sum(folded)


@triton.jit
def _larger(x: Tile, y: Tile) -> Tile:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def _read(operands: Several, at: Tile, shape: Several, k: Tile, inside: Tile) -> Several:
    values: Several = ()
    for i in tl.static_range(len(operands)):
        if len(operands[i]) == 1:
            values += (operands[i][0],)
        else:
            values += (tl.load(_locate(operands[i], at, shape, k), inside),)
    return values


@triton.jit
def _locate(operand: Several, at: Tile, shape: Several, k: Tile) -> Tile:
    """The address of element `at`, or of element k of row `at`."""
    pointer, strides = operand
    for axis in tl.static_range(len(shape), 0, -1):
        pointer += wide(at % shape[axis - 1]) * strides[axis]
        at //= shape[axis - 1]
    pointer += wide(at) * strides[0]
    if k is not None:
        pointer += wide(k) * strides[len(shape) + 1]
    return pointer
