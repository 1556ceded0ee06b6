"""A persistent matmul of many rows on Hopper, with tiles loaded by TMA."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Pointer, Scalar, Several, begin
from greta.kernels.triton.source.epilogue import apply, fetch
from greta.kernels.triton.source.products import place


@triton.jit
def persistent(
    x: Pointer,
    x_stride: Scalar,
    weights: Several,
    row_stride: Scalar,
    epilogue: Several,
    rows: Scalar,
    columns: Scalar,
    depth: Scalar,
    blocks: Scalar,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    EARLY: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """The same bits as `products.linear`, for 16-bit weights. Each thread block loops over tiles.

    EARLY says that the epilogue's operands are small enough to be loaded before the main loop.
    """
    begin(OVERLAP)
    GATED: tl.constexpr = len(weights) > 1
    left = tl.make_tensor_descriptor(x, [rows, depth], [x_stride, 1], [ROWS, DEPTH])
    gate = tl.make_tensor_descriptor(
        weights[0], [columns, depth], [row_stride, 1], [COLUMNS, DEPTH]
    )
    if GATED:
        up = tl.make_tensor_descriptor(
            weights[1], [columns, depth], [row_stride, 1], [COLUMNS, DEPTH]
        )

    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    for tile in range(tl.program_id(0), down * across, blocks):
        row, column = place(tile, down, across, ROWS, 1)
        m = (row * ROWS + tl.arange(0, ROWS))[:, None]
        n = column * COLUMNS + tl.arange(0, COLUMNS // 2)[None, :]
        if EARLY:
            fetched = (
                fetch(epilogue, m, m, n, m < rows, columns),
                fetch(epilogue, m, m, n + COLUMNS // 2, m < rows, columns),
            )
        sums = tl.zeros((ROWS, COLUMNS), tl.float32)
        ups = tl.zeros_like(sums)
        for done in range(0, depth, DEPTH):
            operand = left.load([row * ROWS, done])
            sums = tl.dot(operand, gate.load([column * COLUMNS, done]).T, sums)
            if GATED:
                ups = tl.dot(operand, up.load([column * COLUMNS, done]).T, ups)

        # The epilogue runs in two halves, which halves its registers and the shared memory for its
        # layout conversion.
        sums = tl.split(tl.permute(tl.reshape(sums, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        ups = tl.split(tl.permute(tl.reshape(ups, (ROWS, 2, COLUMNS // 2)), (0, 2, 1)))
        for half in tl.static_range(2):
            own = fetched[half] if EARLY else fetch(epilogue, m, m, n, m < rows, columns)
            inside = (m < rows) & (n < columns)
            apply(sums[half], ups[half], epilogue, own, m, n, inside, FUNCTION)
            n += COLUMNS // 2
