"""Weights of FP8 and FP4 numbers."""

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.errors import InvalidArgument
from greta.intents.blocks import Blocks, join, rows_of
from greta.intents.formats import FORMATS
from greta.llm.checkpoints.quantised.parts import BYTES, Parts, nibbles, scale_bytes
from greta.llm.checkpoints.quantised.scheme import Scheme
from greta.runtime.layout import Shape

_MXFP4, _NVFP4 = FORMATS["mxfp4"], FORMATS["nvfp4_scaled"]


def fp8(parts: Parts, scheme: Scheme) -> Blocks:
    """FP8 with a scale per tensor, row or tile. The scale multiplies, even if named "_inv"."""
    ending = "_scale_inv" if parts.has("_scale_inv") else "_scale"
    codes, stored = parts.take("", [dtypes.float8]).view(np.uint8), parts.take(ending)
    if codes.ndim < 2:
        raise parts.misfit("", codes)
    # ModelOpt shapes its scales for broadcasting over tiles, and others leave out the last axes.
    spaced = stored.ndim == 2 * codes.ndim and set(stored.shape[1::2]) == {1}
    counts = stored.shape[::2] if spaced else stored.shape
    scales = stored.reshape(*counts, *[1] * (codes.ndim - len(counts)))
    if not (tile := _tile(codes.shape, scales.shape, scheme.tile)):
        raise parts.misfit(ending, stored)
    format = FORMATS["fp8" if tile[-1] >= codes.shape[-1] else "fp8_64"]
    if tile[-1] % format.block and not format.by_row:
        raise parts.unsupported(f"a scale covers {tile[-1]} columns, no multiple of {format.block}")
    columns = np.arange(0, codes.shape[-1], format.block) // tile[-1]

    def read(rows: Array) -> Array:
        index = np.unravel_index(rows, codes.shape[:-1])
        own = scales[tuple(at // size for at, size in zip(index, tile, strict=False))]
        return join(format, _numbers(codes[index]), scale_bytes(own[:, columns]))

    return parts.blocks(format, codes.shape, read)


def _tile(shape: Shape, counts: Shape, stated: Shape) -> Shape | None:
    """The tile that each scale covers. Only tiles of the stated size may overhang the edge."""
    if len(counts) != len(shape):
        return None
    stated = (0,) * (len(shape) - len(stated)) + stated
    tile = []
    for size, count, side in zip(shape, counts, stated, strict=True):
        if side and count == -(-size // side):
            tile.append(side)
        elif size % count == 0:
            tile.append(size // count)
        else:
            return None
    return tuple(tile)


def _numbers(codes: Array) -> Array:
    if (codes & 127).max() == 127:
        raise InvalidArgument("its FP8 numbers include a NaN")
    return codes


def gpt_oss_mxfp4(parts: Parts) -> Blocks:
    codes = parts.take("_blocks", [BYTES], (None, None, None, _MXFP4.block // 2))
    scales = parts.take("_scales", [BYTES], codes.shape[:-1])
    return _mxfp4(parts, codes.reshape(*codes.shape[:2], -1), scales)


def compressed_fp4(parts: Parts) -> Blocks:
    codes = parts.take("_packed", [BYTES], (None, None))
    if parts.has("_global_scale"):
        if not (divisor := parts.number("_global_scale")) > 0:
            raise parts.unsupported(f"its global scale is {divisor}")
        return _nvfp4(parts, codes, 1 / divisor)
    shape = len(codes), 2 * codes.shape[1] // _MXFP4.block
    return _mxfp4(parts, codes, parts.take("_scale", [BYTES], shape))


def modelopt_nvfp4(parts: Parts) -> Blocks:
    return _nvfp4(parts, parts.take("", [BYTES], (None, None)), parts.number("_scale_2"))


def gguf_nvfp4(weight: Blocks, parts: Parts) -> Blocks:
    scales = parts.take("scale", shape=weight.shape[:-2] or (1,)).ravel()

    def read(rows: Array) -> Array:
        blocks = rows_of(weight.data, rows).reshape(len(rows), -1, FORMATS["nvfp4"].block_bytes)
        own = _nvfp4_scales(scales[rows // weight.shape[-2], None], blocks.shape[:2])
        return np.concatenate([own.reshape(*blocks.shape[:2], -1), blocks], axis=2)

    return parts.blocks(_NVFP4, weight.shape, read)


def _mxfp4(parts: Parts, codes: Array, scales: Array) -> Blocks:
    def read(rows: Array) -> Array:
        return join(_MXFP4, nibbles(rows_of(codes, rows)), rows_of(scales, rows))

    return parts.blocks(_MXFP4, (*codes.shape[:-1], 2 * codes.shape[-1]), read)


def _nvfp4(parts: Parts, codes: Array, scale: np.float32) -> Blocks:
    depth = 2 * codes.shape[1]
    factors = parts.take("_scale", [dtypes.float8], (len(codes), depth // _NVFP4.sub_block)).view(
        np.uint8
    )

    def read(rows: Array) -> Array:
        scales = _nvfp4_scales(np.asarray(scale), (len(rows), depth // _NVFP4.block))
        return join(_NVFP4, nibbles(codes[rows]), scales, factors=_numbers(factors[rows]))

    return parts.blocks(_NVFP4, (len(codes), depth), read)


def _nvfp4_scales(scales: Array, blocks: Shape) -> Array:
    """The scales are halved, since the format's look-up table holds FP4's values doubled."""
    return scale_bytes(np.broadcast_to(scales.astype(np.float32) / 2, blocks))
