"""Quantised weights as a dot's operand, decoded in the lanes from which the matrix unit takes them.

Tensors here have one element for each thread, and a warp has a panel. With 32 LANES, a thread has
rows r and r + 8 of it, and with 64 it has one row. `operand` only renames registers, as long as
Triton lays out the dot as the hardware's manual does. Where it does not, it moves them, which costs
time and changes no bit.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats, pairs
from greta.kernels.triton.source.common import Scalar, Several, Tile, joined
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
def fetch(
    step: Tile, row: Tile, group: Tile, wanted: Tile, CODEC: tl.constexpr, LANES: tl.constexpr
) -> Several:
    """A thread's share of a turn: for each of its rows, a group's codes and side words."""
    share: Several = ()
    for r in tl.static_range(0, 16, LANES // 4):
        codes = formats.codes(step, row + r, group, wanted, CODEC)
        share += ((codes, formats.side(step, row + r, group, wanted, CODEC)),)
    return share


@triton.jit
def decoded(
    share: Several, fit: Scalar, HALF: tl.constexpr, CODEC: tl.constexpr, PTX: tl.constexpr
) -> Tile:
    """Half a turn's weights in float16, times `fit`, as `operand` gives them.

    Levels are centred, or rounding the offset would hurt.
    """
    words: Several = ()
    for r in tl.static_range(len(share)):
        codes, side = share[r]
        scale, offset = formats.scales(side, HALF, CODEC)
        times = pairs.of_float(scale * fit, PTX)
        plus = pairs.of_float(tl.fma(scale, CODEC.middle, offset) * fit, PTX)
        for pair in tl.static_range(8 * HALF, 8 * HALF + 8):
            levels = formats.levels(codes, pair, CODEC, PTX)
            if CODEC.offsets:
                words += (pairs.multiply_add(levels, times, plus, PTX),)
            else:
                words += (pairs.multiply(levels, times, PTX),)
    return operand(words, 64 // len(share), PTX)


@triton.jit
def operand(words: Several, LANES: tl.constexpr, PTX: tl.constexpr) -> Tile:
    """From eight pairs for each of a thread's rows to [warps, rows, 64]."""
    low, high = pairs.unpacked(joined(words))
    WARPS: tl.constexpr = low.shape[0] // LANES
    OWN: tl.constexpr = len(words) // 8
    # [warp, row, group, own row, instruction, pair, half], or with the group before the row
    if LANES == 32:
        x = tl.reshape(tl.join(low, high), (WARPS, 8, 4, OWN, 4, 2, 2))
        x = tl.permute(x, (0, 3, 1, 4, 5, 2, 6))
    else:
        x = tl.reshape(tl.join(low, high), (WARPS, 4, 16, OWN, 4, 2, 2))
        x = tl.permute(x, (0, 3, 2, 4, 1, 5, 6))
    x = tl.reshape(x, (WARPS, OWN * LANES // 4, TURN // 2))
    if PTX:  # If Triton saw the joins, it would deal the depth to the instructions in another way.
        x = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [x], tl.float16, False, 2)
    return x


@triton.jit
def arranged(x: Tile, ORDER: tl.constexpr) -> Tile:
    """A row's values as a product of such weights reads them: in the order of `operand` for that
    many lanes, or with ORDER 1 so that a lane finds four of its pairs side by side."""
    # [turn, group, two instructions, instruction, half, pair]
    turns = tl.reshape(x, (x.shape[0] // TURN, 4, 4, 2, 2, 2))
    if ORDER == 32:
        turns = tl.permute(turns, (0, 2, 3, 5, 1, 4))
    elif ORDER == 64:
        turns = tl.permute(turns, (0, 2, 3, 1, 5, 4))
    else:
        turns = tl.permute(turns, (0, 2, 1, 3, 5, 4))
    return tl.reshape(turns, x.shape)
