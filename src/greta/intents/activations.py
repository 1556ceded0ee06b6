"""Activation functions. A line here is all that a new one needs, on every device and in both modes.

Reordering a function's operations changes its bits, and so breaks existing receipts.
"""

import math
from collections.abc import Callable

from greta.expressions import Expr
from greta.expressions.functions import LOG2_E, logistic, normal_cdf, sigmoid
from greta.expressions.language import where

# 1 + tanh(y) is 2 * sigmoid(2 * y).
_LINEAR = 2 * math.sqrt(2 / math.pi) * LOG2_E
_CUBIC = 0.044715 * _LINEAR

ACTIVATIONS: dict[str, Callable[[Expr], Expr]] = {
    "relu": lambda x: where(x < 0, 0, x),
    "relu2": lambda x: where(x < 0, 0, x * x),
    "silu": lambda x: x * sigmoid(x),
    "gelu": lambda x: x * normal_cdf(x),
    "gelu_tanh": lambda x: x * logistic(x * (x * x * _CUBIC + _LINEAR)),
}
