"""Matrix products.

The weights are the first operand of every dot, where the matrix units want many rows, so sums are
[columns, rows]. Each runs through the depth in ascending order, whatever the tile.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats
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
from greta.kernels.triton.source.experts import members_of
from greta.kernels.triton.source.formats import STEP
from greta.kernels.triton.source.staging import rms_factor

BAND = tl.constexpr(8)  # row tiles that walk the columns together, to share the weights in cache


@triton.jit
def place(tile: Scalar, down: Scalar, across: Scalar, DIES: tl.constexpr) -> tuple[Scalar, Scalar]:
    """A tile's index down the rows and across the columns."""
    if (
        DIES > 1
    ):  # Thread blocks are dealt to the dies in turn, and each die has a cache of its own.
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
    epilogue: Several,
    a_strides: Several,
    b_strides: Several,
    rows: Scalar,
    columns: Scalar,
    depth: Scalar,
    FUNCTION: tl.constexpr,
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

    among = batch * rows + m
    fetched = fetch(epilogue, among, among, n, m < rows, columns)
    apply(sums, sums, epilogue, fetched, among, n, (m < rows) & (n < columns), FUNCTION)


@triton.jit
def linear(
    x: Pointer,
    x_stride: Scalar,
    weights: Several,
    row_stride: Scalar,
    fits: Several,
    routing: Several,
    partial: Pointer,
    epilogue: Several,
    rows: Scalar,
    columns: Scalar,
    depth: Scalar,
    norm: Several,
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    SPLITS: tl.constexpr,
    LONE: tl.constexpr,
    DIES: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Staged rows times one weight, or a gate and an up weight.

    With several SPLITS of the depth, each one's sums go to `partial`, and `finish` ends the job.
    With `routing`, the tiles down the rows are those of `experts.members_of`.
    A lone row may come as it is, to save a launch. LONE is then a power of two that holds it, and
    `norm` its gain and epsilon, if any.
    """
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    split, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row, column = place(tile, down, across, DIES)
    m = row * ROWS + tl.arange(0, ROWS)
    n = column * COLUMNS + tl.arange(0, COLUMNS)
    whole = tl.cdiv(depth, STEP)
    TURN: tl.constexpr = DEPTH if CODEC is None else STEP  # the depth of one turn of the loop
    first = split * whole // SPLITS * STEP // TURN
    last = tl.cdiv(tl.minimum((split + 1) * whole // SPLITS * STEP, depth), TURN)

    # Columns past the end are not stored, so any weights will do for them.
    held = tl.minimum(n, columns - 1)
    if CODEC is None:
        starts = wide(held) * row_stride
    else:
        starts = formats.panels(first * CODEC.panel_words, held, row_stride)
    if OVERLAP:
        tl.extra.cuda.gdc_wait()

    source, inside = m, m < rows
    if routing is not None:
        m, source, inside = members_of(routing, row, tl.arange(0, ROWS), ROWS)
        expert = tl.load(routing[0] + row)
        if expert < 0:
            return
        starts += wide(expert) * routing[1]

    m, source, n, inside = m[None, :], source[None, :], n[:, None], inside[None, :]
    EARLY: tl.constexpr = SPLITS == 1 and ROWS <= 16
    if EARLY:
        fetched = fetch(epilogue, m, source, n, inside, columns)
    if norm is not None:
        whole_row = tl.arange(0, LONE)
        values = tl.load(x + whole_row, whole_row < depth, 0.0).to(tl.float32)

    if not LONE:
        x += wide(source) * x_stride
    if CODEC is None:
        gain = None if norm is None else norm[0]
        sums, ups = _plain(
            x, gain, inside, weights, starts, first, last, depth, DEPTH, RAGGED, LONE
        )
    else:
        x += first * STEP
        sums, ups = _quantised(
            x, inside, weights, fits, starts, held, last - first, CODEC, DEPTH, OVERLAP
        )
    if OVERLAP:  # Any sooner, and the next product's blocks would settle unevenly on the SMs.
        tl.extra.cuda.gdc_launch_dependents()

    if SPLITS == 1:
        if not EARLY:
            fetched = fetch(epilogue, m, source, n, inside, columns)
        if norm is not None:
            fetched = (rms_factor(values * values, depth, norm[1]), fetched[1])
        apply(sums, ups, epilogue, fetched, m, n, inside & (n < columns), FUNCTION)
    else:
        partial += ((wide(m) * SPLITS + split) * len(weights)) * columns + n
        tl.store(partial, sums, inside & (n < columns))
        if len(weights) > 1:
            tl.store(partial + columns, ups, inside & (n < columns))


@triton.jit
def _plain(
    x: Tile,
    gain: Pointer,
    inside: Tile,
    weights: Several,
    starts: Tile,
    first: Scalar,
    last: Scalar,
    depth: Scalar,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    LONE: tl.constexpr,
) -> tuple[Tile, Tile]:
    k = tl.arange(0, DEPTH)
    sums = tl.zeros((starts.shape[0], inside.shape[1]), tl.float32)
    ups = tl.zeros_like(sums)
    at = starts[:, None] + k[None, :]
    tl.assume(first < last)
    for done in range(first * DEPTH, last * DEPTH, DEPTH):
        left = depth - done
        if LONE:
            row = _load(x + done + k, True, k, left, RAGGED).to(tl.float32)
            if gain is not None:
                row *= _load(gain + done + k, True, k, left, RAGGED)
            rows = tl.broadcast_to(
                row.to(weights[0].dtype.element_ty)[:, None], (DEPTH, sums.shape[1])
            )
        else:
            rows = _load(x + done + k[:, None], inside, k[:, None], left, RAGGED)
        tile = _load(weights[0] + done + at, True, k[None, :], _padded(left), RAGGED)
        sums = tl.dot(tile, rows, sums, input_precision="ieee")
        if len(weights) > 1:
            tile = _load(weights[1] + done + at, True, k[None, :], _padded(left), RAGGED)
            ups = tl.dot(tile, rows, ups, input_precision="ieee")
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
    CODEC: tl.constexpr,
    DEPTH: tl.constexpr,
    PTX: tl.constexpr,
) -> tuple[Tile, Tile]:
    sums = tl.zeros((starts.shape[0], inside.shape[1]), tl.float32)
    ups = tl.zeros_like(sums)
    x += tl.arange(0, DEPTH)[:, None]
    tl.assume(steps > 0)  # With a way round the loop, the assembler makes each wgmma wait.
    for step in range(steps):
        at = starts + step * CODEC.panel_words
        for first in tl.static_range(0, STEP, DEPTH):
            rows = tl.load(x + step * STEP + first, inside, 0.0)
            tile = formats.halves(weights[0] + at, n, fits[0], CODEC, first, DEPTH, PTX)
            sums = tl.dot(tile, rows, sums)
            if len(weights) > 1:
                tile = formats.halves(weights[1] + at, n, fits[1], CODEC, first, DEPTH, PTX)
                ups = tl.dot(tile, rows, ups)
    return sums * (1 / fits[0]), ups * (1 / fits[len(weights) - 1])


@triton.jit
def finish(
    partial: Pointer,
    epilogue: Several,
    sharing: Scalar,
    columns: Scalar,
    GATED: tl.constexpr,
    FUNCTION: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Add the splits of a `linear`, as a tree."""
    begin(OVERLAP)
    across = tl.cdiv(columns, BLOCK)
    m = tl.program_id(0) // across
    n = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    splits = wide(m) * SPLITS + tl.arange(0, SPLITS)[None, :]
    partial += splits * (1 + GATED) * columns + n[:, None]
    sums = tree_sums(tl.load(partial, n[:, None] < columns))
    ups = tree_sums(tl.load(partial + columns, n[:, None] < columns)) if GATED else sums
    fetched = fetch(epilogue, m, m // sharing, n, True, columns)
    apply(sums, ups, epilogue, fetched, m, n, n < columns, FUNCTION)
