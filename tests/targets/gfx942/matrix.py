"""The matrix unit.

In float32 it is a chain of FMAs. For 16-bit operands AMD does not say how one instruction rounds
inside, so here it rounds once: instructions of different depths disagree, as they may on the card.
"""

import ml_dtypes
import numpy as np

from tests.targets.gfx942.floats import fma, from_bfloat16
from tests.targets.gfx942.operands import registers, rows, source
from tests.targets.gfx942.waves import LANES

_ITEMS = {
    "f32": lambda words: words.view(np.float32),
    "f16": lambda words: words.view(np.float16).astype(np.float64),
    "bf16": lambda words: from_bfloat16(words.view(np.uint16)).astype(np.float64),
    "fp8_fp8": lambda words: words.view(ml_dtypes.float8_e4m3fnuz).astype(np.float64),
    "i8": lambda words: words.view(np.int8).astype(np.float64),
}


def multiply(instruction, side, kind):
    """D = A @ B + C, in all lanes whatever EXEC says.

    The lanes form runs of `side`. Within a run a lane has a row of A, or a column of B, C and D.
    Each run has the next stretch of the depth, and the next four rows of C and D.
    """
    d, a, b = map(rows, instruction.operands[:3])
    c = instruction.operands[3]
    c = rows(c) if registers(c) else source(c)
    side, items = int(side), _ITEMS[kind]
    runs = LANES // side

    def operand(w, words):  # as [wave, row or column, depth]
        words = words.reshape(-1, w.count, runs, side).transpose(1, 3, 2, 0)
        return items(np.ascontiguousarray(words).reshape(w.count, side, -1))

    def as_registers(w, tile):
        tile = tile.reshape(w.count, -1, runs, 4, side).transpose(1, 3, 0, 2, 4)
        return tile.reshape(-1, w.count, LANES)

    def step(w):
        left, right = operand(w, a(w)), operand(w, b(w)).transpose(0, 2, 1)
        if kind == "i8":
            total = as_registers(w, left @ right).astype(np.int32) + c(w).view(np.int32)
        elif kind == "f32":
            total = c(w).view(np.float32)
            for k in range(runs):
                pair = np.broadcast_arrays(left[:, :, k, None], right[:, None, k])
                total = fma(*(as_registers(w, x) for x in pair), total)
        else:
            total = (as_registers(w, left @ right) + c(w).view(np.float32)).astype(np.float32)
        np.copyto(d(w), total.view(np.uint32), where=w.running)

    return step
