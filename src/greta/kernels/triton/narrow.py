"""Launching the float32 product with few outputs."""

from typing import Any

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import Intent, Linear
from greta.intents.forms import Form, Staged
from greta.kernels import arguments, operands
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Kernel, Operands
from greta.kernels.triton import multiply
from greta.kernels.triton.epilogue import Epilogue
from greta.kernels.triton.launch import Options, Varying, launch
from greta.runtime.tensor import Tensor

_MOST_OUTPUTS = 528  # A router of 512 experts may have a few more, for shared ones.
_TILES = ((8, 8, 2), (4, 4, 4), (1, 1, 8))  # rows, columns, and the K loop's unroll factor
_WARPS_WANTED = 4  # for each SM


def _chains(intent: Linear, device: DeviceInfo) -> int:
    """The split-K factor, with one partial sum per thread. Prefill has enough rows to fill the GPU
    with fewer splits, which shortens the reduction."""
    return device.subgroup_size * (4 if intent.phase == "decode" else 1)


def _tile(device: DeviceInfo, rows: int, columns: int, warps: int) -> tuple[int, int, int]:
    """The largest tile that the rows more than half fill, and that gives every SM enough warps."""
    for tile in _TILES:
        blocks = tiles(rows, tile[0]) * tiles(columns, tile[1])
        if tile[0] < 2 * rows and blocks * warps >= _WARPS_WANTED * device.sms:
            return tile
    return _TILES[-1]


def _narrow(
    work: Encoder,
    intent: Linear,
    out: Tensor,
    x: Tensor | Staged,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    x = operands.rows(work, x.data if isinstance(x, Staged) else x)
    gain, chains = operands.dense(work, norm, dtypes.float32), _chains(intent, work.info)
    warps = chains // work.info.subgroup_size
    for struct, function, (segment,) in arguments.products(work, intent, out, x, **given):
        weight = multiply.matrix(segment)
        rows, columns, unroll = _tile(work.info, struct.rows, struct.columns, warps)
        launch(
            work,
            "narrow.narrow",
            tiles(struct.rows, rows) * tiles(struct.columns, columns),
            Options(warps),
            2 * x.size * struct.columns,
            x.nbytes + weight.nbytes,
            x=x,
            x_stride=x.strides[0],
            norm=None if gain is None else (gain, float(intent.norm_eps or 0)),
            weight=weight,
            row_stride=weight.strides[0],
            **Epilogue(function, struct.out, struct.operands).arguments(),
            rows=Varying(struct.rows),
            columns=Varying(struct.columns),
            DEPTH=struct.depth,
            ROWS=rows,
            COLUMNS=columns,
            CHAINS=chains,
            UNROLL=unroll,
        )


def serves(intent: Intent) -> bool:
    if not isinstance(intent, Linear) or intent.up_format:
        return False
    return intent.format == ("f32",) and intent.out_features <= _MOST_OUTPUTS


def _objection(intent: Linear, device: DeviceInfo) -> str | None:
    return None if serves(intent) else f"it takes one f32 Weight of up to {_MOST_OUTPUTS} outputs"


KERNEL = Kernel(
    Linear,
    "linear_narrow",
    "fused vector",
    "threads share out the depth, norm included; float32 sums in chains, then as a tree",
    _narrow,
    _objection,
    operands=lambda intent, device: {"f32": Operands(Form(intent.dtype), dtypes.float32)},
    settings=lambda intent, device: {"chains": _chains(intent, device)},
)
