"""Matrix products, plain (L1) and fused (L2)."""

from dataclasses import dataclass
from numbers import Real
from typing import Any

import numpy as np

from greta.dtypes import Array
from greta.expressions import Function, function, program
from greta.intents import formats
from greta.intents.activations import ACTIVATIONS
from greta.intents.base import Phased, Result
from greta.intents.epilogue import Epilogue, epilogue
from greta.intents.formats import Packed
from greta.intents.forms import Staged
from greta.intents.rows import Norm
from greta.runtime.layout import Shape, broadcasts
from greta.runtime.tensor import Tensor

UNPACKED = "tensor"  # the format of a weight that is a plain Tensor
_ACCUMULATE = function(lambda y, beta, old: y + beta * old)


@dataclass(frozen=True, kw_only=True)
class Product(Phased):
    """A matmul with an optional `epilogue`, which is applied last.

    The epilogue's first input is the result, and its other inputs are extra operands.
    """

    epilogue: Function | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.epilogue:
            self._set("operands", (*self.operands, *self.epilogue.names[1:]))
            self._set("in_place", (*self.in_place, *self.epilogue.names[1:]))

    def _terms(self, terms: dict[str, Any], shape: Shape) -> None:
        for name in self.epilogue.names[1:] if self.epilogue else ():
            if isinstance(x := terms.get(name), Tensor):
                self._tensor(name, x, (...,))
                if not broadcasts(x.shape, shape):
                    raise self._fail(f"{name} has shape {x.shape}, and the result {shape}")
            elif not isinstance(x, Real):
                raise self._fail(f"{name} must be a greta.Tensor or a number, not {x!r}")


@dataclass(frozen=True, kw_only=True)
class GEMM(Product):
    """`alpha * a @ b + beta * out`, for a [..., m, k] and b [..., k, n]. Batch axes broadcast."""

    n: int
    k: int

    operands = ("a", "b", "alpha", "beta")
    required = 2

    def _validate(self) -> None:
        self._counts("n", "k", least=0)

    def result(
        self, a: Tensor, b: Tensor, alpha: float = 1, beta: float = 0, **terms: Any
    ) -> Result:
        self._tensor("a", a, (..., "m", self.k), [self.dtype])
        self._tensor("b", b, (..., self.k, self.n), [self.dtype])
        self._number("alpha", alpha)
        self._number("beta", beta)
        try:
            batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        except ValueError:
            raise self._fail(f"the batch axes of shapes {a.shape} and {b.shape} differ") from None
        self._terms(terms, shape := (*batch, a.shape[-2], self.n))
        return Result(shape, self.dtype)

    def reads_out(self, **operands: Any) -> bool:
        return bool(operands.get("beta"))

    def epilogue_for(
        self, out: Any = None, alpha: float = 1, beta: float = 0, **terms: Any
    ) -> Epilogue:
        scaled = epilogue(None, False, scale=float(alpha))
        summed = scaled.then(_ACCUMULATE if beta else None, {"beta": beta, "old": out})
        return summed.then(self.epilogue, terms)

    def reference(self, a: Array, b: Array, **rest: Any) -> Any:
        function, given = self.epilogue_for(**rest)
        return program.reference(function, a @ b, 0, *given)


@dataclass(frozen=True, kw_only=True)
class FusedProduct(Phased):
    """The fields of the fused layers. A format is a name, or a tuple if a weight has several."""

    in_features: int
    format: Any = "bf16"
    up_format: Any = None
    activation: str | None = None
    norm_eps: float | None = None  # if set, x first goes through RMSNorm with the weight `norm`

    def _validate(self) -> None:
        self._counts("in_features")
        self._choice("activation", self.activation, (None, *ACTIVATIONS))
        if self.norm_eps is not None:
            self._number("norm_eps", self.norm_eps, least=0)
        self._formats("format", "up_format")

    def epilogue_for(self, **operands: Any) -> Epilogue:
        usual = {name: operands.get(name) for name in ("scale", "bias", "residual")}
        return epilogue(self.activation, bool(self.up_format), **usual)

    def _formats(self, *fields: str) -> None:
        for field in fields:
            if (given := getattr(self, field)) is not None:
                names = given if isinstance(given, tuple) else (given,)
                self._set(
                    field, tuple(n if n == UNPACKED else formats.resolve(n).name for n in names)
                )

    def _input(self, x: Tensor | Staged, norm: Tensor | None) -> None:
        if not isinstance(x, Staged):  # The planner made a Staged x for this matmul.
            self._tensor("x", x, (..., self.in_features), [self.dtype])
        if (norm is None) != (self.norm_eps is None):
            raise self._fail("the weight `norm` and norm_eps go together; give both or neither")
        if norm is not None:
            self._tensor("norm", norm, (self.in_features,))

    def _weight(self, name: str, weight: object, shape: Shape, planned: object) -> None:
        if format_of(weight) != planned:
            raise self._fail(
                f"{name} has format {format_of(weight)}, but the plan is for {planned}"
            )
        if not isinstance(weight, Packed):
            self._tensor(name, weight, shape, [self.dtype])
        elif weight.shape != shape:
            raise self._fail(f"{name} has shape {weight.shape}, but must be {shape}")


