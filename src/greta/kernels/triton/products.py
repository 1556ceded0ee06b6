"""GEMM and the fused layers on CUDA and HIP."""

from typing import Any, NamedTuple, TypeAlias

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import GEMM, ExpertLinear, Linear
from greta.intents.forms import Form, Staged
from greta.kernels import arguments, objections, operands, structs
from greta.kernels.operands import dense, tiles
from greta.kernels.table import Encoder, Kernel, Operands, Variant, launch_first
from greta.kernels.triton import hopper, multiply, narrow, staging, tables, variants
from greta.kernels.triton.epilogue import Epilogue
from greta.kernels.triton.launch import Options, Varying, launch, stride
from greta.kernels.triton.multiply import Call, Input
from greta.kernels.triton.tables import Tile
from greta.runtime.tensor import Tensor

_Product: TypeAlias = GEMM | Linear | ExpertLinear


class _Gemm(NamedTuple):
    work: Encoder
    intent: GEMM
    struct: structs.Gemm
    epilogue: Epilogue
    tile: Tile


def _gemm_tiled(call: _Gemm) -> None:
    work, intent, s, epilogue, tile = call
    mfma = tables.product_mfma(work.info, intent.dtype, intent.phase, s.columns)
    launch(
        work,
        "products.gemm",
        len(s.a) * tiles(s.m, tile.rows) * tiles(s.columns, tile.columns),
        Options(tile.warps, tile.stages, mfma),
        2 * s.out.size * s.depth,
        a=s.a,
        b=s.b,
        **epilogue.arguments(),
        a_strides=tuple(map(stride, s.a.strides)),
        b_strides=tuple(map(stride, s.b.strides)),
        rows=Varying(s.m),
        columns=s.columns,
        depth=s.depth,
        ROWS=tile.rows,
        COLUMNS=tile.columns,
        DEPTH=tile.depth,
        RAGGED=s.depth % tile.depth != 0,
        DIES=tables.table(work.info).dies,
    )


def _gemm_persistent(call: _Gemm) -> None:
    work, _, s, epilogue, tile = call
    hopper.persistent(work, tile, s.a[0], (s.b[0],), epilogue)


def _fits_persistent(call: _Gemm) -> bool:
    s = call.struct
    readable = all(x.strides[2] == 1 and hopper.tma_reads(x[0]) for x in (s.a, s.b))
    return call.tile.persistent and len(s.a) == 1 and readable


_GEMM_VARIANTS = (
    Variant("persistent", hopper.WHEN, _gemm_persistent, _fits_persistent, hopper.offered),
    Variant("tiled", "any other matrices", _gemm_tiled),
)


def _gemm(work: Encoder, intent: GEMM, out: Tensor, **given: Any) -> None:
    (struct, function), format = arguments.gemm(work, intent, out, **given), str(intent.dtype)
    epilogue = Epilogue(function, struct.out, struct.operands)
    tile = tables.product(
        work.info, tables.kind(format, work.info), struct.m, len(struct.a) * intent.n
    )
    if tile.specialised:  # GEMM has no specialised kernel, and needs a power of two of rows.
        listed = tables.table(work.info).products["16-bit"]
        tile = min((each for each in listed if each.persistent), key=lambda each: each.columns)
    launch_first(_GEMM_VARIANTS, format, work.info, _Gemm(work, intent, struct, epilogue, tile))


def _linear(
    work: Encoder,
    intent: Linear | ExpertLinear,
    out: Tensor,
    x: Tensor | Staged,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    source = Input(operands.matrix(work, x), dense(work, norm, dtypes.float32))
    listed = variants.OF_EXPERTS if isinstance(intent, ExpertLinear) else variants.OF_LINEAR
    for each in arguments.products(work, intent, out, source.x, **given):
        launch_first(listed, each.format, work.info, Call(work, intent, each, source))


def _operands(intent: _Product, device: DeviceInfo) -> dict[str, Operands]:
    if isinstance(intent, GEMM):
        return {str(intent.dtype): Operands(Form(intent.dtype), intent.dtype)}
    forms = {format: staging.form_for(intent, format, device) for format in intent.format}
    return {format: Operands(form, form.dtype) for format, form in forms.items()}


def _settings(intent: _Product, device: DeviceInfo) -> dict[str, int]:
    """The settings that affect the bits, for the weight's first segment."""
    columns = intent.n if isinstance(intent, GEMM) else intent.out_features
    format, first = next(iter(_operands(intent, device).items()))
    settings = (
        {}
        if isinstance(intent, GEMM)
        else {"split_k": multiply.split_k(device, intent, format, columns)}
    )
    mfma = tables.product_mfma(device, first.weight, intent.phase, columns)
    return settings | ({"mfma": mfma} if mfma else {})


def _vector_objection(intent: _Product, device: DeviceInfo) -> str | None:
    if narrow.serves(intent):
        return "so few outputs make too few tiles"
    return None if isinstance(intent, GEMM) else objections.to_packed_product(intent)


def _matrix_objection(intent: _Product, device: DeviceInfo) -> str | None:
    if objection := _vector_objection(intent, device):
        return objection
    exact = all(each.weight == dtypes.float32 for each in _operands(intent, device).values())
    return (
        "these matrix units would round float32 operands"
        if exact and not tables.has_mfma(device)
        else None
    )


def _rows(intent: type[_Product], name: str, plain: Any, encode: Any, listed: Any) -> list[Kernel]:
    """The matrix and vector table entries. They share their launches, as Triton picks the
    instruction by the operand type."""
    facts: dict[str, Any] = dict(operands=_operands, settings=_settings, variants=listed)
    order = "float32 sums in ascending order"
    return [
        Kernel(
            intent,
            name,
            "matrix",
            f"tiles through the matrix units; {order}",
            encode,
            _matrix_objection,
            **facts,
        ),
        Kernel(intent, name, plain, f"register tiles; {order}", encode, _vector_objection, **facts),
    ]


KERNELS = [
    *_rows(GEMM, "gemm", "vector", _gemm, _GEMM_VARIANTS),
    *_rows(Linear, "linear", "fused vector", _linear, variants.OF_LINEAR),
    narrow.KERNEL,
    *_rows(ExpertLinear, "expert_linear", "fused vector", _linear, variants.OF_EXPERTS),
]
