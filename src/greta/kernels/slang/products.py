"""GEMM and Linear on Vulkan."""

import math
from typing import Any, NamedTuple

import numpy as np

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import GEMM, Linear
from greta.intents.formats import GROUP, Segment
from greta.kernels import arguments, objections, operands
from greta.kernels.operands import tiles
from greta.kernels.slang.launch import THREADS, aligned, launch
from greta.kernels.table import Encoder, Kernel
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_VECTOR_TILE = 64  # as in tile_vector.slang
_STREAM_THREADS = 128
_STREAM_COLUMNS = 8


class _MatrixTile(NamedTuple):
    """The symbols of tile_matrix.slang."""

    SIDE: int
    SUBGROUP: int
    DOWN: int = 2
    ACROSS: int = 2
    TALL: int = 2
    WIDE: int = 4

    @classmethod
    def of(cls, device: DeviceInfo) -> "_MatrixTile":
        assert device.matrix_size
        return cls(device.matrix_size, device.subgroup_size)

    def groups(self, rows: int, columns: int) -> int:
        return tiles(rows, self.DOWN * self.TALL * self.SIDE) * tiles(
            columns, self.ACROSS * self.WIDE * self.SIDE
        )


def _stage(
    work: Encoder, x: Tensor, norm: Tensor | None = None, eps: float = 0
) -> tuple[Tensor, Tensor]:
    """x [batch, rows, depth] in fp16, and each row's factor."""
    batch, rows, depth = x.shape
    halves = work.empty((batch, rows, tiles(depth, GROUP) * GROUP), dtypes.float16)
    factors = work.empty((batch, rows), dtypes.float32)
    struct = dict(
        x=operands.view(x, 3),
        norm=norm,
        halves=Out(halves),
        factors=Out(factors),
        rows=rows,
        depth=depth,
        eps=np.float32(eps),
    )
    launch(work, "stage", batch * rows, struct, THREADS=THREADS)
    return halves, factors


def _gemm_vector(
    work: Encoder, intent: GEMM, out: Tensor, a: Tensor, b: Tensor, **scalars: float
) -> None:
    out, a, b = arguments.matrices(work, out, a, b)
    groups = len(out) * tiles(out.shape[1], _VECTOR_TILE) * tiles(intent.n, _VECTOR_TILE)
    struct = {"factors": (None, None), **arguments.gemm(intent, out, a, b, **scalars)}
    launch(work, "gemm", groups, struct, 2 * groups * _VECTOR_TILE**2 * intent.k)


def _gemm_matrix(
    work: Encoder, intent: GEMM, out: Tensor, a: Tensor, b: Tensor, **scalars: float
) -> None:
    out, a, b = arguments.matrices(work, out, a, b)
    (a, a_factors), (b, b_factors) = _stage(work, a), _stage(work, b)
    tile = _MatrixTile.of(work.info)
    struct = {"factors": (a_factors, b_factors), **arguments.gemm(intent, out, a, b, **scalars)}
    groups = len(out) * tile.groups(out.shape[1], intent.n)
    launch(work, "gemm", groups, struct, 2 * out.size * intent.k, **tile._asdict())


def _linear_stream(
    work: Encoder, intent: Linear, out: Tensor, x: Tensor, norm: Tensor | None = None, **given: Any
) -> None:
    x, norm = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    for struct, segment, up in arguments.linear(work, intent, out, x, norm=norm, **given):
        sides = 2 if up else 1
        launch(
            work,
            "linear_stream",
            len(x) * tiles(sides * segment.rows, _STREAM_COLUMNS),
            struct,
            nbytes=len(x) * sides * segment.data.nbytes,
            FORMAT=segment.format,
            GATED=bool(up),
            NORMED=norm is not None,
            X_TYPE=operands.code(x),
            ALIGNED=aligned(x, norm),
            THREADS=_STREAM_THREADS,
            COLUMNS=_STREAM_COLUMNS,
        )


def _linear_vector(work: Encoder, intent: Linear, out: Tensor, x: Tensor, **given: Any) -> None:
    x = operands.rows(work, x)
    for struct, segment, up in arguments.linear(work, intent, out, x, **given):
        groups = tiles(len(x), _VECTOR_TILE) * tiles((2 if up else 1) * segment.rows, _VECTOR_TILE)
        launch(
            work,
            "linear_vector",
            groups,
            struct,
            flops=2 * groups * _VECTOR_TILE**2 * intent.in_features,
            FORMAT=segment.format,
            GATED=bool(up),
            X_TYPE=operands.code(x),
            ALIGNED=aligned(x),
        )


def _linear_matrix(
    work: Encoder, intent: Linear, out: Tensor, x: Tensor, norm: Tensor | None = None, **given: Any
) -> None:
    x, norm = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    halves, factors = _stage(work, x[None], norm, intent.norm_eps or 0)
    tile = _MatrixTile.of(work.info)
    for struct, segment, up in arguments.linear(
        work, intent, out, halves[0], norm=factors, **given
    ):
        columns = (2 if up else 1) * segment.rows
        launch(
            work,
            "linear_matrix",
            tile.groups(len(x), columns),
            {**struct, "fits": (_fit(segment), _fit(up or segment))},
            flops=2 * len(x) * columns * intent.in_features,
            FORMAT=segment.format,
            GATED=bool(up),
            **tile._asdict(),
        )


def _fit(segment: Segment) -> np.float32:
    """The power of two that brings a segment's largest weight just under 2^15."""
    if segment.format == "f16":
        return np.float32(1)
    return np.float32(2.0 ** min(100, 15 - math.frexp(segment.peak)[1]))


def _no_matrix_units(intent: GEMM | Linear, device: DeviceInfo) -> str | None:
    return None if device.matrix_size else "the device has no fp16 cooperative matrices"


def _gemm_matrix_objection(intent: GEMM, device: DeviceInfo) -> str | None:
    if intent.dtype == dtypes.float32:
        return "float32 operands would be rounded"
    return "there is nothing to sum" if intent.k == 0 else _no_matrix_units(intent, device)


def _stream_objection(intent: Linear, device: DeviceInfo) -> str | None:
    if intent.phase != "decode":
        return "prefill has rows enough to share each weight"
    return objections.to_packed_product(intent)


def _matrix_objection(intent: Linear, device: DeviceInfo) -> str | None:
    if "f32" in intent.format:
        return "float32 weights would be rounded"
    return objections.to_packed_product(intent) or _no_matrix_units(intent, device)


def _vector_objection(intent: Linear, device: DeviceInfo) -> str | None:
    if intent.norm_eps is not None:
        return "a norm is cheaper once a row than in every tile"
    return objections.to_packed_product(intent)


_MATRIX = "cooperative matrices; float16 operands scaled by powers of two, float32 sums"
_TILES = "register tiles; float32 operands, each sum in ascending order"
_STREAM = f"one pass over the weights, norm included; float32 operands in {_STREAM_THREADS} chains"

KERNELS = [
    Kernel(GEMM, "matrix", _MATRIX, _gemm_matrix, _gemm_matrix_objection),
    Kernel(GEMM, "vector", _TILES, _gemm_vector),
    Kernel(Linear, "fused vector", _STREAM, _linear_stream, _stream_objection),
    Kernel(Linear, "matrix", _MATRIX, _linear_matrix, _matrix_objection),
    Kernel(Linear, "fused vector", _TILES, _linear_vector, _vector_objection),
]
