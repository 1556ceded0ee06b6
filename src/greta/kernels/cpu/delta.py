"""Gated DeltaNet on the CPU. Both phases are recurrent, one token at a time."""

from greta import dtypes
from greta.intents import GatedDelta, ShortConvolution
from greta.kernels import delta
from greta.kernels.cpu.launch import launch
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Kernel
from greta.runtime.tensor import Tensor

# As in delta.cpp.
_CHANNELS = 256
_COLUMNS = 32
_COEFFICIENTS = 5


def _convolution(work: Encoder, intent: ShortConvolution, out: Tensor, **given: Tensor) -> None:
    struct = delta.convolution(work, intent, out, **given)
    tasks = struct.rows * tiles(intent.channels, _CHANNELS)
    launch(work, f"convolution_{intent.phase}", tasks, struct, nbytes=2 * out.nbytes)


def _delta(work: Encoder, intent: GatedDelta, out: Tensor, **given: Tensor) -> None:
    coefficients = work.empty((*out.shape[:3], _COEFFICIENTS), dtypes.float32)
    struct = delta.delta(work, intent, out, **given).into(
        delta.StagedDelta, coefficients=coefficients
    )
    launch(work, "delta_coefficients", struct.rows * struct.tokens, struct, nbytes=out.nbytes)
    tasks = struct.rows * intent.value_heads * tiles(intent.value_dim, _COLUMNS)
    launch(work, f"delta_{intent.phase}", tasks, struct, *delta.cost(intent, out))


KERNELS = [
    Kernel(
        ShortConvolution,
        "convolution",
        "fused vector",
        f"one task for {_CHANNELS} channels of a sequence",
        _convolution,
    ),
    Kernel(
        GatedDelta,
        "delta",
        "fused vector",
        f"recurrent; one task for {_COLUMNS} columns of a head's state",
        _delta,
    ),
]
