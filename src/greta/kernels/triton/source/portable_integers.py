"""The portable sums of quantised weights: for many rows on the matrix units in int8, and for a few
through packed dot products. An integer of x is `256 * high + low + 128`."""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats, fragments, pairs
from greta.kernels.triton.source.arithmetic import CHAINS, merged
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    joined,
    load_first,
    parted,
    repeated,
    wide,
)
from greta.kernels.triton.source.formats import PANEL, STEP, read
from greta.kernels.triton.source.portable_rows import SPAN


@triton.jit
def _plane_of_sums(SUB: tl.constexpr, CODEC: tl.constexpr) -> Scalar:
    """Which of x's planes has the sum of sub-block SUB's integers."""
    return 1 if CODEC.sub_block == 32 else 2 + SUB


@triton.jit
def _term(dots: Tile, bits: Several, totals: Tile, SUB: tl.constexpr, CODEC: tl.constexpr) -> Tile:
    scale, offset = formats.scales(bits, SUB, CODEC)
    term = dots.to(tl.float32) * scale
    return term + totals * offset if CODEC.offsets else term


@triton.jit
def _dealt(n: Tile, LANES: tl.constexpr) -> Tile:
    """The columns as `fragments.places` assigns them to eight warps: first each thread's first one,
    then its second, and so on."""
    OWN: tl.constexpr = n.shape[0] * 4 // LANES
    if LANES == 32:
        spread = tl.broadcast_to(tl.reshape(n, (OWN, 1, 8, 1)), (OWN, 8, 8, 4))
    else:
        spread = tl.broadcast_to(tl.reshape(n, (OWN, 1, 16)), (OWN, 32, 16))
    return tl.reshape(spread, (32 * n.shape[0],))


