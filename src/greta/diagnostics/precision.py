"""The precision that docs/numerics.md promises. It is independent of the kernels' code."""

from collections.abc import Sequence
from typing import NamedTuple

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.dtypes import DType
from greta.intents import Phase
from greta.intents.formats import FORMATS

_VENDORS = ("cuda", "rocm")


class Precision(NamedTuple):
    """The types to which a matmul may round its operands."""

    input: DType = dtypes.float32
    levels: int = 0  # For an integer input: each 32 values' peak maps to at least this.
    weight: DType = dtypes.float32
    decoded: bool = False  # Scales and offsets are rounded to the weights' type as well.
    cut: float = 0  # Each instruction may truncate every term by this share of the largest.


def of_product(device: DeviceInfo, formats: Sequence[str], own: str, phase: Phase) -> Precision:
    """For the rows in format `own`, of a weight that has `formats`."""
    dtype, integral = FORMATS[own].dtype, all(FORMATS[name].integral for name in formats)
    if device.backend in _VENDORS:
        half = dtypes.float16
        if FORMATS[own].by_row and device.target in ("sm_90", "gfx942"):
            return Precision(dtypes.float8, cut=2**-13 * (device.target == "sm_90"))
        return Precision(half, weight=half, decoded=True) if dtype is None else Precision(dtype)
    if device.backend == "cpu":
        if FORMATS[own].integral:
            return Precision(dtypes.int16, 2**14)
        paired = own == "bf16" and device.target == "avx512_bf16"
        return Precision(dtypes.bfloat16) if paired else Precision()
    if device.matrix_size and phase == "prefill" and "f32" not in formats:
        return Precision(dtypes.float16, weight=dtypes.float16)
    if not (integral and device.integer_dots):
        return Precision()
    coarse = phase == "prefill" and sum(FORMATS[own].planes) <= 4
    return Precision(dtypes.int8, 127) if coarse else Precision(dtypes.int16, 127 * 257)


def of_attention(device: DeviceInfo, cache: DType, phase: Phase) -> DType:
    """The type to which queries, softmax weights and dequantised KV values may be rounded."""
    if device.backend in _VENDORS:
        return cache if cache in dtypes.FLOATS else dtypes.float16
    rounds = device.backend == "vulkan" and device.matrix_size and phase == "prefill"
    return dtypes.float16 if rounds and cache != dtypes.float32 else dtypes.float32
