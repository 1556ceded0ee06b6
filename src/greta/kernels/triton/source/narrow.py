"""Float32 products with few outputs, such as a router's.

The tiles of `products.linear` would be too few to fill the GPU. So this kernel uses split-K over
threads: runs of four terms go round-robin to CHAINS partial sums (chains). Each chain adds its
terms in ascending order, and the chains are then added as a tree.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    tree_sums,
    wide,
)
from greta.kernels.triton.source.epilogue import apply, fetch

RUN = tl.constexpr(4)


@triton.jit
def narrow(
    x: Pointer,
    x_stride: Scalar,
    norm: Several,
    weight: Pointer,
    row_stride: Scalar,
    epilogue: Several,
    rows: Scalar,
    columns: Scalar,
    FUNCTION: tl.constexpr,
    DEPTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    CHAINS: tl.constexpr,
    UNROLL: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """x is not staged. `norm` is RMSNorm's weight and epsilon, or None."""
    begin(OVERLAP)
    across = tl.cdiv(columns, COLUMNS)
    m = (tl.program_id(0) // across * ROWS + tl.arange(0, ROWS))[:, None]
    n = (tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS))[None, :]
    # Triton spreads its threads along the first axis, so the chains come first.
    k = (tl.arange(0, CHAINS)[:, None] * RUN + tl.arange(0, RUN)[None, :])[:, None, None, :]
    # Results past the edges are not stored, so their loads are clamped to the last row and column.
    x += (wide(tl.minimum(m, rows - 1)) * x_stride)[None, :, :, None] + k
    weight += (wide(tl.minimum(n, columns - 1)) * row_stride)[None, :, :, None] + k

    sums = tl.zeros((CHAINS, ROWS, COLUMNS), tl.float32)
    squares = tl.zeros((CHAINS, ROWS, 1), tl.float32)
    for done in tl.range(0, DEPTH, CHAINS * RUN, loop_unroll_factor=UNROLL):
        values = tl.load(x + done, done + k < DEPTH, 0.0).to(tl.float32)
        if norm is not None:
            squares = _add_runs(values, values, squares)
            values *= tl.load(norm[0] + done + k, done + k < DEPTH, 0.0)
        sums = _add_runs(values, tl.load(weight + done, done + k < DEPTH, 0.0), sums)

    scale, operands = fetch(epilogue, m, m, n, m < rows, columns)
    if norm is not None:
        scale = tl.rsqrt(_joined(squares) / DEPTH + norm[1])
    sums = _joined(sums)
    apply(sums, sums, epilogue, (scale, operands), m, n, (m < rows) & (n < columns), FUNCTION)


@triton.jit
def _add_runs(a: Tile, b: Tile, sums: Tile) -> Tile:
    left, right = _terms(a), _terms(b)
    for i in tl.static_range(RUN):
        sums = tl.fma(left[i], right[i], sums)
    return sums


@triton.jit
def _terms(runs: Tile) -> Several:
    even, odd = tl.split(tl.reshape(runs, (runs.shape[0], runs.shape[1], runs.shape[2], 2, 2)))
    first, third = tl.split(even)
    second, fourth = tl.split(odd)
    return first, second, third, fourth


@triton.jit
def _joined(chains: Tile) -> Tile:
    ROWS: tl.constexpr = chains.shape[1]
    COLUMNS: tl.constexpr = chains.shape[2]
    sums = tree_sums(tl.reshape(chains, (chains.shape[0], ROWS * COLUMNS)).T)
    return tl.reshape(sums, (ROWS, COLUMNS))
