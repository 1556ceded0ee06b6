"""How a q8_0 cache holds keys and values.

A pool of int8 codes has a pool of float16 scales beside it, one for each GROUP codes of a head.
Both are in the same order, so code i has scale i / GROUP. Kept apart, codes are aligned for wide
loads, which GGUF's blocks of 34 bytes are not.
"""

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.intents.base import Intent
from greta.intents.formats import GROUP
from greta.runtime import internal
from greta.runtime.tensor import Tensor

CODE, SCALE = dtypes.resolve("int8"), dtypes.float16
_LARGEST = 127


def quantise(x: Array) -> tuple[Array, Array]:
    """The codes and the scales. Codes are computed from the scale after its rounding to float16."""
    groups = x.reshape(*x.shape[:-1], -1, GROUP)
    scales = (abs(groups).max(-1, keepdims=True) / _LARGEST).astype(SCALE)
    codes = np.rint(groups / np.where(scales > 0, scales, np.inf)).clip(-_LARGEST, _LARGEST)
    return np.nan_to_num(codes).astype(CODE).reshape(x.shape), scales[..., 0]


def dequantise(codes: Array, scales: Array) -> Array:
    values: Array = codes * scales.astype(np.float64).repeat(GROUP, -1)
    return values


def check_scales(intent: Intent, name: str, scales: Tensor | None, codes: Tensor) -> None:
    """A pool has scales if it holds codes, and not otherwise."""
    if codes.dtype != CODE:
        if scales is not None:
            raise intent._fail(f"there are {name}, but no codes of {CODE} for them to scale")
        return
    *outer, dim = codes.shape
    if dim % GROUP:
        raise intent._fail(f"a head has {dim} codes, but must have a multiple of {GROUP}")
    intent._tensor(name, scales, (*outer, dim // GROUP), [SCALE])
    assert scales is not None
    in_step = (*(GROUP * stride for stride in scales.strides[:-1]), 1)
    if codes.strides != in_step or scales.strides[-1] != 1 or not internal.is_aligned(codes, 16):
        raise intent._fail(f"{name} and their codes do not lie as those of a KVCache do")
