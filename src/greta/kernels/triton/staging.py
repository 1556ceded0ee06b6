"""The forms in which Triton's products read their rows, and the kernel that writes them."""

from typing import Any

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import ExpertLinear, Linear, Stage
from greta.intents.formats import FORMATS
from greta.intents.forms import Form
from greta.kernels import operands
from greta.kernels.operands import next_power_of_two
from greta.kernels.table import Encoder, Kernel
from greta.kernels.triton.launch import Options, launch
from greta.kernels.triton.layout import STEP
from greta.kernels.triton.tables import operand_type
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

# The permutations of x along K that quantised weights need: the ORDER of `fragments.arranged`.
_ORDERS = {None: 0, "lanes": 1, "tiles of 32 lanes": 32, "tiles of 64 lanes": 64}
FLOAT8 = {dtypes.float8: "fp8e4nv", dtypes.float8_fnuz: "fp8e4b8"}  # as Triton calls them
STREAMED = Form(dtypes.float16, "row", "lanes", STEP)


def form_for(intent: Linear | ExpertLinear, format: str, device: DeviceInfo) -> Form:
    """The form of x. A per-row scale holds RMSNorm's factor, and undoes any scaling of x into the
    range of float16 or FP8."""
    dtype = operand_type(device, format)
    if FORMATS[format].dtype is None:
        return Form(dtype, "row", f"tiles of {device.subgroup_size} lanes", STEP)
    narrowed = dtype == dtypes.float16 and intent.dtype != dtype
    return Form(dtype, "row" if narrowed or intent.norm_eps is not None else None)


def block_for(width: int) -> int:
    return next_power_of_two(width, 256, 16384)


def _stage(work: Encoder, intent: Stage, out: Any, x: Tensor, norm: Tensor | None = None) -> None:
    data, scales = out if isinstance(out, tuple) else (out, None)
    x, (count, width) = operands.rows(work, x), data.shape
    block, each = block_for(width), 8 if count < work.info.sms else 16  # values a thread
    launch(
        work,
        "staging.stage",
        count,
        Options(warps=min(block // each, 512) // work.info.subgroup_size or 1),
        x=x,
        stride=x.strides[0],
        gain=operands.dense(work, norm, dtypes.float32),
        out=Out(data),
        scales=None if scales is None else Out(scales),
        depth=intent.depth,
        width=width,
        eps=float(intent.norm_eps or 0),
        FLOAT8=FLOAT8.get(intent.form.dtype),
        ORDER=_ORDERS[intent.form.layout],
        BLOCK=block,
        BLOCKS=operands.tiles(width, block),
    )


KERNELS = [Kernel(Stage, "stage", "vector", "one thread block a row", _stage)]