def format_of(weight: object) -> tuple[str, ...] | None:
    if weight is None:
        return None
    return weight.formats if isinstance(weight, Packed) else (UNPACKED,)


@dataclass(frozen=True, kw_only=True)
class Linear(FusedProduct, Product):
    """`activation(scale * x @ weight.T + bias) * (x @ up.T) + residual`. Most are optional."""

    out_features: int

    operands = ("x", "weight", "up", "norm", "scale", "bias", "residual")
    required = 2
    in_place = ("residual",)

    def _validate(self) -> None:
        super()._validate()
        self._counts("out_features")

    def result(
        self,
        x: Tensor | Staged,
        weight: Packed | Tensor,
        up: Packed | Tensor | None = None,
        norm: Tensor | None = None,
        scale: Tensor | float = 1,
        bias: Tensor | None = None,
        residual: Tensor | None = None,
        **terms: Any,
    ) -> Result:
        self._input(x, norm)
        self._weight("weight", weight, (self.out_features, self.in_features), self.format)
        if up is not None or self.up_format:
            self._weight("up", up, (self.out_features, self.in_features), self.up_format)
        shape = (*x.shape[:-1], self.out_features)
        if isinstance(scale, Tensor):
            self._tensor("scale", scale, (self.out_features,))
        else:
            self._number("scale", scale)
        if bias is not None:
            self._tensor("bias", bias, (self.out_features,))
        if residual is not None:
            self._tensor("residual", residual, shape)
        self._terms(terms, shape)
        return Result(shape, self.dtype)

    def epilogue_for(self, **operands: Any) -> Epilogue:
        return super().epilogue_for(**operands).then(self.epilogue, operands)

    def reference(
        self,
        x: Array,
        weight: Array,
        up: Any = None,
        norm: Any = None,
        **rest: Any,
    ) -> Any:
        if self.norm_eps is not None:
            x = Norm(dim=self.in_features, eps=self.norm_eps).reference(x, norm)
        function, given = self.epilogue_for(**rest)
        return program.reference(function, x @ weight.T, 0 if up is None else x @ up.T, *given)


@dataclass(frozen=True, kw_only=True)
class GatedMLP(FusedProduct):
    """`(activation(x @ gate.T) * (x @ up.T)) @ down.T + residual`.

    `format` is that of `gate`, and by default of the other two.
    """

    hidden_features: int
    down_format: Any = None
    activation: str | None = "silu"

    operands = ("x", "gate", "up", "down", "norm", "residual")
    required = 4
    in_place = ("x", "residual")

    def _validate(self) -> None:
        self._set("up_format", self.up_format or self.format)
        self._set("down_format", self.down_format or self.format)
        super()._validate()
        self._counts("hidden_features")
        self._formats("down_format")

    def result(
        self,
        x: Tensor,
        gate: Packed | Tensor,
        up: Packed | Tensor,
        down: Packed | Tensor,
        norm: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Result:
        self._input(x, norm)
        widening = (self.hidden_features, self.in_features)
        self._weight("gate", gate, widening, self.format)
        self._weight("up", up, widening, self.up_format)
        self._weight("down", down, widening[::-1], self.down_format)
        if residual is not None:
            self._tensor("residual", residual, x.shape)
        return Result(x.shape, self.dtype)

    def halves(self) -> tuple[Linear, Linear]:
        """The two matmuls. The second is planned for a float32 x, unless `down` is a Tensor."""
        widen = Linear(
            in_features=self.in_features,
            out_features=self.hidden_features,
            format=self.format,
            up_format=self.up_format,
            activation=self.activation,
            norm_eps=self.norm_eps,
            dtype=self.dtype,
            phase=self.phase,
            numerics=self.numerics,
        )
        narrow = Linear(
            in_features=self.hidden_features,
            out_features=self.in_features,
            format=self.down_format,
            dtype=self.dtype if self.down_format == (UNPACKED,) else "float32",
            phase=self.phase,
            numerics=self.numerics,
        )
        return widen, narrow

    def reference(
        self, x: Array, gate: Array, up: Array, down: Array, norm: Any = None, residual: Any = 0
    ) -> Any:
        widen, narrow = self.halves()
        return narrow.reference(widen.reference(x, gate, up, norm), down, residual=residual)
