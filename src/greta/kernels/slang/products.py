"""GEMM, Linear and ExpertLinear on Vulkan."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import GEMM, ExpertLinear, Linear
from greta.intents.formats import FORMATS, GROUP, Segment
from greta.kernels import arguments, objections, operands
from greta.kernels.arguments import Struct
from greta.kernels.operands import tiles
from greta.kernels.slang import experts
from greta.kernels.slang.launch import THREADS, aligned, launch
from greta.kernels.table import Encoder, Kernel
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_Product: TypeAlias = Linear | ExpertLinear

_VECTOR_TILE = 64  # as in tile_vector.slang
_STREAM_THREADS = 128
_STREAM_COLUMNS = 8
_DOT_COLUMNS = 16
_DOT_TILE = 64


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
        tile = cls(device.matrix_size, device.subgroup_size)
        return tile._replace(WIDE=2) if device.software else tile  # It compiles twice as fast.

    @property
    def rows(self) -> int:
        return self.DOWN * self.TALL * self.SIDE

    def groups(self, rows: int, columns: int) -> int:
        return tiles(rows, self.rows) * tiles(columns, self.ACROSS * self.WIDE * self.SIDE)


def decoder(name: str) -> dict[str, Any]:
    """The symbols of formats.slang."""
    format = FORMATS[name]
    if format.dtype is not None:
        return dict(FORMAT=name)
    low, high, *_ = *format.planes, 0
    table = np.array(format.table, np.int8).view(np.uint32)
    return dict(
        FORMAT="quantised",
        LOW_BITS=low,
        HIGH_BITS=high,
        ZERO=format.zero,
        OFFSETS=format.offsets,
        BLOCK=format.block,
        SHARE=format.share,
        FACTOR_WIDTH=format.factor_width if format.factor_bits else 0,
        **({"TABLE": ",".join(f"{word}u" for word in table)} if format.table else {}),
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


def _stage_digits(work: Encoder, x: Tensor, norm: Tensor | None, eps: float, digits: int) -> Tensor:
    """x [rows, depth], as digits.slang describes it."""
    rows, depth = x.shape
    staged = work.empty((rows, tiles(depth, GROUP) * (GROUP * digits + 16)), dtypes.uint8)
    struct = dict(
        x=operands.view(x), norm=norm, staged=Out(staged), depth=depth, eps=np.float32(eps)
    )
    symbols = dict(THREADS=_STREAM_THREADS, DIGITS=digits, ALIGNED=aligned(x, norm))
    launch(work, "stage_digits", rows, struct, **symbols)
    return staged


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


class _Launch(NamedTuple):
    """One segment of a product, as linear.slang takes it."""

    struct: Struct
    symbols: dict[str, Any]
    format: str
    places: int
    columns: int  # of the gate and up weights together
    weight_bytes: int  # that a row reads


def _launches(
    work: Encoder,
    intent: _Product,
    out: Tensor,
    x: Tensor,
    norm: Tensor | None = None,
    tile: int | None = None,
    **given: Any,
) -> Iterator[_Launch]:
    """`tile` is the number of rows that a workgroup takes, if it takes several."""
    symbols: dict[str, Any] = {}
    if isinstance(intent, Linear):
        structs = arguments.linear(work, intent, out, x, norm=norm, **given)
        places, more = len(x), {}
    else:
        choices = given["choices"] = operands.dense(work, given["choices"], dtypes.int32)
        assert choices is not None
        order = experts.group(work, choices, intent.experts, tile) if tile else None
        structs = arguments.expert_linear(work, intent, out, x, **given)
        places = choices.size if order is None else order.size
        more = dict(norm=norm, order=order, places=places, eps=np.float32(0))
        symbols["EXPERTS"] = True
    for struct, segment, up in structs:
        sides = 2 if up else 1
        yield _Launch(
            {**struct, **more, "fits": (_fit(segment), _fit(up or segment))},
            symbols | decoder(segment.format),
            segment.format,
            places,
            sides * segment.rows,
            sides * segment.data.shape[1],
        )


def _linear_stream(
    work: Encoder,
    intent: _Product,
    out: Tensor,
    x: Tensor,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    x, norm = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    for each in _launches(work, intent, out, x, norm, **given):
        launch(
            work,
            "linear_stream",
            each.places * tiles(each.columns, _STREAM_COLUMNS),
            each.struct,
            nbytes=each.places * each.weight_bytes,
            **each.symbols,
            NORMED=norm is not None,
            X_TYPE=operands.code(x),
            ALIGNED=aligned(x, norm),
            THREADS=_STREAM_THREADS,
            COLUMNS=_STREAM_COLUMNS,
        )


def _linear_vector(work: Encoder, intent: _Product, out: Tensor, x: Tensor, **given: Any) -> None:
    x = operands.rows(work, x)
    for each in _launches(work, intent, out, x, tile=_VECTOR_TILE, **given):
        groups = tiles(each.places, _VECTOR_TILE) * tiles(each.columns, _VECTOR_TILE)
        launch(
            work,
            "linear_vector",
            groups,
            each.struct,
            flops=2 * groups * _VECTOR_TILE**2 * intent.in_features,
            **each.symbols,
            X_TYPE=operands.code(x),
            ALIGNED=aligned(x),
        )


def _linear_matrix(
    work: Encoder,
    intent: _Product,
    out: Tensor,
    x: Tensor,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    x, norm = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    halves, factors = _stage(work, x[None], norm, intent.norm_eps or 0)
    tile = _MatrixTile.of(work.info)
    for each in _launches(work, intent, out, halves[0], factors, tile.rows, **given):
        launch(
            work,
            "linear_matrix",
            tile.groups(each.places, each.columns),
            each.struct,
            flops=2 * each.places * each.columns * intent.in_features,
            **each.symbols,
            **tile._asdict(),
        )


def _digits(intent: _Product, format: str) -> int:
    """The bytes of an activation. Decoding waits for memory, and has time for two.

    One halves the work of prefill, and its error is lost beside that of weights of four bits.
    """
    return 1 if intent.phase == "prefill" and sum(FORMATS[format].planes) <= 4 else 2


def _linear_dots(
    work: Encoder,
    intent: _Product,
    out: Tensor,
    x: Tensor,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    x, norm = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    staged = {
        digits: _stage_digits(work, x, norm, intent.norm_eps or 0, digits)
        for digits in sorted({_digits(intent, format) for format in intent.format})
    }
    tile = _DOT_TILE if intent.phase == "prefill" else None
    for each in _launches(work, intent, out, x, tile=tile, **given):
        digits = _digits(intent, each.format)
        struct = each.struct | {"x": operands.view(staged[digits])}
        symbols = each.symbols | {"DIGITS": digits}
        if tile:
            groups = tiles(each.places, tile) * tiles(each.columns, tile)
            flops = 2 * groups * tile**2 * intent.in_features
            symbols |= dict(TILE=tile, SOFTWARE=int(work.info.software))
            launch(work, "linear_dot_tiles", groups, struct, flops, **symbols)
        else:
            groups = each.places * tiles(each.columns, _DOT_COLUMNS)
            nbytes = each.places * each.weight_bytes
            launch(
                work,
                "linear_dot_stream",
                groups,
                struct,
                0,
                nbytes,
                **symbols,
                COLUMNS=_DOT_COLUMNS,
            )


def _dot_operands(intent: _Product, device: DeviceInfo) -> str:
    types = (f"int{8 * n}" for n in sorted({_digits(intent, format) for format in intent.format}))
    return f"{' and '.join(types)} operands with a scale for each {GROUP}"


def _fit(segment: Segment) -> np.float32:
    """The power of two that brings a segment's largest weight just under 2^15."""
    if segment.format == "f16":
        return np.float32(1)
    return np.float32(2.0 ** min(100, 15 - math.frexp(segment.peak)[1]))


