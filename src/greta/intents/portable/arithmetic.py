"""Functions and sums. Each `+`, `-` and `*` of floats is one float32 operation, rounded to even."""

from collections.abc import Callable
from typing import Any

import numpy as np

from greta import dtypes
from greta.dtypes import Array, DType
from greta.expressions import language
from greta.expressions.language import Primitive

FLOOR = 2.0**-50  # Products of larger values, and all sums of those, are never denormal.
RUN = 8  # consecutive terms that go to one accumulator (chain)
CHAINS = 32
LOG2_E = 1.44269504
# The low bits that a float32 must lose for its product with such a value to be exact.
_SPARE_BITS = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 0}


def _bits(x: Array) -> Array:
    return np.asarray(x, np.float32).view(np.int32)


def _float(bits: Array) -> Array:
    return np.asarray(bits, np.int32).view(np.float32)


def tidy(x: Any) -> Array:
    """Flush, in float32: magnitudes under FLOOR become +0, and non-finite values one NaN."""
    x = np.asarray(x).astype(np.float32)
    return np.where(np.isfinite(x), np.where(abs(x) < FLOOR, 0, x), np.nan)


def shorten(x: Any, other: DType) -> Array:
    """Flush x and round off its low bits, so that a product with a value of type `other` is exact.

    Ties round away from zero.
    """
    unit = 1 << _SPARE_BITS[other]
    return _float(_bits(tidy(x)) + unit // 2 & -unit)


def _series(x: Array, *coefficients: float) -> Array:
    """Horner's rule, from the highest power."""
    total = np.full_like(x, coefficients[0])
    for coefficient in coefficients[1:]:
        total = total * x + coefficient
    return total


def exp2(x: Array) -> Array:
    """For x up to 0. It is 1 at 0, and 0 below -50."""
    inside = np.where(x < -50, 0, x)
    n = (0.5 - inside).astype(np.int32)
    series = _series(
        inside + n.astype(np.float32),
        *(1.54035304e-4, 1.33335581e-3, 9.61812911e-3, 5.55041087e-2, 0.240226507, 0.693147181, 1),
    )
    return np.where(x < -50, 0, series * _float(127 - n << 23))


def reciprocal(x: Array) -> Array:
    """For x from FLOOR to 2^120, by three of Newton's steps."""
    y = _float(0x7EF311C7 - _bits(x))
    for _ in range(3):
        y = y * (2 - x * y)
    return y


def inverse_root(x: Array) -> Array:
    y = _float(0x5F375A86 - (_bits(x) >> 1))
    for _ in range(3):
        y = y * (1.5 - 0.5 * x * y * y)
    return y


def log(x: Array) -> Array:
    """For x from 1 to 2^120."""
    exponent = _bits(x) - 0x3F3504F3 >> 23  # leaves a mantissa between 1/sqrt(2) and sqrt(2)
    mantissa = _float(_bits(x) - (exponent << 23))
    z = (mantissa - 1) * reciprocal(mantissa + 1)
    series = _series(z * z, 0.222222222, 0.285714286, 0.4, 0.666666667, 2)
    return np.asarray(exponent.astype(np.float32) * 0.693147181 + z * series)


def unit_circle(turn: Array) -> tuple[Array, Array]:
    """The cosine and sine of a uint32 fraction of a turn, by Taylor series up to 45 degrees."""
    quarter = turn + (1 << 29) >> 30
    x = (turn - (quarter << 30)).view(np.int32).astype(np.float32) * (6.283185307179586 / 2**32)
    s = x * x
    cos = _series(s, 1 / 40320, -1 / 720, 1 / 24, -1 / 2, 1)
    sin = x + x * s * _series(s, 1 / 362880, -1 / 5040, 1 / 120, -1 / 6)
    return np.choose(quarter, [cos, -sin, -cos, sin]), np.choose(quarter, [sin, cos, -sin, -cos])


# Portable mode's own primitives. The others that it covers are exact, or one float32 operation.
PRIMITIVES: dict[Primitive, Callable[[Array], Array]] = {
    language.decay: lambda x: exp2(-abs(x)),
    language.reciprocal: reciprocal,
    language.tidy: tidy,
}


def padded(x: Array, multiple: int) -> Array:
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % multiple)])


def total(terms: Array, run: int = RUN) -> Array:
    """The sum along the last axis, in portable mode's order.

    Run i of `run` terms goes to accumulator i mod CHAINS, which adds its terms in ascending order.
    A pairwise tree then adds neighbouring accumulators.
    """
    rounds = padded(terms, CHAINS * run).reshape(*terms.shape[:-1], -1, CHAINS, run)
    chains = np.zeros((*terms.shape[:-1], CHAINS), np.float32)
    for turn, place in np.ndindex(rounds.shape[-3], run):
        chains = chains + rounds[..., turn, :, place]
    while chains.shape[-1] > 1:
        chains = chains[..., 0::2] + chains[..., 1::2]
    return chains[..., 0]


def dot(x: Array, matrix: Array) -> Array:
    """`x @ matrix.T`, for a matrix in its own type."""
    return total(shorten(x, matrix.dtype)[..., None, :] * tidy(matrix))
