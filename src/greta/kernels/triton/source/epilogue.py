"""The matmul epilogue.

An `epilogue` tuple has `out`, its row stride, the scales of x's rows, the weights' scales, and the
function's operands. An operand is (matrix, row stride), (vector,) or (number,). A matrix with one
value per row is (matrix, row stride, 0).
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Scalar, Several, Tile, wide


@triton.jit
def fetch(
    epilogue: Several, m: Tile, source: Tile, n: Tile, inside: Tile, columns: Scalar
) -> Several:
    """Load what `apply` needs for row `m` of the result, which comes from row `source` of x.

    A short kernel calls this before its main loop, to hide the loads' latency.
    """
    _, _, scales, _, operands = epilogue
    scale = 1.0
    if scales is not None:
        scale = tl.load(scales + source, inside)
    values: Several = ()
    for i in tl.static_range(len(operands)):
        values += (_read(operands[i], m, n, inside, columns),)
    return scale, values


@triton.jit
def _read(operand: Several, m: Tile, n: Tile, inside: Tile, columns: Scalar) -> Tile:
    value = operand[0]
    if len(operand) == 3:
        value = tl.load(value + wide(m) * operand[1], inside)
    elif len(operand) == 2:
        value = tl.load(value + wide(m) * operand[1] + n, inside & (n < columns))
    elif value.dtype.is_ptr():
        value = tl.load(value + n, n < columns)
    return value


@triton.constexpr_function
def has_matrix(operands: Several) -> bool:
    return any(len(operand) == 2 for operand in operands)


@triton.jit
def result(
    sums: Tile, ups: Tile, epilogue: Several, fetched: Several, FUNCTION: tl.constexpr
) -> Tile:
    scale, values = fetched
    if epilogue[3] is not None:
        sums, ups = sums * epilogue[3][0], ups * epilogue[3][1]
    return FUNCTION((sums * scale, ups * scale) + values, 0)  # noqa: RUF005


@triton.jit
def apply(
    sums: Tile,
    ups: Tile,
    epilogue: Several,
    fetched: Several,
    m: Tile,
    n: Tile,
    inside: Tile,
    FUNCTION: tl.constexpr,
) -> None:
    values = result(sums, ups, epilogue, fetched, FUNCTION)
    tl.store(epilogue[0] + wide(m) * epilogue[1] + n, values, inside)
