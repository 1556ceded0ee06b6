"""A mixture of experts, and the steps that it is composed of."""

from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from greta import dtypes
from greta.dtypes import Array
from greta.expressions import Function, program
from greta.intents.base import Result, Summing
from greta.intents.epilogue import Epilogue
from greta.intents.formats import Packed
from greta.intents.products import UNPACKED, FusedProduct, Linear
from greta.intents.rows import Norm, Softmax
from greta.runtime.tensor import Tensor

MAX_EXPERTS = 1024
LEAST_TOTAL = 1e-20  # added to a sum of sigmoids, which may all have underflowed to 0


@dataclass(frozen=True, kw_only=True)
class _Choosing(Summing):
    experts: int
    top_k: int  # experts per row

    def _validate(self) -> None:
        super()._validate()
        self._counts("experts", "top_k")
        if self.experts > MAX_EXPERTS:
            raise self._fail(f"there are {self.experts} experts, but can be at most {MAX_EXPERTS}")
        if self.top_k > self.experts:
            raise self._fail(f"top_k is {self.top_k}, but there are only {self.experts} experts")


@dataclass(frozen=True, kw_only=True)
class Route(_Choosing):
    """The `top_k` experts of each row of logits [rows, experts], best first, as int32.

    Experts are ranked by the logit, or by its sigmoid, plus `bias`. A tie goes to the lower index,
    and NaN counts as +inf, so a row's choices are always distinct. With `groups`, only the best
    `top_groups` groups are eligible, ranked by the sum of their two best experts.

    The second result is the routing weights (shares), computed without the bias: the softmax over
    all experts, or the sigmoid. `renormalize` rescales a row's shares to sum to 1. Each is then
    multiplied by its expert's entry in `scales`.
    """

    renormalize: bool = True
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    groups: int = 1
    top_groups: int = 1

    operands = ("logits", "bias", "scales")
    required = 1
    element_types = (dtypes.float32,)

    def _validate(self) -> None:
        super()._validate()
        self._counts("groups", "top_groups")
        self._choice("scoring", self.scoring, ("softmax", "sigmoid"))
        size, rest = divmod(self.experts, self.groups)
        if self.grouped and (rest or size < 2 or self.top_groups * size < self.top_k):
            raise self._fail(
                f"cannot take {self.top_k} of {self.experts} experts from {self.top_groups} of "
                f"{self.groups} equal groups"
            )

    @property
    def grouped(self) -> bool:
        return self.top_groups < self.groups

    def result(
        self, logits: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
    ) -> tuple[Result, ...]:
        self._tensor("logits", logits, ("rows", self.experts), [self.dtype])
        for name, vector in (("bias", bias), ("scales", scales)):
            if vector is not None:
                self._tensor(name, vector, (self.experts,), [self.dtype])
        shape = (len(logits), self.top_k)
        return tuple(Result(shape, dtype, [dtype]) for dtype in (dtypes.int32, dtypes.float32))

    def ranked(self, keys: Array) -> Array:
        """Each row's experts, best first. A group's sum is in the type of the keys."""
        if self.grouped:
            by_group = _as_ranked(keys).reshape(len(keys), self.groups, -1)
            ranks = _order(np.sort(by_group)[..., -2:].sum(-1)).argsort()
            kept = np.where(ranks[..., None] < self.top_groups, by_group, -np.inf)
            keys = kept.reshape(keys.shape)
        return _order(keys)

    def reference(self, logits: Array, bias: Any = 0, scales: Any = None) -> Any:
        with np.errstate(all="ignore"):
            scores = 1 / (1 + np.exp(-logits)) if self.scoring == "sigmoid" else logits
            order = self.ranked(scores + bias)
            rivals = np.take_along_axis(scores, order, 1)
            rivals = rivals[:, : self.top_k if self.renormalize else None]
            if self.scoring == "softmax":
                rivals = Softmax(dim=rivals.shape[1]).reference(rivals)
            elif self.renormalize:
                rivals = rivals / (rivals.sum(1, keepdims=True) + LEAST_TOTAL)
        choices = order[:, : self.top_k]
        return choices, rivals[:, : self.top_k] * (1 if scales is None else scales[choices])


# A shared expert's share is the sigmoid of its own logit.
SHARED_GATE = Route(experts=1, top_k=1, scoring="sigmoid", renormalize=False)


def _as_ranked(keys: Array) -> Array:
    return np.where(np.isnan(keys), np.inf, keys)


def _order(keys: Array) -> Array:
    return np.argsort(-_as_ranked(keys), axis=1, kind="stable")


