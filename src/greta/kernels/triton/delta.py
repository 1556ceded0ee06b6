"""The gated delta net in Triton: chunked in prefill, and recurrent in decode."""

from typing import Any

from greta import dtypes
from greta.intents import GatedDelta, ShortConvolution
from greta.intents.delta import NORM_EPS
from greta.kernels import delta
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Kernel
from greta.kernels.triton.launch import Options, launch
from greta.kernels.triton.tables import has_mfma
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_CHUNK = 16  # tokens; the least that `tl.dot` takes
_COLUMNS = 32  # of a thread block's strip of the state
_DEPTH = 32  # the K of one dot over the key dimension
_CHANNELS = 256  # of a thread block of the convolution
_COEFFICIENTS = 2 * _CHUNK**2 + 3 * _CHUNK + 1  # as source/delta.py lists them


def _options(work: Encoder) -> Options:
    """The order of `tl.sum` depends on the tile's layout, so layouts must not depend on
    alignment."""
    return Options(aligned=False, mfma=_CHUNK if has_mfma(work.info) else 0)


def _batch(x: delta.Sequences) -> tuple[Any, ...]:
    return x.positions, x.offsets, x.slots, x.rows, x.tokens, x.slot_count


def _input(x: Tensor) -> tuple[Tensor, int]:
    return x, x.strides[0]


def _chunks(work: Encoder, given: delta.Sequences) -> tuple[Tensor, Tensor]:
    """The tables of `sequences.ordering`."""
    order = work.empty((given.rows * tiles(given.tokens, _CHUNK), _CHUNK), dtypes.int32)
    owners = work.empty((given.rows, 2), dtypes.int32)
    arguments = dict(batch=_batch(given), order=Out(order), owners=Out(owners))
    launch(
        work, "sequences.ordering", given.rows, _options(work), **arguments, CHUNK=_CHUNK, BLOCK=256
    )
    return order, owners


def _convolution(work: Encoder, intent: ShortConvolution, out: Tensor, **given: Tensor) -> None:
    struct = delta.convolution(work, intent, out, **given)
    count, chunked = struct.rows, {}
    if intent.phase == "prefill":
        order, owners = _chunks(work, struct)
        count, chunked = len(order), dict(order=order, owners=owners, CHUNK=_CHUNK)
    launch(
        work,
        f"delta.convolution_{intent.phase}",
        count * tiles(intent.channels, _CHANNELS),
        _options(work),
        0,
        2 * out.nbytes,
        batch=_batch(struct),
        x=_input(struct.x),
        weight=struct.weight,
        state=Out(given["state"]),
        out=Out(out),
        channels=intent.channels,
        **chunked,
        WIDTH=intent.width,
        BLOCK=_CHANNELS,
    )


def _delta(work: Encoder, intent: GatedDelta, out: Tensor, **given: Tensor) -> None:
    struct, heads = delta.delta(work, intent, out, **given), intent.value_heads
    shared = dict(
        batch=_batch(struct),
        heads=(heads, intent.key_heads, intent.run),
        q=_input(struct.q),
        k=_input(struct.k),
        KEY_DIM=intent.key_dim,
        VALUE_DIM=intent.value_dim,
    )
    gates = _input(struct.a), _input(struct.b), struct.decay, struct.dt_bias
    written = dict(state=Out(given["state"]), out=Out(out))
    own: dict[str, Any] = dict(gates=gates, **written, EPS=NORM_EPS)
    if intent.phase == "prefill":
        order, owners = _chunks(work, struct)
        tile = dict(CHUNK=_CHUNK, DEPTH=min(_DEPTH, intent.key_dim))
        coefficients = work.empty((len(order), heads, _COEFFICIENTS), dtypes.float32)
        launch(
            work,
            "delta.delta_coefficients",
            len(order) * heads,
            _options(work),
            0,
            2 * out.nbytes,
            **shared,
            gates=gates,
            out=Out(out),
            order=order,
            coefficients=Out(coefficients),
            **tile,
            EPS=NORM_EPS,
        )
        own = dict(**written, order=order, owners=owners, coefficients=coefficients, **tile)
    columns = min(_COLUMNS, intent.value_dim)
    launch(
        work,
        f"delta.delta_{intent.phase}",
        struct.rows * heads * intent.value_dim // columns,
        _options(work),
        *delta.cost(intent, out),
        **shared,
        v=_input(struct.v),
        **own,
        COLUMNS=columns,
    )


KERNELS = [
    Kernel(
        ShortConvolution,
        "convolution",
        "fused vector",
        f"one thread block for {_CHANNELS} channels",
        _convolution,
    ),
    Kernel(
        GatedDelta,
        "delta",
        "fused vector",
        f"a thread block keeps {_COLUMNS} columns of a head's state in registers",
        _delta,
        settings=lambda intent, _: {"chunk": _CHUNK if intent.phase == "prefill" else 1},
    ),
]
