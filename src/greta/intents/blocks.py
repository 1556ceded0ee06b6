"""Stored blocks of weights, and their conversion to and from the fields that kernels read."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from greta.dtypes import Array
from greta.errors import InvalidArgument
from greta.intents import formats, grids
from greta.intents.formats import Encoded, Format
from greta.runtime import layout


class Blocks:
    """A tensor in a weight format, as a GGUF file holds it. `data` is any buffer, and not copied.

    `shape` counts values and ends with the row's length. Indexing picks along the other axes, and
    copies nothing, even with an array of indices.
    """

    def __init__(self, format: str, data: Any, shape: Sequence[int]) -> None:
        entry = formats.resolve(format)
        self.format, self.shape = entry.name, layout.as_shape(shape)
        if not self.shape or (entry.dtype is None and self.shape[-1] % entry.block):
            raise InvalidArgument(
                f"Blocks: the shape is {self.shape}, but rows of {entry.name} must be a multiple "
                f"of {entry.block} long"
            )
        try:
            raw = data if isinstance(data, np.ndarray) else np.frombuffer(data, np.uint8)
            raw = raw.view(np.uint8)
        except (TypeError, ValueError, BufferError) as error:
            raise InvalidArgument(f"Blocks: data must be bytes or an array: {error}") from None
        stored = (*self.shape[:-1], self.shape[-1] * entry.block_bytes // entry.block)
        if raw.size != math.prod(stored):
            raise InvalidArgument(
                f"Blocks: {entry.name} of shape {self.shape} takes {math.prod(stored):,} bytes, "
                f"but the data has {raw.size:,}"
            )
        self._data: Array = raw.reshape(stored)

    @property
    def data(self) -> Array:
        """The bytes of each row."""
        return self._data

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> "Blocks":
        keys = np.index_exp[key]
        if len(keys) >= self.ndim or any(part is ... for part in keys):
            raise InvalidArgument(f"Blocks of shape {self.shape} can be cut along the rows alone")
        return self._pick(keys)

    def _pick(self, keys: tuple[Any, ...]) -> "Blocks":
        if all(isinstance(key, int | np.integer | slice) for key in keys):
            data = self.data[keys]
            return Blocks(self.format, data, (*data.shape[:-1], self.shape[-1]))
        return LazyBlocks.of(self.format, self.shape, partial(rows_of, self.data))._pick(keys)

    def decode(self) -> Array:
        """The values, in float32."""
        entry = formats.resolve(self.format)
        if entry.dtype is not None:
            return self.data.view(entry.dtype).astype(np.float32)
        return split(entry, self.data.reshape(-1, self.data.shape[-1])).decode().reshape(self.shape)

    def __repr__(self) -> str:
        return f"Blocks({self.format}, {self.shape})"


class LazyBlocks(Blocks):
    """Rows whose bytes are made whenever they are asked for, which a `Weight` does in chunks.

    `read` takes a list of row numbers, which count through all axes but the last.
    """

    def __init__(
        self, format: str, rows: Array, depth: int, read: Callable[[Array], Array]
    ) -> None:
        self.format, self.shape, self._rows, self._read = format, (*rows.shape, depth), rows, read

    @staticmethod
    def of(format: str, shape: Sequence[int], read: Callable[[Array], Array]) -> "LazyBlocks":
        return LazyBlocks(format, _row_numbers(tuple(shape[:-1])), shape[-1], read)

    @property
    def data(self) -> Array:
        shape = *self._rows.shape, formats.resolve(self.format).nbytes(self.shape[-1])
        data = self._read(self._rows.ravel()) if self._rows.size else np.empty(0, np.uint8)
        return np.ascontiguousarray(data).reshape(shape)

    def _pick(self, keys: tuple[Any, ...]) -> Blocks:
        return LazyBlocks(self.format, np.asarray(self._rows[keys]), self.shape[-1], self._read)


@lru_cache(64)
def _row_numbers(shape: tuple[int, ...]) -> Array:
    """Tensors of one shape share these, as a model with experts has tens of millions of rows."""
    return np.arange(math.prod(shape)).reshape(shape)


def rows_of(array: Array, numbers: Array) -> Array:
    """Rows by numbers that count through all axes but the last."""
    rows: Array = array[np.unravel_index(numbers, array.shape[:-1])]
    return rows


def join(format: Format, codes: Array, scales: Array, **fields: Array) -> Array:
    """Assemble the stored rows of a format that has one bit plane.

    `codes` has one code per byte, and the other fields are their stored bytes. Each is [rows, n].
    """
    fields |= dict(scales=scales, low=_gather(codes, format.planes[0], format.spans[0]))
    rows = len(codes)
    parts = [fields[name].reshape(rows, -1, size) for name, size in format.stored.items()]
    return np.concatenate(parts, axis=2).reshape(rows, -1)


def _gather(codes: Array, bits: int, span: int) -> Array:
    """Pack codes, given one per byte, into runs of `span` bytes.

    Codes that share a byte are `span` apart in the input. Up to eight bytes are moved at a time.
    """
    unit = np.dtype(f"u{min(span, 8)}")
    runs = np.ascontiguousarray(codes).view(unit).reshape(-1, 8 // bits, span // unit.itemsize)
    packed = np.zeros((len(runs), runs.shape[2]), unit)
    for field, at in np.ndindex(runs.shape[1:]):
        packed[:, at] |= runs[:, field, at] << bits * field
    return packed.view(np.uint8).reshape(*codes.shape[:-1], -1)


def split(format: Format, data: Array) -> Encoded:
    """Split uint8 rows of whole blocks into fields, as views where no reordering is needed."""
    blocks = data.reshape(len(data), -1, format.block_bytes)
    if format.dtype is not None:
        return Encoded(format, (blocks.view(format.dtype),))
    ends = np.cumsum(list(format.stored.values()))
    stored = dict(zip(format.stored, np.split(blocks, ends[:-1], axis=2), strict=True))
    scales = format.scale_type.read(stored["scales"])
    if format.by_row:
        if (scales != scales[:, :1]).any() or (stored["low"] | 128).max() == 255:
            raise InvalidArgument(
                f"a row of {format.name} must have one scale, and no NaN; use fp8_64"
            )
        # The MI300X would read -0 as NaN. It becomes 0 for every device, so that all agree.
        stored["low"] = stored["low"] * (stored["low"] != 128)
    if not format.spans:
        codes, factors = grids.expand(format, stored)
        return Encoded(format, _planes(format, codes), factors, scales)
    planes = tuple(
        _regroup(stored[name], bits, span)
        for name, bits, span in zip(("low", "high"), format.planes, format.spans, strict=False)
    )
    if format.zero_points:
        scales = (scales.view(np.uint32) >> 4 << 4 | stored["zero"] & 15).view(np.float32)
    if not format.factor_bits:
        return Encoded(format, planes, None, scales)
    if format.e4m3_factors:  # As in GGUF, the factors are unsigned, and NaN's code means 0.
        factors = stored.get("factors", stored["scales"])
        return Encoded(format, planes, (factors * (factors != 127) & 127).view(np.uint16), scales)
    if format.offsets:  # The K-quants subtract their offset, so negate it.
        scales = (scales.view(np.uint32) ^ 1 << 31).view(np.float16)
    return Encoded(format, planes, _factors(format, stored["factors"]), scales)


def _planes(format: Format, codes: Array) -> tuple[Array, ...]:
    """The inverse of `Encoded.codes`."""
    planes = []
    for bits in format.planes:
        planes.append(_gather(codes & (1 << bits) - 1, bits, 4 * bits).view(np.uint32))
        codes = codes >> bits
    return tuple(planes)


# NumPy is slow along short axes, so the functions below work on [n, rows, blocks].


def _blocks_last(field: Array) -> Array:
    return np.ascontiguousarray(field.transpose(2, 0, 1))


def _spread(units: Array, bits: int, span: int) -> Array:
    """Unpack runs of `span` units, with several codes in each byte, to one code per byte."""
    runs = units.reshape(-1, 1, span, *units.shape[1:])
    codes: Array = runs >> np.arange(0, 8, bits, dtype=units.dtype).reshape(-1, 1, 1, 1)
    codes &= np.full(units.itemsize, (1 << bits) - 1, np.uint8).view(units.dtype)
    return codes.reshape(-1, *units.shape[1:])


def _regroup(plane: Array, bits: int, span: int) -> Array:
    """Reorder a bit plane into `Encoded`'s layout.

    Bytes move four at a time where the span allows.
    """
    if span == 4 * bits:
        return plane.view(np.uint32)
    size = math.gcd(span, 4)
    codes = _spread(_blocks_last(plane.view(f"u{size}")), bits, span // size)
    codes = codes.reshape(-1, 8 // bits, 4 * bits // size, *plane.shape[:2])
    codes <<= np.arange(0, 8, bits, dtype=codes.dtype).reshape(-1, 1, 1, 1)
    units: Array = np.bitwise_or.reduce(codes, axis=1).reshape(-1, *plane.shape[:2])
    return units.transpose(1, 2, 0) if size == 4 else np.stack(list(units), axis=2).view(np.uint32)


def _factors(format: Format, stored: Array) -> Array:
    """Sub-block scales in `Encoded`'s layout. Only GGUF's three 6-bit packings need unpacking."""
    if format.factor_bits != 6:
        return stored.view(np.uint16)
    b = _blocks_last(stored)
    if format.offsets:  # Bytes 0-7 hold four scales, four offsets, and the other eight's top bits.
        first = np.concatenate([b[:4] & 63, b[8:] & 15 | b[:4] >> 6 << 4])
        second = np.concatenate([b[4:8] & 63, b[8:] >> 4 | b[4:8] >> 6 << 4])
    elif format.sub_block == 16:
        factors = (_spread(b[:8], 4, 8) | _spread(b[8:], 2, 4) << 4) - 32
        first, second = factors[0::2], factors[1::2]
    else:
        first = (_spread(b[2:], 4, 1) | _spread(b[:2], 2, 1) << 4) - 32
        second = (first >> 7) * 255  # the sign
    pairs: Array = first | second.astype(np.uint16) << 8
    return pairs.transpose(1, 2, 0)
