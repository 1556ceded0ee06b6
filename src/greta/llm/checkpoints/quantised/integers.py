"""Weights of 4-bit integers, in which each group of a row has a scale and a zero point.

All of these pack eight codes into a word, and differ in the axis and the order.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import numpy as np

from greta.dtypes import Array
from greta.intents.blocks import Blocks, join
from greta.intents.formats import FORMATS, GROUP
from greta.llm.checkpoints.quantised.parts import WORDS, Parts, nibbles, scale_bytes
from greta.llm.checkpoints.quantised.scheme import ACT_ORDER, Scheme

_Rows: TypeAlias = Callable[[Array], Array]  # uint8 [rows, n], from the rows' numbers

# The bit offsets of the eight codes in a word.
_IN_ORDER = np.arange(0, 32, 4, dtype=np.int32)
_EVEN_ONES_FIRST = np.array([0, 16, 4, 20, 8, 24, 12, 28], np.int32)


def gptq(parts: Parts, scheme: Scheme) -> Blocks:
    words = parts.take("qweight", [WORDS], (None, None)).T
    scales, zeros = _scales_and_zeros(parts, len(words))
    depth = 8 * words.shape[1]
    _refuse_act_order(parts, "g_idx", depth, scales)
    return _int4(
        parts,
        depth,
        lambda rows: nibbles(words[rows]),
        scales,
        lambda rows: _across_rows(zeros, _IN_ORDER, rows) + scheme.zero_bias & 15,
    )


def awq(parts: Parts, scheme: Scheme) -> Blocks:
    words = parts.take("qweight", [WORDS], (None, None)).T
    scales, zeros = _scales_and_zeros(parts, 8 * len(words))
    codes, points = (partial(_across_rows, x, _EVEN_ONES_FIRST) for x in (words, zeros))
    return _int4(parts, words.shape[1], codes, scales, points)


def compressed(parts: Parts) -> Blocks:
    words = parts.take("_packed", [WORDS], (None, None))
    scales, depth = parts.take("_scale", shape=(len(words), None)), 8 * words.shape[1]
    stated = parts.take("_shape", [np.dtype(np.int64), WORDS], (2,)).tolist()
    if stated != [len(words), depth]:
        raise parts.unsupported(f"its shape {stated} is not that of codes of 4 bits")
    _refuse_act_order(parts, "_g_idx", depth, scales)
    shape = -(-len(words) // 8), scales.shape[1]
    zeros = np.broadcast_to(np.uint32(0x8888_8888).view(WORDS), shape)  # if it is symmetric
    if parts.has("_zero_point"):
        zeros = parts.take("_zero_point", [WORDS], shape)
    points = partial(_across_rows, zeros, _IN_ORDER)
    return _int4(parts, depth, lambda rows: nibbles(words[rows]), scales, points)


def _scales_and_zeros(parts: Parts, rows: int) -> tuple[Array, Array]:
    """As [rows, groups] and [rows / 8, groups]. GPTQ and AWQ store them transposed."""
    scales = parts.take("scales", shape=(None, rows))
    return scales.T, parts.take("qzeros", [WORDS], (len(scales), -(-rows // 8))).T


def _refuse_act_order(parts: Parts, ending: str, depth: int, scales: Array) -> None:
    in_order = np.arange(depth) * scales.shape[1] // depth
    if parts.has(ending) and (parts.take(ending, [WORDS], (depth,)) != in_order).any():
        raise parts.unsupported(f"it has {ACT_ORDER}, or groups of unlike sizes")


def _across_rows(words: Array, shifts: Array, rows: Array) -> Array:
    """The codes of those rows, where each word packs one code from each of eight rows."""
    wanted, at = np.unique(rows // 8, return_inverse=True)
    codes: Array = np.ascontiguousarray(words[wanted])[at] >> shifts[rows % 8, None]
    return codes.astype(np.uint8) & 15


def _int4(parts: Parts, depth: int, codes: _Rows, scales: Array, zeros: _Rows) -> Blocks:
    group, spare = divmod(depth, scales.shape[1])
    if spare or group % GROUP:
        cause = f"{scales.shape[1]} groups cut its rows of {depth} into no multiples of {GROUP}"
        raise parts.unsupported(cause)
    format = FORMATS["int4_32" if group % 128 else "int4_128"]

    def read(rows: Array) -> Array:
        scale, zero = (x.repeat(group // format.block, 1) for x in (scales[rows], zeros(rows)))
        return join(format, codes(rows), scale_bytes(scale), zero=zero)

    return parts.blocks(format, (len(scales), depth), read)
