"""The product of one row and bf16 weights in one launch, with the bits of `staging.stage`,
`products.linear` and `products.finish`.

A line is one K split of one weight row. Each split of x is a column of the second operand, so one
matrix instruction serves lines of different splits, and a line's sum is in its own split's column.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    tree_sum,
    tree_sums,
    wide,
)
from greta.kernels.triton.source.epilogue import apply, fetch
from greta.kernels.triton.source.products import load, padded, split_of
from greta.kernels.triton.source.staging import rms_factor


@triton.jit
def lone(
    x: Pointer,
    weights: Several,
    epilogue: Several,
    columns: Scalar,
    depth: Scalar,
    norm: Several,
    row_stride: Scalar,
    FUNCTION: tl.constexpr,
    SPLITS: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    LINES: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes LINES lines of each weight, and the second operand has ROWS columns.
    `norm` is RMSNorm's weight and epsilon. WIDTH is a power of two that is at least `depth`."""
    COLUMNS: tl.constexpr = LINES // SPLITS
    line, k = tl.arange(0, LINES)[:, None], tl.arange(0, DEPTH)[None, :]
    first, length = split_of(line % SPLITS, depth, SPLITS)
    # Columns past the end are not stored, so any weights will do for them.
    n = tl.minimum(tl.program_id(0) * COLUMNS + line // SPLITS, columns - 1)
    at = wide(n) * row_stride + first + k
    x_first, x_length = split_of(tl.arange(0, SPLITS)[:, None], depth, SPLITS)

    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    n = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    scale, operands = fetch(epilogue, 0, 0, n, True, columns)
    if norm is not None:
        whole = tl.arange(0, WIDTH)
        values = tl.load(x + whole, whole < depth, 0.0).to(tl.float32)

    sums = [tl.zeros((LINES, ROWS), tl.float32) for _ in weights]
    for done in range(0, tl.max(x_length), DEPTH):
        parts = load(x + done + x_first + k, True, k, x_length - done, RAGGED).to(tl.float32)
        if norm is not None:
            parts *= load(norm[0] + done + x_first + k, True, k, x_length - done, RAGGED)
        parts = parts.to(weights[0].dtype.element_ty).T[:, None, :]
        parts = tl.reshape(tl.broadcast_to(parts, (DEPTH, ROWS // SPLITS, SPLITS)), (DEPTH, ROWS))
        further: Several = ()
        for side in tl.static_range(len(weights)):
            lines = load(weights[side] + done + at, True, k, padded(length - done), RAGGED)
            further += (tl.dot(lines, parts, sums[side]),)
        sums = further
    if OVERLAP:  # Any earlier, and the next matmul's blocks would spread unevenly over the SMs.
        tl.extra.cuda.gdc_launch_dependents()

    if norm is not None:
        scale = rms_factor(tree_sum(values * values), depth, norm[1])
    own = line % SPLITS == tl.arange(0, ROWS)[None, :]
    sums = [total(each, own, SPLITS) for each in sums]
    apply(sums[0], sums[len(sums) - 1], epilogue, (scale, operands), 0, n, n < columns, FUNCTION)


@triton.jit
def total(sums: Tile, own: Tile, SPLITS: tl.constexpr) -> Tile:
    """Each weight row's sum over its splits. `own` marks each line's column."""
    lines = tl.sum(tl.where(own, sums, 0.0), 1)
    return tree_sums(tl.reshape(lines, (sums.shape[0] // SPLITS, SPLITS)))
