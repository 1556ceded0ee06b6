"""Floating point where NumPy's differs from the hardware's."""

import ctypes
import ctypes.util

import ml_dtypes
import numpy as np

_TINY = np.finfo(np.float32).tiny
_libm = ctypes.CDLL(ctypes.util.find_library("m"))
_libm.fma.argtypes, _libm.fma.restype = [ctypes.c_double] * 3, ctypes.c_double


def fma(a, b, c):
    """a * b + c, rounded once."""
    if a.dtype == np.float64:
        return np.vectorize(_libm.fma, [np.float64])(a, b, c)
    product = a.astype(np.float64) * b  # exact
    total = product + c
    rounded = total.astype(a.dtype)
    # Rounding twice goes wrong only where the first lands on a tie of the second. There the sum
    # moves one step towards what it lost.
    ties = (total.view(np.uint64) & 0xFFFFFFF == 0) & (rounded != total)
    if ties.any():
        p, c, s = (np.broadcast_to(x, total.shape)[ties] for x in (product, c, total))
        lost = (p - (s - (s - p))) + (c - (s - p))
        rounded[ties] = np.where(abs(lost) > 0, np.nextafter(s, lost * np.inf), s)
    return rounded


def maximum(a, b):
    """A number beats NaN, and 0 beats -0."""
    return np.where(a == b, np.where(np.signbit(a), b, a), np.fmax(a, b))


def minimum(a, b):
    return np.where(a == b, np.where(np.signbit(a), a, b), np.fmin(a, b))


def toward_zero(exact, dtype):
    nearest = exact.astype(dtype)
    return np.where(abs(nearest) > abs(exact), np.nextafter(nearest, dtype(0)), nearest)


def approximate(function):
    """The transcendental unit flushes subnormals, and promises only to be within one step.

    So this rounds toward zero: code that counts on the nearest float must not pass.
    """

    def flush(x):
        return np.where(abs(x) < _TINY, x * 0, x)

    def evaluate(x):
        exact = function(flush(x).astype(np.float64))
        return flush(np.where(abs(exact) >= 2.0**128, exact, toward_zero(exact, np.float32)))

    return evaluate


def to_integer(dtype):
    """Truncates and saturates. NaN becomes 0."""
    limits = np.iinfo(dtype)
    return lambda x: np.nan_to_num(x.astype(np.float64)).clip(limits.min, limits.max)


def is_class(x, classes):
    """From bit 0: signalling and quiet NaN, then from -inf through -0 and 0 to inf."""
    size, info = abs(x), np.finfo(x.dtype)
    rank = (size > 0).astype(np.uint32) + (size >= info.tiny) + np.isinf(x)
    quiet = (x.view(f"u{x.itemsize}") >> info.nmant - 1 & 1).astype(np.uint32)
    bit = np.where(np.isnan(x), quiet, np.where(np.signbit(x), 5 - rank, 6 + rank))
    return classes >> bit & 1 == 1


def from_bfloat16(bits):
    return (bits.astype(np.uint32) << 16).view(np.float32)


def to_two_fp8(*pair):
    low, high = (x.astype(ml_dtypes.float8_e4m3fnuz).view(np.uint8).astype(np.uint16) for x in pair)
    return low | high << 8
