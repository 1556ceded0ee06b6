"""The forms in which Vulkan's products read their rows, and the kernels that write them."""

from typing import Any

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import Stage
from greta.intents.formats import GROUP
from greta.intents.forms import Form
from greta.kernels import operands
from greta.kernels.slang import structs
from greta.kernels.slang.launch import THREADS, aligned, launch
from greta.kernels.table import Encoder, Kernel
from greta.runtime.tensor import Tensor

HALVES = Form(dtypes.float16, "row", unit=GROUP)
# As digits.slang describes them. A digit is one signed byte of a quantised activation.
ONE_DIGIT = Form(dtypes.int8, "group", "digits", GROUP, spare=16)
TWO_DIGITS = Form(dtypes.int16, "group", "digits", GROUP, spare=8)


def of_rows(x: Tensor, norm: Tensor | None) -> dict[str, Any]:
    """The symbols of a kernel that reads float rows, and applies the norm itself."""
    return dict(X_TYPE=dtypes.CODES[x.dtype], ALIGNED=aligned(x, norm), NORMED=norm is not None)


def matrices(work: Encoder, x: Tensor) -> tuple[Tensor, Tensor]:
    """Convert x [batch, rows, depth], with any strides, to HALVES. Also return the row scales."""
    batch, rows, depth = x.shape
    halves = work.empty((batch, rows, HALVES.width(depth)), dtypes.float16)
    scales = work.empty((batch, rows), dtypes.float32)
    _launch_halves(work, x, halves, scales)
    return halves, scales


def _launch_halves(
    work: Encoder,
    x: Tensor,
    halves: Tensor,
    scales: Tensor,
    norm: Tensor | None = None,
    eps: float = 0,
) -> None:
    batch, rows, depth = x.shape
    struct = structs.Stage(
        x=x, norm=norm, halves=halves, scales=scales, rows=rows, depth=depth, eps=eps
    )
    in_vectors = x.strides[-1] == 1 and aligned(x, norm)
    symbols: dict[str, Any] = dict(X_TYPE=dtypes.CODES[x.dtype] * in_vectors, ALIGNED=in_vectors)
    launch(work, "stage", batch * rows, struct, THREADS=THREADS, **symbols)


def _halves(work: Encoder, intent: Stage, out: Any, x: Tensor, norm: Tensor | None = None) -> None:
    x, norm = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    _launch_halves(work, x[None], out[0], out[1], norm, intent.norm_eps or 0)


def _digits(
    work: Encoder, intent: Stage, out: Tensor, x: Tensor, norm: Tensor | None = None
) -> None:
    x, norm = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    struct = structs.StageDigits(
        x=x, norm=norm, staged=out, depth=intent.depth, eps=intent.norm_eps or 0
    )
    symbols: dict[str, Any] = dict(DIGITS=out.dtype.itemsize, **of_rows(x, norm))
    workgroups = len(x) * operands.tiles(intent.depth, 8 * THREADS)
    launch(work, "stage_digits", workgroups, struct, steady=True, THREADS=THREADS, **symbols)


def _not_halves(intent: Stage, device: DeviceInfo) -> str | None:
    return None if intent.form == HALVES else "the form is not float16 with a scale for each row"


def _not_digits(intent: Stage, device: DeviceInfo) -> str | None:
    return None if intent.form in (ONE_DIGIT, TWO_DIGITS) else "the form is not one of integers"


KERNELS = [
    Kernel(Stage, "stage", "vector", "one workgroup a row", _halves, _not_halves),
    Kernel(Stage, "stage_digits", "vector", "four threads a group", _digits, _not_digits),
]