def _no_matrix_units(intent: GEMM | _Product, device: DeviceInfo) -> str | None:
    return None if device.matrix_size else "the device has no fp16 cooperative matrices"


def _gemm_matrix_objection(intent: GEMM, device: DeviceInfo) -> str | None:
    if intent.dtype == dtypes.float32:
        return "float32 operands would be rounded"
    return "there is nothing to sum" if intent.k == 0 else _no_matrix_units(intent, device)


def _dots_objection(intent: _Product, device: DeviceInfo) -> str | None:
    if objection := objections.to_packed_product(intent):
        return objection
    if any(FORMATS[format].dtype is not None for format in intent.format):
        return "not all weights are quantised"
    if device.matrix_size:
        return "the device has cooperative matrices"
    return None if device.integer_dots else "the device does not accelerate them"


def _stream_objection(intent: _Product, device: DeviceInfo) -> str | None:
    if intent.phase != "decode":
        return "prefill has rows enough to share each weight"
    return objections.to_packed_product(intent)


def _matrix_objection(intent: _Product, device: DeviceInfo) -> str | None:
    if "f32" in intent.format:
        return "float32 weights would be rounded"
    return objections.to_packed_product(intent) or _no_matrix_units(intent, device)


def _vector_objection(intent: _Product, device: DeviceInfo) -> str | None:
    if intent.norm_eps is not None:
        return "a norm is cheaper once a row than in every tile"
    return objections.to_packed_product(intent)


_MATRIX = "cooperative matrices; float16 operands scaled by powers of two, float32 sums"
_DOTS = "packed integer dot products; exact within a group, and float32 sums of groups"
_TILES = "register tiles; float32 operands, each sum in ascending order"
_STREAM = f"one pass over the weights, norm included; float32 operands in {_STREAM_THREADS} chains"

KERNELS = [
    Kernel(GEMM, "matrix", _MATRIX, _gemm_matrix, _gemm_matrix_objection),
    Kernel(GEMM, "vector", _TILES, _gemm_vector),
    *(
        kernel
        for product in (Linear, ExpertLinear)
        for kernel in (
            Kernel(
                product, "fused vector", _DOTS, _linear_dots, _dots_objection, details=_dot_operands
            ),
            Kernel(product, "fused vector", _STREAM, _linear_stream, _stream_objection),
            Kernel(product, "matrix", _MATRIX, _linear_matrix, _matrix_objection),
            Kernel(product, "fused vector", _TILES, _linear_vector, _vector_objection),
        )
    ),
]
