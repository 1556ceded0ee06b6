"""Dequantising weights in registers, directly into the matrix instruction's operand layout.

Tensors here have one element per thread, and a warp takes one panel. With 32 LANES, a thread has
the panel's rows r and r + 8; with 64, it has one row. `operand` only renames registers, as long as
Triton gives the dot the layout in the hardware's manual. Otherwise Triton shuffles them between
lanes, which is slower but gives the same bits.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats, pairs
from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, joined
from greta.kernels.triton.source.formats import PANEL, TURN


@triton.jit
def places(thread: Tile, LANES: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    """Each thread's warp, its first row, and its group of a turn."""
    # `max_contiguous` hides that indices are consecutive, or Triton would give their loads to one
    # thread.
    if LANES == 32:
        return thread // 32, thread % 32 // 4, tl.max_contiguous(thread % 4, 1)
    else:
        return thread // 64, tl.max_contiguous(thread % 16, 1), thread % 64 // 16


@triton.jit
def own_rows(
    weights: Several, fits: Several, span: Several, warp: Tile, row: Tile, LANES: tl.constexpr
) -> Several:
    """For each of a thread's weight rows: its panel, its row in the panel, and its weight's `fit`,
    the power of two that brings it into float16's range. `span` is (the tile's first weight row,
    the weight's last row, the row stride).

    A gate and an up weight form one operand, interleaved every eight rows, so a warp needs no more
    registers for two weights than for one.
    """
    SIDES: tl.constexpr = len(weights)
    own: Several = ()
    for r in tl.static_range(0, PANEL, LANES // 4):
        is_up = (row + r >= 8) & (SIDES > 1)
        n = span[0] + warp * (PANEL // SIDES) + (row + r) % (PANEL // SIDES)
        weight = tl.where(is_up, weights[SIDES - 1], weights[0])
        panel = formats.panels(weight, tl.minimum(n, span[1]), span[2])
        own += (
            (panel, tl.max_contiguous(n % PANEL, 1), tl.where(is_up, fits[SIDES - 1], fits[0])),
        )
    return own


@triton.jit
def sides_of(sums: Tile, SIDES: tl.constexpr) -> Several:
    """De-interleave the sums of a gate and an up weight."""
    if SIDES == 1:
        return (sums,)
    else:
        COLUMNS: tl.constexpr = sums.shape[0] // 2
        apart = tl.permute(tl.reshape(sums, (COLUMNS // 8, 2, 8, sums.shape[1])), (0, 2, 3, 1))
        return [tl.reshape(side, (COLUMNS, sums.shape[1])) for side in tl.split(apart)]


@triton.jit
def row_scales(weight: Pointer, n: Tile, span: Several, CODEC: tl.constexpr) -> Tile:
    """The per-row scales for the sums of FP8 weights. The MI300X's FP8 (fnuz) reads the same bits
    as half the value, so its scales are doubled."""
    n = tl.minimum(n, span[1])
    bits = formats.side(formats.panels(weight, n, span[2]), n % PANEL, n * 0, True, CODEC)
    return formats.scales(bits, 0, CODEC)[0] * (1 if CODEC.operand == "fp8e4nv" else 2)


@triton.jit
def fetch(
    own: Several, at: Scalar, group: Tile, wanted: Tile, CODEC: tl.constexpr, READ: tl.constexpr
) -> Several:
    """Load a thread's share of a turn, from the step at word offset `at`. For each of its rows,
    return one group's codes and side words, and the fit."""
    loaded: Several = ()
    for r in tl.static_range(len(own)):
        panel, row, fit = own[r]
        codes = formats.codes(panel + at, row, group, wanted, CODEC, READ)
        loaded += ((codes, formats.side(panel + at, row, group, wanted, CODEC), fit),)
    return loaded


@triton.jit
def decoded(loaded: Several, HALF: tl.constexpr, CODEC: tl.constexpr, PTX: tl.constexpr) -> Several:
    """Words for `operand`: the codes of a turn, if the matrix units take those, or else half a
    turn's weights in float16, times their fit, which is a power of two.

    Levels are centred on zero, which reduces the error from rounding the offset to float16.
    """
    words: Several = ()
    for r in tl.static_range(len(loaded)):
        codes, side, fit = loaded[r]
        if CODEC.undecoded:
            words += codes
        else:
            scale, offset = formats.scales(side, HALF, CODEC)
            times = pairs.of_float(scale * fit, PTX)
            plus = pairs.of_float(tl.fma(scale, CODEC.middle, offset) * fit, PTX)
            for pair in tl.static_range(8 * HALF, 8 * HALF + 8):
                levels = formats.levels(codes, pair, CODEC, PTX)
                if CODEC.offsets:
                    words += (pairs.multiply_add(levels, times, plus, PTX),)
                else:
                    words += (pairs.multiply(levels, times, PTX),)
    return words


@triton.jit
def operand(words: Several, TYPE: tl.constexpr, LANES: tl.constexpr, MMA: tl.constexpr) -> Tile:
    """From eight words for each of a thread's rows to [warps, rows, 128 bytes].

    MMA says that the operand feeds an NVIDIA instruction that reads it from registers.
    """
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    WARPS: tl.constexpr = words[0].shape[0] // LANES
    OWN: tl.constexpr = len(words) // 8
    values: Several = ()
    for i in tl.static_range(len(words)):
        for bit in tl.static_range(0, 32, BITS):
            values += ((words[i] >> bit).to(tl.uint16 if BITS == 16 else tl.uint8),)
    # [warp, row, group, own row, instruction, word, value], or with the group before the row
    if LANES == 32:
        x = tl.reshape(joined(values), (WARPS, 8, 4, OWN, 4, 2, 32 // BITS))
        x = tl.permute(x, (0, 3, 1, 4, 5, 2, 6))
    else:
        x = tl.reshape(joined(values), (WARPS, 4, 16, OWN, 4, 2, 32 // BITS))
        x = tl.permute(x, (0, 3, 2, 4, 1, 5, 6))
    x = tl.reshape(x, (WARPS, OWN * LANES // 4, 1024 // BITS))
    if MMA:  # This hides the joins, or Triton would assign K to the instructions differently.
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 32 // BITS)
    return x.to(TYPE, bitcast=True)


@triton.jit
def arranged(x: Tile, ORDER: tl.constexpr) -> Tile:
    """Permute a row of x along K to match the weights. ORDER 32 or 64 gives the order of `operand`
    for that many lanes. ORDER 1 makes four of a lane's words contiguous, for streaming.py."""
    TURNS: tl.constexpr = x.shape[0] // TURN
    # [turn, group, 16 bytes, instruction, word, value]
    if x.dtype.primitive_bitwidth == 16:  # `formats.levels` pairs every other value.
        turns = tl.permute(tl.reshape(x, (TURNS, 4, 4, 2, 2, 2)), (0, 1, 2, 3, 5, 4))
    else:
        turns = tl.reshape(x, (TURNS, 4, 2, 2, 2, 4))
    if ORDER == 32:
        turns = tl.permute(turns, (0, 2, 3, 4, 1, 5))
    elif ORDER == 64:
        turns = tl.permute(turns, (0, 2, 3, 1, 4, 5))
    else:
        turns = tl.permute(turns, (0, 2, 1, 3, 4, 5))
    return tl.reshape(turns, x.shape)