@dataclass(frozen=True, kw_only=True)
class ExpertLinear(_Choosing, FusedProduct):
    """`activation(x @ weight[e].T) * (x @ up[e].T)` for each e of `choices` [rows, top_k].

    x is [rows, top_k, in], or [rows, 1, in] if a row's experts share one input. The choices come
    from `Route`, so they are in range.

    `combine` takes the place of the activation and the gating. Its inputs are the two accumulators,
    and then further operands of the result's shape.
    """

    out_features: int
    combine: Function | None = None

    operands = ("x", "choices", "weight", "up", "norm")
    required = 3
    element_types = (dtypes.float32,)

    def _validate(self) -> None:
        super()._validate()
        self._counts("out_features")
        if UNPACKED in (*self.format, *(self.up_format or ())):
            raise self._fail("experts must be a greta.Weight, not a plain Tensor")
        if self.combine:
            self._set("operands", (*self.operands, *self.combine.names[2:]))

    def epilogue_for(self, **operands: Any) -> Epilogue:
        if not self.combine:
            return super().epilogue_for()
        return Epilogue(self.combine, tuple(operands[name] for name in self.combine.names[2:]))

    def result(
        self,
        x: Tensor,
        choices: Tensor,
        weight: Packed,
        up: Packed | None = None,
        norm: Tensor | None = None,
        **terms: Any,
    ) -> Result:
        self._input(x, norm)
        self._tensor("choices", choices, ("rows", self.top_k), [dtypes.int32])
        self._tensor("x", x, (len(choices), "top_k", self.in_features), [self.dtype])
        self._choice("the second axis of x", x.shape[1], (1, self.top_k))
        shape = (self.experts, self.out_features, self.in_features)
        self._weight("weight", weight, shape, self.format)
        if up is not None or self.up_format:
            self._weight("up", up, shape, self.up_format)
        for name in self.combine.names[2:] if self.combine else ():
            self._tensor(name, terms.get(name), (*choices.shape, self.out_features))
        return Result((*choices.shape, self.out_features), self.dtype, [self.dtype])

    def reference(
        self,
        x: Array,
        choices: Array,
        weight: Array,
        up: Any = None,
        norm: Any = None,
        **terms: Any,
    ) -> Any:
        if self.norm_eps is not None:
            x = Norm(dim=self.in_features, eps=self.norm_eps).reference(x, norm)

        def product(stack: Array) -> Any:
            return (stack[choices] @ x[..., None])[..., 0]

        sums = product(weight), 0 if up is None else product(up)
        function, given = self.epilogue_for(**terms)
        return program.reference(function, *sums, *given)


@dataclass(frozen=True, kw_only=True)
class Mix(Summing):
    """The sum over r, in ascending order, of `shares[:, r] * x[:, r]`, and then `residual`.

    Without `shares`, each is 1.
    """

    dim: int
    top_k: int

    operands = ("x", "shares", "residual")
    required = 1
    in_place = ("residual",)
    element_types = (dtypes.float32,)

    def _validate(self) -> None:
        self._counts("dim", "top_k")

    def result(
        self, x: Tensor, shares: Tensor | None = None, residual: Tensor | None = None
    ) -> Result:
        self._tensor("x", x, ("rows", self.top_k, self.dim), [self.dtype])
        if shares is not None:
            self._tensor("shares", shares, x.shape[:2], [self.dtype])
        if residual is not None:
            self._tensor("residual", residual, (len(x), self.dim))
        return Result((len(x), self.dim), self.dtype)

    def reference(self, x: Array, shares: Any = 1, residual: Any = 0) -> Any:
        return (np.asarray(shares)[..., None] * x).sum(axis=1) + residual


@dataclass(frozen=True, kw_only=True)
class MixtureOfExperts(_Choosing, FusedProduct):
    """For each row, the gated MLPs that `Route` picks from `x @ router.T`, weighted and summed.

    `format` is that of `gate`, and by default of `up` and `down`.
    """

    hidden_features: int
    renormalize: bool = True
    router_format: Any = "f32"
    down_format: Any = None
    activation: str | None = "silu"

    operands = ("x", "router", "gate", "up", "down", "norm", "residual")
    required = 5
    in_place = ("x", "residual")

    def _validate(self) -> None:
        self._set("up_format", self.up_format or self.format)
        self._set("down_format", self.down_format or self.format)
        super()._validate()
        self._counts("hidden_features")
        self._choice("renormalize", self.renormalize, (False, True))
        self._formats("router_format", "down_format")
        if UNPACKED in (*self.router_format, *self.format, *self.up_format, *self.down_format):
            raise self._fail("router, gate, up and down must each be a greta.Weight")

    def result(
        self,
        x: Tensor,
        router: Packed,
        gate: Packed,
        up: Packed,
        down: Packed,
        norm: Tensor | None = None,
        residual: Tensor | None = None,
    ) -> Result:
        self._input(x, norm)
        experts, hidden, width = self.experts, self.hidden_features, self.in_features
        self._weight("router", router, (experts, width), self.router_format)
        self._weight("gate", gate, (experts, hidden, width), self.format)
        self._weight("up", up, (experts, hidden, width), self.up_format)
        self._weight("down", down, (experts, width, hidden), self.down_format)
        if residual is not None:
            self._tensor("residual", residual, x.shape)
        return Result(x.shape, self.dtype)

    def steps(self) -> tuple[Linear, Route, ExpertLinear, ExpertLinear, Mix]:
        """The intents that run after the norm. All tensors of floats between them are float32."""
        hidden, width = self.hidden_features, self.in_features
        choosing: dict[str, Any] = dict(
            experts=self.experts, top_k=self.top_k, numerics=self.numerics
        )
        return (
            Linear(
                in_features=width,
                out_features=self.experts,
                format=self.router_format,
                phase=self.phase,
                numerics=self.numerics,
            ),
            Route(renormalize=self.renormalize, **choosing),
            ExpertLinear(
                in_features=width,
                out_features=hidden,
                format=self.format,
                up_format=self.up_format,
                activation=self.activation,
                phase=self.phase,
                **choosing,
            ),
            ExpertLinear(
                in_features=hidden,
                out_features=width,
                format=self.down_format,
                phase=self.phase,
                **choosing,
            ),
            Mix(dim=width, top_k=self.top_k, numerics=self.numerics),
        )

    def reference(
        self,
        x: Array,
        router: Array,
        gate: Array,
        up: Array,
        down: Array,
        norm: Any = None,
        residual: Any = 0,
    ) -> Any:
        score, route, widen, narrow, mix = self.steps()
        rows = x.reshape(-1, self.in_features)
        if self.norm_eps is not None:
            rows = Norm(dim=self.in_features, eps=self.norm_eps).reference(rows, norm)
        choices, shares = route.reference(score.reference(rows, router))
        results = narrow.reference(widen.reference(rows[:, None], choices, gate, up), choices, down)
        return mix.reference(results, shares).reshape(x.shape) + residual
