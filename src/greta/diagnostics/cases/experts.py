"""A mixture of experts, and its steps."""

from typing import Any

import numpy as np

from greta.diagnostics.cases.table import PHASES, Case, Draw, case, ints
from greta.expressions import function
from greta.expressions.functions import sigmoid
from greta.intents import ExpertLinear, Mix, MixtureOfExperts, Phase, Route


@case("decode-bf16", phase=PHASES, format=("bf16", "q4_k"))
def experts(r: Draw, phase: Phase, format: str) -> Case:
    """In bf16, one expert has more rows than any tile, one has a single row, and one has none."""
    choices = ints([[3, 0]] * 3 + [[1, 3]] + [[0, 3]] * (96 if phase == "prefill" else 2))
    choices, inputs, depth = (choices, 1, 40) if format == "bf16" else (choices[3:4], 2, 256)
    return Case(
        ExpertLinear(
            in_features=depth, out_features=33, experts=4, top_k=2, format=format, phase=phase
        ),
        x=r.floats(len(choices), inputs, depth),
        choices=choices,
        weight=r.weight(format, 33, depth, experts=4),
    )


@case(phase=PHASES)
def experts_with_biases(r: Draw, phase: Phase) -> Case:
    """Each (row, expert) pair has its own biases, as columns of a wider tensor. A norm is first."""
    biases = r.floats(3, 2, 80)
    return Case(
        ExpertLinear(
            in_features=64,
            out_features=40,
            experts=4,
            top_k=2,
            format="mxfp4",
            up_format="mxfp4",
            norm_eps=1e-5,
            combine=function(lambda y, z, first, second: sigmoid(y + first) * (z + second)),
            phase=phase,
        ),
        x=r.floats(3, 1, 64),
        choices=ints([[3, 0], [1, 3], [0, 3]]),
        weight=r.weight("mxfp4", 40, 64, experts=4),
        up=r.weight("mxfp4", 40, 64, experts=4),
        norm=r.floats(64),
        first=biases[..., :40],
        second=biases[..., 40:],
    )


@case(phase=PHASES, up=("q4_0", "bf16"))
def mixture(r: Draw, phase: Phase, up: str) -> Case:
    alike = up == "q4_0"
    dtype = "float32" if alike else "bfloat16"
    return Case(
        MixtureOfExperts(
            in_features=64,
            hidden_features=40,
            experts=13,
            top_k=3,
            renormalize=alike,
            format="q4_0",
            up_format=up,
            down_format="bf16",
            norm_eps=1e-5 if alike else None,
            dtype=dtype,
            phase=phase,
        ),
        out=None,
        written=(),
        x=r.floats(2, 2, 64, dtype=dtype),
        router=r.weight("f32", 13, 64),
        gate=r.weight("q4_0", 40, 64, experts=13),
        up=r.weight(up, 40, 64, experts=13),
        down=r.weight("bf16", 64, 40, experts=13),
        **(dict(norm=r.floats(64), residual=r.floats(2, 2, 64)) if alike else {}),
    )


@case("True", renormalize=(False, True))
def route(r: Draw, renormalize: bool) -> Case:
    return Case(
        Route(experts=130, top_k=8, renormalize=renormalize), logits=r.floats(3, 130, scale=3)
    )


@case()
def route_to_one_expert(r: Draw) -> Case:
    return Case(Route(experts=1, top_k=1, scoring="sigmoid"), logits=r.floats(3, 1, scale=3))


@case("sigmoid-True", scoring=("softmax", "sigmoid"), renormalize=(False, True))
def route_by_groups(r: Draw, scoring: Any, renormalize: bool) -> Case:
    choosing: dict[str, Any] = dict(experts=72, top_k=5, groups=6, top_groups=2)
    return Case(
        Route(scoring=scoring, renormalize=renormalize, **choosing),
        logits=r.floats(4, 72, scale=3),
        bias=r.floats(72),
        scales=r.floats(72),
    )


@case()
def route_awkward(r: Draw) -> Case:
    nan, inf = np.nan, np.inf
    logits = [[1, 5, 1, 5], [-0.0, 0, -inf, -inf], [0, nan, inf, 2], [-1e4, 1e4, 0, 1]]
    return Case(Route(experts=4, top_k=3), logits=np.array(logits, np.float32))


@case("")
def mix(r: Draw) -> Case:
    return Case(
        Mix(dim=300, top_k=3),
        x=r.floats(2, 3, 300),
        shares=r.floats(3, 2).T,
        residual=r.floats(2, 300, dtype="bfloat16"),
        out=r.floats(2, 300, dtype="float16"),
    )


@case("")
def mix_without_shares(r: Draw) -> Case:
    return Case(Mix(dim=96, top_k=1), x=r.floats(4, 1, 96), residual=r.floats(4, 96))
