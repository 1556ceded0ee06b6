"""The arguments of the kernels that choose experts and sum their results."""

from dataclasses import dataclass

from greta import dtypes, intents
from greta.intents.experts import LEAST_TOTAL
from greta.kernels.fields import (
    F32,
    U32,
    Floats,
    OptionalRows,
    OutFloats,
    OutInts,
    OutRows,
    Rows,
    Struct,
)
from greta.kernels.operands import dense, rows
from greta.kernels.table import Encoder
from greta.runtime.tensor import Tensor


@dataclass(kw_only=True)
class Route(Struct):
    logits: Rows
    choices: OutInts
    shares: OutFloats
    experts: U32
    top_k: U32
    # share = weight / (least_total + the sum of the `rivals` best experts' weights)
    rivals: U32
    least_total: F32
    sigmoid: U32
    groups: U32
    top_groups: U32
    bias: Floats
    scales: Floats


@dataclass(kw_only=True)
class Mix(Struct):
    x: Rows  # one row per (token, chosen expert) pair
    out: OutRows
    residual: OptionalRows
    shares: Floats  # the routing weights; if null, all are 1
    top_k: U32
    dim: U32


def route(
    work: Encoder,
    intent: intents.Route,
    out: tuple[Tensor, Tensor],
    logits: Tensor,
    bias: Tensor | None = None,
    scales: Tensor | None = None,
) -> Route:
    sigmoid = intent.scoring == "sigmoid"
    return Route(
        logits=rows(work, logits),
        choices=out[0],
        shares=out[1],
        experts=intent.experts,
        top_k=intent.top_k,
        rivals=intent.top_k if intent.renormalize else 0 if sigmoid else intent.experts,
        least_total=0 if not sigmoid else LEAST_TOTAL if intent.renormalize else 1,
        sigmoid=sigmoid,
        groups=intent.groups,
        top_groups=intent.top_groups,
        bias=dense(work, bias, dtypes.float32),
        scales=dense(work, scales, dtypes.float32),
    )


def mix(
    work: Encoder,
    intent: intents.Mix,
    out: Tensor,
    x: Tensor,
    shares: Tensor | None = None,
    residual: Tensor | None = None,
) -> Mix:
    return Mix(
        x=rows(work, x),
        out=out,
        residual=None if residual is None else rows(work, residual),
        shares=dense(work, shares, dtypes.float32),
        top_k=intent.top_k,
        dim=intent.dim,
    )
