"""Softmax and the norms, decomposed into elementwise ops and reductions so that they can fuse."""

from collections.abc import Callable
from typing import Any

from greta.ops import maths, reductions, rows
from greta.ops.elementwise import cast


def _softmax(x: Any, axis: int = -1) -> Any:
    if axis % x.ndim != x.ndim - 1:
        return None
    weights = maths.exp(x - reductions.max(x, axis=-1, keepdims=True))
    return weights / reductions.sum(weights, axis=-1, keepdims=True)


def _scaled(x: Any, weight: Any, bias: Any, eps: float) -> Any:
    y = x * maths.rsqrt(reductions.mean(x * x, axis=-1, keepdims=True) + eps)
    y = y if weight is None else y * weight
    y = y if bias is None else y + bias
    return y if y.dtype == x.dtype else cast(y, x.dtype)


def _rms_norm(x: Any, weight: Any = None, eps: float = 1e-5) -> Any:
    return _scaled(x, weight, None, eps)


def _layer_norm(x: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return _scaled(x - reductions.mean(x, axis=-1, keepdims=True), weight, bias, eps)


_SPELLINGS: dict[Any, Callable[..., Any]] = {
    rows.softmax.__wrapped__: _softmax,  # type: ignore[attr-defined]
    rows.rms_norm.__wrapped__: _rms_norm,  # type: ignore[attr-defined]
    rows.layer_norm.__wrapped__: _layer_norm,  # type: ignore[attr-defined]
}


def spelled_out(function: Callable[..., Any], positional: Any, named: dict[str, Any]) -> Any:
    """The op's result from its decomposition, or None if the op keeps its own kernel."""
    options = dict(named)
    if function not in _SPELLINGS or options.pop("numerics", "invariant") != "invariant":
        return None
    return _SPELLINGS[function](*positional, **options)
