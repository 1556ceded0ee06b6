"""Reading packed weights. ../layout.py describes the bytes."""

import triton
import triton.language as tl

from greta.kernels.triton import layout
from greta.kernels.triton.source import pairs
from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, joined, parted, wide

PANEL = tl.constexpr(layout.PANEL)
STEP = tl.constexpr(layout.STEP)
TURN = tl.constexpr(layout.TURN)


@triton.jit
def panels(data: Pointer, rows: Tile, row_words: Scalar) -> Tile:
    return data + wide(rows // PANEL) * PANEL * row_words


@triton.jit
def side(step: Tile, rows: Tile, groups: Tile, wanted: Tile, CODEC: tl.constexpr) -> Several:
    """Each group's factors and its block's scale, as bits. `step` points to each row's panel."""
    step += PANEL * CODEC.code_words
    blocks = groups * 0 if CODEC.block == STEP else groups // (CODEC.block // 32)
    start = step + PANEL * CODEC.factor_words + rows * CODEC.scale_words
    if CODEC.factor_width:
        own = _item(step + rows * CODEC.factor_words, groups, wanted, CODEC.factor_bits)
        return own, _item(start, blocks, wanted, CODEC.scale_bits)
    else:
        block = _item(start, blocks, wanted, CODEC.scale_bits)
        return block, block


@triton.jit
def _item(words: Tile, index: Tile, wanted: Tile, BITS: tl.constexpr) -> Tile:
    """Load item `index` of BITS bits into a word's low bits. The higher bits are not cleared."""
    return tl.load(words + index * BITS // 32, wanted, 0) >> index * BITS % 32


@triton.jit
def scales(bits: Several, second: Scalar, CODEC: tl.constexpr) -> tuple[Tile, Tile]:
    """The float32 scale and offset of a group's first or `second` sixteen values."""
    own, block = bits
    if CODEC.scale_type == "float32":  # With offsets, the lowest bits are a zero point.
        scale = (block & -16 if CODEC.offsets else block).to(tl.float32, bitcast=True)
        offset = -(scale * (block & 15).to(tl.float32))
    else:
        scale, offset = _scale(block, CODEC), _scale(block >> 16, CODEC)
    if CODEC.factor_width:
        field = second * (1 + CODEC.offsets) if CODEC.sub_block == 16 else 0
        scale *= _factor(own, field, CODEC)
        if CODEC.offsets:
            offset *= _factor(own, field + 1, CODEC)
    return scale, offset


@triton.jit
def _scale(word: Tile, CODEC: tl.constexpr) -> Tile:
    TYPE: tl.constexpr = tl.bfloat16 if CODEC.scale_type == "bfloat16" else tl.float16
    return word.to(tl.int16).to(TYPE, bitcast=True).to(tl.float32)


@triton.jit
def _factor(factors: Tile, field: Scalar, CODEC: tl.constexpr) -> Tile:
    WIDTH: tl.constexpr = CODEC.factor_width
    if CODEC.e4m3_factors:
        value = pairs.unpacked((factors >> field * WIDTH & 127) << 7)[0] * 256.0
    elif CODEC.offsets:
        value = factors >> field * WIDTH & (1 << WIDTH) - 1
    else:
        value = factors << 32 - (field + 1) * WIDTH >> 32 - WIDTH
    return value.to(tl.float32)


@triton.jit
def read(start: Tile, wanted: Tile, COUNT: tl.constexpr) -> Several:
    """Load COUNT words from each address, as one vector load."""
    at = tl.expand_dims(start, -1) + tl.arange(0, COUNT)
    wanted = tl.expand_dims(wanted & tl.full(start.shape, True, tl.int1), -1)
    return parted(tl.load(at, wanted, cache_modifier=".cg").to(tl.uint32))


@triton.jit
def codes(
    step: Tile, rows: Tile, groups: Tile, wanted: Tile, CODEC: tl.constexpr, READ: tl.constexpr
) -> Several:
    """Each group's words: those of the low plane, then those of the high one. READ is `read` or an
    equivalent."""
    words: Several = ()
    for plane in tl.static_range(len(CODEC.planes)):
        pieces = _pieces(step, rows, groups, plane, CODEC)
        for piece in tl.static_range(len(pieces)):
            words += READ(pieces[piece], wanted, CODEC.planes[plane] // len(pieces))
    return words


@triton.jit
def lane_codes(step: Tile, rows: Tile, groups: Tile, lanes: Tile, CODEC: tl.constexpr) -> Several:
    """Like `codes`, where four lanes share a group. Lane t gets codes 4t to 4t + 3 in the position
    of codes 0 to 3, and codes 4t + 16 to 4t + 19 in that of codes 16 to 19."""
    words: Several = ()
    for plane in tl.static_range(len(CODEC.planes)):
        pieces = _pieces(step, rows, groups, plane, CODEC)
        run = CODEC.planes[plane] // len(pieces)
        for piece in tl.static_range(len(pieces)):
            word = tl.load(pieces[piece] + lanes % run).to(tl.uint32)
            words += (word >> (lanes // run * run).to(tl.uint32),) * min(CODEC.planes[plane], 4)
    return words


@triton.jit
def _pieces(
    step: Tile, rows: Tile, groups: Tile, PLANE: tl.constexpr, CODEC: tl.constexpr
) -> Several:
    """Where each group's pieces of a plane start."""
    BITS: tl.constexpr = CODEC.planes[PLANE]
    RUN: tl.constexpr = min(BITS, 4)
    within = groups // 4 * (PANEL * 4 * BITS) + (rows * 4 + groups % 4) * RUN
    start = tl.multiple_of(step + PLANE * PANEL * 8 * CODEC.low + within, 4 * RUN)
    return (start,) if BITS == RUN else (start, start + PANEL * 4 * RUN)


@triton.jit
def levels(words: Several, PAIR: tl.constexpr, CODEC: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """Two of a group's levels, minus CODEC.middle, as a word of two float16. They are exact. Pair
    2j + a has the values 4j + a and 4j + a + 2.

    The codes are ORed into a float16's mantissa. With an exponent of 2^10, mantissa bit 0 is worth
    1. With 2^6, bit 4 is, so a byte's upper nibble needs no shift.
    """
    VALUE: tl.constexpr = PAIR // 2 * 4 + PAIR % 2
    LOW: tl.constexpr = CODEC.low
    if CODEC.e4m3_codes or CODEC.e2m1_codes:
        # Moved to its place in a float16, the magnitude of such a code is too small by 2^SHORT.
        AT: tl.constexpr = 7 if CODEC.e4m3_codes else 9
        SHORT: tl.constexpr = 8 if CODEC.e4m3_codes else 15
        bits = _field(words, 0, LOW, VALUE, AT, (1 << LOW - 1) - 1, pairs.of_bits(0), PTX)
        bits = _field(words, 0, LOW, VALUE, 16 - LOW, 1 << LOW - 1, bits, PTX)
        return pairs.multiply(bits, pairs.of_bits(15 + SHORT << 10), PTX)
    else:
        UP: tl.constexpr = 4 if LOW == 4 and VALUE >= 16 and not CODEC.tabled else 0
        BASE: tl.constexpr = 25 - UP << 10
        under = pairs.of_bits(0 if CODEC.tabled else BASE)
        bits = _field(words, 0, LOW, VALUE, UP, (1 << LOW) - 1, under, PTX)
        if CODEC.high:
            bits = _field(words, LOW, CODEC.high, VALUE, UP + LOW, (1 << CODEC.high) - 1, bits, PTX)
        if CODEC.tabled:
            bits = pairs.look_up(bits, CODEC, PTX)
        return pairs.add(bits, pairs.of_bits(1 << 15 | BASE | CODEC.bias << UP), PTX)


@triton.jit
def _field(
    words: Several,
    FIRST: tl.constexpr,
    BITS: tl.constexpr,
    VALUE: tl.constexpr,
    UP: tl.constexpr,
    MASK: tl.constexpr,
    others: Tile,
    PTX: tl.constexpr,
) -> Tile:
    """Extract a pair's codes, masked by MASK and shifted up by UP, and OR them into `others`. The
    plane is the BITS words from word FIRST on."""
    DOWN: tl.constexpr = VALUE % 2 * 8 + VALUE // (4 * BITS) * BITS - UP
    word = words[FIRST + VALUE // 4 % BITS]
    word = word >> DOWN if DOWN >= 0 else word << -DOWN
    return pairs.masked(word, pairs.of_bits(MASK << UP), others, PTX)


@triton.jit
def level_bytes(words: Several, FOUR: tl.constexpr, CODEC: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """Four of a group's levels, from 4 * FOUR on, packed as int8 in one word."""
    EACH: tl.constexpr = 0x01010101
    if CODEC.tabled or CODEC.e2m1_codes:  # A float16 near 1,536 has an ulp of 1.
        even = pairs.add(levels(words, 2 * FOUR, CODEC, PTX), pairs.of_bits(0x6600), PTX)
        odd = pairs.add(levels(words, 2 * FOUR + 1, CODEC, PTX), pairs.of_bits(0x6600), PTX)
        return even & 0xFF00FF | (odd & 0xFF00FF) << 8
    else:
        LOW: tl.constexpr = CODEC.low
        HIGH: tl.constexpr = CODEC.high
        word = words[FOUR % LOW] >> FOUR // LOW * LOW & ((1 << LOW) - 1) * EACH
        if HIGH:
            word |= (
                words[LOW + FOUR % HIGH] >> FOUR // HIGH * HIGH & ((1 << HIGH) - 1) * EACH
            ) << LOW
        if CODEC.bias != CODEC.middle:  # Biased by 128, no byte borrows from its neighbour.
            word = word + (128 - CODEC.bias + CODEC.middle) * EACH ^ 128 * EACH
        return word


@triton.jit
def values(step: Tile, rows: Tile, groups: Tile, CODEC: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """Each group's exact values in float32, along a new last axis."""
    words = codes(step, rows, groups, True, CODEC, read)
    bits = side(step, rows, groups, True, CODEC)
    found: Several = ()
    for j in tl.static_range(8):
        scale, offset = scales(bits, j // 4, CODEC)
        even = pairs.unpacked(levels(words, 2 * j, CODEC, PTX))
        odd = pairs.unpacked(levels(words, 2 * j + 1, CODEC, PTX))
        for i in tl.static_range(4):
            level = (even, odd)[i % 2][i // 2].to(tl.float32)
            if CODEC.e2m1_codes:  # Its levels are integers, so none is -0.
                level += 0.0
            found += ((level + CODEC.middle) * scale + offset if CODEC.offsets else level * scale,)
    return joined(found)
