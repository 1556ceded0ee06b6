"""Switching a loaded model's layers to greta's ops, in place."""

import copy
import inspect
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar, get_args

import torch
from torch import Tensor, nn

from greta.errors import InvalidArgument
from greta.intents import Phase
from greta.interop.torch import ops

Model = TypeVar("Model", bound=nn.Module)


def switch(model: Model, *, attention: bool = True, phase: Phase = "prefill") -> Model:
    """Give a model greta's products and norms, and in transformers its attention. Returns it.

    The model keeps its parameters and is set up for inference. A warning names any layer with a
    product or a norm that stays PyTorch's.
    """
    if not isinstance(model, nn.Module):
        raise InvalidArgument(f"switch takes a torch.nn.Module, not {type(model).__name__}")
    if phase not in get_args(Phase):
        raise InvalidArgument(f'phase is {phase!r}, but must be "prefill" or "decode"')
    model.eval().requires_grad_(False)
    left = set()
    for layer in model.modules():
        if forward := _product(layer, phase) or _norm(layer):
            # Accelerate wraps the `forward` of a model that it spreads over devices.
            setattr(layer, "_old_forward" if hasattr(layer, "_old_forward") else "forward", forward)
        elif _sums(layer):
            left.add(type(layer).__name__)
    if attention and hasattr(model, "set_attn_implementation"):
        from greta.interop.torch import attention_interface

        if not attention_interface.install(model, phase):
            left.add("attention")
    if left:
        warnings.warn(
            f"greta has no stand-in for {', '.join(sorted(left))}, so the results may still "
            "depend on the batch",
            stacklevel=2,
        )
    return model


def _product(layer: nn.Module, phase: Phase) -> Callable[..., Tensor] | None:
    if type(layer).forward is nn.Linear.forward:
        return partial(_linear, layer, False, phase)
    if type(layer).__name__ == "Conv1D" and hasattr(layer, "nf"):  # GPT-2's: [in, out]
        return partial(_linear, layer, True, phase)
    return None


def _linear(layer: Any, transposed: bool, phase: Phase, input: Tensor) -> Tensor:
    weight = layer.weight.T if transposed else layer.weight
    return ops.linear(input.to(weight.dtype), weight, layer.bias, phase=phase)


def _norm(layer: nn.Module) -> Callable[..., Tensor] | None:
    """Each model family has its own classes, so a norm is recognised by a trial run."""
    if "Norm" not in type(layer).__name__ or next(layer.children(), None):
        return None
    eps = getattr(layer, "variance_epsilon", getattr(layer, "eps", None))
    if not isinstance(eps, float) or len(inspect.signature(type(layer).forward).parameters) != 2:
        return None
    weight = getattr(layer, "weight", None)
    shape = getattr(layer, "normalized_shape", (16,) if weight is None else weight.shape)
    if not isinstance(shape, tuple) or len(shape) != 1:
        return None

    seeded = torch.Generator().manual_seed(0)
    random = partial(torch.randn, generator=seeded, dtype=torch.float32, device="cpu")
    probe: Any = copy.deepcopy(layer).to_empty(device="cpu").float()
    for parameter in probe.parameters():
        parameter.copy_(random(parameter.shape))
    x = random(2, 3, *shape) + 1
    try:
        wanted = type(layer).forward(probe, x)
    except (RuntimeError, ValueError):  # It works along other axes.
        return None
    for centred, shift in ((False, 0), (False, 1), (True, 0), (True, 1)):
        got = _normalise(probe, centred, shift, eps, x)
        if (
            isinstance(wanted, Tensor)
            and wanted.shape == x.shape
            and got.allclose(wanted, 1e-4, 1e-5)
        ):
            return partial(_normalise, layer, centred, shift, eps)
    return None


def _normalise(layer: Any, centred: bool, shift: int, eps: float, x: Tensor) -> Tensor:
    """Gemma's norms store their weight minus one, which `shift` adds back."""
    weight = getattr(layer, "weight", None)
    if shift and weight is not None:
        weight = weight.float() + shift
    if centred:
        return ops.layer_norm(x, weight, getattr(layer, "bias", None), eps)
    return ops.rms_norm(x, weight, eps)


def _sums(layer: nn.Module) -> bool:
    """Whether the layer seems to do a matmul or a norm of its own."""
    matrices = any(parameter.ndim > 1 for parameter in layer.parameters(recurse=False))
    return (matrices and not isinstance(layer, nn.Embedding)) or "Norm" in type(layer).__name__
