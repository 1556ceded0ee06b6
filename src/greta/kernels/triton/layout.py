"""How weights are laid out for the Triton kernels.

Float weights are row-major. A quantised weight is a sequence of panels of 16 rows, and a panel is a
sequence of steps of 256 values along K. A step holds those rows' low bit plane, their high bit
plane and their side words (the scales).

A step is two turns of 128 values, and a turn is four groups of 32. Four lanes of a matrix
instruction share a row, and each takes one group of a turn, so a lane needs only one group's
scales. A group's words are as in `Encoded`, and a plane is ordered [turn, piece, row, group, word].
A piece is the up to 16 bytes that a lane loads at once.

The side words are each row's factors for its eight groups, if the format has any. Then come each
row's scales, or pairs of scale and offset, for the blocks of the step, padded to a whole word.
"""

from dataclasses import dataclass
from functools import cache

import numpy as np

from greta.dtypes import Array
from greta.intents import formats
from greta.intents.formats import GROUP, Encoded
from greta.kernels import layouts

PANEL, STEP, TURN = 16, 256, 128


@dataclass(frozen=True)
class Codec:
    """A quantised format, as the plain numbers that a kernel is compiled with."""

    low: int
    high: int
    table: tuple[int, ...]  # of levels plus `bias`
    bias: int  # stored code - bias == level - middle
    middle: int
    offsets: int
    e2m1_codes: bool  # FP4, whose levels need no table
    e4m3_codes: bool
    e4m3_factors: bool
    scale_type: str
    block: int
    sub_block: int
    factor_width: int  # 0 if there are no sub-block scales
    factor_bits: int  # of a group
    scale_bits: int  # of a block, with its offset
    operand: str = "fp16"  # Triton's name for the type in which matrix units get the weights

    @property
    def planes(self) -> tuple[int, ...]:
        return (self.low, self.high) if self.high else (self.low,)

    @property
    def undecoded(self) -> bool:
        """Whether the matrix units take the codes directly, as FP8."""
        return self.operand != "fp16"

    @property
    def dot_depth(self) -> int:
        """The values in 128 bytes of an operand's row."""
        return TURN if self.undecoded else TURN // 2

    @property
    def code_words(self) -> int:
        """The 32-bit words of codes in one step of one row."""
        return (self.low + self.high) * STEP // 32

    @property
    def factor_words(self) -> int:
        return self.factor_bits * STEP // GROUP // 32

    @property
    def scale_words(self) -> int:
        return max(1, self.scale_bits * STEP // self.block // 32)

    @property
    def panel_words(self) -> int:
        """The 32-bit words in one step of a panel."""
        return PANEL * (self.code_words + self.factor_words + self.scale_words)

    @property
    def tabled(self) -> bool:
        return bool(self.table)

    def table_word(self, index: int) -> int:
        """Four entries of the table, packed into one word."""
        return int.from_bytes(bytes(self.table[4 * index : 4 * index + 4]), "little")


@cache
def codec(name: str) -> Codec | None:
    format = formats.resolve(name)
    if format.dtype is not None:
        return None
    low, high = (*format.planes, 0)[:2]
    half = 128 if format.table else 1 << low + high - 1
    factor_width = min(format.factor_width, 8) if format.factor_bits else 0
    held, e2m1 = format.scale_type.held, format.table == formats.FORMATS["mxfp4"].table
    return Codec(
        low=low,
        high=high,
        table=() if e2m1 else tuple(int(level) + half for level in format.table),
        bias=half if format.offsets or half == 128 else format.zero,
        middle=half if format.offsets else 0,
        offsets=int(format.offsets),
        e2m1_codes=e2m1,
        e4m3_codes=format.e4m3_codes,
        e4m3_factors=format.e4m3_factors,
        scale_type=held.name,
        block=STEP if format.by_row else format.block,
        sub_block=format.sub_block,
        factor_width=factor_width,
        factor_bits=factor_width * (1 + format.offsets) * GROUP // format.sub_block,
        scale_bits=32 if format.offsets else 8 * held.itemsize,
    )


def pack(encoded: Encoded) -> Array:
    rows, shape = len(encoded.planes[0]), codec(encoded.format.name)
    if shape is None:
        return layouts.row_after_row(encoded).reshape(rows // PANEL, -1)

    def by_step(field: Array, count: int) -> Array:
        """As [panels, steps, PANEL, count]."""
        field = field.reshape(rows, -1)
        if spare := -field.shape[1] % count:
            field = np.pad(field, ((0, 0), (0, spare)))
        return field.reshape(-1, PANEL, field.shape[1] // count, count).swapaxes(1, 2)

    fields = []
    for plane, bits in zip(encoded.planes, encoded.format.planes, strict=True):
        words: Array = np.ascontiguousarray(plane)
        if bits == 8 and not shape.e4m3_codes:
            words = words ^ np.uint32(0x80808080)  # from signed
        pieces = max(bits // 4, 1)
        units = by_step(words, 8 * bits).view(f"V{4 * bits // pieces}")
        fields.append(units.reshape(*units.shape[:3], 2, 4, pieces).transpose(0, 1, 3, 5, 2, 4))

    assert encoded.scales is not None
    if encoded.factors is not None:
        fields.append(by_step(encoded.factors.astype(f"u{shape.factor_bits // 8}"), STEP // GROUP))
    scales = encoded.scales[:, :: shape.block // encoded.format.block]
    scales = by_step(
        np.ascontiguousarray(scales).view(np.uint16), shape.scale_bits // 16 * STEP // shape.block
    )
    fields.append(np.pad(scales, [(0, 0)] * 3 + [(0, scales.shape[3] % 2)]))
    runs = [np.ascontiguousarray(x).reshape(*x.shape[:2], -1).view(np.uint8) for x in fields]
    return np.concatenate(runs, axis=2).reshape(rows // PANEL, -1)
