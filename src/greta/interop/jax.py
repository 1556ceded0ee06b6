"""greta's ops on JAX arrays, inside `jit` or out. For inference only.

Each is a callback from XLA into Python, with XLA's own buffers. On a GPU it queues the kernels on
XLA's stream and returns. On the CPU it returns when they have run.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import jax
import jax.numpy as jnp
from jax import Array
from jax.experimental.buffer_callback import buffer_callback

from greta import dtypes
from greta.intents import Phase
from greta.interop import calls, masks
from greta.interop.arrays import device_at, locate
from greta.runtime import dlpack, foreign, layout
from greta.runtime.memory import Memory
from greta.runtime.tensor import Tensor

__all__ = ["attention", "layer_norm", "linear", "rms_norm"]


@partial(jax.jit, static_argnames=("activation", "phase"))
def linear(
    x: Array,
    weight: Array,
    bias: Array | None = None,
    *,
    activation: str | None = None,
    phase: Phase = "prefill",
) -> Array:
    """`activation(x @ weight.T + bias)`. A row's bits do not depend on the other rows."""
    describe = partial(calls.linear, activation=activation, phase=phase)
    return _call(describe, (x, weight, bias), (*x.shape[:-1], *weight.shape[:1]))


@partial(jax.jit, static_argnames=("causal", "window", "scale", "softcap", "phase"))
def attention(
    q: Array,
    k: Array,
    v: Array,
    mask: Array | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Array | None = None,
    phase: Phase = "prefill",
) -> Array:
    """As `greta.attention`, on [batch, heads, tokens, dim], with a `mask` of the visible keys.

    A mask [batch, keys] marks padding, which is treated as if it were not there. A mask
    [batch, tokens, keys] may be any pattern. A 4-D mask is passed to `greta.attention` as it is.
    """

    def op(q: Array, keys: Array | None, counts: Array | None, pattern: Array | None) -> Array:
        describe = partial(
            calls.attention, causal=causal, window=window, scale=scale, softcap=softcap, phase=phase
        )
        return _call(
            describe, (q, k, v, keys, counts, pattern, sinks), (*q.shape[:3], *v.shape[3:])
        )

    return masks.attend(jnp, op, q, k, mask, causal)


@partial(jax.jit, static_argnames="eps")
def rms_norm(x: Array, weight: Array | None = None, eps: float = 1e-5) -> Array:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis."""
    return _call(partial(calls.norm, eps=eps), (x, weight, None), x.shape)


@partial(jax.jit, static_argnames="eps")
def layer_norm(
    x: Array, weight: Array | None = None, bias: Array | None = None, eps: float = 1e-5
) -> Array:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, along the last axis."""
    return _call(partial(calls.norm, kind="layer", eps=eps), (x, weight, bias), x.shape)


def _call(
    describe: Callable[..., calls.Call], arrays: Sequence[Any], shape: tuple[int, ...]
) -> Array:
    traced = describe(*(None if x is None else _outline(x) for x in arrays))
    traced.check()  # An error in the callback would reach the caller as one of XLA's.
    order = traced.intent.out_order or tuple(range(len(shape)))
    back = tuple(map(order.index, range(len(shape))))

    def callback(context: Any, result: Any, *buffers: Any) -> None:
        call = describe(*(None if x is None else _view(x) for x in buffers))
        out = _view(result).permute(back)
        if out.device.kind == "cpu":
            call.finish(out)
        else:
            call.run(out, foreign.kept_stream(out.device, context.stream))

    stored = jax.ShapeDtypeStruct([shape[axis] for axis in order], arrays[0].dtype)
    result = buffer_callback(callback, stored, vmap_method="sequential")(*arrays)
    return jnp.transpose(result, back)


def _outline(x: Array) -> Tensor:
    """A tensor with no memory."""
    strides = layout.dense_strides(x.shape)
    return Tensor(cast(Memory, None), x.shape, strides, dtypes.resolve(x.dtype), 0)


def _view(buffer: Any) -> Tensor:
    capsule = buffer.__dlpack__(max_version=dlpack.VERSION)
    return foreign.adopt(device_at(*locate(buffer)), dlpack.describe(capsule), capsule)
