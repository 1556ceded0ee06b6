"""GEMM and the fused layers on CUDA and HIP."""

from dataclasses import replace
from typing import Any

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.dtypes import DType
from greta.intents import GEMM, ExpertLinear, GatedMLP, Linear
from greta.intents.formats import Packed
from greta.intents.products import UNPACKED
from greta.kernels import arguments, objections, operands
from greta.kernels.operands import dense, tiles
from greta.kernels.table import Encoder, Kernel
from greta.kernels.triton import layout, multiply, tables
from greta.kernels.triton.launch import Options, Varying, launch, stride
from greta.kernels.triton.multiply import Ending, Experts, Rows
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out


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
    tile = tables.product(work.info, tables.kind(intent.dtype), rows, batch * columns)
    plain = batch == 1 and not beta and a.strides[2] == b.strides[2] == 1
    if plain and multiply.copyable(work.info, tile, a[0], b[0]):
        ending = Ending(Out(out), columns, alpha=None if alpha == 1 else float(alpha))
        multiply.persistent(work, tile, a[0], (b[0],), ending, None)
        return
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
    experts: Experts | None = None,
) -> None:
    out = operands.rows(work, out)
    rows = Rows(operands.rows(work, x), dense(work, norm, dtypes.float32), intent.norm_eps)
    residual = None if residual is None else operands.rows(work, residual)
    ending = Ending(
        Out(out),
        out.strides[0],
        residual=residual,
        residual_stride=None if residual is None else residual.strides[0],
        alpha=None if isinstance(scale, Tensor) or scale == 1 else float(scale),
        scale=dense(work, scale, dtypes.float32) if isinstance(scale, Tensor) else None,
        bias=dense(work, bias, dtypes.float32),
    )
    for index, (columns, segment) in enumerate(weight._parts()):
        segments = (segment, up._segments[index]) if up else (segment,)
        multiply.Product(work, intent, segments, experts).launch(rows, ending.of(columns))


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
    experts = Experts(members, counts, intent.top_k, intent.top_k // x.shape[1])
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
    return list(dict.fromkeys(multiply.operand(name) for name in intent.format if name != UNPACKED))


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
        if (parts := multiply.parts(device, intent, intent.format[0], columns)) > 1:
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
