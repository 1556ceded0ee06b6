"""GEMM, Linear and GatedMLP."""

from typing import Any

import numpy as np

from greta import dtypes
from greta.diagnostics.cases.table import (
    CLASSIC,
    FLOATS,
    NEWER,
    PHASES,
    QUANTISED,
    Case,
    Draw,
    Matrices,
    case,
    depth_for,
    ints,
)
from greta.dtypes import Array
from greta.expressions import Expr, function
from greta.expressions.functions import tanh
from greta.intents import GEMM, ExpertLinear, GatedMLP, Linear, Phase
from greta.intents.activations import ACTIVATIONS
from greta.intents.formats import FORMATS

_FROM_FLOATS = ("f32", "f16", "bf16", "q8_0")
_USUAL = tuple(f"{phase}-{name}" for phase in PHASES for name in ("f16", "q8_0", "q4_k", "q6_k"))


def gemm(a: Array, b: Array, **rest: Any) -> Case:
    return Case(GEMM(n=b.shape[-1], k=b.shape[-2], dtype=a.dtype), a=a, b=b, **rest)


def linear(x: Array, weight: Any, phase: Phase, activation: str | None = None, **rest: Any) -> Case:
    def format_of(w: Any) -> Any:
        return w if w is None else w.formats if isinstance(w, Matrices) else "tensor"

    intent = Linear(
        in_features=x.shape[-1],
        out_features=sum(map(len, weight.each)) if isinstance(weight, Matrices) else len(weight),
        format=format_of(weight),
        up_format=format_of(rest.get("up")),
        activation=activation,
        norm_eps=1e-5 if "norm" in rest else None,
        dtype=x.dtype,
        phase=phase,
    )
    return Case(intent, x=x, weight=weight, **rest)


def _of(matrix: Array, format: str) -> Matrices:
    return Matrices([matrix], (format,))


def _stacked(r: Draw, depth: int, **rows: int) -> Matrices:
    return Matrices([r.weight(name, n, depth).each[0] for name, n in rows.items()], tuple(rows))


@case("float32", "bfloat16", dtype=FLOATS)
def gemm_ragged(r: Draw, dtype: str) -> Case:
    return gemm(r.floats(67, 133, dtype=dtype), r.floats(133, 71, dtype=dtype))


@case(dtype=FLOATS)
def gemm_transposed(r: Draw, dtype: str) -> Case:
    a, b = r.floats(45, 101, dtype=dtype), r.floats(131, 45, dtype=dtype)
    return gemm(a.T, b.T, out=r.floats(101, 131))


@case(dtype=FLOATS)
def gemm_batched(r: Draw, dtype: str) -> Case:
    return gemm(r.floats(2, 3, 5, 40, dtype=dtype), r.floats(3, 40, 33, dtype=dtype), alpha=0.25)


@case(dtype=FLOATS)
def gemm_strided(r: Draw, dtype: str) -> Case:
    a, b, out = (r.floats(*shape, dtype=dtype) for shape in ((20, 90), (61, 50), (48, 10)))
    return gemm(a[1::2, ::3], b[1::2, 3::2], out=out.T[:, ::2], alpha=-2, beta=0.5)


@case(shape=("1x300x17", "4x0x9", "0x8x9"))
def gemm_degenerate(r: Draw, shape: str) -> Case:
    m, k, n = map(int, shape.split("x"))
    return gemm(r.floats(m, k), r.floats(k, n))


@case()
def gemm_beyond_fp16(r: Draw) -> Case:
    sixteens = np.full((64, 512), 16, "float16")
    return gemm(sixteens, sixteens.T.copy(), out=r.floats(64, 64))


@case()
def gemm_wide_range(r: Draw) -> Case:
    a = r.floats(9, 64, dtype="bfloat16", scale=1e12)
    return gemm(a, r.floats(64, 40, dtype="bfloat16", scale=1e-9))


@case(phase=PHASES, format=(*_FROM_FLOATS, "q4_0", "fp8"))
def linear_ragged(r: Draw, phase: Phase, format: str) -> Case:
    return linear(r.floats(3, 77), r.weight(format, 45, 77), phase)


