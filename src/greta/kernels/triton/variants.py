"""The kernel variants of a matmul with packed weights. All give the same bits."""

from typing import Any

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents.forms import Staged
from greta.kernels.operands import tiles
from greta.kernels.table import Variant
from greta.kernels.triton import hopper, lone, staging, tables
from greta.kernels.triton.epilogue import Epilogue
from greta.kernels.triton.launch import Options, Varying, launch
from greta.kernels.triton.layout import PANEL, STEP
from greta.kernels.triton.multiply import Call
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_FINISH_BLOCK = 512
_STREAM_REGISTERS = 128  # so that an SM holds 16 warps, and a layer runs in one wave


def _tiled(call: Call) -> None:
    work, intent, splits, tile = call.work, call.intent, call.splits, call.tile
    (x, epilogue), down = call.staged(), call.down()
    sides, columns, depth = len(call.weights), call.columns, intent.in_features
    mfma = tables.product_mfma(work.info, call.form.dtype, intent.phase, intent.out_features)
    partial = _partial(call)
    launch(
        work,
        "products.linear",
        splits * down.tiles * tiles(sides * columns, tile.columns),
        Options(tile.warps, tile.stages, mfma),
        *call.cost(x, down),
        x=x,
        x_stride=x.strides[0],
        weights=call.weights,
        row_stride=call.weights[0].strides[0],
        fits=call.fits if call.codec else None,
        routing=down.routing,
        **_results(partial, epilogue),
        rows=Varying(down.tiles * tile.rows if down.routing else call.rows),
        columns=columns,
        depth=depth,
        **call.decoder,
        ROWS=tile.rows,
        PART=tile.part_rows,
        COLUMNS=tile.columns // sides,
        DEPTH=tile.depth,
        RAGGED=call.codec is None and depth % tile.depth != 0,
        SPLITS=splits,
        MMA=work.info.backend == "cuda" and not tables.has_tensor_memory(work.info.target),
        DIES=tables.table(work.info).dies,
    )
    _finish(call, partial, epilogue, len(x))


def _partial(call: Call) -> Tensor | None:
    shape = call.rows, call.splits, len(call.weights), call.columns
    return call.work.empty(shape, dtypes.float32) if call.splits > 1 else None


def _results(partial: Tensor | None, epilogue: Epilogue) -> dict[str, Any]:
    if partial is None:
        return dict(partial=None, **epilogue.arguments())
    return dict(partial=Out(partial), epilogue=None, FUNCTION=None)


def _finish(call: Call, partial: Tensor | None, epilogue: Epilogue, inputs: int) -> None:
    if partial is not None:
        launch(
            call.work,
            "products.finish",
            call.rows * tiles(call.columns, _FINISH_BLOCK),
            partial=partial,
            **epilogue.arguments(),
            sharing=Varying(call.rows // inputs),
            columns=call.columns,
            GATED=len(call.weights) - 1,
            SPLITS=call.splits,
            BLOCK=_FINISH_BLOCK,
        )


def _specialised(call: Call) -> None:
    work, tile, (x, epilogue), down = call.work, call.tile, call.staged(), call.down()
    count = call.splits * down.tiles * tiles(len(call.weights) * call.columns, tile.columns)
    stage_bytes = 128 * (tile.rows + (0 if call.codec else tile.columns))
    partial = _partial(call)
    launch(
        work,
        "hopper_products.specialised",
        min(count, work.info.sms),
        Options(
            descriptors=tiles(tile.rows, tile.part_rows) + (0 if call.codec else len(call.weights))
        ),
        *call.cost(x, down),
        x=x,
        x_stride=x.strides[0],
        weights=call.weights,
        row_stride=call.weights[0].strides[0],
        fits=call.fits if call.codec else None,
        **_results(partial, epilogue),
        rows=Varying(call.rows),
        columns=call.columns,
        depth=Varying(x.shape[1]),
        CODEC=call.codec,
        ROWS=tile.rows,
        PART=tile.part_rows,
        GROUPS=tile.columns // 64,
        SPLITS=call.splits,
        STAGES=min(hopper.RING_BYTES // stage_bytes, 12),
    )
    _finish(call, partial, epilogue, len(x))


def _fits_specialised(call: Call) -> bool:
    return call.tile.specialised and _tma_reads(call)


def _tma_reads(call: Call) -> bool:
    x = call.as_given
    return call.form.width(call.intent.in_features) % 8 == 0 if x is None else hopper.tma_reads(x)


def _persistent(call: Call) -> None:
    x, epilogue = call.staged()
    weights = tuple(weight[: call.columns] for weight in call.weights)
    hopper.persistent(call.work, call.tile, x, weights, epilogue)


def _fits_persistent(call: Call) -> bool:
    return call.splits == 1 and call.tile.persistent and _tma_reads(call)


def _streaming(call: Call) -> None:
    work, beside = call.work, call.follows_its_like(staging.STREAMED)
    (x, epilogue), down = call.staged(staging.STREAMED), call.down()
    overlaps, steps = tables.hopper_features(work.info), x.shape[1] // STEP
    mfma = tables.product_mfma(work.info, x.dtype, call.intent.phase, call.columns)
    launch(
        work,
        "streaming.stream",
        down.tiles * tiles(call.columns, PANEL),
        Options(call.splits * len(call.weights), mfma=mfma, registers=_STREAM_REGISTERS),
        *call.cost(x, down),
        x=x,
        x_stride=x.strides[0],
        weights=call.weights,
        row_stride=Varying(call.weights[0].strides[0]),
        fits=call.fits,
        routing=down.routing,
        **epilogue.arguments(),
        rows=Varying(len(x)),
        columns=Varying(call.columns),
        steps=Varying(steps),
        **call.decoder,
        ROWS=call.tile.rows,
        SPLITS=call.splits,
        BESIDE=overlaps and beside and down.routing is None,
    )


def _fits_streaming(call: Call) -> bool:
    return call.tile.streamed and not isinstance(call.source.x, Staged)


def _is_quantised(format: str, device: DeviceInfo) -> bool:
    return tables.kind(format, device) == "quantised"


_STREAMING = Variant(
    "streaming",
    "a few rows, with weights going straight to registers",
    _streaming,
    _fits_streaming,
    _is_quantised,
)
_PERSISTENT = Variant("persistent", hopper.WHEN, _persistent, _fits_persistent, hopper.offered)
_TILED = Variant("tiled", "any other rows", _tiled)
OF_LINEAR = (
    *lone.VARIANTS,
    _PERSISTENT,
    Variant(
        "specialised",
        "many rows, where some warps only fetch",
        _specialised,
        _fits_specialised,
        lambda format, device: hopper.has_wgmma(device) and format != "f32",
    ),
    _STREAMING,
    _TILED,
)
OF_EXPERTS = (
    _STREAMING._replace(
        when="a few rows for each expert, with weights going straight to registers"
    ),
    _TILED._replace(when="any other rows, in tiles of one expert each"),
)
