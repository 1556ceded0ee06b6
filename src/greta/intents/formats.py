"""Weight formats, and a matrix that is packed in them."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.errors import InvalidArgument
from greta.runtime.device import Device
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor

GROUP = 32  # The values of a row that are packed together. Rows are padded to a multiple.

# The value of each byte as FP8. The kernels have no NaN, and read its two codes as ±480.
E4M3: Array = np.arange(256, dtype=np.uint8).view(dtypes.float8).astype(np.float32)
E4M3[[0x7F, 0xFF]] = 480, -480


class ScaleType(NamedTuple):
    """How a file stores block scales, and the float type that holds them exactly on a device."""

    name: str
    held: DType
    read: Callable[[Array], Array]  # stored bytes to scales
    write: Callable[[Array], Array]  # scales, rounded, to stored bytes
    portable: bool = True  # whether sums of products with these scales are never denormal


def _fraction_of_float16(divisor: int) -> ScaleType:
    """For levels that are multiplied by a power of two, to make them integers."""
    return ScaleType(
        f"float16 / {divisor}",
        dtypes.float32,
        lambda data: data.view(np.float16) / np.float32(divisor),
        lambda scales: (scales * divisor).astype(np.float16).view(np.uint8),
    )


def _read_float32(data: Array) -> Array:
    """Rounded to multiples of 2^-52, as portable mode needs. Scales from 2^-29 up are unchanged."""
    scales = data.view(np.float32).astype(np.float64)
    return np.asarray(np.rint(scales * 2**52) / 2**52, np.float32)


def _write_e4m3(scales: Array) -> Array:
    return np.asarray(np.minimum(abs(scales), 448), dtypes.float8).view(np.uint8)


FLOAT16 = ScaleType(
    "float16",
    dtypes.float16,
    lambda data: data.view(np.float16),
    lambda scales: scales.astype(np.float16).view(np.uint8),
)
# GGUF doubles FP4's values to make them integers, so a byte e stands for 2^(e - 128).
E8M0 = ScaleType(
    "e8m0",
    dtypes.bfloat16,
    lambda data: np.exp2(np.arange(-128, 128)).astype(dtypes.bfloat16)[data],
    lambda scales: np.rint(np.log2(abs(scales)) + 128).clip(0, 255).astype(np.uint8),
    portable=False,
)
FLOAT32 = ScaleType(
    "float32",
    dtypes.float32,
    _read_float32,
    lambda scales: scales.astype(np.float32).view(np.uint8),
)
# GGUF's NVFP4 has only sub-block scales. The block scale is 0.5, to undo the doubling of FP4.
ONLY_FACTORS = ScaleType(
    "e4m3",
    dtypes.float32,
    lambda data: np.full((*data.shape[:-1], 1), 0.5, np.float32),
    lambda scales: _write_e4m3(2 * scales),
)


@dataclass(frozen=True)
class Format:
    """A float type, or codes that stand for `scale * level + offset`.

    A code's level is `table[code]`, or `code - zero`; codes of eight bits are signed as they are.
    Each block has a scale of `scale_type`, and with `offsets` an offset. With `factor_bits`, each
    run of `sub_block` values multiplies the scale and the offset by its own small integers
    (factors). The products are exact in float32, except those of FP8 numbers with a float32 scale,
    which are rounded once each.
    """

    name: str
    dtype: DType | None = None  # if it is a plain float type
    planes: tuple[int, ...] = ()  # the widths of a code's bit planes, the low bits first
    zero: int = 0
    table: tuple[int, ...] = ()
    scale_type: ScaleType = FLOAT16
    offsets: bool = False
    block: int = GROUP
    sub_block: int = GROUP
    factor_bits: int = 0
    e4m3_codes: bool = False  # Levels are FP8 numbers, and not integers.
    e4m3_factors: bool = False
    by_row: bool = False  # All blocks of a row have one scale, so it can be applied after the sum.
    # The stored block: each field's size in bytes, and for each plane the distance between codes
    # that share a byte. A format with no spans uses a codebook (grids.py).
    stored: Mapping[str, int] = field(default_factory=dict, compare=False)
    spans: tuple[int, ...] = ()

    @property
    def integral(self) -> bool:
        """Whether it has levels that are small integers, and so can be multiplied in integers."""
        return self.dtype is None and not self.e4m3_codes

    @property
    def zero_points(self) -> bool:
        """Whether the offset is stored as a zero point, and equals `-scale * zero_point`.

        A float32 scale leaves no room for an offset, so its lowest four bits hold the zero point.
        """
        return self.offsets and self.scale_type.held == dtypes.float32

    @property
    def as_floats(self) -> str:
        """The float format that holds its values."""
        return "f32" if self.dtype is None else self.name

    @property
    def block_bytes(self) -> int:
        """The size of a block as stored in `Blocks`."""
        return sum(self.stored.values()) if self.dtype is None else GROUP * self.dtype.itemsize

    def nbytes(self, values: int) -> int:
        """The size of a row of that many values, as stored in `Blocks`."""
        return values * self.block_bytes // self.block

    @property
    def bits(self) -> float:
        """Bits per weight, as stored in `Blocks`."""
        return 8 * self.block_bytes / self.block

    @property
    def factor_width(self) -> int:
        """The bits that a factor takes in `Encoded.factors`."""
        return 16 * self.sub_block // GROUP // (1 + self.offsets)

    @property
    def levels(self) -> Array:
        """The level of each code."""
        if self.e4m3_codes:
            return E4M3
        codes = np.arange(1 << sum(self.planes))
        return (np.array(self.table) if self.table else codes - self.zero).astype(np.int8)


_NONLINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)


def _signed(*magnitudes: int) -> tuple[int, ...]:
    """The levels of codes whose highest bit is a sign."""
    return *magnitudes, *(-magnitude for magnitude in magnitudes)


_FP4 = _signed(0, 1, 2, 3, 4, 6, 8, 12)
_IQ2: dict[str, Any] = dict(
    planes=(2, 1),
    table=_signed(8, 25, 43, 0),
    scale_type=_fraction_of_float16(8),
    block=256,
    sub_block=16,
    factor_bits=5,
)
_IQ3: dict[str, Any] = dict(planes=(4,), block=256, factor_bits=5)
_NVFP4: dict[str, Any] = dict(
    planes=(4,), table=_FP4, block=64, sub_block=16, factor_bits=8, e4m3_factors=True, spans=(8,)
)
_FP8: dict[str, Any] = dict(planes=(8,), scale_type=FLOAT32, block=64, e4m3_codes=True, spans=(32,))
_INT4: dict[str, Any] = dict(planes=(4,), scale_type=FLOAT32, offsets=True, spans=(16,))

# fmt: off
FORMATS = {entry.name: entry for entry in (
    Format("f32", dtypes.float32),
    Format("f16", dtypes.float16),
    Format("bf16", dtypes.bfloat16),
    Format("q8_0", planes=(8,),
           stored=dict(scales=2, low=32), spans=(32,)),
    Format("q4_0", planes=(4,), zero=8,
           stored=dict(scales=2, low=16), spans=(16,)),
    Format("q4_1", planes=(4,), offsets=True,
           stored=dict(scales=4, low=16), spans=(16,)),
    Format("q5_0", planes=(4, 1), zero=16,
           stored=dict(scales=2, high=4, low=16), spans=(16, 1)),
    Format("q5_1", planes=(4, 1), offsets=True,
           stored=dict(scales=4, high=4, low=16), spans=(16, 1)),
    Format("q2_k", planes=(2,), offsets=True, block=256, sub_block=16, factor_bits=4,
           stored=dict(factors=16, low=64, scales=4), spans=(32,)),
    Format("q3_k", planes=(2, 1), zero=4, block=256, sub_block=16, factor_bits=6,
           stored=dict(high=32, low=64, factors=12, scales=2), spans=(32, 32)),
    Format("q4_k", planes=(4,), offsets=True, block=256, factor_bits=6,
           stored=dict(scales=4, factors=12, low=128), spans=(32,)),
    Format("q5_k", planes=(4, 1), offsets=True, block=256, factor_bits=6,
           stored=dict(scales=4, factors=12, high=32, low=128), spans=(32, 32)),
    Format("q6_k", planes=(4, 2), zero=32, block=256, sub_block=16, factor_bits=8,
           stored=dict(low=128, high=64, factors=16, scales=2), spans=(64, 32)),
    Format("iq4_nl", planes=(4,), table=_NONLINEAR,
           stored=dict(scales=2, low=16), spans=(16,)),
    Format("iq4_xs", planes=(4,), table=_NONLINEAR, block=256, factor_bits=6,
           stored=dict(scales=2, factors=6, low=128), spans=(16,)),
    Format("mxfp4", planes=(4,), table=_FP4, scale_type=E8M0,
           stored=dict(scales=1, low=16), spans=(16,)),
    Format("nvfp4", **_NVFP4, scale_type=ONLY_FACTORS,
           stored=dict(scales=4, low=32)),
    Format("iq2_xxs", **_IQ2,
           stored=dict(scales=2, groups=64)),
    Format("iq2_xs", **_IQ2,
           stored=dict(scales=2, eights=64, factors=8)),
    Format("iq2_s", **_IQ2,
           stored=dict(scales=2, entries=32, signs=32, high=8, factors=8)),
    Format("iq3_xxs", **_IQ3, table=_signed(*range(4, 60, 8), 62),
           scale_type=_fraction_of_float16(4),
           stored=dict(scales=2, entries=64, groups=32)),
    Format("iq3_s", **_IQ3, table=_signed(*range(1, 16, 2)),
           stored=dict(scales=2, entries=64, high=8, signs=32, factors=4)),
    # The blocks above are GGUF's. These are greta's own, for what safetensors files hold.
    Format("nvfp4_scaled", **_NVFP4, scale_type=FLOAT32,
           stored=dict(scales=4, factors=4, low=32)),
    Format("fp8", **_FP8, by_row=True,
           stored=dict(scales=4, low=64)),
    Format("fp8_64", **_FP8,
           stored=dict(scales=4, low=64)),
    Format("int4_32", **_INT4,
           stored=dict(scales=4, low=16, zero=1)),
    Format("int4_128", **_INT4, block=128,
           stored=dict(scales=4, low=64, zero=1)),
)}
# fmt: on


PLAIN = {entry.dtype: entry for entry in FORMATS.values() if entry.dtype is not None}


def resolve(name: object) -> Format:
    """The format of that name, in any case, or the plain one of that element type."""
    wanted = str(name).lower()
    if wanted in FORMATS:
        return FORMATS[wanted]
    for dtype, entry in PLAIN.items():
        if wanted == str(dtype):
            return entry
    raise InvalidArgument(f"there is no weight format {name}; use one of {', '.join(FORMATS)}")


class Encoded(NamedTuple):
    """Rows in the fields that all formats have in common, before a kernel family lays them out.

    Each field is [rows, blocks, n], with any strides.

    For a float format, `planes` holds the values. Otherwise a plane of b bits per code has b uint32
    words for each group of 32 values. The group's code i is in byte `i % (4 * b)`, from bit
    `b * (i // (4 * b))` on, so that a shift and a mask give four neighbours as a word's bytes.

    `factors` is a uint16 for each group, cut into fields of `factor_width` bits. From the lowest,
    they are the scale's factor and then the offset's, for each sub-block. They are signed unless
    the format has offsets.
    """

    format: Format
    planes: tuple[Array, ...]
    factors: Array | None = None
    scales: Array | None = None  # the block's scale, then its offset if that is stored

    @property
    def fields(self) -> list[Array]:
        return [x for x in (*self.planes, self.factors, self.scales) if x is not None]

    def codes(self) -> Array:
        """A quantised format's codes, as uint8 [rows, depth]."""
        rows = len(self.planes[0])
        codes: Any = 0
        for plane, bits in zip(self.planes[::-1], self.format.planes[::-1], strict=True):
            groups = np.ascontiguousarray(plane).view(np.uint8).reshape(rows, -1, 1, 4 * bits)
            shifts = np.arange(0, 8, bits, dtype=np.uint8)[:, None]
            codes = codes << bits | (groups >> shifts & (1 << bits) - 1).reshape(rows, -1)
        return np.asarray(codes)

    def decode(self) -> Array:
        """The values, as float32 [rows, depth]. This is the reference of the kernels' decoders."""
        format, rows = self.format, len(self.planes[0])
        if self.scales is None:
            return self.planes[0].astype(np.float32).reshape(rows, -1)

        scales = self.share_scales()
        values = format.levels[self.codes()].reshape(*scales.shape[:3], -1) * scales[..., :1]
        return (values + scales[..., 1:] if format.offsets else values).reshape(rows, -1)

    def share_scales(self) -> Array:
        """Float32 [rows, blocks, shares, n]: each sub-block's scale, then any offset."""
        assert self.scales is not None
        format, scales = self.format, self.scales.astype(np.float32)[:, :, None]
        if format.zero_points:
            words = scales.view(np.uint32)
            scales = (words >> 4 << 4).view(np.float32)
            scales = np.concatenate([scales, -(scales * (words & 15).astype(np.float32))], axis=-1)
        if self.factors is not None:
            width, wide = format.factor_width, np.dtype("u2" if format.offsets else "i2")
            on_top = self.factors[..., None] << np.arange(16 - width, -1, -width, dtype=np.uint16)
            factors = on_top.view(wide) >> 16 - width
            factors = E4M3[factors] if format.e4m3_factors else factors
            return np.asarray(scales * factors.reshape(*scales.shape[:2], -1, scales.shape[-1]))
        return scales.repeat(format.block // format.sub_block, axis=2)

    def peak(self) -> float:
        """A bound on the magnitudes."""
        format = self.format
        if self.scales is None:
            return _largest(self.planes[0])
        level: float = max(map(abs, format.levels.tolist()))
        scales, factor = self.scales, 1 << format.factor_bits
        if format.zero_points or format.e4m3_factors:
            scales, factor = self.share_scales(), 1
        return (level * _largest(scales[..., 0]) + _largest(scales[..., 1:])) * factor


def _largest(values: Array) -> float:
    """The largest magnitude, found on the bit patterns: NumPy compares integers far faster than
    16-bit floats."""
    size = values.itemsize
    positive = int(values.view(f"i{size}").max(initial=0))
    negative = int(values.view(f"u{size}").max(initial=0)) - (1 << 8 * size - 1)
    return float(np.array(max(positive, negative), f"u{size}").view(values.dtype))


@dataclass(frozen=True)
class Segment:
    """Consecutive rows of one format, in the layout of the device's kernel family."""

    format: str
    rows: int
    data: Tensor  # uint8 [experts, bytes]; a plain matrix is one expert
    peak: float  # a bound on the weights' magnitudes

    @property
    def float16_scale(self) -> float:
        """The power of two that brings the largest weight just under 2^15."""
        return 2.0 ** min(100, 15 - math.frexp(self.peak)[1])


class Packed:
    """What kernels see of a `greta.Weight`."""

    device: Device
    shape: Shape  # [out, in], or [experts, out, in]
    formats: tuple[str, ...]  # the format of each run of rows, in order
    _segments: tuple[Segment, ...]

    @cached_property
    def _contents(self) -> tuple[str, list[Tensor]]:
        """The weight's part of the replay cache's key, and the tensors that hold its values."""
        parts = [segment.data for segment in self._segments]
        facts = [(x.format, x.rows, x.peak, x.data._sign()) for x in self._segments]
        return f"Weight{self.shape}{facts}", parts


def segments(weight: Packed, up: Packed | None = None) -> Iterator[tuple[slice, list[Segment]]]:
    """Each segment's row range, with that segment of `weight` and, if given, of `up`."""
    first = 0
    for sides in zip(*(x._segments for x in (weight, up) if x is not None), strict=True):
        yield slice(first, first + sides[0].rows), list(sides)
        first += sides[0].rows
