"""Matrix products.

The weights are the first operand of every dot, where the matrix units want many rows, so sums are
[columns, rows]. Each runs through the depth in ascending order, whatever the tile.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats, overlap
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    activate,
    begin,
    excess,
    power_of_two,
    sum_of_parts,
    tree_sum,
    wide,
)
from greta.kernels.triton.source.formats import STEP

BAND = tl.constexpr(8)  # row tiles that walk the columns together, to share the weights in cache


@triton.jit
def place(tile: Scalar, down: Scalar, across: Scalar, DIES: tl.constexpr) -> tuple[Scalar, Scalar]:
    """A tile's index down the rows and across the columns."""
    if DIES > 1:  # Groups are dealt to the dies in turn, and each die has a cache of its own.
        die, count = tile % DIES, down * across
        tile = die * (count // DIES) + tl.minimum(die, count % DIES) + tile // DIES
    first = tile // (BAND * across) * BAND
    height = tl.minimum(down - first, BAND)
    within = tile % (BAND * across)
    return first + within % height, within // height


@triton.jit
def _load(pointers: Tile, inside: Tile, k: Tile, left: Scalar, RAGGED: tl.constexpr) -> Tile:
    """Zeros where a row is not `inside`, or the depth has ended."""
    if RAGGED:
        inside &= k < left
    return tl.load(pointers, inside, 0.0)


@triton.jit
def gemm(
    a: Pointer,
    b: Pointer,
    out: Pointer,
    a_strides: Several,
    b_strides: Several,
    rows: Scalar,
    columns: Scalar,
    depth: Scalar,
    alpha: Scalar,
    beta: Scalar,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    DIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """a [batch, rows, depth] times b [batch, columns, depth], with any strides."""
    begin(OVERLAP)
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    batch = wide(tl.program_id(0) // (down * across))
    row, column = place(tl.program_id(0) % (down * across), down, across, DIES)
    m = (row * ROWS + tl.arange(0, ROWS))[None, :]
    n = (column * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    k = tl.arange(0, DEPTH)

    a += batch * a_strides[0] + wide(m) * a_strides[1] + wide(k[:, None]) * a_strides[2]
    b += batch * b_strides[0] + wide(n) * b_strides[1] + wide(k[None, :]) * b_strides[2]
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for done in range(0, depth, DEPTH):
        left = _load(b, n < columns, k[None, :], depth - done, RAGGED)
        right = _load(a, m < rows, k[:, None], depth - done, RAGGED)
        sums = tl.dot(left, right, sums, input_precision="ieee")
        a += DEPTH * wide(a_strides[2])
        b += DEPTH * wide(b_strides[2])

    out += (batch * rows + m) * columns + n
    inside = (m < rows) & (n < columns)
    sums *= alpha
    if beta is not None:
        sums += beta * tl.load(out, inside).to(tl.float32)
    tl.store(out, sums, inside)


@triton.jit
def stage(
    x: Pointer,
    stride: Scalar,
    gain: Pointer,
    out: Pointer,
    factors: Pointer,
    depth: Scalar,
    width: Scalar,
    eps: Scalar,
    PACKED: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Rows in a product's operand type, times `gain`, and a factor a row for the product's sums.

    The factor completes RMSNorm. In float16, which real activations exceed, it also undoes a power
    of two. PACKED rows take the order of quantised weights, and are padded to `width`.
    """
    begin(OVERLAP)
    row = wide(tl.program_id(0))
    x += row * stride
    k = tl.arange(0, BLOCK)

    factor, fit = 1.0, 1.0
    if out.dtype.element_ty == tl.float16:
        peaks = tl.zeros((BLOCK,), tl.float32)
        for done in range(0, depth, BLOCK):
            peaks = tl.maximum(peaks, tl.abs(_gained(x, gain, done + k, depth)[1]))
        exponent = excess(tl.max(peaks, 0))
        factor, fit = power_of_two(exponent), power_of_two(-exponent)

    squares = tl.zeros((BLOCK,), tl.float32)
    for done in range(0, width, BLOCK):
        value, gained = _gained(x, gain, done + k, depth)
        squares = tl.fma(value, value, squares)
        if PACKED:  # as formats.value_at has it
            gained = tl.reshape(gained, (BLOCK // STEP, 2, 4, 4, 2, 4))
            gained = tl.reshape(tl.permute(gained, (0, 3, 1, 4, 2, 5)), (BLOCK,))
        tl.store(out + row * width + done + k, gained * fit, done + k < width)
    if gain is not None:
        factor *= tl.rsqrt(tree_sum(squares) / depth + eps)
    if factors is not None:
        tl.store(factors + row, factor)


@triton.jit
def _gained(x: Pointer, gain: Pointer, k: Tile, depth: Scalar) -> tuple[Tile, Tile]:
    value = tl.load(x + k, k < depth, 0.0).to(tl.float32)
    return value, value if gain is None else value * tl.load(gain + k, k < depth, 0.0)


@triton.jit
def linear(
    x: Pointer,
    x_stride: Scalar,
    weights: Several,
    row_stride: Scalar,
    fits: Several,
    experts: Several,
    partial: Pointer,
    ending: Several,
    rows: Scalar,
    columns: Scalar,
    depth: Scalar,
    pace: Several,
    CODEC: tl.constexpr,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    PARTS: tl.constexpr,
    DIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Staged rows times one weight, or a gate and an up weight.

    With several PARTS of the depth, each one's sums go to `partial`, and `finish` ends the job.
    With `experts`, there is a grid of tiles for each, over the rows that `gather` listed for it.
    """
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    grid, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row, column = place(tile, down, across, DIES)
    m = row * ROWS + tl.arange(0, ROWS)
    n = column * COLUMNS + tl.arange(0, COLUMNS)
    part, whole = grid % PARTS, tl.cdiv(depth, STEP)
    TURN: tl.constexpr = DEPTH if CODEC is None else STEP  # the depth of one turn of the loop
    first = part * whole // PARTS * (STEP // TURN)
    last = tl.minimum((part + 1) * whole // PARTS * (STEP // TURN), tl.cdiv(depth, TURN))

    # Columns past the end are not stored, so any weights will do for them.
    held = tl.minimum(n, columns - 1)
    if CODEC is None:
        starts = wide(held) * row_stride + first * DEPTH
    else:
        starts = formats.panels(first * CODEC.panel_words, held, row_stride)
    overlap.begin_product(weights, pace, last - first, OVERLAP)

    inside, sharing = m < rows, 1
    if experts is not None:
        members, counts, expert_stride, sharing = experts
        expert = wide(grid // PARTS)
        count = tl.load(counts + expert)
        if row * ROWS >= count:
            return
        inside = m < count
        m = tl.load(members + expert * rows + m, inside, 0)
        starts += expert * expert_stride

    x += wide(m // sharing)[None, :] * x_stride + first * TURN
    if CODEC is None:
        left = depth - first * DEPTH
        sums, ups = _plain(
            x, inside, weights, starts, last - first, left, pace, DEPTH, RAGGED, OVERLAP
        )
    else:
        sums, ups = _quantised(
            x, inside, weights, fits, starts, held, last - first, pace, CODEC, DEPTH, OVERLAP
        )

    m, n, inside = m[None, :], n[:, None], inside[None, :]
    if PARTS == 1:
        end(sums, ups, ending, m, m // sharing, n, inside, columns, len(weights) > 1, ACTIVATION)
    else:
        partial += ((wide(m) * PARTS + part) * len(weights)) * columns + n
        tl.store(partial, sums, inside & (n < columns))
        if len(weights) > 1:
            tl.store(partial + columns, ups, inside & (n < columns))


@triton.jit
def _plain(
    x: Tile,
    inside: Tile,
    weights: Several,
    starts: Tile,
    steps: Scalar,
    left: Scalar,
    pace: Several,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> tuple[Tile, Tile]:
    k = tl.arange(0, DEPTH)
    sums = tl.zeros((starts.shape[0], inside.shape[0]), tl.float32)
    ups = tl.zeros_like(sums)
    x += k[:, None]
    at = starts[:, None] + k[None, :]
    for step in range(steps):
        done = step * DEPTH
        rows = _load(x + done, inside[None, :], k[:, None], left - done, RAGGED)
        tile = _load(weights[0] + done + at, True, k[None, :], _padded(left - done), RAGGED)
        sums = tl.dot(tile, rows, sums, input_precision="ieee")
        if len(weights) > 1:
            tile = _load(weights[1] + done + at, True, k[None, :], _padded(left - done), RAGGED)
            ups = tl.dot(tile, rows, ups, input_precision="ieee")
        overlap.near_end(pace, steps - step, OVERLAP)
    return sums, ups


@triton.jit
def _padded(count: Scalar) -> Scalar:
    """A weight's rows end in zeros, and whole groups load faster."""
    return tl.cdiv(count, 32) * 32


@triton.jit
def _quantised(
    x: Tile,
    inside: Tile,
    weights: Several,
    fits: Several,
    starts: Tile,
    n: Tile,
    steps: Scalar,
    pace: Several,
    CODEC: tl.constexpr,
    DEPTH: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[Tile, Tile]:
    sums = tl.zeros((starts.shape[0], inside.shape[0]), tl.float32)
    ups = tl.zeros_like(sums)
    x += tl.arange(0, DEPTH)[:, None]
    tl.assume(steps > 0)  # With a way round the loop, the assembler makes each wgmma wait.
    for step in range(steps):
        at = starts + step * CODEC.panel_words
        for first in tl.static_range(0, STEP, DEPTH):
            rows = tl.load(x + step * STEP + first, inside[None, :], 0.0)
            tile = formats.halves(weights[0] + at, n, fits[0], CODEC, first, DEPTH, PTX)
            sums = tl.dot(tile, rows, sums)
            if len(weights) > 1:
                tile = formats.halves(weights[1] + at, n, fits[1], CODEC, first, DEPTH, PTX)
                ups = tl.dot(tile, rows, ups)
        overlap.near_end(pace, steps - step, PTX)
    return sums * (1 / fits[0]), ups * (1 / fits[len(weights) - 1])


@triton.jit
def finish(
    partial: Pointer,
    ending: Several,
    sharing: Scalar,
    columns: Scalar,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
    PARTS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add the parts of a `linear`, as a tree."""
    begin(OVERLAP)
    across = tl.cdiv(columns, BLOCK)
    m = tl.program_id(0) // across
    n = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    partial += (wide(m) * PARTS + tl.arange(0, PARTS)[None, :]) * (1 + GATED) * columns + n[:, None]
    sums = sum_of_parts(tl.load(partial, n[:, None] < columns))
    ups = sum_of_parts(tl.load(partial + columns, n[:, None] < columns)) if GATED else sums
    end(sums, ups, ending, m, m // sharing, n, True, columns, GATED, ACTIVATION)


@triton.jit
def end(
    sums: Tile,
    ups: Tile,
    ending: Several,
    m: Tile,
    source: Tile,
    n: Tile,
    inside: Tile,
    columns: Scalar,
    GATED: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> None:
    """From the sums of row `source` of x to row `m` of the result."""
    out, out_stride, residual, residual_stride, factors, alpha, scale, bias = ending
    if factors is not None:
        factor = tl.load(factors + source, inside)
        sums, ups = sums * factor, ups * factor
    if alpha is not None:
        sums *= alpha
    if scale is not None:
        sums *= tl.load(scale + n, n < columns)
    if bias is not None:
        sums += tl.load(bias + n, n < columns)
    sums = activate(sums, ACTIVATION)
    if GATED:
        sums *= ups
    inside &= n < columns
    if residual is not None:
        sums += tl.load(residual + wide(m) * residual_stride + n, inside).to(tl.float32)
    tl.store(out + wide(m) * out_stride + n, sums, inside)
