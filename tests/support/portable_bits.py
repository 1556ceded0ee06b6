"""Awkward values for the portable ops, and how their results are compared."""

import numpy as np

import greta
from greta.diagnostics.cases.table import QUANTISED, random_blocks
from greta.intents.formats import FORMATS

_ALIKE = {"iq2_xxs", "iq2_s", "iq3_s", "nvfp4", "int4_32"}  # Others have their decoders.
COVERED = [name for name, x in FORMATS.items() if x.scale_type.portable and name not in _ALIKE]


def awkward(random, *shape, dtype="float32", scale=1):
    """Normal, but for zeros of both signs, and tiny values down to the denormals."""
    x = random.standard_normal(shape) * scale
    tiny = 2.0 ** -random.choice([18, 24, 45, 50, 55, 70, 120, 130, 200], shape)
    return np.where(random.random(shape) < 0.2, x * tiny, x).astype(dtype)


def assert_same_bits(got, want):
    got = got.numpy() if isinstance(got, greta.Tensor) else got
    want = np.asarray(want).astype(got.dtype)
    nan, bits = np.isnan(want), f"u{got.itemsize}"
    np.testing.assert_array_equal(np.isnan(got), nan)
    np.testing.assert_array_equal(got.view(bits)[~nan], want.view(bits)[~nan])


def awkward_matrix(random, format, rows, depth):
    if format in QUANTISED:
        return random_blocks(random, format, rows, depth)
    matrix = awkward(random, rows, depth, dtype=FORMATS[format].dtype, scale=depth**-0.5)
    matrix[0] = (matrix[0].astype(float) * 2.0**-80).astype(matrix.dtype)
    return matrix
