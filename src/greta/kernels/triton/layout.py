"""How weights are laid out for the Triton kernels.

Floats lie row after row. A quantised weight is panels of 16 rows, and a panel is steps of 256
values. A step is the low plane, the high plane and the side words of those rows.

A step's values are reordered, and rows of x are staged to match. Place 64s + 32h + 16r + 4g + e
holds value 32 (4h + g) + 16 (s % 2) + 8r + 2e + s // 2. A thread of a matrix unit has the places of
one g, so it needs two groups' scales and not all eight, and packing moves whole words.

In a plane of b bits, a row's place p is in its 16-bit word p % 16b, from bit b (p // 16b) on. The
plane is b chunks, each with 16 words of every row.

The side words are each row's factors for its eight groups, if the format has any. Then come each
row's scales, or pairs of scale and offset, for the blocks of the step, padded to a whole word.
"""

from dataclasses import dataclass
from functools import cache
from itertools import product

import numpy as np

from greta.dtypes import Array
from greta.intents import formats
from greta.intents.formats import GROUP, Encoded
from greta.kernels import layouts

PANEL, STEP = 16, 256


@dataclass(frozen=True)
class Codec:
    """A quantised format, as the plain numbers that a kernel is compiled with."""

    low: int
    high: int
    table: tuple[int, ...]  # of levels plus `bias`
    bias: int  # What is stored, less this, is the level less `middle`.
    middle: int
    offsets: int
    e2m1_codes: bool  # FP4, whose levels need no table
    e4m3_codes: bool
    e4m3_factors: bool
    scale_type: str
    block: int
    share: int
    factor_width: int  # 0 if the scales have one level
    factor_bits: int  # of a group
    scale_bits: int  # of a block, with its offset

    @property
    def code_words(self) -> int:
        """Of 32 bits, in a row's step."""
        return (self.low + self.high) * STEP // 32

    @property
    def factor_words(self) -> int:
        return self.factor_bits * STEP // GROUP // 32

    @property
    def scale_words(self) -> int:
        return max(1, self.scale_bits * STEP // self.block // 32)

    @property
    def panel_words(self) -> int:
        """In a panel's step."""
        return PANEL * (self.code_words + self.factor_words + self.scale_words)

    @property
    def tabled(self) -> bool:
        return bool(self.table)

    def raised(self, place: int) -> int:
        """The bit of a float16 at which the code of this place is put."""
        return 4 if self.low == 4 and not self.table and place // 64 % 2 else 0

    def table_bits(self, first: int, count: int) -> int:
        """So many bits of each entry, from bit `first` on, side by side in one int64."""
        fields = (entry >> first & (1 << count) - 1 for entry in self.table)
        packed = sum(field << count * index for index, field in enumerate(fields))
        return packed - (packed >> 63 << 64)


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
        block=format.block,
        share=format.share,
        factor_width=factor_width,
        factor_bits=factor_width * (1 + format.offsets) * GROUP // format.share,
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
        words = np.ascontiguousarray(plane).view(np.uint16)
        if bits == 8 and not shape.e4m3_codes:
            words = words ^ np.uint16(0x8080)  # from signed
        fields.append(_plane(by_step(words, 16 * bits), bits))

    assert encoded.scales is not None
    if encoded.factors is not None:
        fields.append(by_step(encoded.factors.astype(f"u{shape.factor_bits // 8}"), STEP // GROUP))
    scales = by_step(encoded.scales.view(np.uint16), shape.scale_bits // 16 * STEP // shape.block)
    fields.append(np.pad(scales, [(0, 0)] * 3 + [(0, scales.shape[3] % 2)]))
    runs = [np.ascontiguousarray(x).reshape(*x.shape[:2], -1).view(np.uint8) for x in fields]
    return np.concatenate(runs, axis=2).reshape(rows // PANEL, -1)


def _plane(words: Array, bits: int) -> Array:
    """From `Encoded`'s groups to chunks. Four words, which are those of one g, move as a unit."""
    if bits == 1:  # Two words serve all four.
        words = words.reshape(*words.shape[:3], -1, 2)
        words = np.concatenate([words, words >> 1], axis=4)
    units = words.view(np.uint64).reshape(*words.shape[:3], 2, 4, -1)  # [..., row, h, g, unit]
    if bits >= 4:
        return units.reshape(*units.shape[:5], -1, 2).transpose(0, 1, 5, 3, 6, 2, 4)
    # Each four bits of a word belong to one s already. Within them, h and r change places.
    mask = np.uint64(0x1111_1111_1111_1111 * ((1 << bits) - 1))
    chunks = np.zeros((*units.shape[:2], bits, PANEL, 4), np.uint64)
    for h, r in product(range(2), range(2)):
        field, chunk = divmod(2 * h + r, bits)
        chunks[:, :, chunk] |= (units[:, :, :, h, :, 0] >> 2 * r & mask) << bits * field
    return chunks