@case(phase=PHASES, format=_FROM_FLOATS)
def linear_one_row(r: Draw, phase: Phase, format: str) -> Case:
    return linear(r.floats(1, 1192), r.weight(format, 70, 1192), phase, bias=r.floats(70))


@case("prefill-bf16", "decode-bf16", phase=PHASES, format=_FROM_FLOATS)
def linear_gated(r: Draw, phase: Phase, format: str) -> Case:
    gate, up = (_of(r.floats(75, 96, scale=scale), format) for scale in (0.1, 30))
    return linear(r.floats(2, 3, 96), gate, phase, "silu", up=up, norm=r.floats(96))


@case(*_USUAL, phase=PHASES, format=("f16", "q8_0", "q4_k", "q6_k"))
def linear_as_in_a_model(r: Draw, phase: Phase, format: str) -> Case:
    rows = 70 if phase == "prefill" else 1
    around: dict[str, Any] = dict(norm=r.floats(512), residual=r.floats(rows, 150))
    return linear(r.floats(rows, 512), r.weight(format, 150, 512), phase, **around)


@case(phase=PHASES, format=QUANTISED)
def linear_gguf(r: Draw, phase: Phase, format: str) -> Case:
    rows, depth = 3 if phase == "prefill" else 1, depth_for(format)
    x = r.floats(rows, depth)
    # Rounding x to FP8 would hide a wrong decoder. Other cases test that rounding.
    if FORMATS[format].by_row:
        x = x.astype(dtypes.float8).astype(x.dtype)
    return linear(x, r.weight(format, 35, depth), phase)


@case(phase=["decode"], format=NEWER["decode"])
@case(phase=["prefill"], format=NEWER["prefill"])
@case(phase=PHASES, format=CLASSIC)
def linear_gated_gguf(r: Draw, phase: Phase, format: str) -> Case:
    rows, depth = 3 if phase == "prefill" else 1, FORMATS[format].block
    gate, up = r.weight(format, 40, depth), r.weight(format, 40, depth)
    return linear(r.floats(rows, depth), gate, phase, "silu", up=up)


@case(phase=PHASES)
def expert_linear_fp8(r: Draw, phase: Phase) -> Case:
    """Of the quantised formats, this one alone is not multiplied in integers."""
    sizes: dict[str, Any] = dict(in_features=192, out_features=33, experts=3, top_k=2)
    return Case(
        ExpertLinear(**sizes, format="fp8", phase=phase),
        x=r.floats(2, 1, 192),
        choices=ints([[2, 0], [1, 2]]),
        weight=r.weight("fp8", 33, 192, experts=3),
    )


@case(phase=PHASES)
def linear_many_rows(r: Draw, phase: Phase) -> Case:
    return linear(
        r.floats(101, 160), r.weight("bf16", 133, 160), phase, residual=r.floats(101, 133)
    )


@case()
def linear_many_tiles(r: Draw) -> Case:
    return linear(r.floats(165, 32), r.weight("bf16", 150, 32), "prefill")


@case(phase=PHASES, activation=ACTIVATIONS)
def linear_activation(r: Draw, phase: Phase, activation: str) -> Case:
    """All in float32, where one activation cannot pass for another."""
    return linear(r.floats(5, 64, scale=2), r.weight("f32", 50, 64), phase, activation)


@case(phase=PHASES, dtype=FLOATS)
def linear_whole_epilogue(r: Draw, phase: Phase, dtype: str) -> Case:
    """The arguments exceed Vulkan's push constants."""
    shapes = dict(scale=(50,), bias=(50,), residual=(5, 50))
    operands = {name: r.floats(*shape, dtype=dtype) for name, shape in shapes.items()}
    return linear(r.floats(5, 64, dtype=dtype), r.weight("bf16", 50, 64), phase, "gelu", **operands)


@case(phase=PHASES)
def linear_strided(r: Draw, phase: Phase) -> Case:
    return linear(
        r.floats(7, 130)[:, 1::2],
        r.weight("bf16", 40, 65),
        phase,
        scale=0.5,
        norm=r.floats(65),
        bias=r.floats(80)[::2],
        residual=r.floats(40, 7).T,
        out=r.floats(7, 90, dtype="float16")[:, 5:45],
    )