@triton.jit
def _operand(
    words: Several, SUB: tl.constexpr, CODEC: tl.constexpr, LANES: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    """[groups, columns, 32] levels in the order of x's digits, with 0 outside sub-block SUB. Like
    `fragments.operand`, this only renames registers. If one thread had a whole group, Triton would
    pass it through shared memory a byte at a time."""
    COLUMNS: tl.constexpr = words[0].shape[0] // 32
    levels: Several = ()
    for half in tl.static_range(2):
        word = formats.level_bytes(words, 4 * half, CODEC, PTX)
        if 16 * half // CODEC.sub_block != SUB:
            word &= 0
        for bit in tl.static_range(0, 32, 8):
            levels += ((word >> bit).to(tl.int8),)
    if LANES == 32:
        x = tl.permute(tl.reshape(joined(levels), (COLUMNS // 8, 8, 8, 4, 8)), (1, 0, 2, 3, 4))
    else:
        x = tl.permute(tl.reshape(joined(levels), (COLUMNS // 16, 8, 4, 16, 8)), (1, 0, 3, 2, 4))
    return tl.reshape(x, (8, COLUMNS, 32))


@triton.jit
def matrix_sums(
    x: Several,
    source: Tile,
    weight: Pointer,
    stride: Scalar,
    n: Tile,
    depth: Scalar,
    CODEC: tl.constexpr,
    STAGES: tl.constexpr,
    LANES: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    """Each group is a separate int8 dot. The eight groups of step s go to the eight chains of
    quarter s % 4. The loop visits every fourth step, so it finishes one quarter of the chains
    before it begins the next."""
    ROWS: tl.constexpr = source.shape[0]
    COLUMNS: tl.constexpr = n.shape[0]
    spans, groups, row = tl.cdiv(depth, SPAN), tl.arange(0, 8)[:, None, None], source[None, None, :]
    digits = x[0] + wide(row) * (2 * SPAN * spans) + (32 * groups + tl.arange(0, 32)[None, :, None])
    planes = x[1] + wide(row) * (4 * CHAINS * spans) + groups
    panels, rows = formats.panels(weight, n, stride)[None, :, None], n[None, :, None] % PANEL
    own = _dealt(n, LANES)
    warp, _, lane = fragments.places(tl.arange(0, own.shape[0]), LANES)
    own_panels = formats.panels(weight, own, stride)

    chains = tl.zeros((8, COLUMNS, ROWS), tl.float32)
    pair = tl.zeros((COLUMNS * ROWS,), tl.float32)
    half = pair
    for turn in tl.range(4 * spans, num_stages=STAGES):
        quarter, span = turn // spans, turn % spans
        at = 4 * span + quarter
        step = tl.minimum(at, (depth - 1) // STEP) * CODEC.panel_words
        high, low = tl.load(digits + at * STEP), tl.load(digits + (at * STEP + spans * SPAN))
        unit = tl.load(planes + 8 * at)
        words = formats.lane_codes(own_panels + step, own % PANEL, warp % 8, lane, CODEC)
        bits = formats.side(panels + step, rows, groups, True, CODEC)
        for sub in tl.static_range(32 // CODEC.sub_block):
            levels = _operand(words, sub, CODEC, LANES, PTX)
            dots = tl.dot(levels, high, out_dtype=tl.int32) << 8
            dots -= tl.dot(levels, tl.full(high.shape, -128, tl.int8), out_dtype=tl.int32)
            dots = tl.dot(levels, low, dots, out_dtype=tl.int32)
            totals = tl.load(planes + (8 * at + _plane_of_sums(sub, CODEC) * CHAINS * spans))
            chains += _term(dots, bits, totals, sub, CODEC) * unit
        if span == spans - 1:  # The quarters add up as (first + second) + (third + fourth).
            sums = merged(tl.reshape(tl.permute(chains, (1, 2, 0)), (COLUMNS * ROWS, 8)))
            pair = tl.where(quarter % 2 == 0, sums, pair + sums)
            half = tl.where(quarter == 1, pair, half)
            chains = tl.zeros_like(chains)
    return tl.trans(tl.reshape(half + pair, (COLUMNS, ROWS)))


@triton.jit
def _chain_of(COUNT: tl.constexpr) -> Tile:
    """Each thread's chain, COUNT times over."""
    warp, _, lane = fragments.places(tl.arange(0, COUNT * 256), 32)
    return warp % 8 * 4 + lane


@triton.jit
def vector_sums(
    x: Several,
    source: Tile,
    weight: Pointer,
    stride: Scalar,
    n: Tile,
    depth: Scalar,
    CODEC: tl.constexpr,
    SPANS: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    """Each of 256 threads computes one chain of every eighth column, for all rows. A set of 32
    consecutive threads covers four chains of eight columns, whose groups are contiguous in memory.
    A thread loads its groups of SPANS spans at once."""
    ROWS: tl.constexpr = source.shape[0]
    EACH: tl.constexpr = n.shape[0] // 8
    OF_X: tl.constexpr = (ROWS, 1, 256)
    OF_WEIGHTS: tl.constexpr = (1, EACH, 256)
    spans, row = tl.cdiv(depth, SPAN), repeated(source, 256)
    rows, chain = _dealt(n, 32), _chain_of(EACH)
    digits = x[0].to(tl.pointer_type(tl.uint32)) + wide(row) * (SPAN // 2 * spans)
    digits = tl.multiple_of(digits + 8 * _chain_of(ROWS), 32)[:, None] + tl.arange(0, 4)[None, :]
    planes = x[1] + wide(row) * (4 * CHAINS * spans) + _chain_of(ROWS)
    panels, rows = formats.panels(weight, rows, stride), rows % PANEL

    chains = tl.zeros((ROWS, EACH, 256), tl.float32)
    for first in range(0, spans, SPANS):
        loaded: Several = ()
        for ahead in tl.static_range(SPANS):
            at = 4 * (first + ahead) + chain // 8
            step, wanted = panels + at * CODEC.panel_words, at * STEP < depth
            words = formats.codes(step, rows, chain % 8, wanted, CODEC, read)
            loaded += ((words, formats.side(step, rows, chain % 8, wanted, CODEC)),)
        load_first(PTX)
        for ahead in tl.static_range(SPANS):
            # Past the depth the scales are 0, and x's last span is read again.
            span = tl.minimum(first + ahead, spans - 1)
            words, bits = loaded[ahead]
            high, low = _digits(digits, span, OF_X), _digits(digits, span + spans, OF_X)
            unit = tl.reshape(tl.load(planes + CHAINS * span), OF_X)
            bits = tl.reshape(bits[0], OF_WEIGHTS), tl.reshape(bits[1], OF_WEIGHTS)
            for sub in tl.static_range(32 // CODEC.sub_block):
                upper, lower = tl.zeros(chains.shape, tl.int32), tl.zeros(chains.shape, tl.int32)
                middle = tl.zeros(OF_WEIGHTS, tl.int32)
                for four in tl.static_range(4 * sub, 4 * sub + CODEC.sub_block // 4):
                    levels = tl.reshape(formats.level_bytes(words, four, CODEC, PTX), OF_WEIGHTS)
                    upper = pairs.byte_dot(levels, high[four % 4 * 2 + four // 4], upper, PTX)
                    lower = pairs.byte_dot(levels, low[four % 4 * 2 + four // 4], lower, PTX)
                    middle = pairs.byte_dot(levels, pairs.of_bits(0x8080), middle, PTX)
                totals = tl.load(planes + CHAINS * (span + _plane_of_sums(sub, CODEC) * spans))
                dots = (upper << 8) + lower - middle
                chains += _term(dots, bits, tl.reshape(totals, OF_X), sub, CODEC) * unit
    by_sum = tl.permute(tl.reshape(chains, (ROWS * EACH, 8, 8, 4)), (0, 2, 1, 3))
    return tl.reshape(merged(tl.reshape(by_sum, (ROWS * 8 * EACH, CHAINS))), (ROWS, 8 * EACH))


@triton.jit
def _digits(digits: Tile, span: Scalar, SHAPE: tl.constexpr) -> Several:
    """A group's eight words, in which its two halves are interleaved."""
    start = digits + span * (SPAN // 4)
    return [tl.reshape(word, SHAPE) for word in parted(tl.load(start)) + parted(tl.load(start + 4))]
