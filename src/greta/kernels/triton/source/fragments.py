"""Quantised weights as a dot's operand, decoded in the lanes from which the matrix unit takes them.

Tensors here have one element for each thread, and a warp has a panel. With 32 LANES, a thread has
rows r and r + 8 of it, and with 64 it has one row. `operand` only renames registers, as long as
Triton lays out the dot as the hardware's manual does. Where it does not, it moves them, which costs
time and changes no bit.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats, pairs
from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, joined
from greta.kernels.triton.source.formats import PANEL, TURN


@triton.jit
def places(thread: Tile, LANES: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    """Each thread's warp, its first row, and its group of a turn."""
    # If Triton knew of neighbours, it would give their loads to one thread.
    if LANES == 32:
        return thread // 32, thread % 32 // 4, tl.max_contiguous(thread % 4, 1)
    else:
        return thread // 64, tl.max_contiguous(thread % 16, 1), thread % 64 // 16


@triton.jit
def own_rows(
    weights: Several, fits: Several, span: Several, warp: Tile, row: Tile, LANES: tl.constexpr
) -> Several:
    """For each of a thread's rows of a tile: its panel, its place there, and its weight's fit.
    `span` has the tile's first row of the weights, their last one, and their row stride.

    A gate and an up weight make one operand, in which they take turns every eight rows. So a warp
    needs no more registers for the two than for one.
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
    """The sums of each weight, from those of an operand in which they take turns."""
    if SIDES == 1:
        return (sums,)
    else:
        COLUMNS: tl.constexpr = sums.shape[0] // 2
        apart = tl.permute(tl.reshape(sums, (COLUMNS // 8, 2, 8, sums.shape[1])), (0, 2, 3, 1))
        return [tl.reshape(side, (COLUMNS, sums.shape[1])) for side in tl.split(apart)]


@triton.jit
def row_scales(weight: Pointer, n: Tile, span: Several, CODEC: tl.constexpr) -> Tile:
    """For the sums of undecoded weights. The MI300X's FP8 has the same bits for half the number."""
    n = tl.minimum(n, span[1])
    bits = formats.side(formats.panels(weight, n, span[2]), n % PANEL, n * 0, True, CODEC)
    return formats.scales(bits, 0, CODEC)[0] * (1 if CODEC.operand == "fp8e4nv" else 2)


@triton.jit
def fetch(
    own: Several, at: Scalar, group: Tile, wanted: Tile, CODEC: tl.constexpr, READ: tl.constexpr
) -> Several:
    """A thread's share of a turn, in the step that is `at` so many words: for each of its rows, a
    group's codes and side words, and the fit."""
    shares: Several = ()
    for r in tl.static_range(len(own)):
        panel, row, fit = own[r]
        codes = formats.codes(panel + at, row, group, wanted, CODEC, READ)
        shares += ((codes, formats.side(panel + at, row, group, wanted, CODEC), fit),)
    return shares


@triton.jit
def decoded(shares: Several, HALF: tl.constexpr, CODEC: tl.constexpr, PTX: tl.constexpr) -> Several:
    """Words for `operand`: the codes of a turn, if the matrix units take those, or else half a
    turn's weights in float16, times their fit, which is a power of two.

    Levels are centred, or rounding the offset would hurt.
    """
    words: Several = ()
    for r in tl.static_range(len(shares)):
        codes, side, fit = shares[r]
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

    MMA says that one of NVIDIA's instructions takes it from registers.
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
    if MMA:  # If Triton saw the joins, it would deal the depth to the instructions in another way.
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], x.dtype, False, 32 // BITS)
    return x.to(TYPE, bitcast=True)


@triton.jit
def arranged(x: Tile, ORDER: tl.constexpr) -> Tile:
    """A row's values as a product of such weights reads them: in the order of `operand` for that
    many lanes, or with ORDER 1 so that a lane finds four of its words side by side."""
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
