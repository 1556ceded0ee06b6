"""How far a plan's result may lie from the float64 reference."""

import math
import re

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.intents import Attention
from greta.intents.products import Layer
from greta.ops.planner import Plan

FLOAT32 = 1e-5  # for sums and functions in float32
_UNITS = {dtypes.bfloat16: 2**-7, dtypes.float16: 2**-10}  # in the last place
# An integer is rounded against the largest of its 32 neighbours, by up to 2^-8 or 2^-15 of that.
# Four times this allows for neighbours that are smaller. The coarsest type comes first.
_OPERANDS = {np.dtype(np.int8): 2**-6} | _UNITS | {np.dtype(np.int16): 2**-13}


def operand_type(plan: Plan) -> DType:
    """The coarsest type to which the plan says that it rounds operands."""
    if isinstance(plan.intent, Layer | Attention):
        paths = " ".join(re.findall(r"path: .*", plan.explain()))
        for dtype in _OPERANDS:
            if re.search(rf"\b{dtype}( and \w+)* operand", paths):
                return dtype
    return dtypes.float32


def allowed_error(plan: Plan) -> float:
    """As a share of the largest value in a row of the result.

    A product rounds two operands, by half a unit each. Attention is two products, and decoding a
    weight in float16 rounds its scale and its offset as well.
    """
    dtype = operand_type(plan)
    if dtype == dtypes.float32:
        return FLOAT32
    twice = isinstance(plan.intent, Attention) or "decoded in float16" in plan.explain()
    return _OPERANDS[dtype] * (2 if twice else 1)


def share(got: Array, want: Array, error: float) -> float:
    """The worst difference, as a share of one rounding of the result plus `error` of its row.

    Integers, and values that are not finite, must be equal.
    """
    want = np.broadcast_to(want, got.shape)
    if got.dtype not in dtypes.FLOATS:
        return 0.0 if np.array_equal(got, want) else math.inf
    unit, got, finite = _UNITS.get(got.dtype, 2**-23), got.astype(np.float64), np.isfinite(want)
    if not np.array_equal(got[~finite], want[~finite], equal_nan=True):
        return math.inf
    got, want = np.where(finite, got, 0), np.where(finite, want, 0)
    bound = unit / 2 * np.abs(want) + error * np.abs(want).max(axis=-1, keepdims=True)
    return float(np.nan_to_num(np.abs(got - want) / np.maximum(bound, 1e-30), nan=math.inf).max())
