"""The op cases of `greta check`: few, ragged, and between them every kernel that a model uses."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from greta.diagnostics.random_model import random_matrix
from greta.dtypes import Array
from greta.intents import (
    GEMM,
    Attention,
    Elementwise,
    Embedding,
    ExpertLinear,
    Intent,
    Linear,
    Mix,
    Norm,
    PagedAttention,
    Phase,
    RoPECache,
    Route,
    Sample,
    Score,
    Softmax,
    Steer,
)
from greta.intents.blocks import Blocks
from greta.intents.formats import FORMATS


class Matrices(NamedTuple):
    """Stands for a greta.Weight: one matrix, or one for each expert."""

    each: list[Array | Blocks]
    experts: bool = False


class Case(NamedTuple):
    name: str
    intent: Intent
    operands: dict[str, Any]
    written: tuple[str, ...] = ()  # operands that the op also writes


def cases() -> Iterator[Case]:
    random = np.random.default_rng(0)

    def normal(*shape: int, dtype: str = "float32") -> Array:
        return random.standard_normal(shape).astype(dtype)

    def ints(values: Any) -> Array:
        return np.array(values, np.int32)

    def weight(format: str, rows: int, depth: int, experts: int = 0) -> Matrices:
        each = [random_matrix(FORMATS[format], (rows, depth), random) for _ in range(experts or 1)]
        return Matrices(each, bool(experts))

    def linear(format: str, phase: Phase, rows: int, depth: int, gated: bool = False) -> Case:
        extra = dict(up=weight(format, 150, depth)) if gated else dict(residual=normal(rows, 150))
        intent = Linear(
            in_features=depth,
            out_features=150,
            format=format,
            up_format=format if gated else None,
            activation="silu" if gated else None,
            norm_eps=1e-5,
            phase=phase,
        )
        operands = dict(
            x=normal(rows, depth), weight=weight(format, 150, depth), norm=normal(depth)
        )
        name = f"{'gated ' * gated}linear {format} {phase}, {rows} x {depth}"
        return Case(name, intent, {**operands, "bias": np.full(150, 2, np.float32), **extra})

    for dtype in ("float32", "bfloat16"):
        a, b = normal(2, 37, 70, dtype=dtype), normal(70, 45, dtype=dtype)
        yield Case(f"gemm {dtype}", GEMM(n=45, k=70, dtype=dtype), dict(a=a, b=b))
    phases: tuple[tuple[Phase, int], ...] = (("prefill", 70), ("decode", 1))
    for phase, rows in phases:
        yield linear("bf16", phase, rows, 608, gated=True)
        for format in ("f16", "q8_0", "q4_k", "q6_k"):
            yield linear(format, phase, rows, 512)

        tokens, lengths = min(rows, 40), [150, 47]
        k, v = (np.full((20, 2, 16, 64), np.nan, "bfloat16") for _ in range(2))
        table = random.permutation(20).reshape(2, 10)
        for pages, length in zip(table, lengths, strict=True):
            page, slot = np.divmod(np.arange(length), 16)
            for pool in (k, v):
                pool[pages[page], :, slot] = normal(length, 2, 64)
        yield Case(
            f"paged attention {phase}",
            PagedAttention(
                heads=6, kv_heads=2, head_dim=64, causal=True, kv_dtype="bfloat16", phase=phase
            ),
            dict(
                q=normal(2, 6, tokens, 64), k=k, v=v, page_table=ints(table), lengths=ints(lengths)
            ),
        )
    yield Case(
        "attention with a window",
        Attention(heads=2, head_dim=80, causal=True, window=33, dtype="float16"),
        {name: normal(1, 2, 90, 80, dtype="float16") for name in "qkv"},
    )
    yield Case(
        "rope and cache write",
        RoPECache(head_dim=64),
        dict(
            **{name: normal(1, 2, 3, 64) for name in "qkv"},
            **{name: normal(3, 2, 4, 64, dtype="bfloat16") for name in ("keys", "values")},
            positions=ints([[3, 4, 100_000]]),
            page_table=ints([[2, 0]]),
        ),
        ("keys", "values"),
    )

    x = normal(3, 1000)
    yield Case("rms norm", Norm(dim=1000), dict(x=x, weight=x[0]))
    yield Case("layer norm", Norm(dim=1000, kind="layer"), dict(x=x, weight=x[0], bias=x[1]))
    yield Case("softmax", Softmax(dim=1000), dict(x=x))
    yield Case("add and gelu", Elementwise(operation="add", activation="gelu"), dict(a=x, b=x[2]))
    for format in ("bf16", "q5_0", "q3_k", "iq4_xs"):
        operands = dict(ids=ints([0, 49, 17]), table=weight(format, 50, 512))
        yield Case(f"embedding {format}", Embedding(), operands)

    choices, shares = ints([[3, 0], [1, 3], [0, 3]]), normal(3, 2)
    routing = Route(experts=4, top_k=2)
    yield Case("route", routing, dict(logits=normal(3, 4), shares=shares), ("shares",))
    yield Case(
        "expert product",
        ExpertLinear(in_features=64, out_features=150, experts=4, top_k=2, phase="decode"),
        dict(x=normal(3, 1, 64), choices=choices, weight=weight("bf16", 150, 64, experts=4)),
    )
    yield Case("mix experts", Mix(dim=90, top_k=2), dict(x=normal(3, 2, 90), shares=shares))

    settings = dict(temperature=0.5, top_k=40, top_p=0.9, seed=7)
    yield Case("sample", Sample(vocabulary=1000), dict(logits=x, **settings))
    asked = dict(tokens=ints([5, 0, 999]), counts=ints([4, 0, -1]), best=ints(np.zeros((3, 4))))
    yield Case("score", Score(vocabulary=1000), dict(logits=x, **asked), ("best",))
    seen, allowed = ints(random.integers(2**31, size=(2, 2, 32)))
    tables = dict(seen=seen, factors=normal(2, 2), bias=x[:2], allowed=allowed)
    yield Case("steer", Steer(vocabulary=1000), dict(logits=x, slots=ints([1, -1, 0]), **tables))
