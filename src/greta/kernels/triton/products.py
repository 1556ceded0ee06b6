"""GEMM and the fused layers on CUDA and HIP."""

import math
from dataclasses import replace
from typing import Any, NamedTuple

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.dtypes import DType
from greta.intents import GEMM, ExpertLinear, GatedMLP, Linear, formats
from greta.intents.formats import Packed, Segment
from greta.intents.products import UNPACKED
from greta.kernels import arguments, objections, operands
from greta.kernels.operands import dense, tiles
from greta.kernels.table import Encoder, Kernel
from greta.kernels.triton import layout, tables
from greta.kernels.triton.launch import Options, Varying, launch, retyped, stride
from greta.kernels.triton.tables import ceiling
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_FINISH_BLOCK = 512
_STREAM_ROWS = 8


def _weights(dtype: DType | None) -> tables.Weights:
    return "quantised" if dtype is None else "float32" if dtype == dtypes.float32 else "16-bit"


def _operand(format: str) -> DType:
    """The type in which both operands enter the matrix unit."""
    dtype = formats.resolve(format).dtype
    return dtypes.float16 if dtype is None else dtype


def _gemm(
    work: Encoder,
    intent: GEMM,
    out: Tensor,
    a: Tensor,
    b: Tensor,
    alpha: float = 1,
    beta: float = 0,
) -> None:
    out, a, b = arguments.matrices(work, out, a, b)
    batch, rows, columns = out.shape
    tile = tables.product(work.info, _weights(intent.dtype), rows, batch * columns)
    plain = batch == 1 and not beta and a.strides[2] == b.strides[2] == 1
    if plain and b._span().start % 16 == 0 and _copyable(work.info, tile, a[0], b.strides[1]):
        ending = (
            Out(out),
            columns,
            None,
            None,
            None,
            None if alpha == 1 else alpha + 0.0,
            None,
            None,
        )
        return _persistent(work, tile, a[0], (b,), b.strides[1], columns, ending, None)
    mfma = tables.product_mfma(work.info, intent.dtype, intent.phase, columns)
    launch(
        work,
        "products.gemm",
        batch * tiles(rows, tile.rows) * tiles(columns, tile.columns),
        Options(tile.warps, tile.stages, mfma),
        2 * out.size * intent.k,
        a=a,
        b=b,
        out=Out(out),
        a_strides=tuple(map(stride, a.strides)),
        b_strides=tuple(map(stride, b.strides)),
        rows=Varying(rows),
        columns=columns,
        depth=intent.k,
        alpha=float(alpha),
        beta=float(beta) if beta else None,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        RAGGED=intent.k % tile.depth != 0,
        DIES=tables.table(work.info).dies,
    )


class _Staged(NamedTuple):
    rows: Tensor
    factors: Tensor | None


