"""Products, as intents/portable/ops.py defines them. x is staged as portable_rows.py describes.

Terms past the end of K are 0. Where only x is zero-padded, the weight loads repeat their last
values. If one of those is not finite, the sum is already non-finite.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Pointer, Scalar, Several, begin, wide
from greta.kernels.triton.source.epilogue import apply, fetch
from greta.kernels.triton.source.experts import members_of
from greta.kernels.triton.source.portable_floats import float_sums
from greta.kernels.triton.source.portable_integers import matrix_sums, vector_sums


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
    LANES: tl.constexpr,
    PTX: tl.constexpr,
    HOPPER: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """A thread block takes ROWS x COLUMNS sums. A thread loads STEPS of its runs or groups at once.

    With `routing`, the tiles along M are those of `experts.members_of`.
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

    weights: Several = (weight,) if up is None else (weight, up)
    sides: Several = ()
    for side in tl.static_range(len(weights)):
        own = x, source, weights[side], stride, tl.minimum(n, columns - 1), depth
        if CODEC is None or CODEC.e4m3_codes:
            sides += (float_sums(*own, CODEC, STEPS, THREADS, PTX, HOPPER),)
        elif ROWS <= 4:
            sides += (vector_sums(*own, CODEC, STEPS, PTX),)
        else:
            sides += (matrix_sums(*own, CODEC, STAGES, LANES, PTX),)
    sums, ups = sides[0], sides[len(sides) - 1]
    m, n, inside = m[:, None], n[None, :], inside[:, None]
    fetched = fetch(epilogue, m, m, n, inside, columns)
    apply(sums, ups, epilogue, fetched, m, n, inside & (n < columns), FUNCTION)
