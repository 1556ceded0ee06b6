"""Mixture-of-experts routing and mixing on CUDA and HIP. The matmuls are in products.py."""

from greta.intents import Mix, Route
from greta.kernels import operands, routing
from greta.kernels.operands import dense, next_power_of_two, tiles
from greta.kernels.table import Encoder, Kernel, with_portable
from greta.kernels.triton.launch import Options, Varying, launch
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_MIX_BLOCK = 256


def _route(work: Encoder, intent: Route, out: tuple[Tensor, Tensor], **given: Tensor) -> None:
    s = routing.route(work, intent, out, **given)
    launch(
        work,
        "experts.route",
        len(s.logits),
        Options(warps=1),
        logits=s.logits,
        stride=Varying(s.logits.strides[0]),
        bias=s.bias,
        scales=s.scales,
        choices=Out(out[0]),
        shares=Out(out[1]),
        experts=Varying(s.experts),
        top_k=Varying(s.top_k),
        GROUPS=s.groups,
        TOP_GROUPS=s.top_groups,
        SIGMOID=s.sigmoid,
        RENORMALIZE=intent.renormalize,
        LEAST_TOTAL=s.least_total,
        PORTABLE=intent.numerics == "portable",
        BLOCK=next_power_of_two(s.experts, 64),
    )


def _mix(
    work: Encoder,
    intent: Mix,
    out: Tensor,
    x: Tensor,
    shares: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    residual = None if residual is None else operands.rows(work, residual)
    launch(
        work,
        "experts.mix",
        len(x) * tiles(intent.dim, _MIX_BLOCK),
        Options(warps=2, registers=128),
        x=dense(work, x, x.dtype),
        shares=dense(work, shares, intent.dtype),
        residual=residual,
        residual_stride=None if residual is None else residual.strides[0],
        out=Out(out),
        dim=intent.dim,
        TOP_K=intent.top_k,
        PORTABLE=intent.numerics == "portable",
        BLOCK=_MIX_BLOCK,
    )


KERNELS = with_portable(
    Kernel(Route, "route", "vector", "one warp a row, in float32", _route),
    Kernel(Mix, "mix", "vector", "one pass, in float32", _mix),
)
