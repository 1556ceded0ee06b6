"""The gated delta net on Vulkan: chunked in prefill, and recurrent in decode.

No kernel here uses a subgroup operation, so none depends on the subgroup's width.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from greta import dtypes
from greta.intents import GatedDelta, ShortConvolution
from greta.intents.delta import NORM_EPS
from greta.kernels import delta
from greta.kernels.fields import Ints, OutInts
from greta.kernels.operands import tiles
from greta.kernels.slang.launch import THREADS, launch
from greta.kernels.table import Encoder, Kernel
from greta.runtime.tensor import Tensor

_CHUNK = 8  # tokens; delta_prefill.slang needs this to equal PARTS of delta.slang
_COLUMNS = 32  # of a workgroup's strip of the state
_COEFFICIENTS = 2 * _CHUNK**2 + 4 * _CHUNK + 1  # as delta.slang lists them


@dataclass(kw_only=True)
class Order(delta.Sequences):
    order: OutInts
    owners: OutInts


@dataclass(kw_only=True)
class ChunkedConvolution(delta.Convolution):
    order: Ints
    owners: Ints


@dataclass(kw_only=True)
class ChunkedDelta(delta.StagedDelta):
    order: Ints
    owners: Ints


def _chunks(work: Encoder, given: delta.Sequences) -> tuple[int, dict[str, Tensor]]:
    """Launch order.slang. Return an upper bound on the number of chunks, and its two tables."""
    count = given.rows * tiles(given.tokens, _CHUNK)
    tables: dict[str, Any] = dict(
        order=work.empty((count, _CHUNK), dtypes.int32),
        owners=work.empty((given.rows, 2), dtypes.int32),
    )
    sequences = {field.name: getattr(given, field.name) for field in delta.Sequences.layout()}
    launch(work, "order", given.rows, Order(**sequences, **tables), THREADS=64, CHUNK=_CHUNK)
    return count, tables


def _convolution(work: Encoder, intent: ShortConvolution, out: Tensor, **given: Tensor) -> None:
    struct = delta.convolution(work, intent, out, **given)
    count, symbols = struct.rows, dict[str, Any](THREADS=THREADS, WIDTH=intent.width)
    if intent.phase == "prefill":
        count, tables = _chunks(work, struct)
        struct, symbols["CHUNK"] = struct.into(ChunkedConvolution, **tables), _CHUNK
    workgroups = count * tiles(intent.channels, THREADS)
    launch(work, "convolution", workgroups, struct, nbytes=2 * out.nbytes, steady=True, **symbols)


def _delta(work: Encoder, intent: GatedDelta, out: Tensor, **given: Tensor) -> None:
    struct, heads = delta.delta(work, intent, out, **given), intent.value_heads
    run = partial(
        launch,
        work,
        steady=True,
        KEY_DIM=intent.key_dim,
        VALUE_DIM=intent.value_dim,
        COLUMNS=_COLUMNS,
        NORM_EPS=NORM_EPS,
    )
    if intent.phase == "prefill":
        count, tables = _chunks(work, struct)
        coefficients = work.empty((count, heads, _COEFFICIENTS), dtypes.float32)
        struct = struct.into(ChunkedDelta, coefficients=coefficients, **tables)
        run = partial(run, CHUNK=_CHUNK, COEFFICIENTS=_COEFFICIENTS)
        run("delta_coefficients", count * heads, struct, nbytes=2 * out.nbytes)
    strips = struct.rows * heads * tiles(intent.value_dim, _COLUMNS)
    run(f"delta_{intent.phase}", strips, struct, *delta.cost(intent, out))


KERNELS = [
    Kernel(ShortConvolution, "convolution", "fused vector", "one thread a channel", _convolution),
    Kernel(
        GatedDelta,
        "delta",
        "fused vector",
        f"a workgroup keeps {_COLUMNS} columns of a head's state in registers",
        _delta,
        settings=lambda intent, _: {"chunk": _CHUNK if intent.phase == "prefill" else 1},
    ),
]
