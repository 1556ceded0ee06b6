"""Quantised products of a few rows, with both operands going straight to registers.

A thread block takes one panel, and each of its warps one K split of the gate or the up weight. The
result has the same bits as `products.linear` followed by `products.finish`.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import fragments
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    load_first,
    parted,
    prefetch_lines,
    tree_of,
    wide,
)
from greta.kernels.triton.source.epilogue import apply, fetch
from greta.kernels.triton.source.experts import members_of
from greta.kernels.triton.source.formats import PANEL, STEP, read


@triton.jit
def stream(
    x: Pointer,
    x_stride: Scalar,
    weights: Several,
    row_stride: Scalar,
    fits: Several,
    routing: Several,
    epilogue: Several,
    rows: Scalar,
    columns: Scalar,
    steps: Scalar,
    CODEC: tl.constexpr,
    FUNCTION: tl.constexpr,
    ROWS: tl.constexpr,
    SPLITS: tl.constexpr,
    BESIDE: tl.constexpr,
    LANES: tl.constexpr,
    PTX: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """BESIDE says that the previous kernel is a matmul of the same x. That kernel releases its
    dependents only after its own wait, so x is ready, and the two can run concurrently.

    With `routing`, the tiles along M are those of `experts.members_of`.
    """
    SIDES: tl.constexpr = len(weights)
    warp, row, group = fragments.places(tl.arange(0, SIDES * SPLITS * LANES), LANES)
    split, is_up = warp % SPLITS, warp >= SPLITS
    fit = tl.where(is_up, fits[SIDES - 1], fits[0])
    first = split * steps // SPLITS
    count = (split + 1) * steps // SPLITS - first
    step = tl.where(is_up, weights[SIDES - 1], weights[0])
    panels = tl.cdiv(columns, PANEL)
    tile, panel = tl.program_id(0) // panels, tl.program_id(0) % panels
    step += wide(panel) * PANEL * row_stride + first * CODEC.panel_words

    m = tl.arange(0, ROWS)[:, None]
    n = panel * PANEL + tl.arange(0, PANEL)[None, :]
    if routing is not None:
        if OVERLAP:
            tl.extra.cuda.gdc_wait()
        expert = tl.load(routing[0] + tile)
        if expert < 0:
            return
        step += wide(expert) * routing[1]
        m, source, inside = members_of(routing, tile, m, ROWS)
    else:
        m += tile * ROWS
        source, inside = m, m < rows
    # No kernel writes weights, so their loads need not wait.
    held = _fetch(step, row, fit, group, count > 0, CODEC, LANES)
    if OVERLAP:
        _prefetch_next(step, 4 * row + group, count > 1, CODEC)
        if routing is None and not BESIDE:
            tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()

    own: Several = ()  # A thread reads a few of the rows.
    for r in tl.static_range(0, ROWS, LANES // 4):
        if routing is None:
            index = tl.minimum(tile * ROWS + row + r, rows - 1)
        else:
            index = members_of(routing, tile, row + r, ROWS)[1]
        start = x.to(tl.pointer_type(tl.uint32)) + index * wide(x_stride // 2)
        own += (tl.multiple_of(start + first * (STEP // 2) + 4 * group, 16),)
    fetched = fetch(epilogue, m, source, n, inside, columns)
    sums = tl.zeros((SIDES * SPLITS, PANEL, ROWS), tl.float32)
    # Loads return in order, so x is loaded ahead too, or it would wait for the coming weights.
    AHEAD: tl.constexpr = 2 // len(own)  # quarters of a step
    ready: Several = ()
    for part in tl.static_range(AHEAD):
        ready += (_words(own, part * 32),)
    for done in range(tl.cdiv(steps, SPLITS)):
        step += CODEC.panel_words
        coming = _fetch(step, row, fit, group, done + 1 < count, CODEC, LANES)
        if OVERLAP:
            _prefetch_next(step, 4 * row + group, done + 2 < count, CODEC)
        load_first(PTX)
        for part in tl.static_range(4):
            decoded = fragments.decoded(held[part // 2], part % 2, CODEC, PTX)
            left = fragments.operand(decoded, tl.float16, LANES, PTX)
            right = fragments.operand(ready[0], tl.float16, LANES, PTX)
            sums = tl.dot(left, tl.permute(right, (0, 2, 1)), sums)
            # A warp that is done has zeros for its scales, and reads its last step of x again.
            at = tl.minimum(done + (part + AHEAD) // 4, count - 1) * (STEP // 2)
            ready = ready[1:] + (_words(own, at + (part + AHEAD) % 4 * 32),)  # noqa: RUF005
            load_first(PTX)
        held = coming

    splits = parted(tl.permute(sums, (2, 1, 0)))
    sums, ups = tree_of(splits[:SPLITS]), tree_of(splits[len(splits) - SPLITS :])
    apply(sums, ups, epilogue, fetched, m, n, inside & (n < columns), FUNCTION)
    # The next kernel waits only for this one, so this one must outlast the previous one.
    if BESIDE:
        tl.extra.cuda.gdc_wait()


@triton.jit
def _fetch(
    step: Tile,
    row: Tile,
    fit: Tile,
    group: Tile,
    wanted: Tile,
    CODEC: tl.constexpr,
    LANES: tl.constexpr,
) -> Several:
    """Load a thread's weights for both turns of a step."""
    own: Several = ()
    for r in tl.static_range(0, PANEL, LANES // 4):
        own += ((step, row + r, fit),)
    first = fragments.fetch(own, 0, group, wanted, CODEC, read)
    return first, fragments.fetch(own, 0, group + 4, wanted, CODEC, read)


@triton.jit
def _prefetch_next(step: Tile, lane: Tile, wanted: Tile, CODEC: tl.constexpr) -> None:
    """Have a warp bring the step after `step` into L2."""
    WORDS: tl.constexpr = CODEC.panel_words
    for first in tl.static_range(0, WORDS, 32 * 32):
        prefetch_lines(step + WORDS + first + 32 * lane, wanted & (first + 32 * lane < WORDS))


@triton.jit
def _words(own: Several, at: Tile) -> Several:
    """Load a thread's share of half a turn of x."""
    words: Several = ()
    for r in tl.static_range(len(own)):
        for piece in tl.static_range(2):
            words += parted(tl.load((own[r] + at + 16 * piece)[:, None] + tl.arange(0, 4)[None, :]))
    return words
