"""Weight layouts of the kernel families. Each function returns uint8 [panels, bytes]."""

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.errors import Unsupported
from greta.intents.formats import GROUP, Encoded, Format

# The kinds of code that each family's decoder reads: the planes' bits, and the table's length.
_CODES = {((8,), 0), ((4,), 0), ((4, 1), 0), ((4, 2), 0), ((2,), 0), ((2, 1), 0)}
_CODES |= {((4,), 16), ((2, 1), 8)}
# The supported scales: values per block, values per sub-block, and whether sub-blocks have scales
# of their own (factors).
_SCALES = {(block, GROUP, False) for block in (GROUP, 64, 128)}
_SCALES |= {(64, 16, True), (256, GROUP, True), (256, 16, True)}


def require_decoder(format: Format) -> None:
    scales = format.block, format.sub_block, format.factor_bits > 0
    known = (format.planes, len(format.table)) in _CODES and scales in _SCALES
    if format.dtype is None and not known:
        raise Unsupported(
            f"no kernel decodes {format.name}, which has codes of {format.planes} bits with "
            f"{len(format.table)} listed levels, and a scale for each {format.sub_block} values in "
            f"blocks of {format.block}"
        )


def row_after_row(encoded: Encoded) -> Array:
    """A row is its low plane, high plane, factors and scales, zero-padded to a multiple of 16
    bytes."""
    fields = encoded.fields
    sizes = [field[0].nbytes for field in fields]
    if len(fields) == 1:
        return fields[0].reshape(len(fields[0]), -1).view(np.uint8)
    rows = np.zeros((len(fields[0]), sum(sizes) + -sum(sizes) % 16), np.uint8)
    for field, place in zip(fields, np.split(rows, np.cumsum(sizes), axis=1), strict=False):
        place.view(field.dtype).reshape(field.shape)[...] = field
    return rows


def side_by_side(encoded: Encoded, panel: int) -> Array:
    """The CPU's layout. A panel of rows is stored block by block, and a block as its scales,
    factors, high plane and low plane.

    Within each of those fields the rows are interleaved, as [n][panel]. Bfloat16 values are
    interleaved in pairs.
    """
    paired = encoded.format.dtype == dtypes.bfloat16
    fields = [x.view(np.uint32) if paired else x for x in encoded.fields[::-1]]
    rows, blocks, _ = fields[0].shape
    sizes = [panel * field[0, 0].nbytes for field in fields]
    panels = np.empty((rows // panel, blocks, sum(sizes)), np.uint8)
    for field, place in zip(fields, np.split(panels, np.cumsum(sizes), axis=2), strict=False):
        turns = field.reshape(-1, panel, *field.shape[1:]).transpose(0, 2, 3, 1)
        place.view(field.dtype).reshape(turns.shape)[...] = turns
    return panels.reshape(len(panels), -1)
