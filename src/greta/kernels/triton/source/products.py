"""Matrix products.

The weights are the first operand of every dot, as the matrix units need that operand to be tall.
Accumulators are therefore [columns, rows]. Each sum runs along K in ascending order, whatever the
tile.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import fragments
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    begin,
    named,
    tree_sums,
    wide,
)
from greta.kernels.triton.source.epilogue import apply, fetch
from greta.kernels.triton.source.experts import members_of
from greta.kernels.triton.source.formats import PANEL, STEP, TURN, read

# Tiles are ordered in bands of up to this many rows, which share weights in cache.
BAND = tl.constexpr(2048)


@triton.jit
def place(
    tile: Scalar, down: Scalar, across: Scalar, ROWS: tl.constexpr, DIES: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """A tile's index along M and along N."""
    TILES: tl.constexpr = min(BAND // ROWS, 16)
    # Thread blocks go to the dies (XCDs) round-robin, and each die has its own cache.
    if DIES > 1:
        die, count = tile % DIES, down * across
        tile = die * (count // DIES) + tl.minimum(die, count % DIES) + tile // DIES
    first = tile // (TILES * across) * TILES
    height = tl.minimum(down - first, TILES)
    within = tile % (TILES * across)
    return first + within % height, within // height


@triton.jit
def steps_of(split: Tile, depth: Scalar, SPLITS: tl.constexpr) -> tuple[Tile, Tile]:
    """A split's first step along K, and the step after its last."""
    steps = tl.cdiv(depth, STEP)
    return split * steps // SPLITS, (split + 1) * steps // SPLITS


@triton.jit
def split_of(split: Tile, depth: Scalar, SPLITS: tl.constexpr) -> tuple[Tile, Tile]:
    """Where a split starts along K, and its length."""
    first, last = steps_of(split, depth, SPLITS)
    return first * STEP, tl.minimum(last * STEP, depth) - first * STEP


@triton.jit
def load(pointers: Tile, inside: Tile, k: Tile, left: Scalar, RAGGED: tl.constexpr) -> Tile:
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
    row, column = place(tl.program_id(0) % (down * across), down, across, ROWS, DIES)
    m = (row * ROWS + tl.arange(0, ROWS))[None, :]
    n = (column * COLUMNS + tl.arange(0, COLUMNS))[:, None]
    k = tl.arange(0, DEPTH)

    a += batch * a_strides[0] + wide(m) * a_strides[1] + wide(k[:, None]) * a_strides[2]
    b += batch * b_strides[0] + wide(n) * b_strides[1] + wide(k[None, :]) * b_strides[2]
    sums = tl.zeros((COLUMNS, ROWS), tl.float32)
    for done in range(0, depth, DEPTH):
        left = load(b, n < columns, k[None, :], depth - done, RAGGED)
        right = load(a, m < rows, k[:, None], depth - done, RAGGED)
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
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    PART: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
    SPLITS: tl.constexpr,
    DIES: tl.constexpr,
    LANES: tl.constexpr,
    PTX: tl.constexpr,
    MMA: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Staged rows times one weight, or a gate and an up weight.

    A tile's ROWS are multiplied in parts of up to PART, so ROWS need not be a power of two. With
    several SPLITS (split-K), each split's sums go to `partial`, for `finish`. With `routing`, the
    tiles along M are those of `experts.members_of`.
    """
    down, across = tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS)
    split, tile = tl.program_id(0) // (down * across), tl.program_id(0) % (down * across)
    row, column = place(tile, down, across, ROWS, DIES)
    n = column * COLUMNS + tl.arange(0, COLUMNS)
    first, last = steps_of(split, depth, SPLITS)

    if OVERLAP:
        tl.extra.cuda.gdc_wait()
    if routing is not None:
        expert = tl.load(routing[0] + row)
        if expert < 0:
            return
        weights = [weight + wide(expert) * routing[1] for weight in weights]
    parts: Several = ()  # Each has the rows of the result, those of x, and which of them exist.
    for top in tl.static_range(0, ROWS, PART):
        slots = top + tl.arange(0, min(PART, ROWS - top))[None, :]
        if routing is None:
            parts += ((row * ROWS + slots, row * ROWS + slots, row * ROWS + slots < rows),)
        else:
            parts += (members_of(routing, row, slots, ROWS),)

    n = n[:, None]
    EARLY: tl.constexpr = SPLITS == 1 and ROWS <= 16
    if EARLY:
        fetched = fetch(epilogue, parts[0][0], parts[0][1], n, parts[0][2], columns)

    x += first * STEP
    inputs = [(x + wide(part[1]) * x_stride, part[2]) for part in parts]
    # Columns past the end are not stored, so any weights will do for them.
    if CODEC is None:
        starts = wide(tl.minimum(n, columns - 1)) * row_stride + first * STEP
        length = split_of(split, depth, SPLITS)[1]
        sums = _plain(inputs, weights, starts, length, DEPTH, RAGGED)
    else:
        steps = [weight + first * CODEC.panel_words for weight in weights]
        span = column * COLUMNS, columns - 1, row_stride
        sums = _quantised(inputs, steps, fits, span, last - first, COLUMNS, CODEC, LANES, PTX, MMA)
    if OVERLAP:  # Any earlier, and the next matmul's blocks would spread unevenly over the SMs.
        tl.extra.cuda.gdc_launch_dependents()

    for i in tl.static_range(len(parts)):
        m, source, inside = parts[i]
        gates, ups = sums[0][i], sums[len(sums) - 1][i]
        if SPLITS == 1:
            if not EARLY:
                fetched = fetch(epilogue, m, source, n, inside, columns)
            apply(gates, ups, epilogue, fetched, m, n, inside & (n < columns), FUNCTION)
        else:
            sides = [each[i] for each in sums]
            keep(partial, sides, wide(m) * SPLITS + split, n, inside, columns)


@triton.jit
def keep(
    partial: Pointer, sides: Several, slot: Tile, n: Tile, inside: Tile, columns: Scalar
) -> None:
    """Store one split's sums, for `finish`."""
    for side in tl.static_range(len(sides)):
        at = (slot * len(sides) + side) * columns + n
        tl.store(partial + at, sides[side], inside & (n < columns))


@triton.jit
def _zeros(inputs: Several, COLUMNS: tl.constexpr) -> Several:
    return [tl.zeros((COLUMNS, part[1].shape[1]), tl.float32) for part in inputs]


@triton.jit
def _dots(tile: Tile, rows: Several, sums: Several) -> Several:
    further: Several = ()
    for i in tl.static_range(len(rows)):
        further += (tl.dot(tile, rows[i], sums[i], input_precision="ieee"),)
    return further


@triton.jit
def _plain(
    inputs: Several,
    weights: Several,
    starts: Tile,
    length: Scalar,
    DEPTH: tl.constexpr,
    RAGGED: tl.constexpr,
) -> Several:
    """The sums of each weight with each part of the rows."""
    k = tl.arange(0, DEPTH)
    sums = [_zeros(inputs, starts.shape[0]) for _ in weights]
    at = starts + k[None, :]
    tl.assume(length > 0)
    for done in range(0, length, DEPTH):
        left = length - done
        rows = [load(x[0] + done + k[:, None], x[1], k[:, None], left, RAGGED) for x in inputs]
        further: Several = ()
        for side in tl.static_range(len(weights)):
            tile = load(weights[side] + done + at, True, k[None, :], padded(left), RAGGED)
            further += (_dots(tile, rows, sums[side]),)
        sums = further
    return sums


@triton.jit
def padded(count: Scalar) -> Scalar:
    """Round up to whole groups, which load faster. A weight's rows are zero-padded to match."""
    return tl.cdiv(count, 32) * 32


@triton.jit
def _quantised(
    inputs: Several,
    weights: Several,
    fits: Several,
    span: Several,
    steps: Scalar,
    COLUMNS: tl.constexpr,
    CODEC: tl.constexpr,
    LANES: tl.constexpr,
    PTX: tl.constexpr,
    MMA: tl.constexpr,
) -> Several:
    """Like `_plain`, for quantised weights. `span` is as in `fragments.own_rows`."""
    SIDES: tl.constexpr = len(weights)
    DEPTH: tl.constexpr = CODEC.dot_depth
    TYPE: tl.constexpr = named(CODEC.operand)
    warp, row, group = fragments.places(tl.arange(0, SIDES * COLUMNS // PANEL * LANES), LANES)
    own = fragments.own_rows(weights, fits, span, warp, row, LANES)
    inputs = [(part[0].to(tl.pointer_type(TYPE)), part[1]) for part in inputs]
    k = tl.arange(0, DEPTH)[:, None]
    sums = _zeros(inputs, SIDES * COLUMNS)
    tl.assume(steps > 0)  # If the loop might be skipped, ptxas serialises the wgmmas.
    for turn in range(2 * steps):
        at = turn // 2 * CODEC.panel_words
        loaded = fragments.fetch(own, at, group + turn % 2 * 4, True, CODEC, read)
        for half in tl.static_range(TURN // DEPTH):
            rows = [tl.load(x[0] + turn * TURN + half * DEPTH + k, x[1], 0.0) for x in inputs]
            tile = fragments.operand(fragments.decoded(loaded, half, CODEC, PTX), TYPE, LANES, MMA)
            sums = _dots(tl.reshape(tile, (SIDES * COLUMNS, DEPTH)), rows, sums)

    sides: Several = ()
    for side in tl.static_range(SIDES):
        parts = [fragments.sides_of(each, SIDES)[side] for each in sums]
        if CODEC.undecoded:
            n = span[0] + tl.arange(0, COLUMNS)[:, None]
            parts = [each * fragments.row_scales(weights[side], n, span, CODEC) for each in parts]
        sides += (parts,)
    return sides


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
    """The split-K reduction of `linear`, as a tree sum, and then the epilogue."""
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
