"""Expanding GGUF's IQ2 and IQ3 blocks, which index a codebook (grid), to one code per value.

An entry is the magnitudes of four or eight values, and a grid has only three or eight distinct
magnitudes. So a value's code is its magnitude's rank with the sign as the top bit, and a table
gives its level. That takes more bits than the file does, but is exact, and no kernel has to gather
from a grid.
"""

from collections.abc import Callable, Mapping
from functools import cache
from typing import TypeAlias

import numpy as np

from greta.dtypes import Array
from greta.intents.formats import Format

_Fields: TypeAlias = Mapping[str, Array]
# The entries, a byte of signs for each eight values, and each sub-block's 4-bit scale.
_Parts: TypeAlias = tuple[Array, Array, Array]

_BYTES = np.arange(256, dtype=np.uint8)
_BIT_A_BYTE = np.unpackbits(_BYTES, bitorder="little").view(np.uint64)
# Where seven signs are stored, the eighth makes the number of negative values even.
_EIGHT_SIGNS = _BYTES[:128] | np.bitwise_count(_BYTES[:128]) << 7


def expand(format: Format, stored: _Fields) -> tuple[Array, Array]:
    """The codes, as uint8 [rows, blocks, 256], and the factors as `Encoded` has them."""
    entries, signs, factors = _LAYOUTS[format.name](stored)
    codes = _ranks(format.name).take(entries).view(np.uint64)
    codes |= (_BIT_A_BYTE << sum(format.planes) - 1).take(signs)
    factors = (2 * factors + 1).astype(f"u{format.factor_width // 8}", order="C")
    return codes.view(np.uint8), factors.view(np.uint16)


@cache
def _ranks(name: str) -> Array:
    """Each entry of the grid as one integer, with the rank of a magnitude in each byte."""
    import gguf  # It is slow to import, and no other format needs it.

    kind = getattr(gguf.quants, name.upper())
    kind.init_grid()
    ranks: Array = np.searchsorted(kind.grid_map, kind.grid).astype(np.uint8)
    return ranks.view(f"u{kind.grid_shape[1]}").ravel()


def _cut(units: Array, bits: int, count: int) -> Array:
    """The lowest `count` fields of each unit, in order."""
    fields = [units >> bits * i & (1 << bits) - 1 for i in range(count)]
    return np.stack(fields, axis=-1).reshape(*units.shape[:2], -1)


def _signs_and_factors(words: Array) -> tuple[Array, Array]:
    """A group's word has seven sign bits for each eight values, and then its factor."""
    return _EIGHT_SIGNS.take(_cut(words, 7, 4)), words >> 28


def _iq2_xxs(stored: _Fields) -> _Parts:
    words = stored["groups"].view(np.uint32)
    signs, factors = _signs_and_factors(words[..., 1::2])
    return words[..., ::2].copy().view(np.uint8), signs, factors.repeat(2, axis=-1)


def _iq2_xs(stored: _Fields) -> _Parts:
    eights = stored["eights"].view(np.uint16)
    return eights & 511, _EIGHT_SIGNS.take(eights >> 9), _cut(stored["factors"], 4, 2)


def _iq3_xxs(stored: _Fields) -> _Parts:
    return stored["entries"], *_signs_and_factors(stored["groups"].view(np.uint32))


def _with_all_signs(stored: _Fields) -> _Parts:
    """IQ2_S and IQ3_S also have a plane with the entries' high bits."""
    count = stored["entries"].shape[-1] // stored["high"].shape[-1]
    high = _cut(stored["high"], 8 // count, count).astype(np.uint16)
    return stored["entries"] | high << 8, stored["signs"], _cut(stored["factors"], 4, 2)


_LAYOUTS: dict[str, Callable[[_Fields], _Parts]] = {
    "iq2_xxs": _iq2_xxs,
    "iq2_xs": _iq2_xs,
    "iq2_s": _with_all_signs,
    "iq3_xxs": _iq3_xxs,
    "iq3_s": _with_all_signs,
}
