"""Mixture-of-experts feed-forward blocks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

from greta.expressions import Expr, Function, function
from greta.expressions.functions import maximum, minimum, sigmoid
from greta.intents import Route
from greta.intents.experts import SHARED_GATE
from greta.llm.layers.base import FEED_FORWARD_NORMS, Fused, Sublayer
from greta.llm.layers.feed_forward import MATRICES, MLP
from greta.llm.layers.forward import Inputs, Pass
from greta.llm.layers.norms import Options, RMSNorm
from greta.llm.layers.tensors import (
    Converted,
    ExpertProjections,
    Floats,
    Projections,
    Table,
    Wanted,
    Weights,
)
from greta.ops.elementwise import add
from greta.ops.experts import expert_linear, mix, route
from greta.ops.fuse import fuse
from greta.ops.maths import sigmoid as sigmoid_of
from greta.ops.products import gated_mlp
from greta.ops.rows import embedding
from greta.runtime.tensor import Tensor

_Sum: TypeAlias = Callable[[Tensor | None, Tensor | None], Tensor]  # takes the residual and `out`

_SHARED = tuple(f"{name}_shexp" for name in MATRICES)
_STACKS = tuple(f"{name}_exps" for name in MATRICES)
_PLUS_BIAS = function(lambda y, unused, bias: y + bias)


@fuse
def _add_gated(residual: Tensor, x: Tensor, gate: Tensor) -> Tensor:
    return residual + x * sigmoid_of(gate)


def _add_shared(x: Tensor, logit: Tensor, residual: Tensor | None, run: Pass) -> Tensor:
    """`residual + x * sigmoid(logit)`. It may overwrite x."""
    if run.numerics == "invariant":
        _add_gated(0 if residual is None else residual, x, logit, out=x)
        return x
    # Tensor maths has no portable mode, so this takes two launches instead of one.
    _, share = route(replace(SHARED_GATE, numerics=run.numerics), logit)
    return mix(x[:, None], share, residual, numerics=run.numerics)


def _how(run: Pass) -> Options:
    return {"phase": run.phase, "numerics": run.numerics}


@dataclass(frozen=True, kw_only=True)
class Experts(Sublayer):
    """Each token runs the gated MLPs that a router selects, and the shared expert, if any."""

    width: int  # of one expert
    activation: str
    routing: Route
    router_bias: bool = False
    # It affects which experts are selected, but not their routing weights.
    choice_bias: bool = False
    share_scale: float = 1
    shared_width: int = 0
    shared_gate: bool = False  # The shared expert is weighted by the sigmoid of its own logit.

    norm_names: tuple[str, str, str] = FEED_FORWARD_NORMS

    @property
    def expert_tensors(self) -> tuple[str, ...]:
        return _STACKS

    def own_tensors(self, hidden: int) -> Iterator[Wanted]:
        count, logits = self.routing.experts, {"ffn_gate_inp": self.routing.experts}
        if self.shared_gate:
            logits["ffn_gate_inp_shexp"], name = 1, "ffn_gate_inp_shexp.weight"
            yield Converted(name, (hidden,), lambda row: {name: row[None]})
        # A near tie between two experts depends on the router's last bits.
        yield Projections(logits, hidden, self.router_bias, "router", stacked=True, exact=True)
        inward = dict.fromkeys(MATRICES[:2], self.width)
        yield ExpertProjections(count, inward, hidden, fused="ffn_gate_up")
        yield ExpertProjections(count, {"ffn_down": hidden}, self.width)
        if self.choice_bias:
            yield Floats("choice_bias", {"exp_probs_b.bias": (count,)})
        if self.share_scale != 1:
            yield Table("share_scales", (self.share_scale,) * count)
        if self.shared_width:
            yield Projections(dict.fromkeys(_SHARED[:2], self.shared_width), hidden)
            yield Projections({_SHARED[2]: hidden}, self.shared_width)

    def activations(self, hidden: int) -> int:
        return (self.width + hidden) * self.routing.top_k + self.shared_width

    def bytes_read(self, w: Weights) -> int:
        idle = 1 - self.routing.top_k / self.routing.experts
        stacks = (matrix for matrix in w.matrices.values() if len(matrix.shape) == 3)
        return super().bytes_read(w) - round(idle * sum(stack.nbytes for stack in stacks))

    def forward(
        self, x: Tensor, w: Weights, state: None, inputs: Inputs, run: Pass, fused: Fused
    ) -> Tensor:
        """Adjacent launches run concurrently if they are independent. So the shared expert is
        launched before the routing, and its gate after the routed experts' matmuls."""
        rows, first = x.reshape(-1, x.shape[-1]), fused.first
        last = {name: y.reshape(rows.shape) for name, y in fused.last.items()}
        residual, logits = last.get("residual"), run.project(rows, w, "router", **first)
        if self.shared_width:
            gate, up, down = (w.matrices[name] for name in _SHARED)
            options: Options = first | _how(run) | {"activation": self.activation}
            options["residual"] = None if self.shared_gate else residual
            shared = gated_mlp(rows, gate, up, down, **options)
        routed = self._routed(rows, first, logits, w, run)
        if self.shared_gate:
            shared = _add_shared(shared, logits[:, -1:], residual, run)
        return routed(shared if self.shared_width else residual, last.get("out")).reshape(x.shape)

    def _routed(self, x: Tensor, norm: Options, logits: Tensor, w: Weights, run: Pass) -> _Sum:
        """Run the selected experts. Returns a function that sums their results with a residual."""
        vectors = (w.vectors.get(name) for name in ("choice_bias", "share_scales"))
        routing = replace(self.routing, numerics=run.numerics)
        choices, shares = route(routing, logits[:, : routing.experts], *vectors)
        summed = partial(mix, numerics=run.numerics)
        if w.matrices[_STACKS[0]].device is x.device:
            return partial(summed, self._each(x[:, None], norm, choices, w, run), shares)
        # Only the sum comes back from the experts' device, and the residual stream stays here.
        assert run.relay
        home, gain = run.relay.place, [norm["norm"]] if norm else []
        x, choices, shares, *gain = run.relay.carry(-1, x, choices, shares, *gain)
        each = self._each(x[:, None], norm and norm | {"norm": gain[0]}, choices, w, run)
        (y,) = run.relay.carry(home, summed(each, shares))
        # Unlike `add`, a `mix` of one term adds the residual with the same bits as on one device.
        return lambda residual, out: (
            y if residual is None else summed(y[:, None], None, residual, out)
        )

    def _each(self, x: Tensor, norm: Options, choices: Tensor, w: Weights, run: Pass) -> Tensor:
        """The results of the chosen experts: [rows, top_k, hidden]."""
        gate, up, down = (w.matrices[name] for name in _STACKS)
        options: Options = norm | {"activation": self.activation}
        wide = expert_linear(x, choices, gate, up, **options, **_how(run))
        return expert_linear(wide, choices, down, **_how(run))


