"""The usual functions, defined once for every device and both numerics.

Changing an operation or a constant of `logistic` or `normal_cdf` breaks existing receipts.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import DType
from greta.expressions.language import (
    Expr,
    Primitive,
    Value,
    decay,
    equal,
    exp,
    log,
    quotient,
    reciprocal,
    to_float,
    to_int,
    where,
)

LOG2_E = math.log2(math.e)
_NEAR_ZERO = 0.25  # Below this, erf and tanh use a series, to avoid cancellation.
_erfc = np.vectorize(math.erfc, otypes=[float])


def _defines(exact: Callable[..., Any]) -> Callable[[Callable[[Expr], Expr]], Primitive]:
    """Define a primitive: the reference computes `exact`, and devices the decorated function."""
    return lambda definition: Primitive(definition.__name__, exact, definition=definition)


def polynomial(x: Expr, *coefficients: float) -> Expr:
    """By Horner's rule, from the highest power."""
    total = x * coefficients[0] + coefficients[1]
    for coefficient in coefficients[2:]:
        total = total * x + coefficient
    return total


def is_nan(x: Expr) -> Expr:
    return ~equal(x, x)


def maximum(x: Expr, y: Value) -> Expr:
    return where((x > y) | is_nan(x), x, y)


def minimum(x: Expr, y: Value) -> Expr:
    return where((x < y) | is_nan(x), x, y)


def floor_divide(x: Expr, y: Expr) -> Expr:
    """Floor division of integers. As in NumPy, a divisor of 0 gives 0."""
    odd = equal(y, 0) | equal(y, -1)
    whole = quotient(x, divisor := where(odd, 1, y))
    rest = x - whole * divisor
    below = where(divisor < 0, rest > 0, rest < 0)
    return where(odd, x * y, where(below, whole - 1, whole))


def remainder(x: Expr, y: Expr) -> Expr:
    return where(equal(y, 0), 0, x - floor_divide(x, y) * y)


def whole_power(x: Expr, exponent: int) -> Expr:
    """By squaring, for a non-negative exponent."""
    if exponent < 2:
        return x if exponent else where(equal(x, x), *(1.0, 1.0) if x.kind == "float" else (1, 1))
    squared = whole_power(x * x, exponent // 2)
    return squared * x if exponent % 2 else squared


def power(x: Expr, y: Expr) -> Expr:
    def is_whole(z: Expr) -> Expr:
        return equal(to_float(to_int(z)), z) | (abs(z) >= 2.0**24)

    size = where(equal(abs(x), 1), 1, exp(y * log(abs(x))))
    of_negative = where(is_whole(y * 0.5), size, where(is_whole(y), -size, math.nan))
    signed = where(x < 0, where(equal(x, -math.inf) & ~is_whole(y), size, of_negative), size)
    return where(equal(y, 0), 1, signed)


def _wrapping(dtype: DType) -> Primitive:
    span, least = 1 << 8 * dtype.itemsize, int(np.iinfo(dtype).min)

    def definition(x: Expr) -> Expr:
        low = x - quotient(x, span) * span
        return where(low < least, low + span, where(low < least + span, low, low - span))

    def exact(x: Any) -> Any:
        return np.asarray(x).astype(dtype).astype(np.int64)

    return Primitive(f"to_{dtype}", exact, ("int",), definition=definition)


# What storing an integer in a narrow type does to it.
WRAPS = {dtype: _wrapping(dtype) for dtype in dtypes.INTEGERS if dtype.itemsize < 8}


def logistic(t: Expr) -> Expr:
    """1 / (1 + 2^-t)"""
    large = reciprocal(1 + decay(t))
    return where(t < 0, decay(t) * large, large)


def sigmoid(x: Expr) -> Expr:
    return logistic(x * LOG2_E)


@_defines(lambda x: _erfc(-x / math.sqrt(2)) / 2)
def normal_cdf(x: Expr) -> Expr:
    """By Abramowitz and Stegun 7.1.26, which is within 1e-7."""
    size = where(abs(x) > 16, 16, abs(x))
    t = reciprocal(1 + 0.231641888 * size)
    series = polynomial(t, 0.530702714, -0.726576013, 0.71070687, -0.142248368, 0.127414796)
    tail = series * t * decay(size * size * 0.72134752)
    return where(x < 0, tail, 1 - tail)


@_defines(np.vectorize(math.erf, otypes=[float]))
def erf(x: Expr) -> Expr:
    series = polynomial(x * x, 1 / 216, -1 / 42, 1 / 10, -1 / 3, 1) * (2 / math.sqrt(math.pi))
    return where(abs(x) < _NEAR_ZERO, x * series, 2 * normal_cdf(x * math.sqrt(2)) - 1)


@_defines(np.tanh)
def tanh(x: Expr) -> Expr:
    series = polynomial(x * x, 62 / 2835, -17 / 315, 2 / 15, -1 / 3, 1)
    small = decay(x * (2 * LOG2_E))
    size = (1 - small) * reciprocal(1 + small)
    return where(abs(x) < _NEAR_ZERO, x * series, where(x < 0, -size, size))