@case(phase=PHASES)
def linear_segments(r: Draw, phase: Phase) -> Case:
    weight = _stacked(r, 64, bf16=33, q8_0=8, f16=50)
    return linear(r.floats(4, 64), weight, phase, bias=r.floats(91), residual=r.floats(4, 91))


@case(phase=PHASES)
def linear_gguf_segments(r: Draw, phase: Phase) -> Case:
    weight = _stacked(r, 256, q4_k=39, q6_k=8, q5_0=5)
    return linear(r.floats(2, 256), weight, phase, bias=r.floats(52))


@case(phase=PHASES)
def linear_unlike_gate(r: Draw, phase: Phase) -> Case:
    gate, up = r.weight("bf16", 40, 64), r.weight("q8_0", 40, 64)
    return linear(r.floats(4, 64), gate, phase, "silu", up=up)


@case(phase=PHASES)
def linear_tensor(r: Draw, phase: Phase) -> Case:
    x, weight = r.floats(2, 5, 70, dtype="float16"), r.floats(41, 70, dtype="float16", scale=0.1)
    vectors = dict(scale=r.floats(41), bias=r.floats(41), norm=r.floats(70))
    return linear(x, weight, phase, "gelu", residual=r.floats(2, 5, 41), **vectors)


@case(phase=PHASES)
def linear_wide_range(r: Draw, phase: Phase) -> Case:
    x = r.floats(4, 64) * np.array([[1e8], [1], [1e-8], [0]], np.float32)
    return linear(x, _of(r.floats(40, 64, scale=1e6), "bf16"), phase)


@case(phase=PHASES)
def linear_tiny_weights(r: Draw, phase: Phase) -> Case:
    return linear(r.floats(4, 64), _of(r.floats(40, 64, scale=1e-9), "bf16"), phase)


@case(phase=PHASES)
def linear_beyond_fp16(r: Draw, phase: Phase) -> Case:
    sixteens = np.full((64, 512), 16, "float32")
    return linear(sixteens, _of(sixteens, "f16"), phase)


@case("decode-q5_0-q6_k", phase=PHASES, format=("bf16", "q5_0"), down=("bf16", "q8_0", "q6_k"))
def mlp(r: Draw, phase: Phase, format: str, down: str) -> Case:
    """The first matmul writes the second's input form. 100 values end in a partial group of 32."""
    hidden = 256 if down == "q6_k" else 100
    return Case(
        GatedMLP(
            in_features=64,
            hidden_features=hidden,
            format=format,
            down_format=down,
            norm_eps=1e-5,
            phase=phase,
        ),
        x=r.floats(6, 64),
        gate=r.weight(format, hidden, 64),
        up=r.weight(format, hidden, 64),
        down=r.weight(down, 64, hidden),
        norm=r.floats(64),
        residual=r.floats(6, 64),
    )


@function
def _users_epilogue(y: Expr, rows: Expr, columns: Expr, whole: Expr) -> Expr:
    return tanh(y * rows) * columns + whole


@case(phase=PHASES, weight=("q4_k", "bf16", "tensor"))
def linear_epilogue(r: Draw, phase: Phase, weight: str) -> Case:
    sizes: dict[str, Any] = dict(in_features=256, out_features=37)
    intent = Linear(
        **sizes, format=weight, activation="silu", epilogue=_users_epilogue, phase=phase
    )
    matrix = r.floats(37, 256, scale=1 / 16) if weight == "tensor" else r.weight(weight, 37, 256)
    terms: dict[str, Any] = dict(
        rows=r.floats(2, 3, 1), columns=r.floats(37), whole=r.floats(3, 37, dtype="float16")
    )
    return Case(intent, x=r.floats(2, 3, 256), weight=matrix, bias=r.floats(37), **terms)


@case(dtype=("float32", "bfloat16"))
def gemm_epilogue(r: Draw, dtype: str) -> Case:
    a, b = r.floats(3, 5, 40, dtype=dtype), r.floats(40, 35, dtype=dtype, scale=1 / 6)
    terms: dict[str, Any] = dict(rows=r.floats(3, 1, 1), columns=2.5, whole=r.floats(35, 5).T)
    return Case(
        GEMM(n=35, k=40, dtype=dtype, epilogue=_users_epilogue), a=a, b=b, alpha=0.5, **terms
    )
