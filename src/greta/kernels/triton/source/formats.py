"""Reading packed weights. ../layout.py describes the bytes."""

import triton
import triton.language as tl

from greta.kernels.triton import layout
from greta.kernels.triton.source.common import Pointer, Scalar, Tile, wide

PANEL = tl.constexpr(layout.PANEL)
STEP = tl.constexpr(layout.STEP)
SLICE = tl.constexpr(layout.SLICE)


@triton.jit
def value_at(place: Tile) -> Tile:
    """Which value of a row stands at this place of the packed order."""
    slice, half, run, group = place >> 6 & 3, place >> 5 & 1, place >> 3 & 3, place >> 1 & 3
    return (place & -256) + (4 * half + group) * 32 + 8 * slice + 2 * run + (place & 1)


@triton.jit
def panels(data: Pointer, rows: Tile, row_words: Scalar) -> Tile:
    return data + wide(rows // PANEL) * PANEL * row_words


@triton.jit
def scales(step: Tile, rows: Tile, CODEC: tl.constexpr, HALF: tl.constexpr) -> tuple[Tile, Tile]:
    """The float32 scale and offset [rows, 8] of each group's first or second sixteen values.

    `step` points to each row's panel, at the step.
    """
    side = step[:, None] + (PANEL * CODEC.code_words + rows % PANEL * CODEC.side_words)[:, None]
    groups = tl.arange(0, 8)[None, :]
    if CODEC.factor_width:
        block = tl.load(side + 4 + groups * 0)
        factors = tl.load(side + groups // 2) >> groups % 2 * 16
        FIELD: tl.constexpr = HALF * (1 + CODEC.offsets) if CODEC.share == 16 else 0
        scale = _half(block) * _factor(factors, FIELD, CODEC)
        offset = _half(block >> 16) * _factor(factors, FIELD + 1, CODEC) if CODEC.offsets else 0.0
    elif CODEC.offsets:
        block = tl.load(side + groups)
        scale, offset = _half(block), _half(block >> 16)
    else:
        scale, offset = _half(tl.load(side + groups // 2) >> groups % 2 * 16), 0.0
    return scale, offset


@triton.jit
def _half(word: Tile) -> Tile:
    return word.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _factor(factors: Tile, FIELD: tl.constexpr, CODEC: tl.constexpr) -> Tile:
    WIDTH: tl.constexpr = CODEC.factor_width
    if CODEC.offsets:
        value = factors >> FIELD * WIDTH & (1 << WIDTH) - 1
    else:
        value = factors << 32 - (FIELD + 1) * WIDTH >> 32 - WIDTH
    return value.to(tl.float32)


@triton.jit
def spread(x: Tile) -> Tile:
    """From [rows, 8 groups] to the [rows, SLICE] places of any slice."""
    ROWS: tl.constexpr = x.shape[0]
    x = tl.broadcast_to(tl.reshape(x, (ROWS, 2, 1, 4, 1)), (ROWS, 2, 4, 4, 2))
    return tl.reshape(x, (ROWS, SLICE))


@triton.jit
def levels(step: Tile, rows: Tile, CODEC: tl.constexpr, INDEX: tl.constexpr) -> Tile:
    """One slice's levels, less CODEC.middle, as float16 [rows, SLICE]. They are exact."""
    pairs = _plane(step, rows, CODEC.low, INDEX)
    if CODEC.high:
        pairs |= _plane(step + PANEL * 8 * CODEC.low, rows, CODEC.high, INDEX) << CODEC.low
    if CODEC.tabled:
        pairs = _look_up(pairs & 15, CODEC) | _look_up(pairs >> 16, CODEC) << 16
    pairs |= 0x64006400  # Under an exponent of 2^10, a float16's mantissa counts in ones.
    halves = tl.interleave(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    return halves.to(tl.float16, bitcast=True) - (1024.0 + CODEC.bias)


@triton.jit
def _plane(start: Tile, rows: Tile, BITS: tl.constexpr, INDEX: tl.constexpr) -> Tile:
    """A slice's fields, [rows, SLICE / 2]. Each half of a word has one, so all work is on two."""
    WORDS: tl.constexpr = 8 * BITS
    PAIRS: tl.constexpr = SLICE // 2
    word, field = tl.arange(0, PAIRS)[None, :], INDEX * PAIRS // WORDS
    if WORDS < PAIRS:
        word, field = word % WORDS, word // WORDS + field
    words = tl.load((start + rows % PANEL * WORDS)[:, None] + INDEX * PAIRS % WORDS + word)
    return words >> BITS * field & ((1 << BITS) - 1) * 0x10001


@triton.jit
def _look_up(codes: Tile, CODEC: tl.constexpr) -> Tile:
    lower = tl.where(codes < 4, CODEC.word(0), CODEC.word(1))
    upper = tl.where(codes < 12, CODEC.word(2), CODEC.word(3))
    return tl.where(codes < 8, lower, upper) >> (codes & 3) * 8 & 255
