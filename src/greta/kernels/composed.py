"""Fallbacks that run a fused intent as several simpler ones, where no single kernel serves it."""

from dataclasses import replace
from typing import Any

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.expressions import Expr, Function, function
from greta.expressions.language import exp, row_max, row_sum
from greta.intents import (
    GEMM,
    Elementwise,
    ExpertLinear,
    GatedMLP,
    Linear,
    MixtureOfExperts,
    Norm,
    RoPECache,
    Softmax,
    Stage,
)
from greta.intents.elementwise import copy_as
from greta.intents.formats import Packed
from greta.intents.forms import Staged
from greta.intents.products import UNPACKED, FusedProduct
from greta.kernels import arguments, objections, operands
from greta.kernels.table import Encoder, Kernel, with_portable
from greta.runtime.tensor import Tensor


def _norm_of(intent: FusedProduct) -> Norm:
    assert intent.norm_eps is not None
    return Norm(
        dim=intent.in_features, eps=intent.norm_eps, dtype=intent.dtype, numerics=intent.numerics
    )


def _after_norm(intent: Linear) -> Linear:
    packed = objections.to_packed_product(replace(intent, up_format=None)) is None
    return replace(intent, norm_eps=None, dtype=dtypes.float32 if packed else intent.dtype)


def _reading(product: Linear, x: Tensor | Staged) -> Linear:
    return replace(product, dtype=x.dtype) if isinstance(x, Tensor) else product


def _norm_first(
    work: Encoder, intent: Linear, out: Tensor | Staged, x: Tensor, norm: Tensor, **rest: Any
) -> None:
    product = _after_norm(intent)
    normed = work.input_for(product, x.shape, _norm_of(intent))
    work.write(_norm_of(intent), normed, x=x, weight=norm)
    work.write(_reading(product, normed), out, x=normed, **rest)


def _norm_before_experts(
    work: Encoder, intent: ExpertLinear, out: Tensor, x: Tensor, norm: Tensor, **rest: Any
) -> None:
    normed = work.run(_norm_of(intent), x=x, weight=norm)
    work.run(replace(intent, norm_eps=None), out, x=normed, **rest)


def _no_norm(intent: FusedProduct | RoPECache, device: DeviceInfo) -> str | None:
    return "there is no norm to take out" if intent.norm_eps is None else None


def _head_norms_first(
    work: Encoder, intent: RoPECache, out: Tensor, q_norm: Tensor, k_norm: Tensor, **given: Tensor
) -> None:
    norm, rest = intent.apart()
    for name, weight in (("q", q_norm), ("k", k_norm)):  # By token, as RoPE reads them.
        given[name] = work.run(norm, x=given[name].transpose(1, 2), weight=weight).transpose(1, 2)
    work.run(rest, out, **given)


def _bare_products(intent: Linear | ExpertLinear) -> list[GEMM | Linear | ExpertLinear]:
    """The matmuls without an epilogue: one with `weight`, and one with `up` if there is one."""
    bare: dict[str, Any] = {"epilogue" if isinstance(intent, Linear) else "combine": None}
    return [
        _as_gemm(intent)
        if format == (UNPACKED,)
        else replace(intent, format=format, up_format=None, activation=None, **bare)
        for format in (intent.format, intent.up_format)
        if format
    ]


def _as_gemm(intent: Linear | ExpertLinear, epilogue: Function | None = None) -> GEMM:
    sizes: dict[str, Any] = dict(n=intent.out_features, k=intent.in_features)
    return GEMM(**sizes, dtype=intent.dtype, phase=intent.phase, epilogue=epilogue)


def _through_gemm(
    work: Encoder, intent: Linear, out: Tensor, x: Tensor, weight: Tensor, **rest: Any
) -> None:
    whole, given = intent.epilogue_for(**rest)
    epilogue = Function((whole.inputs[0], *whole.inputs[2:]), whole.result)  # without `up`
    terms = (arguments.term(work, operand, out.shape) for operand in given)
    named: dict[str, Any] = dict(zip(epilogue.names[1:], terms, strict=True))
    product = _as_gemm(intent, epilogue)
    work.run(product, operands.rows(work, out), a=operands.rows(work, x), b=weight.T, **named)


def _not_one_tensor(intent: Linear, device: DeviceInfo) -> str | None:
    plain = intent.format == (UNPACKED,) and not intent.up_format
    return None if plain else "the weight is not one plain Tensor"


