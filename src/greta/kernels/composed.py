"""Fused intents that no kernel serves, as plainer ones on the same device."""

from dataclasses import replace
from typing import Any

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import GEMM, Elementwise, ExpertLinear, GatedMLP, Linear, MixtureOfExperts, Norm
from greta.intents.elementwise import Operation
from greta.intents.formats import Packed
from greta.intents.products import UNPACKED
from greta.kernels import objections, operands
from greta.kernels.table import Encoder, Kernel, with_portable
from greta.runtime.tensor import Tensor


def _after_norm(intent: Linear) -> Linear:
    packed = objections.to_packed_product(replace(intent, up_format=None)) is None
    return replace(intent, norm_eps=None, dtype=dtypes.float32 if packed else intent.dtype)


def _norm_first(
    work: Encoder, intent: Linear, out: Tensor, x: Tensor, norm: Tensor, **rest: Any
) -> None:
    assert intent.norm_eps is not None
    plain = _after_norm(intent)
    normalise = Norm(
        dim=intent.in_features, eps=intent.norm_eps, dtype=intent.dtype, numerics=intent.numerics
    )
    work.run(
        plain,
        out,
        x=work.run(normalise, work.empty(x.shape, plain.dtype), x=x, weight=norm),
        **rest,
    )


def _no_norm(intent: Linear, device: DeviceInfo) -> str | None:
    return "there is no norm to take out" if intent.norm_eps is None else None


def _products(intent: Linear) -> list[GEMM | Linear]:
    """The bare product with `weight`, and with `up` if there is one."""
    return [
        GEMM(n=intent.out_features, k=intent.in_features, dtype=intent.dtype, phase=intent.phase)
        if format == (UNPACKED,)
        else replace(intent, format=format, up_format=None, activation=None)
        for format in (intent.format, intent.up_format)
        if format
    ]


def _step_by_step(
    work: Encoder, intent: Linear, out: Tensor, x: Tensor, weight: Any, **rest: Any
) -> None:
    def product(plain: GEMM | Linear, matrix: Any) -> Tensor:
        sums = work.empty(out.shape, dtypes.float32)
        if isinstance(plain, GEMM):
            work.run(plain, operands.rows(work, sums), a=operands.rows(work, x), b=matrix.T)
        else:
            work.run(plain, sums, x=x, weight=matrix)
        return sums

    y, *up = map(product, _products(intent), (weight, rest.get("up")))
    steps: list[tuple[Operation, Any]] = [
        ("mul", rest.get("scale")),
        ("add", rest.get("bias")),
        ("copy", intent.activation),
        ("mul", up[0] if up else None),
        ("add", rest.get("residual")),
    ]
    for operation, operand in steps:
        if isinstance(operand, str):
            work.run(Elementwise(operation=operation, activation=operand), y, a=y)
        elif operand is not None:
            work.run(Elementwise(operation=operation), y, a=y, b=operand)
    work.run(Elementwise(operation="copy", dtype=out.dtype), out, a=y)


def _mlp(
    work: Encoder,
    intent: GatedMLP,
    out: Tensor,
    x: Tensor,
    gate: Any,
    up: Any,
    down: Any,
    norm: Any = None,
    residual: Any = None,
) -> None:
    widen, narrow = intent.halves()
    hidden = work.empty((*x.shape[:-1], intent.hidden_features), narrow.dtype)
    work.run(widen, hidden, x=x, weight=gate, up=up, norm=norm)
    work.run(narrow, out, x=hidden, weight=down, residual=residual)


def _mixture(
    work: Encoder,
    intent: MixtureOfExperts,
    out: Tensor,
    x: Tensor,
    router: Packed,
    gate: Packed,
    up: Packed,
    down: Packed,
    norm: Tensor | None = None,
    residual: Tensor | None = None,
) -> None:
    score, route, widen, narrow, mix = intent.steps()
    x = operands.rows(work, x)
    if intent.norm_eps is not None:
        normalise = Norm(dim=intent.in_features, eps=intent.norm_eps, dtype=intent.dtype)
        x = work.run(normalise, work.empty(x.shape, dtypes.float32), x=x, weight=norm)
    elif x.dtype != dtypes.float32:
        x = operands.copied(work, x, dtypes.float32)
    shares = work.empty((len(x), intent.top_k), dtypes.float32)
    choices = work.run(route, logits=work.run(score, x=x, weight=router), shares=shares)
    hidden = work.run(widen, x=x[:, None], choices=choices, weight=gate, up=up)
    results = work.run(narrow, x=hidden, choices=choices, weight=down)
    residual = None if residual is None else operands.rows(work, residual)
    work.run(mix, operands.rows(work, out), x=results, shares=shares, residual=residual)


def _gate_and_up(intent: ExpertLinear) -> list[ExpertLinear]:
    gate = replace(intent, up_format=None)
    return [gate, replace(gate, format=intent.up_format, activation=None)]


def _experts_apart(
    work: Encoder, intent: ExpertLinear, out: Tensor, weight: Packed, up: Packed, **rest: Tensor
) -> None:
    first, second = _gate_and_up(intent)
    work.run(first, out, weight=weight, **rest)
    work.run(Elementwise(operation="mul"), out, a=out, b=work.run(second, weight=up, **rest))


def _no_up(intent: ExpertLinear, device: DeviceInfo) -> str | None:
    return None if intent.up_format else "there is only one product"


_IN_ANY_NUMERICS = [
    Kernel(
        Linear,
        "composed",
        "RMSNorm, then the rest",
        _norm_first,
        _no_norm,
        lambda i: [_after_norm(i)],
    ),
    Kernel(GatedMLP, "composed", "a gated Linear, then a plain one", _mlp, parts=GatedMLP.halves),
]

KERNELS = [
    *with_portable(*_IN_ANY_NUMERICS),
    Kernel(
        Linear,
        "composed",
        "plain products, then one elementwise pass a step, in float32",
        _step_by_step,
        parts=_products,
    ),
    Kernel(
        MixtureOfExperts,
        "composed",
        "the router's Linear, routing, two expert products, and their sum in rank order",
        _mixture,
        parts=MixtureOfExperts.steps,
    ),
    Kernel(
        ExpertLinear, "composed", "gate and up apart", _experts_apart, _no_up, parts=_gate_and_up
    ),
]
