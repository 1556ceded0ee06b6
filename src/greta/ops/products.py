"""Matrix products. A result has its input's type, or that of `out`."""

from greta.intents import GEMM, GatedMLP, Linear, MixtureOfExperts, Numerics, Phase
from greta.intents.products import format_of
from greta.ops.describe import shape_of, weight_shape
from greta.ops.planner import plan
from greta.ops.replay import op
from greta.ops.weight import Weight
from greta.runtime.stream import Stream
from greta.runtime.tensor import Tensor


@op
def gemm(
    a: Tensor,
    b: Tensor,
    *,
    alpha: float = 1,
    beta: float = 0,
    phase: Phase = "prefill",
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """`alpha * a @ b + beta * out`, for a [..., m, k] and b [..., k, n] with any strides."""
    k, n = shape_of("gemm", "a", a, "..., m, k")[-1], shape_of("gemm", "b", b, "..., k, n")[-1]
    intent = GEMM(n=n, k=k, dtype=a.dtype, phase=phase, numerics=numerics)
    return plan(intent, a.device)(a, b, alpha, beta, out=out, stream=stream)


@op
def linear(
    x: Tensor,
    weight: Weight | Tensor,
    bias: Tensor | None = None,
    *,
    scale: Tensor | float | None = None,
    activation: str | None = None,
    residual: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 1e-5,
    phase: Phase = "prefill",
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """`activation(scale * x @ weight.T + bias) + residual`, for x [..., in] and weight [out, in].

    `scale` is a number or [out]. `activation` is a name such as "silu" or "gelu". With
    `norm`, x is first replaced by `rms_norm(x, norm, eps)`.
    """
    shape_of("linear", "x", x)
    out_features, in_features = weight_shape("linear", "weight", weight)
    intent = Linear(
        in_features=in_features,
        out_features=out_features,
        format=format_of(weight),
        activation=activation,
        norm_eps=None if norm is None else eps,
        dtype=x.dtype,
        phase=phase,
        numerics=numerics,
    )
    return plan(intent, x.device)(
        x, weight, norm=norm, scale=scale, bias=bias, residual=residual, out=out, stream=stream
    )


@op
def gated_mlp(
    x: Tensor,
    gate: Weight | Tensor,
    up: Weight | Tensor,
    down: Weight | Tensor,
    *,
    activation: str | None = "silu",
    residual: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 1e-5,
    phase: Phase = "prefill",
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """`(activation(x @ gate.T) * (x @ up.T)) @ down.T + residual`, with `norm` as in `linear`."""
    shape_of("gated_mlp", "x", x)
    hidden_features, in_features = weight_shape("gated_mlp", "gate", gate)
    intent = GatedMLP(
        in_features=in_features,
        hidden_features=hidden_features,
        format=format_of(gate),
        up_format=format_of(up),
        down_format=format_of(down),
        activation=activation,
        norm_eps=None if norm is None else eps,
        dtype=x.dtype,
        phase=phase,
        numerics=numerics,
    )
    return plan(intent, x.device)(x, gate, up, down, norm, residual, out=out, stream=stream)


@op
def mixture_of_experts(
    x: Tensor,
    router: Weight,
    gate: Weight,
    up: Weight,
    down: Weight,
    *,
    top_k: int,
    renormalize: bool = True,
    activation: str | None = "silu",
    residual: Tensor | None = None,
    norm: Tensor | None = None,
    eps: float = 1e-5,
    phase: Phase = "prefill",
    numerics: Numerics = "invariant",
    out: Tensor | None = None,
    stream: Stream | None = None,
) -> Tensor:
    """`gated_mlp` with weights [experts, out, in], and each row routed to `top_k` experts.

    The experts' results are weighted by `softmax(x @ router.T)`. With `renormalize`, the chosen
    experts' weights are rescaled to sum to 1. Routing stays on the device, so a graph can hold it.
    """
    shape_of("mixture_of_experts", "x", x)
    experts, hidden, width = weight_shape("mixture_of_experts", "gate", gate, "experts, out, in")
    intent = MixtureOfExperts(
        in_features=width,
        hidden_features=hidden,
        experts=experts,
        top_k=top_k,
        renormalize=renormalize,
        router_format=format_of(router) or "f32",
        format=format_of(gate),
        up_format=format_of(up),
        down_format=format_of(down),
        activation=activation,
        norm_eps=None if norm is None else eps,
        dtype=x.dtype,
        phase=phase,
        numerics=numerics,
    )
    return plan(intent, x.device)(x, router, gate, up, down, norm, residual, out=out, stream=stream)
