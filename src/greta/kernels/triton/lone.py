"""The variants of a matmul of one row and bf16 weights, each of which is one launch."""

from typing import Any

from greta.kernels.operands import tiles
from greta.kernels.table import Variant
from greta.kernels.triton import hopper, staging, tables
from greta.kernels.triton.launch import Options, launch
from greta.kernels.triton.layout import PANEL, STEP
from greta.kernels.triton.multiply import Call
from greta.runtime.tensor import Tensor

_LONGEST_NORM = 8192  # The whole row is kept in registers.
_LONGEST_OVERLAPPED = 16384  # The whole row is kept in shared memory.
_OVERLAPPED_BYTES = 200 << 10  # of shared memory, for the row and the ring buffer
_OVERLAPPED_REGISTERS = 96  # which leave room on the SM for the small kernels between matmuls


def _launch(call: Call, kernel: str, lines: int, options: Options, **own: Any) -> None:
    x, gain, intent = call.source.x, call.source.gain, call.intent
    assert isinstance(x, Tensor)
    call.source.latest = None
    launch(
        call.work,
        kernel,
        tiles(call.columns * call.splits, lines),
        options,
        *call.cost(x, call.down()),
        x=x,
        weights=call.weights,
        **call.epilogue.arguments(),
        columns=call.columns,
        depth=intent.in_features,
        norm=None if gain is None else (gain, float(intent.norm_eps or 0)),
        **own,
        SPLITS=call.splits,
        WIDTH=staging.block_for(intent.in_features),
        LINES=lines,
    )


def _lone(call: Call) -> None:
    tile, depth = call.tile, call.intent.in_features
    mfma = tables.product_mfma(call.work.info, call.form.dtype, call.intent.phase, call.columns)
    _launch(
        call,
        "lone.lone",
        tile.columns // len(call.weights),
        Options(tile.warps, tile.stages, mfma),
        row_stride=call.weights[0].strides[0],
        ROWS=tile.rows,
        DEPTH=tile.depth,
        RAGGED=depth % (tile.depth if call.splits == 1 else call.splits * STEP) != 0,
    )


def _fits_lone(call: Call) -> bool:
    held = call.source.gain is None or call.intent.in_features <= _LONGEST_NORM
    return call.rows == 1 and isinstance(call.source.x, Tensor) and held


def _overlapped(call: Call) -> None:
    depth, lines = call.intent.in_features, _overlapped_lines(call)
    ring, steps = _OVERLAPPED_BYTES - 2 * staging.block_for(depth), depth // call.splits // STEP
    _launch(
        call,
        "hopper_lone.overlapped",
        lines,
        Options(registers=_OVERLAPPED_REGISTERS),
        STEPS=steps,
        STAGES=min(ring // (2 * len(call.weights) * lines * STEP), steps),
    )


def _overlapped_lines(call: Call) -> int:
    """A block takes 64 lines of its weights together, or 32 if a third of the SMs would be idle."""
    sides, sms = len(call.weights), call.work.info.sms
    plenty = 3 * tiles(sides * call.columns * call.splits, 4 * PANEL) > 2 * sms
    return (4 if plenty else 2) * PANEL // sides


def _fits_overlapped(call: Call) -> bool:
    depth, lines = call.intent.in_features, call.columns * call.splits
    whole = depth % (call.splits * STEP) == 0 and lines % _overlapped_lines(call) == 0
    return _fits_lone(call) and whole and depth <= _LONGEST_OVERLAPPED


VARIANTS = (
    Variant(
        "overlapped_row",
        "one row in whole tiles, whose first weights are fetched while the previous kernel ends",
        _overlapped,
        _fits_overlapped,
        lambda format, device: format == "bf16" and hopper.has_wgmma(device),
    ),
    Variant(
        "lone_row",
        "one row, which the product norms and casts itself",
        _lone,
        _fits_lone,
        lambda format, device: format == "bf16",
    ),
)
