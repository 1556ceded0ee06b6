"""The steps of a mixture of experts. Arrays come in their own types, and leave as float32."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from greta.dtypes import Array
from greta.expressions import function, program
from greta.expressions.functions import sigmoid
from greta.intents import ExpertLinear, Linear, MixtureOfExperts, Norm, Route
from greta.intents.experts import LEAST_TOTAL, SHARED_GATE
from greta.intents.formats import Encoded
from greta.intents.portable import ops
from greta.intents.portable.arithmetic import LOG2_E, PRIMITIVES, exp2, reciprocal, tidy, total

_SIGMOID = function(lambda x: sigmoid(x))


def route(intent: Route, logits: Array, bias: Any = 0, scales: Any = None) -> tuple[Array, Array]:
    """The choices and their shares. A NaN in any of a row's keys makes all of its shares NaN."""
    softmax, scores = intent.scoring == "softmax", tidy(logits)
    if not softmax:
        scores = tidy(program.portable(_SIGMOID, PRIMITIVES, scores))
    keys = tidy(scores + tidy(bias))
    choices = intent.ranked(keys)[:, : intent.top_k]

    rivals = np.full(keys.shape, not intent.renormalize)
    np.put_along_axis(rivals, choices, True, 1)
    weights = scores
    if softmax:
        peak = np.where(rivals, scores, -np.inf).max(1, keepdims=True)
        weights = exp2(np.where(rivals, scores - peak, -np.inf) * LOG2_E)
    if softmax or intent.renormalize:
        whole = total(np.where(rivals, weights, 0)) + np.float32(0 if softmax else LEAST_TOTAL)
        weights = tidy(weights * reciprocal(whole)[:, None])
    if scales is not None:
        weights = tidy(weights * tidy(scales))
    has_nan = np.isnan(keys).any(1, keepdims=True)
    return choices, np.where(has_nan, np.nan, np.take_along_axis(weights, choices, 1))


def expert_linear(
    intent: ExpertLinear,
    x: Array,
    choices: Array,
    weight: Sequence[Encoded],
    up: Sequence[Encoded] | None = None,
    gains: Array | None = None,
) -> Array:
    """Each pair of a row and an expert is that row's `linear` with that expert's matrices."""
    alone = Linear(
        in_features=intent.in_features,
        out_features=intent.out_features,
        activation=intent.activation,
        norm_eps=intent.norm_eps,
    )
    x = np.broadcast_to(x, (*choices.shape, intent.in_features))
    out = np.empty((*choices.shape, intent.out_features), np.float32)
    for e in np.unique(choices):
        out[choices == e] = ops.linear(
            alone, x[choices == e], weight[e], up[e] if up else None, gains
        )
    return out


def mix(x: Array, shares: Any = 1, residual: Any = 0) -> Array:
    """The weighted sum, with one accumulator, in rank order and without FMA."""
    terms = tidy(shares)[..., None] * tidy(x)
    sums = np.zeros_like(terms[:, 0])
    for rank in range(x.shape[1]):
        sums = sums + terms[:, rank]
    return tidy(tidy(sums) + tidy(residual))


def add_shared(x: Array, logit: Array, residual: Any = 0) -> Array:
    """A shared expert's result, times the sigmoid of its logit [rows, 1], plus the residual."""
    return mix(x[:, None], route(SHARED_GATE, logit)[1], residual)


def mixture(
    intent: MixtureOfExperts,
    x: Array,
    router: Encoded,
    gate: Sequence[Encoded],
    up: Sequence[Encoded],
    down: Sequence[Encoded],
    gains: Array | None = None,
    residual: Any = 0,
) -> Array:
    """For x [rows, in]."""
    score, routing, widen, narrow, _ = intent.steps()
    if intent.norm_eps is not None:
        x = ops.norm(Norm(dim=intent.in_features, eps=intent.norm_eps), x, gains)
    choices, shares = route(routing, ops.linear(score, x, router))
    wide = expert_linear(widen, x[:, None], choices, gate, up)
    return mix(expert_linear(narrow, wide, choices, down), shares, residual)
