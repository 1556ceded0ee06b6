"""Element types. They are NumPy's own, with bfloat16 from ml_dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

from greta.errors import InvalidArgument

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

float32: DType = np.dtype(np.float32)
float16: DType = np.dtype(np.float16)
bfloat16: DType = np.dtype(ml_dtypes.bfloat16)
int8: DType = np.dtype(np.int8)
int16: DType = np.dtype(np.int16)
int32: DType = np.dtype(np.int32)
int64: DType = np.dtype(np.int64)
uint8: DType = np.dtype(np.uint8)
uint32: DType = np.dtype(np.uint32)
uint64: DType = np.dtype(np.uint64)
bool_: DType = np.dtype(np.bool_)

# Only matrix units take these, and tensors hold them as uint8. The second is the MI300X's.
float8: DType = np.dtype(ml_dtypes.float8_e4m3fn)
float8_fnuz: DType = np.dtype(ml_dtypes.float8_e4m3fnuz)

FLOATS = (float32, float16, bfloat16)
INTEGERS = tuple(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))

NUMBERS = FLOATS + INTEGERS

# The number by which kernels know each type. They treat bool as uint8 values of 0 and 1.
CODES: dict[DType, int] = {dtype: code for code, dtype in enumerate(NUMBERS)}
CODES[bool_] = CODES[uint8]


def resolve(dtype: DTypeLike) -> DType:
    """The element type that a name such as "bfloat16", or a NumPy type, stands for."""
    try:
        resolved = np.dtype(dtype)
    except (TypeError, ValueError):
        pass
    else:
        if resolved in CODES:
            return resolved
        dtype = str(resolved)
    known = ", ".join(map(str, CODES))
    raise InvalidArgument(f"greta has no element type {dtype!r}; convert to one of {known}")
