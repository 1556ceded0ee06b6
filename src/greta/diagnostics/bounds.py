"""How far a plan's result may lie from the float64 reference."""

import re

from greta import dtypes
from greta.dtypes import DType
from greta.intents import Attention
from greta.intents.products import Layer
from greta.ops.planner import Plan

FLOAT32 = 1e-5  # for sums and functions in float32
_UNITS = {dtypes.bfloat16: 2**-7, dtypes.float16: 2**-10}  # in the last place


def operand_type(plan: Plan) -> DType:
    """The coarsest type to which the plan says that it rounds operands."""
    if isinstance(plan.intent, Layer | Attention):
        paths = " ".join(re.findall(r"path: .*", plan.explain()))
        for dtype in _UNITS:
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
    return _UNITS[dtype] * (2 if twice else 1)
