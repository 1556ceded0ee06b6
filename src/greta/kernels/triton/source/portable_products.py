"""Products, as intents/portable/ops.py defines them. x is staged as portable_rows.py describes.

Past the depth x is 0, and the weights repeat their last values. One of those that is not finite
has spoilt the sum already.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, begin, wide
from greta.kernels.triton.source.epilogue import apply, fetch
from greta.kernels.triton.source.experts import members_of
from greta.kernels.triton.source.portable_floats import float_sums
from greta.kernels.triton.source.portable_integers import integer_sums


@triton.jit
def _sums(
    x: Several,
    source: Tile,
    weight: Pointer,
    stride: Scalar,
    n: Tile,
    depth: Scalar,
    CODEC: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    THREADS: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    if CODEC is None or CODEC.e4m3_codes:
        return float_sums(x[0], source, weight, stride, n, depth, CODEC, STEPS, THREADS, PTX)
    else:
        return integer_sums(x, source, weight, stride, n, depth, CODEC, STEPS, STAGES, THREADS, PTX)


@triton.jit
def linear(
    x: Several,
    weight: Pointer,
    up: Pointer,
    stride: Scalar,
    routing: Several,
    epilogue: Several,
    rows: Scalar,
    columns: Scalar,
    depth: Scalar,
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    STEPS: tl.constexpr,
    STAGES: tl.constexpr,
    THREADS: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes ROWS x COLUMNS sums, and STEPS x 256 of the depth at a time.

    With `routing`, the tiles down the rows are those of `experts.members_of`.
    """
    begin(OVERLAP)
    down = tl.cdiv(rows, ROWS)
    tile = tl.program_id(0) % down
    m = tile * ROWS + tl.arange(0, ROWS)
    n = tl.program_id(0) // down * COLUMNS + tl.arange(0, COLUMNS)
    source, inside = tl.minimum(m, rows - 1), m < rows
    if routing is not None:
        m, source, inside = members_of(routing, tile, tl.arange(0, ROWS), ROWS)
        expert = tl.load(routing[0] + tile)
        if expert < 0:
            return
        weight += wide(expert) * routing[1]
        if up is not None:
            up += wide(expert) * routing[1]

    held = tl.minimum(n, columns - 1)
    sums = _sums(x, source, weight, stride, held, depth, CODEC, STEPS, STAGES, THREADS, PTX)
    ups = sums
    if up is not None:
        ups = _sums(x, source, up, stride, held, depth, CODEC, STEPS, STAGES, THREADS, PTX)
    m, n, inside = m[:, None], n[None, :], inside[:, None]
    fetched = fetch(epilogue, m, m, n, inside, columns)
    apply(sums, ups, epilogue, fetched, m, n, inside & (n < columns), FUNCTION)
