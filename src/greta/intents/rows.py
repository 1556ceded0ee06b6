"""Reductions along the last axis."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from greta.dtypes import Array
from greta.intents.base import Result, Summing
from greta.runtime.tensor import Tensor


@dataclass(frozen=True, kw_only=True)
class Norm(Summing):
    """RMSNorm or LayerNorm of x [..., dim], times `weight` and plus `bias` where given."""

    dim: int
    kind: Literal["rms", "layer"] = "rms"
    eps: float = 1e-5

    operands = ("x", "weight", "bias")
    required = 1
    in_place = ("x",)

    def _validate(self) -> None:
        self._counts("dim")
        self._choice("kind", self.kind, ("rms", "layer"))
        self._number("eps", self.eps, least=0)

    def result(self, x: Tensor, **affine: Tensor) -> Result:
        self._tensor("x", x, (..., self.dim), [self.dtype])
        for name, vector in affine.items():
            self._tensor(name, vector, (self.dim,))
        return Result(x.shape, self.dtype)

    def reference(self, x: Array, weight: Any = 1, bias: Any = 0) -> Any:
        if self.kind == "layer":
            x = x - x.mean(-1, keepdims=True)
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + self.eps) * weight + bias


@dataclass(frozen=True, kw_only=True)
class Softmax(Summing):
    dim: int

    operands = ("x",)
    required = 1
    in_place = ("x",)

    def _validate(self) -> None:
        self._counts("dim")

    def result(self, x: Tensor) -> Result:
        self._tensor("x", x, (..., self.dim), [self.dtype])
        return Result(x.shape, self.dtype)

    def reference(self, x: Array) -> Any:
        weights = np.exp(x - x.max(-1, keepdims=True))
        return weights / weights.sum(-1, keepdims=True)
