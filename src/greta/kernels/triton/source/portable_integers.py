"""The portable sums of quantised weights, on the matrix units in int8."""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats
from greta.kernels.triton.source.arithmetic import CHAINS, merged
from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, joined, wide
from greta.kernels.triton.source.formats import PANEL, STEP, read
from greta.kernels.triton.source.portable_rows import SPAN


@triton.jit
def _levels(words: Several, SHARE: tl.constexpr, CODEC: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """Each group's levels along a new last axis, with 0 outside that share of the group."""
    levels: Several = ()
    for four in tl.static_range(8):
        word = formats.level_bytes(words, four, CODEC, PTX)
        if 4 * four // CODEC.share != SHARE:
            word &= 0
        for bit in tl.static_range(0, 32, 8):
            levels += ((word >> bit).to(tl.int8),)
    return joined(levels)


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
    each = tl.arange(0, COLUMNS * 8 * STEPS)  # group of a column
    rows = tl.reshape(tl.broadcast_to(n[:, None], (COLUMNS, 8 * STEPS)), each.shape)
    panels, ahead = formats.panels(weight, rows, stride), each // 8 % STEPS
    rows, group = rows % PANEL, tl.max_contiguous(each % 8, 1)

    pair = tl.zeros((COLUMNS * ROWS,), tl.float32)
    half, sums = pair, pair
    for quarter in range(0, 4, STEPS):
        chains = tl.zeros((PRODUCTS, COLUMNS, SIDE * ROWS), tl.float32)
        for first in tl.range(quarter, tl.cdiv(depth, STEP), 4, num_stages=STAGES):
            step = panels + tl.minimum(first + ahead, (depth - 1) // STEP) * CODEC.panel_words
            high = tl.load(digits + first * STEP, own, 0)
            low = tl.load(digits + (first * STEP + spans * SPAN), own, 0)
            unit = tl.load(planes + 8 * first)
            words = formats.codes(step, rows, group, True, CODEC, read)
            bits = formats.side(step, rows, group, True, CODEC)
            for share in tl.static_range(32 // CODEC.share):
                levels = _levels(words, share, CODEC, PTX)
                dots = _exact_dots(_by_product(levels, COLUMNS, PRODUCTS), high, low)
                scale, offset = formats.scales(bits, share, CODEC)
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
