"""Quantising a matrix of floats to the stored bytes of a weight format."""

from collections.abc import Callable
from functools import lru_cache, partial

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.errors import InvalidArgument
from greta.intents.formats import GROUP, Format

_GROUPS = 4000  # groups quantised at a time, so that the passes stay in the CPU's cache


def encode(format: Format, matrix: Array) -> Array:
    """The bytes of each row of floats, padded with zeros to whole blocks."""
    if spare := -matrix.shape[1] % format.block:
        matrix = np.pad(matrix, ((0, 0), (0, spare)))
    if format.dtype is not None:
        return np.ascontiguousarray(_narrow(matrix, format.dtype, format)).view(np.uint8)
    return QUANTISERS[format.name](format, matrix)


def _by_group(
    quantise: Callable[[Array], tuple[Array, Array]], format: Format, matrix: Array
) -> Array:
    groups = matrix.reshape(-1, GROUP)
    blocks = np.empty((len(groups), format.block_bytes), np.uint8)
    for first in range(0, len(groups), _GROUPS):
        some = slice(first, first + _GROUPS)
        # With a group's values along the first axis, every pass runs over long rows.
        scales, codes = quantise(_narrow(groups[some], dtypes.float32, format).T.copy())
        blocks[some, :2].view(np.float16)[:, 0] = _narrow(scales, dtypes.float16, format)
        blocks[some, 2:] = codes.T
    return blocks.reshape(len(matrix), -1)


def _q8_0(groups: Array) -> tuple[Array, Array]:
    """Levels from -127 to 127, rounded half away from zero."""
    scales = np.abs(groups).max(axis=0) / np.float32(127)
    groups *= _inverse(scales)
    whole = np.trunc(groups)
    whole += np.trunc(2 * (groups - whole))
    return scales, whole.astype(np.int8).view(np.uint8)


def _q4_0(groups: Array) -> tuple[Array, Array]:
    """The first value of the largest magnitude gets the level -8."""
    highest, lowest = groups.max(axis=0), groups.min(axis=0)
    extreme = np.where(highest > -lowest, highest, lowest)
    (tied,) = np.nonzero(highest == -lowest)
    extreme[tied] = groups[np.abs(groups[:, tied]).argmax(axis=0), tied]
    scales = extreme / np.float32(-8)
    groups *= _inverse(np.where(np.isfinite(highest), scales, highest))
    codes = np.minimum(groups + np.float32(8.5), 15).astype(np.uint8)
    return scales, codes[:16] | codes[16:] << 4


def _fp8(format: Format, matrix: Array) -> Array:
    """The largest magnitude of each row becomes 448, and every value the nearest FP8 number."""
    blocks = np.empty((len(matrix), matrix.shape[1] // format.block, format.block_bytes), np.uint8)
    step = max(1, _GROUPS * GROUP // matrix.shape[1])
    for first in range(0, len(matrix), step):
        some = slice(first, first + step)
        rows, out = _narrow(matrix[some], dtypes.float32, format), blocks[some]
        scales = np.maximum(rows.max(axis=1), -rows.min(axis=1))[:, None] / np.float32(448)
        bits = np.ascontiguousarray(rows * _inverse(scales)).view(np.uint32)
        bits |= (bits & 0xFFFF) + 0xFFFF  # a sticky bit, against double rounding
        out[..., :4].view(np.float32)[..., 0] = scales
        out[..., 4:] = _fp8_of_bfloat16().take(bits >> 16).reshape(len(rows), -1, format.block)
    return blocks.reshape(len(matrix), -1)


@lru_cache(1)
def _fp8_of_bfloat16() -> Array:
    """Looking a number up is several times as fast as converting it."""
    with np.errstate(invalid="ignore"):
        numbers = np.arange(1 << 16, dtype=np.uint16).view(dtypes.bfloat16)
        return numbers.astype(dtypes.float8).view(np.uint8)


# The formats that floats can be turned into. The first two give the bytes that llama.cpp does.
QUANTISERS: dict[str, Callable[[Format, Array], Array]] = {
    "q8_0": partial(_by_group, _q8_0),
    "q4_0": partial(_by_group, _q4_0),
    "fp8": _fp8,
}


def _inverse(scales: Array) -> Array:
    if not np.isfinite(scales).all():
        raise InvalidArgument("the matrix holds a NaN or an infinity, which cannot be quantised")
    inverse: Array = np.divide(1, scales, np.zeros_like(scales), where=np.abs(scales) > 1e-30)
    return inverse


def _narrow(values: Array, dtype: DType, format: Format) -> Array:
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype, copy=False)
    if not np.can_cast(values.dtype, dtype) and (np.isinf(narrow) & np.isfinite(values)).any():
        raise InvalidArgument(
            f"the matrix holds values too large for {format.name}; use bf16 or f32"
        )
    return narrow
