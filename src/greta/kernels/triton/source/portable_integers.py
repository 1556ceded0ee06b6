"""The portable sums of quantised weights, on the matrix units in int8."""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats
from greta.kernels.triton.source.arithmetic import CHAINS, merged
from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, wide
from greta.kernels.triton.source.formats import STEP
from greta.kernels.triton.source.portable_rows import SPAN


@triton.jit
def _as_bytes(levels: Tile, CODEC: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """Around 1,536, a float16's low byte counts in ones."""
    bits = (levels + (1536.0 + CODEC.middle)).to(tl.int16, bitcast=True)
    if PTX:  # Four at a time, which the compiler would not do.
        LOW_BYTES: tl.constexpr = "prmt.b32 $0, $1, $2, 0x6420;"
        return tl.inline_asm_elementwise(LOW_BYTES, "=r,r,r", [bits], tl.int8, True, 4)
    else:
        return bits.to(tl.int8)


@triton.jit
def _side_by_side(pieces: Several) -> Tile:
    """Of a power of two of matrices."""
    for _ in tl.static_range(4):
        if len(pieces) > 1:
            pairs: Several = ()
            for i in tl.static_range(0, len(pieces), 2):
                both = tl.permute(tl.join(pieces[i], pieces[i + 1]), (0, 2, 1))
                pairs += (tl.reshape(both, (both.shape[0], 2 * both.shape[2])),)
            pieces = pairs
    return pieces[0]


@triton.jit
def _groups(
    step: Tile,
    rows: Tile,
    CODEC: tl.constexpr,
    SHARE: tl.constexpr,
    STEPS: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    """The levels of STEPS steps as [columns, groups, 32], with 0 outside that share of a group.

    In the terms of ../layout.py, level 16r + 4s + e is that of place 64s + 32h + 16r + 4g + e.
    """
    COLUMNS: tl.constexpr = rows.shape[0] // STEPS
    # Loads stay wide within one field of the narrowest plane.
    COUNT: tl.constexpr = min(64, 16 * (CODEC.high if CODEC.high else CODEC.low))
    pieces: Several = ()
    for first in tl.static_range(0, STEP, COUNT):
        if CODEC.share == 32 or first // 64 % 2 == SHARE:
            pieces += (_as_bytes(formats.levels(step, rows, CODEC, first, COUNT, PTX), CODEC, PTX),)
        else:
            pieces += (tl.zeros((rows.shape[0], COUNT), tl.int8),)
    levels = tl.reshape(_side_by_side(pieces), (COLUMNS, STEPS, 4, 2, 2, 4, 4))
    return tl.reshape(tl.permute(levels, (0, 1, 3, 5, 4, 2, 6)), (COLUMNS, 8 * STEPS, 32))


@triton.jit
def _by_product(x: Tile, COLUMNS: tl.constexpr, PRODUCTS: tl.constexpr) -> Tile:
    """Deals each column's groups, or what they have, to the products: [PRODUCTS, COLUMNS, n]."""
    return tl.permute(tl.reshape(x, (COLUMNS, PRODUCTS, x.numel // COLUMNS // PRODUCTS)), (1, 0, 2))


@triton.jit
def _exact_dots(levels: Tile, high: Tile, low: Tile) -> Tile:
    """With the integers `256 * high + low + 128`, which lie along a diagonal if they are of
    several groups."""
    SIDE: tl.constexpr = levels.shape[2] // 32
    if SIDE == 1:
        middle = tl.full(high.shape, -128, tl.int8)
    else:  # Made the other way round, it would be read a byte at a time.
        own = tl.arange(0, SIDE)[None, :, None] == tl.arange(0, 32 * SIDE)[None, None, :] // 32
        middle = tl.where(own, -128, tl.zeros((levels.shape[0], SIDE, 32 * SIDE), tl.int32))
        middle = tl.permute(middle.to(tl.int8), (0, 2, 1))
    upper = tl.dot(levels, high, out_dtype=tl.int32) << 8
    upper -= tl.dot(levels, middle, out_dtype=tl.int32)
    return tl.dot(levels, low, upper, out_dtype=tl.int32)


@triton.jit
def integer_sums(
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
    """Each group is an integer product of its own. A lone row would leave most of the matrix
    unit's columns empty, so it has SIDE groups in each product, with x along the diagonal.

    A step's eight groups go to eight neighbouring chains, and so does every fourth step after it.
    With STEPS of 4, all chains run side by side. With 1, a quarter is finished before the next.
    """
    ROWS: tl.constexpr = source.shape[0]
    COLUMNS: tl.constexpr = n.shape[0]
    SIDE: tl.constexpr = 32 * 8 * STEPS // THREADS if ROWS == 1 else 1  # one product a warp
    PRODUCTS: tl.constexpr = 8 * STEPS // SIDE
    spans, groups = tl.cdiv(depth, SPAN), SIDE * tl.arange(0, PRODUCTS)[:, None, None]
    k, side = tl.arange(0, 32 * SIDE)[None, :, None], tl.arange(0, SIDE)[None, None, :]
    row, own = wide(source)[None, None, :], k // 32 == side
    digits = x[0] + row * (2 * SPAN * spans) + (32 * groups + k + 0 * side)
    planes = x[1] + row * (4 * CHAINS * spans) + (groups + side)
    # To the decoder, each step of a row is a row.
    rows = tl.reshape(tl.broadcast_to(n[:, None], (COLUMNS, STEPS)), (COLUMNS * STEPS,))
    panels, ahead = formats.panels(weight, rows, stride), tl.arange(0, COLUMNS * STEPS) % STEPS

    pair = tl.zeros((COLUMNS * ROWS,), tl.float32)
    half, sums = pair, pair
    for quarter in range(0, 4, STEPS):
        chains = tl.zeros((PRODUCTS, COLUMNS, SIDE * ROWS), tl.float32)
        for first in tl.range(quarter, tl.cdiv(depth, STEP), 4, num_stages=STAGES):
            step = panels + tl.minimum(first + ahead, (depth - 1) // STEP) * CODEC.panel_words
            high = tl.load(digits + first * STEP, own, 0)
            low = tl.load(digits + (first * STEP + spans * SPAN), own, 0)
            unit = tl.load(planes + 8 * first)
            for share in tl.static_range(32 // CODEC.share):
                levels = _groups(step, rows, CODEC, share, STEPS, PTX)
                dots = _exact_dots(_by_product(levels, COLUMNS, PRODUCTS), high, low)
                scale, offset = formats.scales_at(step, rows, 64 * share, CODEC, 64)
                term = dots.to(tl.float32) * _by_product(scale, COLUMNS, PRODUCTS)
                if CODEC.offsets:
                    plane = 1 if CODEC.share == 32 else 2 + share
                    totals = tl.load(planes + (8 * first + plane * CHAINS * spans))
                    term += totals * _by_product(offset, COLUMNS, PRODUCTS)
                chains += term * unit
        by_sum = tl.permute(tl.reshape(chains, (PRODUCTS, COLUMNS, SIDE, ROWS)), (1, 3, 0, 2))
        sums = merged(tl.reshape(by_sum, (COLUMNS * ROWS, 8 * STEPS)))
        if STEPS == 1:  # The last quarter leaves (first + second) + (third + fourth).
            pair = tl.where(quarter % 2 == 0, sums, pair + sums)
            half = tl.where(quarter == 1, pair, half)
            sums = half + pair
    return tl.trans(tl.reshape(sums, (COLUMNS, ROWS)))
