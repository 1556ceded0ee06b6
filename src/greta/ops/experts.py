"""The steps of a mixture of experts, from which a model's layers are built."""

from typing import Any

from greta.expressions import Function
from greta.intents import ExpertLinear, Mix, Numerics, Phase, Route
from greta.intents.products import format_of
from greta.ops.planner import plan
from greta.ops.weight import Weight
from greta.runtime.tensor import Tensor


def route(
    intent: Route, logits: Tensor, bias: Tensor | None = None, scales: Tensor | None = None
) -> tuple[Tensor, Tensor]:
    """The chosen experts and their routing weights, each [rows, top_k]."""
    choices, shares = plan(intent, logits.device)(logits, bias, scales)
    return choices, shares


def expert_linear(
    x: Tensor,
    choices: Tensor,
    weight: Weight,
    up: Weight | None = None,
    *,
    activation: str | None = None,
    combine: Function | None = None,
    norm: Tensor | None = None,
    eps: float | None = None,
    phase: Phase,
    numerics: Numerics = "invariant",
    **terms: Any,
) -> Tensor:
    experts, out_features, in_features = weight.shape
    intent = ExpertLinear(
        in_features=in_features,
        out_features=out_features,
        experts=experts,
        top_k=choices.shape[1],
        format=format_of(weight),
        up_format=format_of(up),
        activation=activation,
        combine=combine,
        norm_eps=eps,
        phase=phase,
        numerics=numerics,
    )
    result: Tensor = plan(intent, x.device)(x, choices, weight, up, norm, **terms)
    return result


def mix(
    x: Tensor,
    shares: Tensor | None,
    residual: Tensor | None = None,
    out: Tensor | None = None,
    *,
    numerics: Numerics = "invariant",
) -> Tensor:
    _, top_k, dim = x.shape
    return plan(Mix(dim=dim, top_k=top_k, numerics=numerics), x.device)(
        x, shares, residual, out=out
    )
