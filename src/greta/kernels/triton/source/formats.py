"""Reading packed weights. ../layout.py describes the bytes."""

import triton
import triton.language as tl

from greta.kernels.triton import layout
from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, wide

PANEL = tl.constexpr(layout.PANEL)
STEP = tl.constexpr(layout.STEP)
E2M1_UNIT = tl.constexpr(2.0**15)  # With its magnitude from bit 9 on, FP4 is a float16 this small.


@triton.jit
def value_at(place: Tile) -> Tile:
    """Which value of a row stands at this place of the packed order."""
    quarter, half, run, group = place >> 6 & 3, place >> 5 & 1, place >> 4 & 1, place >> 2 & 3
    within = 16 * (quarter & 1) + 8 * run + 2 * (place & 3) + (quarter >> 1)
    return (place & -256) + 32 * (4 * half + group) + within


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
    """It comes in the lowest bits, below its neighbours."""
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
        field = second * (1 + CODEC.offsets) if CODEC.share == 16 else 0
        scale *= _factor(own, field, CODEC)
        if CODEC.offsets:
            offset *= _factor(own, field + 1, CODEC)
    return scale, offset


@triton.jit
def scales_at(
    step: Tile, rows: Tile, first: Scalar, CODEC: tl.constexpr, COUNT: tl.constexpr
) -> Several:
    """Those of COUNT places from `first`, as [rows, 4 or 8 groups]."""
    groups = tl.arange(0, 8) if COUNT == 64 else first // 32 % 2 * 4 + tl.arange(0, 4)
    bits = side(step[:, None], (rows % PANEL)[:, None], groups[None, :], True, CODEC)
    return scales(bits, first // 64 % 2, CODEC)


@triton.jit
def _scale(word: Tile, CODEC: tl.constexpr) -> Tile:
    TYPE: tl.constexpr = tl.bfloat16 if CODEC.scale_type == "bfloat16" else tl.float16
    return word.to(tl.int16).to(TYPE, bitcast=True).to(tl.float32)


@triton.jit
def _factor(factors: Tile, field: Scalar, CODEC: tl.constexpr) -> Tile:
    WIDTH: tl.constexpr = CODEC.factor_width
    if CODEC.e4m3_factors:
        value = _e4m3(((factors >> field * WIDTH & 255) << 7).to(tl.int16))
    elif CODEC.offsets:
        value = factors >> field * WIDTH & (1 << WIDTH) - 1
    else:
        value = factors << 32 - (field + 1) * WIDTH >> 32 - WIDTH
    return value.to(tl.float32)


@triton.jit
def _e4m3(bits: Tile) -> Tile:
    """The float16 of an FP8 number that lies in an int16 from bit 7 on.

    The MI300X's own conversion is for another kind of FP8, so this one moves bits.
    """
    return (bits & 0x3F80 | (bits & 0x4000) << 1).to(tl.float16, bitcast=True) * 256.0


@triton.jit
def spread(x: Tile, COUNT: tl.constexpr) -> Tile:
    """From [rows, groups] to [rows, COUNT places]."""
    ROWS: tl.constexpr = x.shape[0]
    HALVES: tl.constexpr = x.shape[1] // 4
    x = tl.reshape(x, (ROWS, HALVES, 1, 4, 1))
    return tl.reshape(
        tl.broadcast_to(x, (ROWS, HALVES, COUNT // HALVES // 16, 4, 4)), (ROWS, COUNT)
    )


@triton.jit
def levels(
    step: Tile,
    rows: Tile,
    CODEC: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    """The levels of COUNT places from FIRST, less CODEC.middle, as float16. They are exact.

    Under an exponent of 2^10, a float16's mantissa counts in ones from its lowest bit, and under
    2^6 from its fifth, which saves the upper half of a byte its shift.
    """
    UP: tl.constexpr = CODEC.raised(FIRST)
    EXPONENT: tl.constexpr = 25 - UP << 10
    step = step.to(tl.pointer_type(tl.int16))
    low = _plane(step, rows, CODEC.low, FIRST, COUNT)
    if CODEC.e4m3_codes:
        return _e4m3(_moved(low, 7, 255, 0, PTX))
    elif CODEC.e2m1_codes:
        bits = _moved(low, 12, -8, _moved(low, 9, 7, 0, PTX), PTX)
        return bits.to(tl.float16, bitcast=True) * E2M1_UNIT
    else:
        bits = _moved(low, UP, (1 << CODEC.low) - 1, 0 if CODEC.tabled else EXPONENT, PTX)
        if CODEC.high:
            high = _plane(step + PANEL * 16 * CODEC.low, rows, CODEC.high, FIRST, COUNT)
            bits = _moved(high, UP + CODEC.low, (1 << CODEC.high) - 1, bits, PTX)
        if CODEC.tabled and PTX:
            bits = tl.inline_asm_elementwise(look_up_ptx(CODEC), "=r,r", [bits], tl.int16, True, 2)
        elif CODEC.tabled:
            bits = _look_up(bits, CODEC) | EXPONENT
        return bits.to(tl.float16, bitcast=True) - float((1024 >> UP) + CODEC.bias)


@triton.jit
def _plane(
    start: Tile, rows: Tile, BITS: tl.constexpr, FIRST: tl.constexpr, COUNT: tl.constexpr
) -> tuple[Tile, Tile]:
    """The int16 that hold the fields of those places, and the bit at which each field starts.

    While all have one shift, Triton decodes in the matrix unit's own layout. Otherwise the result
    takes a detour through shared memory.
    """
    WORDS: tl.constexpr = 16 * BITS
    word = tl.arange(0, COUNT)[None, :]
    bit = tl.full((rows.shape[0], COUNT), BITS * (FIRST // WORDS), tl.int16)
    if WORDS < COUNT:
        word, bit = word % WORDS, bit + (BITS * (word // WORDS)).to(tl.int16)
    word += FIRST % WORDS
    at = (start + rows % PANEL * 16)[:, None] + word // 16 * (PANEL * 16) + word % 16
    return tl.load(at), bit


@triton.jit
def _moved(
    fields: Several, UP: tl.constexpr, MASK: tl.constexpr, others: Tile, PTX: tl.constexpr
) -> Tile:
    """The bits of each field that MASK has, moved to bit UP of an int16 that also has `others`."""
    words, down = fields[0], fields[1] - UP
    mask = tl.full(words.shape, MASK << UP, tl.int16)
    others = tl.cast(others, tl.int16)
    if PTX:  # Two at a time, which the compiler would not do.
        return tl.inline_asm_elementwise(
            "{ .reg .b32 t; shf.r.wrap.b32 t, $1, $1, $2; lop3.b32 $0, t, $3, $4, 0xEA; }",
            "=r,r,r,r,r",
            [words, down, mask, others],
            tl.int16,
            is_pure=True,
            pack=2,
        )
    else:
        return tl.where(down < 0, words << -down, words >> down) & mask | others


@triton.constexpr_function
def look_up_ptx(codec: layout.Codec) -> str:
    """From a word with a code in each half to their entries, under an exponent of 2^10.

    A permute picks among eight bytes, so the code's fourth bit picks between two permutes.
    """
    table = bytes(codec.table).ljust(16, b"\0")
    a, b, c, d = (int.from_bytes(table[i : i + 4], "little") for i in range(0, 16, 4))
    return (
        "{ .reg .b32 both, low, high; prmt.b32 both, $1, $1, 0x1120; and.b32 high, both, 0x707; "
        f"prmt.b32 low, {a}, {b}, high; prmt.b32 high, {c}, {d}, high; "
        "shr.b32 both, both, 1; lop3.b32 both, both, 0x404, 0x3210, 0xEA; "
        "prmt.b32 low, low, high, both; lop3.b32 $0, low, 0x00FF00FF, 0x64006400, 0xEA; }"
    )


@triton.jit
def _look_up(codes: Tile, CODEC: tl.constexpr) -> Tile:
    """By shifts alone. On AMD's cards, each choice between words would take scalar registers."""
    WIDTH: tl.constexpr = 4 if CODEC.low + CODEC.high > 3 else 8
    entries, shift = tl.zeros_like(codes), (codes * WIDTH).to(tl.int64)
    for first in tl.static_range(0, 8, WIDTH):
        bits = tl.full(codes.shape, CODEC.table_bits(first, WIDTH), tl.int64) >> shift
        entries |= (bits.to(tl.int16) & (1 << WIDTH) - 1) << first
    return entries.to(tl.int16)


@triton.jit
def in_order(step: Tile, rows: Tile, CODEC: tl.constexpr) -> Tile:
    """A step's float32 values as the matrix has them, for a format with no factors or offsets."""
    ROWS: tl.constexpr = rows.shape[0]
    packed = tl.reshape(levels(step, rows, CODEC, 0, STEP, False), (ROWS, 2, 2, 2, 2, 4, 4))
    groups = tl.reshape(tl.permute(packed, (0, 3, 5, 2, 4, 6, 1)), (ROWS, 8, 32))
    scale, _ = scales_at(step, rows, 0, CODEC, 64)
    return tl.reshape(groups.to(tl.float32) * scale[:, :, None], (ROWS, STEP))


@triton.jit
def halves(
    step: Tile,
    rows: Tile,
    fit: Scalar,
    CODEC: tl.constexpr,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    PTX: tl.constexpr,
) -> Tile:
    """Weights in float16, times `fit`. Levels are centred, or rounding the offset would hurt."""
    scale, offset = scales_at(step, rows, FIRST, CODEC, COUNT)
    values = levels(step, rows, CODEC, FIRST, COUNT, PTX)
    times = spread((scale * fit).to(tl.float16), COUNT)
    if CODEC.offsets:
        plus = spread((tl.fma(scale, CODEC.middle, offset) * fit).to(tl.float16), COUNT)
        if PTX:  # tl.fma takes one value at a time.
            FMA: tl.constexpr = "fma.rn.f16x2 $0, $1, $2, $3;"
            values = tl.inline_asm_elementwise(
                FMA, "=r,r,r,r", [values, times, plus], tl.float16, True, 2
            )
        else:
            values = tl.fma(values, times, plus)
    else:
        values *= times
    return values