@dataclass(frozen=True, kw_only=True)
class ClampedExperts(Experts):
    """gpt-oss's experts, which have biases, and a SwiGLU whose inputs are clamped."""

    limit: float
    sharpness: float

    @property
    def expert_tensors(self) -> tuple[str, ...]:
        return (*_STACKS, "biases")

    def own_tensors(self, hidden: int) -> Iterator[Wanted]:
        count = self.routing.experts
        for kind, rest in (("weight", (hidden,)), ("bias", ())):
            shape = (count, 2 * self.width, *rest)
            yield Converted(f"ffn_paired_exps.{kind}", shape, _unpairing(kind))
        yield from super().own_tensors(hidden)
        sizes = zip(MATRICES, (self.width, self.width, hidden), strict=True)
        yield Floats("biases", {f"{name}_exps.bias": (count, size) for name, size in sizes})

    def activations(self, hidden: int) -> int:
        return super().activations(hidden) + (2 * self.width + hidden) * self.routing.top_k

    @cached_property
    def _swiglu(self) -> Function:
        def swiglu(gate: Expr, up: Expr, gate_bias: Expr, up_bias: Expr) -> Expr:
            gate = minimum(gate + gate_bias, self.limit)
            up = maximum(minimum(up + up_bias, self.limit), -self.limit)
            return gate * sigmoid(gate * self.sharpness) * (up + 1)

        return function(swiglu)

    def _each(self, x: Tensor, norm: Options, choices: Tensor, w: Weights, run: Pass) -> Tensor:
        gate, up, down = (w.matrices[name] for name in _STACKS)
        biases, n = embedding(choices, w.vectors["biases"]), self.width
        terms: Options = {"gate_bias": biases[..., :n], "up_bias": biases[..., n : 2 * n], **norm}
        wide = expert_linear(x, choices, gate, up, combine=self._swiglu, **terms, **_how(run))
        bias = biases[..., 2 * n :]
        return expert_linear(wide, choices, down, combine=_PLUS_BIAS, bias=bias, **_how(run))


def _unpairing(kind: str) -> Any:
    """A conversion for a tensor whose gate and up rows are interleaved."""
    return lambda x: {f"ffn_gate_exps.{kind}": x[:, ::2], f"ffn_up_exps.{kind}": x[:, 1::2]}


@dataclass(frozen=True, kw_only=True)
class ExpertsBesideMLP(Experts):
    """Gemma 4's experts beside a dense MLP. The MLP, the router and the experts each have a
    norm."""

    dense: MLP
    norm: RMSNorm
    learned_scales: bool = True  # Each expert's routing weight has a learned scale.

    def own_tensors(self, hidden: int) -> Iterator[Wanted]:
        yield from super().own_tensors(hidden)
        yield from self.dense.own_tensors(hidden)
        yield Floats("router_norm", {"ffn_gate_inp.scale": (hidden,)})
        if self.learned_scales:
            yield Floats("share_scales", {"ffn_down_exps.scale": (self.routing.experts,)})
        for name in ("ffn_norm", "post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2"):
            yield self.norm.tensor(name, hidden)

    def activations(self, hidden: int) -> int:
        return super().activations(hidden) + self.dense.activations(hidden)

    def forward(
        self, x: Tensor, w: Weights, state: None, inputs: Inputs, run: Pass, fused: Fused
    ) -> Tensor:
        assert not fused.last, "the block has a norm after it"
        rows, norm = x.reshape(-1, x.shape[-1]), self.norm
        _, first = norm.before_product(rows, w, "ffn_norm", run)
        dense = self.dense.forward(rows, w, state, inputs, run, Fused(first, {}))
        _, first = norm.before_product(rows, w, "router_norm", run)
        logits = run.project(rows, w, "router", scale=x.shape[-1] ** -0.5, **first)
        _, first = norm.before_product(rows, w, "pre_ffw_norm_2", run)
        sparse = self._routed(rows, first, logits, w, run)(None, None)
        both = norm(dense, w, "post_ffw_norm_1", run), norm(sparse, w, "post_ffw_norm_2", run)
        return add(*both).reshape(x.shape)
