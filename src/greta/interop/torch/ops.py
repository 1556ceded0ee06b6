"""The custom ops `torch.ops.greta.*`.

On a GPU they run on PyTorch's current stream and take all memory from its allocator, so they obey
the same rules as its own ops, in a CUDA graph too.
"""

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from greta import dtypes
from greta.errors import Unsupported
from greta.intents import Phase
from greta.interop import calls, masks
from greta.interop.arrays import device_at
from greta.runtime import foreign, tensor
from greta.runtime.dispatcher import observers
from greta.runtime.dlpack import Description


def linear(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    phase: Phase = "prefill",
) -> Tensor:
    """`activation(x @ weight.T + bias)`. A row's bits do not depend on the other rows."""
    return _linear(x, weight, bias, activation, phase)


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None = None,
    *,
    causal: bool = False,
    window: int | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    phase: Phase = "prefill",
) -> Tensor:
    """As `greta.attention`, with a `mask` that is true where a key is visible.

    A mask [batch, keys] marks padding, which is treated as if it were not there. A mask
    [batch, tokens, keys] may be any pattern. A 4-D mask is passed to `greta.attention` as it is.
    """

    def op(q: Tensor, keys: Tensor | None, counts: Tensor | None, pattern: Tensor | None) -> Any:
        return _attention(
            q, k, v, keys, counts, causal, window, scale, phase, pattern, sinks, softcap
        )

    return masks.attend(torch, op, q, k, mask, causal)


def rms_norm(x: Tensor, weight: Tensor | None = None, eps: float = 1e-5) -> Tensor:
    """`x / sqrt(mean(x ** 2) + eps) * weight`, along the last axis."""
    return _rms_norm(x, weight, eps)


def layer_norm(
    x: Tensor, weight: Tensor | None = None, bias: Tensor | None = None, eps: float = 1e-5
) -> Tensor:
    """`(x - mean(x)) / sqrt(var(x) + eps) * weight + bias`, along the last axis."""
    return _layer_norm(x, weight, bias, eps)


@torch.library.custom_op("greta::linear", mutates_args=())
def _linear(
    x: Tensor, weight: Tensor, bias: Tensor | None, activation: str | None, phase: str
) -> Tensor:
    call = calls.linear(_view(x), _view(weight), _view(bias), activation=activation, phase=phase)
    return _run(call, _projected(x, weight))


@torch.library.custom_op("greta::attention", mutates_args=())
def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    keys: Tensor | None,
    counts: Tensor | None,
    causal: bool,
    window: int | None,
    scale: float | None,
    phase: str,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    softcap: float | None = None,
) -> Tensor:
    if keys is not None:
        k, v = k.contiguous(), v.contiguous()
    tensors = map(_view, (q, k, v, keys, counts, mask, sinks))
    call = calls.attention(
        *tensors, causal=causal, window=window, scale=scale, softcap=softcap, phase=phase
    )
    return _run(call, _by_token(q, k, v))


@torch.library.custom_op("greta::rms_norm", mutates_args=())
def _rms_norm(x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
    return _run(calls.norm(_view(x), _view(weight), None, eps=eps), _alike(x))


@torch.library.custom_op("greta::layer_norm", mutates_args=())
def _layer_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float) -> Tensor:
    call = calls.norm(_view(x), _view(weight), _view(bias), kind="layer", eps=eps)
    return _run(call, _alike(x))


def _projected(x: Tensor, weight: Tensor, *rest: object) -> Tensor:
    return x.new_empty((*x.shape[:-1], weight.shape[0]))


def _by_token(q: Tensor, k: Tensor, v: Tensor, *rest: object) -> Tensor:
    batch, heads, tokens, _ = q.shape
    return q.new_empty((batch, tokens, heads, v.shape[-1])).transpose(1, 2)


def _alike(x: Tensor, *rest: object) -> Tensor:
    return x.new_empty(x.shape)


_linear.register_fake(_projected)
_attention.register_fake(_by_token)
_rms_norm.register_fake(_alike)
_layer_norm.register_fake(_alike)


def _run(call: calls.Call, out: Tensor) -> Tensor:
    target: tensor.Tensor = _view(out)
    device = target.device
    if device.kind == "cpu":
        call.finish(target)
        return out
    handle = torch.cuda.current_stream(out.device).cuda_stream
    if observers and not device._dispatcher.sharing.capturing(handle):
        call.run(target, foreign.kept_stream(device, handle))  # A profile needs events.
    else:
        call.run(target, foreign.GuestStream(device, handle, partial(_allocate, out.device)))
    return out


def _allocate(device: torch.device, nbytes: int) -> tuple[int, Tensor]:
    memory = torch.empty(nbytes, dtype=torch.uint8, device=device)
    return memory.data_ptr(), memory


def _view(x: Tensor | None) -> Any:
    if x is None:
        return None
    kind = x.device.type
    if kind not in ("cpu", "cuda"):
        raise Unsupported(f"greta takes tensors of the CPU, CUDA and ROCm, not of {x.device}")
    device = device_at(
        "rocm" if kind == "cuda" and torch.version.hip else kind, x.device.index or 0
    )
    array = Description(x.data_ptr(), tuple(x.shape), x.stride(), _dtype(x.dtype))
    return foreign.adopt(device, array, owner=x)


_dtype: Callable[[torch.dtype], dtypes.DType] = cache(
    lambda dtype: dtypes.resolve(str(dtype).removeprefix("torch."))
)