def _stage(
    work: Encoder, x: Tensor, format: str, norm: Tensor | None, eps: float | None
) -> _Staged:
    dtype, packed = _operand(format), layout.codec(format) is not None
    if x.dtype == dtype and norm is None and not packed:
        return _Staged(x, None)
    depth = x.shape[1]
    width = tiles(depth, layout.STEP) * layout.STEP if packed else depth
    out = work.empty((len(x), width), dtype)
    scaled = norm is not None or dtype == dtypes.float16
    factors = work.empty((len(x),), dtypes.float32) if scaled else None
    block = ceiling(width, 256, 16384)
    launch(
        work,
        "products.stage",
        len(x),
        Options(warps=min(512 // work.info.subgroup_size, block // 256)),
        x=x,
        stride=x.strides[0],
        gain=norm,
        out=Out(out),
        factors=None if factors is None else Out(factors),
        depth=depth,
        width=width,
        eps=float(eps or 0),
        PACKED=packed,
        BLOCK=block,
    )
    return _Staged(out, factors)


class _Experts(NamedTuple):
    members: Tensor  # [experts, rows]
    counts: Tensor
    top_k: int
    sharing: int  # how many rows of the result come from one of x


def _product(
    work: Encoder,
    intent: Linear | ExpertLinear,
    out: Tensor,
    x: Tensor,
    weight: Packed,
    up: Packed | None = None,
    norm: Tensor | None = None,
    scale: Tensor | float = 1,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
    experts: _Experts | None = None,
) -> None:
    x, out, norm = (
        operands.rows(work, x),
        operands.rows(work, out),
        dense(work, norm, dtypes.float32),
    )
    residual = None if residual is None else operands.rows(work, residual)
    scales = dense(work, scale, dtypes.float32) if isinstance(scale, Tensor) else None
    bias = dense(work, bias, dtypes.float32)
    staged: dict[DType | None, _Staged] = {}
    for index, (columns, segment) in enumerate(weight._parts()):
        if (kind := formats.resolve(segment.format).dtype) not in staged:
            staged[kind] = _stage(work, x, segment.format, norm, intent.norm_eps)
        ending = (
            Out(out[:, columns]),
            out.strides[0],
            None if residual is None else residual[:, columns],
            None if residual is None else residual.strides[0],
            staged[kind].factors,
            None if isinstance(scale, Tensor) or scale == 1 else float(scale),
            None if scales is None else scales[columns],
            None if bias is None else bias[columns],
        )
        segments = [segment, up._segments[index]] if up else [segment]
        _multiply(work, intent, staged[kind].rows, segments, ending, len(out), experts)


def _multiply(
    work: Encoder,
    intent: Linear | ExpertLinear,
    x: Tensor,
    segments: list[Segment],
    ending: tuple[Any, ...],
    results: int,
    experts: _Experts | None,
) -> None:
    device, format, sides = work.info, segments[0].format, len(segments)
    columns, depth, codec = segments[0].rows, intent.in_features, layout.codec(format)
    weights = _weights(formats.resolve(format).dtype)
    grids, rows = experts.members.shape if experts else (1, results)
    parts = _parts(device, intent, format, columns)
    busy = min(grids, results)  # Each row of the result may have an expert of its own.
    tile = tables.product(device, weights, tiles(results, busy), busy * parts * sides * columns)
    mfma = tables.product_mfma(device, _operand(format), intent.phase, intent.out_features)

    if codec and tile.rows < 64:  # See formats._plane.
        tile = tile._replace(depth=min(tile.depth, 16 * (codec.high or codec.low)))
    ragged = codec is None and depth % tile.depth != 0
    data = tuple(word_view(segment) for segment in segments)
    if parts == 1 and not experts and _copyable(device, tile, x, row_stride(segments[0])):
        return _persistent(
            work, tile, x, data, row_stride(segments[0]), columns, ending, intent.activation
        )
    if (
        codec
        and not codec.tabled
        and tile.rows == _STREAM_ROWS >= rows
        and not experts
        and tables.extras(device)
    ):
        return _stream(work, tile, x, segments, ending, parts, intent.activation)
    expert_stride = data[0].size // grids
    groups = (
        grids
        * parts
        * tiles(rows, tile.rows)
        * tiles(sides * columns, max(tile.columns, 16 * sides))
    )
    turns = tiles(depth, parts * (layout.STEP if codec else tile.depth))
    partial = work.empty((results, parts, sides, columns), dtypes.float32) if parts > 1 else None
    launch(
        work,
        "products.linear",
        groups,
        Options(tile.warps, tile.stages, mfma),
        2 * results * sides * columns * depth,
        x.nbytes + sides * busy * data[0].nbytes // grids + 4 * results * columns,
        x=x,
        x_stride=x.strides[0],
        weights=data,
        row_stride=row_stride(segments[0]),
        fits=codec and tuple(map(_fit, segments)),
        experts=experts and (*experts[:2], expert_stride, Varying(experts.sharing)),
        partial=None if partial is None else Out(partial),
        ending=ending if partial is None else None,
        rows=Varying(rows),
        columns=columns,
        depth=depth,
        pace=_pace(device, tile._replace(ahead=0) if experts else tile, data, groups, turns),
        CODEC=codec,
        ACTIVATION=intent.activation if partial is None else None,
        ROWS=tile.rows,
        COLUMNS=max(tile.columns // sides, 16),
        DEPTH=tile.depth,
        RAGGED=ragged,
        PARTS=parts,
        DIES=tables.table(device).dies,
    )
    if partial is not None:
        launch(
            work,
            "products.finish",
            results * tiles(columns, _FINISH_BLOCK),
            partial=partial,
            ending=ending,
            sharing=Varying(experts.sharing if experts else 1),
            columns=columns,
            GATED=sides - 1,
            ACTIVATION=intent.activation,
            PARTS=parts,
            BLOCK=_FINISH_BLOCK,
        )


def _copyable(device: DeviceInfo, tile: tables.Tile, x: Tensor, row_stride: int) -> bool:
    """Whether the tile wants TMA, and rows of 16-bit values start where it can read them."""
    aligned = x._span().start % 16 == x.strides[0] % 8 == row_stride % 8 == 0
    whole = x.strides[0] >= x.shape[1] > 0 and row_stride >= x.shape[1]
    return bool(tile.persistent) and tables.extras(device) and aligned and whole


def _persistent(
    work: Encoder,
    tile: tables.Tile,
    x: Tensor,
    weights: tuple[Tensor, ...],
    row_stride: int,
    columns: int,
    ending: tuple[Any, ...],
    activation: str | None,
) -> None:
    (rows, depth), sides = x.shape, len(weights)
    count = tiles(rows, tile.rows) * tiles(sides * columns, tile.columns)
    groups = min(count, tile.persistent * work.info.units)
    launch(
        work,
        "hopper.persistent",
        groups,
        Options(tile.warps, tile.stages, descriptors=1 + sides),
        2 * rows * sides * columns * depth,
        x=x,
        x_stride=Varying(x.strides[0]),
        weights=weights,
        row_stride=Varying(row_stride),
        ending=ending,
        rows=Varying(rows),
        columns=columns,
        depth=Varying(depth),
        groups=Varying(groups),
        ACTIVATION=activation,
        ROWS=tile.rows,
        COLUMNS=tile.columns // sides,
        DEPTH=tile.depth,
    )


def _stream(
    work: Encoder,
    tile: tables.Tile,
    x: Tensor,
    segments: list[Segment],
    ending: tuple[Any, ...],
    parts: int,
    activation: str | None,
) -> None:
    data, columns = tuple(map(word_view, segments)), segments[0].rows
    groups, steps = tiles(columns, layout.PANEL), x.shape[1] // layout.STEP
    launch(
        work,
        "streaming.stream",
        groups,
        Options(warps=parts),
        2 * x.size * len(data) * columns,
        x=x,
        x_stride=x.strides[0],
        weights=data,
        row_stride=Varying(row_stride(segments[0])),
        fits=tuple(map(_fit, segments)),
        ending=ending,
        rows=Varying(len(x)),
        columns=Varying(columns),
        steps=Varying(steps),
        pace=_pace(work.info, tile, data, groups, tiles(steps, parts)),
        CODEC=layout.codec(segments[0].format),
        ACTIVATION=activation,
        PARTS=parts,
    )


def _pace(
    device: DeviceInfo, tile: tables.Tile, weights: tuple[Tensor, ...], groups: int, turns: int
) -> tuple[int, ...] | None:
    """See source/overlap.py."""
    if not tables.extras(device):
        return None
    early, spacing = min(groups, 2 * device.units), weights[0].nbytes // groups & -16
    length = min(spacing, (tile.ahead << 20) // (early * len(weights)) & -16)
    lead = max(1, turns * tile.lead // 100)
    return tuple(map(Varying, (lead, early if length else 0, spacing, length)))


def word_view(segment: Segment) -> Tensor:
    """A segment's floats, or its 32-bit words."""
    dtype = formats.resolve(segment.format).dtype
    return retyped(segment.data, dtypes.int32 if dtype is None else dtype)


def row_stride(segment: Segment) -> int:
    """The elements of `word_view` for each row."""
    rows = len(segment.data) * tiles(segment.rows, layout.PANEL) * layout.PANEL
    return word_view(segment).size // rows


def _fit(segment: Segment) -> float:
    """The power of two that brings a segment's largest weight just under 2^15."""
    return 2.0 ** min(100, 15 - math.frexp(segment.peak)[1])


def _parts(device: DeviceInfo, intent: Linear | ExpertLinear, format: str, columns: int) -> int:
    columns *= 2 if intent.up_format else 1
    columns *= intent.top_k if isinstance(intent, ExpertLinear) else 1
    weights = _weights(formats.resolve(format).dtype)
    return tables.parts(device, weights, intent.phase, columns, intent.in_features)


def _expert_product(
    work: Encoder, intent: ExpertLinear, out: Tensor, x: Tensor, choices: Tensor, **weights: Any
) -> None:
    members = work.empty((intent.experts, len(choices)), dtypes.int32)
    counts = work.empty((intent.experts,), dtypes.int32)
    launch(
        work,
        "experts.gather",
        intent.experts,
        choices=dense(work, choices, dtypes.int32),
        members=Out(members),
        counts=Out(counts),
        rows=Varying(len(choices)),
        top_k=Varying(intent.top_k),
        BLOCK=1024,
    )
    experts = _Experts(members, counts, intent.top_k, intent.top_k // x.shape[1])
    _product(work, intent, out, x, **weights, experts=experts)


def _halves(intent: GatedMLP) -> tuple[Linear, Linear]:
    widen, narrow = intent.halves()
    return widen, replace(narrow, dtype=dtypes.bfloat16)


def _mlp(
    work: Encoder,
    intent: GatedMLP,
    out: Tensor,
    x: Tensor,
    gate: Any,
    down: Any,
    residual: Tensor | None = None,
    **widening: Any,
) -> None:
    widen, narrow = _halves(intent)
    hidden = work.empty((*x.shape[:-1], intent.hidden_features), narrow.dtype)
    work.run(widen, hidden, x=x, weight=gate, **widening)
    work.run(narrow, out, x=hidden, weight=down, residual=residual)


def _mlp_objection(intent: GatedMLP, device: DeviceInfo) -> str | None:
    return None if intent.down_format == ("bf16",) else "the down weight is not bf16"


def _operands(intent: GEMM | Linear | ExpertLinear) -> list[DType]:
    if isinstance(intent, GEMM):
        return [intent.dtype]
    return list(dict.fromkeys(_operand(name) for name in intent.format if name != UNPACKED))


def _vector_objection(intent: GEMM | Linear | ExpertLinear, device: DeviceInfo) -> str | None:
    return None if isinstance(intent, GEMM) else objections.to_packed_product(intent)


def _matrix_objection(intent: GEMM | Linear | ExpertLinear, device: DeviceInfo) -> str | None:
    if _operands(intent) == [dtypes.float32] and not tables.has_mfma(device):
        return "these matrix units would round float32 operands"
    return _vector_objection(intent, device)


def _details(intent: GEMM | Linear | ExpertLinear, device: DeviceInfo) -> str:
    columns = intent.n if isinstance(intent, GEMM) else intent.out_features
    types = _operands(intent)
    facts = [f"{' and '.join(map(str, types))} operands"]
    if mfma := tables.product_mfma(device, types[0], intent.phase, columns):
        facts.append(f"MFMA {mfma}x{mfma}")
    if not isinstance(intent, GEMM):
        if any(name != UNPACKED and layout.codec(name) for name in intent.format):
            facts.append("weights decoded in float16")
        if (parts := _parts(device, intent, intent.format[0], columns)) > 1:
            facts.append(f"the depth in {parts} parts")
    return ", ".join(facts)


_MATRIX = "tiles through the matrix units; float32 sums in ascending order"
_VECTOR = "register tiles; float32 sums in ascending order"

KERNELS = [
    *(
        Kernel(intent, path, method, encode, objection, details=_details)  # type: ignore[arg-type]
        for intent, encode, plain in (
            (GEMM, _gemm, "vector"),
            (Linear, _product, "fused vector"),
            (ExpertLinear, _expert_product, "fused vector"),
        )
        for path, method, objection in (
            ("matrix", _MATRIX, _matrix_objection),
            (plain, _VECTOR, _vector_objection),
        )
    ),
    Kernel(
        GatedMLP,
        "composed",
        "a gated Linear that writes the next one's bfloat16 operand",
        _mlp,
        _mlp_objection,
        _halves,
    ),
]
