"""Quantised weights as a dot's operand, decoded in the lanes from which the matrix unit takes them.

Tensors here have one element for each thread, and a warp has a panel. With 32 LANES, a thread has
rows r and r + 8 of it, and with 64 it has one row. `operand` only renames registers, as long as
Triton lays out the dot as the hardware's manual does. Where it does not, it moves them, which costs
time and changes no bit.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats, pairs
from greta.kernels.triton.source.common import Several, Tile, joined, named
from greta.kernels.triton.source.formats import TURN


@triton.jit
def threads(WARPS: tl.constexpr, LANES: tl.constexpr) -> tuple[Tile, Tile, Tile]:
    """Each one's warp, its first row, and its group of a turn."""
    thread = tl.arange(0, WARPS * LANES)
    # If Triton knew of neighbours, it would give their loads to one thread.
    if LANES == 32:
        return thread // 32, thread % 32 // 4, tl.max_contiguous(thread % 4, 1)
    else:
        return thread // 64, tl.max_contiguous(thread % 16, 1), thread % 64 // 16


@triton.jit
def fetch(step: Tile, row: Tile, group: Tile, wanted: Tile, CODEC: tl.constexpr) -> Several:
    """A thread's share of a turn, in one of its rows: a group's codes and side words."""
    codes = formats.codes(step, row, group, wanted, CODEC)
    return codes, formats.side(step, row, group, wanted, CODEC)


@triton.jit
def decoded(
    shares: Several, fits: Several, HALF: tl.constexpr, CODEC: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    """Half a turn of a thread's rows, as `operand` gives it: the codes, if the matrix units take
    those, or else the weights in float16, times each row's power of two in `fits`.

    Levels are centred, or rounding the offset would hurt.
    """
    words: Several = ()
    for r in tl.static_range(len(shares)):
        codes, side = shares[r]
        if CODEC.undecoded:
            words += codes[4 * HALF : 4 * HALF + 4]
        else:
            scale, offset = formats.scales(side, HALF, CODEC)
            times = pairs.of_float(scale * fits[r], PTX)
            plus = pairs.of_float(tl.fma(scale, CODEC.middle, offset) * fits[r], PTX)
            for pair in tl.static_range(8 * HALF, 8 * HALF + 8):
                levels = formats.levels(codes, pair, CODEC, PTX)
                if CODEC.offsets:
                    words += (pairs.multiply_add(levels, times, plus, PTX),)
                else:
                    words += (pairs.multiply(levels, times, PTX),)
    return operand(words, named(CODEC.operand), 64 // len(shares), PTX)


@triton.jit
def operand(words: Several, TYPE: tl.constexpr, LANES: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """From words with 16 values for each of a thread's rows to [warps, rows, 64]."""
    BITS: tl.constexpr = TYPE.primitive_bitwidth
    WARPS: tl.constexpr = words[0].shape[0] // LANES
    OWN: tl.constexpr = len(words) * 2 // BITS
    values: Several = ()
    for i in tl.static_range(len(words)):
        for bit in tl.static_range(0, 32, BITS):
            values += ((words[i] >> bit).to(tl.uint16 if BITS == 16 else tl.uint8),)
    # [warp, row, group, own row, instruction, word, value], or with the group before the row
    if LANES == 32:
        x = tl.reshape(joined(values), (WARPS, 8, 4, OWN, BITS // 4, 2, 32 // BITS))
        x = tl.permute(x, (0, 3, 1, 4, 5, 2, 6))
    else:
        x = tl.reshape(joined(values), (WARPS, 4, 16, OWN, BITS // 4, 2, 32 // BITS))
        x = tl.permute(x, (0, 3, 2, 4, 1, 5, 6))
    x = tl.reshape(x, (WARPS, OWN * LANES // 4, TURN // 2))
    if PTX:  # If Triton saw the joins, it would deal the depth to the instructions in another way.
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