def _epilogue_apart(
    work: Encoder,
    intent: Linear | ExpertLinear,
    out: Tensor,
    x: Tensor,
    weight: Any,
    up: Any = None,
    choices: Tensor | None = None,
    **rest: Any,
) -> None:
    def sums(product: GEMM | Linear | ExpertLinear, matrix: Any) -> Tensor:
        y = work.empty(out.shape, dtypes.float32)
        if isinstance(product, GEMM):
            work.run(product, operands.rows(work, y), a=operands.rows(work, x), b=matrix.T)
        else:
            work.run(product, y, x=x, weight=matrix, choices=choices)
        return y

    epilogue, given = intent.epilogue_for(**rest)
    both = (*map(sums, _bare_products(intent), (weight, up)), 0)[:2]
    named: dict[str, Any] = dict(zip(epilogue.names, (*both, *given), strict=True))
    work.run(Elementwise(function=epilogue, dtype=out.dtype), out, **named)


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
    hidden = work.input_for(narrow, (*x.shape[:-1], intent.hidden_features), widen)
    work.write(widen, hidden, x=x, weight=gate, up=up, norm=norm)
    work.run(_reading(narrow, hidden), out, x=hidden, weight=down, residual=residual)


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
        x = work.run(_norm_of(intent), work.empty(x.shape, dtypes.float32), x=x, weight=norm)
    elif x.dtype != dtypes.float32:
        x = operands.copied(work, x, dtypes.float32)
    choices, shares = work.results(route, logits=work.run(score, x=x, weight=router))
    hidden = work.run(widen, x=x[:, None], choices=choices, weight=gate, up=up)
    results = work.run(narrow, x=hidden, choices=choices, weight=down)
    residual = None if residual is None else operands.rows(work, residual)
    work.run(mix, operands.rows(work, out), x=results, shares=shares, residual=residual)


@function
def _softmax_of(x: Expr) -> Expr:
    weights = exp(x - row_max(x))
    return weights / row_sum(weights)


def _softmax(work: Encoder, intent: Softmax, out: Tensor, x: Tensor) -> None:
    work.run(Elementwise(function=_softmax_of, dtype=out.dtype), out, x=x)


def _cast(work: Encoder, intent: Stage, out: Tensor, x: Tensor) -> None:
    work.run(copy_as(out.dtype), out, a=operands.rows(work, x))


def _not_a_cast(intent: Stage, device: DeviceInfo) -> str | None:
    return None if intent.form.plain and intent.norm_eps is None else "it takes more than a cast"


KERNELS = [
    *with_portable(
        Kernel(
            Linear,
            "norm_first",
            "composed",
            "RMSNorm, then the rest",
            _norm_first,
            _no_norm,
            writes=lambda intent, form: True,  # The last step writes `out`.
            steps=lambda intent: [_after_norm(intent)],
        ),
        Kernel(
            RoPECache,
            "head_norms_first",
            "composed",
            "RMSNorm of q and of k, then the rest",
            _head_norms_first,
            _no_norm,
            steps=RoPECache.apart,
        ),
        Kernel(
            GatedMLP,
            "two_products",
            "composed",
            "a gated Linear that writes the form which a plain one reads",
            _mlp,
            steps=GatedMLP.halves,
        ),
        Kernel(
            ExpertLinear,
            "norm_first",
            "composed",
            "RMSNorm, then the rest",
            _norm_before_experts,
            _no_norm,
            steps=lambda intent: [replace(intent, norm_eps=None)],
        ),
        Kernel(
            MixtureOfExperts,
            "routed",
            "composed",
            "the router's Linear, routing, two expert products, and their sum in rank order",
            _mixture,
            steps=MixtureOfExperts.steps,
        ),
    ),
    Kernel(
        Linear,
        "through_gemm",
        "composed",
        "a GEMM with the same epilogue",
        _through_gemm,
        _not_one_tensor,
        steps=lambda intent: [_as_gemm(intent)],
    ),
    *(
        Kernel(
            product,
            "epilogue_apart",
            "composed",
            "bare products, then the epilogue as an elementwise pass",
            _epilogue_apart,
            steps=_bare_products,
        )
        for product in (Linear, ExpertLinear)
    ),
    Kernel(Softmax, "softmax", "vector", "an expression with two reductions, in float32", _softmax),
    Kernel(Stage, "cast", "vector", "one pass", _cast, _not_a_cast),
]
