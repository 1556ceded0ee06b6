"""Weight formats, and a matrix that is packed in them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.errors import InvalidArgument
from greta.runtime.device import Device
from greta.runtime.tensor import Tensor

GROUP = 32  # The values of a row that share a scale. Packed rows are padded to a multiple.


class Encoded(NamedTuple):
    """A matrix in some format, before a kernel family lays it out."""

    values: Array  # [rows, depth]
    scales: Array | None = None  # float16 [rows, depth / GROUP]

    def decode(self) -> Array:
        values = self.values.astype(np.float64)
        return values if self.scales is None else values * np.repeat(self.scales, GROUP, axis=1)

    def peak(self) -> float:
        """A bound on the magnitudes."""
        if self.scales is not None:
            return 128 * Encoded(self.scales).peak()
        # Floats order as their bits do, and NumPy compares integers far faster than 16-bit floats.
        size = self.values.itemsize
        positive = int(self.values.view(f"i{size}").max(initial=0))
        negative = int(self.values.view(f"u{size}").max(initial=0)) - (1 << 8 * size - 1)
        return float(np.array(max(positive, negative), f"u{size}").view(self.values.dtype))


@dataclass(frozen=True)
class Format:
    name: str
    bits: float  # a weight
    encode: Callable[[Array], Encoded]  # of rows that are a multiple of GROUP long
    dtype: DType | None = None  # if it is a plain float type


def _plain(name: str, dtype: DType) -> Format:
    def encode(matrix: Array) -> Encoded:
        return Encoded(_narrow(matrix, dtype, name))

    return Format(name, 8 * dtype.itemsize, encode, dtype)


def _encode_q8_0(matrix: Array) -> Encoded:
    """GGUF's Q8_0: bytes from -127 to 127, rounded half away from zero, and a float16 a group."""
    groups = matrix.astype(np.float32).reshape(len(matrix), -1, GROUP)
    scales = np.abs(groups).max(axis=2) / np.float32(127)
    if not np.isfinite(scales).all():
        raise InvalidArgument("the matrix holds a NaN or an infinity, which q8_0 cannot")
    groups *= np.divide(1, scales, np.zeros_like(scales), where=scales > 1e-30)[..., None]
    whole = np.trunc(groups)
    whole += np.trunc(2 * (groups - whole))
    return Encoded(
        whole.astype(np.int8).reshape(matrix.shape), _narrow(scales, dtypes.float16, "q8_0")
    )


def _narrow(values: Array, dtype: DType, name: str) -> Array:
    with np.errstate(over="ignore"):
        narrow = values.astype(dtype, copy=False)
    if narrow is not values and (np.isinf(narrow) & np.isfinite(values)).any():
        raise InvalidArgument(f"the matrix holds values too large for {name}; use bf16 or f32")
    return narrow


FORMATS = {
    entry.name: entry
    for entry in (
        _plain("f32", dtypes.float32),
        _plain("f16", dtypes.float16),
        _plain("bf16", dtypes.bfloat16),
        Format("q8_0", 8.5, _encode_q8_0),
    )
}


def resolve(name: object) -> Format:
    """The format of that name, in any case, or the plain one of that element type."""
    for entry in FORMATS.values():
        if str(name).lower() in (entry.name, str(entry.dtype or entry.name)):
            return entry
    raise InvalidArgument(f"there is no weight format {name}; use one of {', '.join(FORMATS)}")


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of one format, in the layout of the device's kernel family."""

    format: str
    rows: int
    data: Tensor
    peak: float


class Packed:
    """What kernels see of a `greta.Weight`."""

    device: Device
    shape: tuple[int, int]
    formats: tuple[str, ...]  # those that occur, in order
    _segments: tuple[Segment, ...]

    def _parts(self) -> Iterator[tuple[slice, Segment]]:
        first = 0
        for segment in self._segments:
            yield slice(first, first + segment.rows), segment
            first += segment.rows
