"""The norms around a block, and those of attention's queries and keys."""

from dataclasses import dataclass
from typing import Any, TypeAlias

from greta.llm.layers.forward import Pass
from greta.llm.layers.tensors import Vector, Weights
from greta.ops.rows import layer_norm, rms_norm
from greta.runtime.tensor import Tensor

Options: TypeAlias = dict[str, Any]  # keyword arguments of a matmul


@dataclass(frozen=True)
class RMSNorm:
    eps: float

    def tensor(self, name: str, size: int) -> Vector:
        return Vector(name, size)

    def __call__(self, x: Tensor, w: Weights, name: str, run: Pass) -> Tensor:
        return rms_norm(x, w.vectors[name], self.eps, numerics=run.numerics)

    def before_product(self, x: Tensor, w: Weights, name: str, run: Pass) -> tuple[Tensor, Options]:
        """The input and options of the next matmul, into which this norm is fused."""
        return x, {"norm": w.vectors[name], "eps": self.eps}


@dataclass(frozen=True)
class LayerNorm:
    eps: float

    def tensor(self, name: str, size: int) -> Vector:
        return Vector(name, size, bias=True)

    def __call__(self, x: Tensor, w: Weights, name: str, run: Pass) -> Tensor:
        weight, bias = w.vectors[name], w.vectors[f"{name}.bias"]
        return layer_norm(x, weight, bias, self.eps, numerics=run.numerics)

    def before_product(self, x: Tensor, w: Weights, name: str, run: Pass) -> tuple[Tensor, Options]:
        return self(x, w, name, run), {}


Normalisation: TypeAlias = RMSNorm | LayerNorm
