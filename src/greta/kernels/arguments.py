"""The argument structs that the C++ and Slang kernels have in common, field by field."""

import itertools
import math
from collections.abc import Iterator
from typing import Any, get_args

import numpy as np

from greta import dtypes
from greta.intents import (
    GEMM,
    Attention,
    Elementwise,
    ExpertLinear,
    Fill,
    Linear,
    Mix,
    Norm,
    RoPE,
    Route,
    Softmax,
)
from greta.intents.activations import ACTIVATIONS
from greta.intents.elementwise import Operation
from greta.intents.formats import Packed, Segment
from greta.intents.products import UNPACKED
from greta.intents.sample import SETTINGS
from greta.kernels.operands import code, copied, dense, reshaped, rows, unit_stride, view
from greta.kernels.table import Encoder
from greta.runtime import layout
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

Struct = dict[str, Any]

_ACTIVATIONS = list(ACTIVATIONS)
_AXES = 4  # that an elementwise launch walks


def elementwise(
    intent: Elementwise, out: Tensor, a: Tensor | None, b: Tensor | float = 0
) -> Iterator[Struct]:
    """One launch, or several if the strides do not reduce to four axes. No `a` reads as zero."""
    tensors = [x._broadcast(out.shape) if isinstance(x, Tensor) else None for x in (out, a, b)]
    types = [0 if x is None else code(x) for x in tensors]
    # A copy within one type moves bits, so that it keeps NaNs and denormals as they are.
    if (
        intent.operation == "copy"
        and not intent.activation
        and a is not None
        and a.dtype == out.dtype
    ):
        types = [dtypes.CODES[np.dtype(f"u{out.dtype.itemsize}")]] * 3
    constant = 0 if isinstance(b, Tensor) else b
    if types[0] < len(dtypes.FLOATS):
        with np.errstate(over="ignore"):
            constant = int(np.float32(constant).view(np.uint32))

    axes = layout.coalesce(
        out.shape, *((0,) * out.ndim if x is None else x.strides for x in tensors)
    )
    axes = [(1, (0, 0, 0))] * (_AXES - len(axes)) + axes
    outer, inner = axes[:-_AXES], axes[-_AXES:]
    shape = tuple(size for size, _ in inner)
    strides = [tuple(steps[i] for _, steps in inner) for i in range(3)]
    for index in itertools.product(*(range(size) for size, _ in outer)):
        skips = [
            sum(at * steps[i] for at, (_, steps) in zip(index, outer, strict=True))
            for i in range(3)
        ]
        parts = [
            None if x is None else x._view(shape, strides[i], skips[i])
            for i, x in enumerate(tensors)
        ]
        assert parts[0] is not None
        yield dict(
            out=Out(parts[0]),
            a=parts[1],
            b=parts[2],
            constant=np.uint64(int(constant) % 2**64),
            shape=shape,
            strides=tuple(strides),
            types=tuple(types),
            count=math.prod(shape),
            operation=get_args(Operation).index(intent.operation),
            activation=_ACTIVATIONS.index(intent.activation),
        )


def fill(intent: Fill, out: Tensor, value: float) -> Iterator[Struct]:
    """As a sum of nothing and the value's bits."""
    bits = np.dtype(f"u{out.dtype.itemsize}")
    words = Tensor(out.memory, out.shape, out.strides, bits, out.offset)
    return elementwise(Elementwise(operation="add", dtype=bits), words, None, intent.bits(value))


def normalise(
    work: Encoder,
    intent: Norm | Softmax,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> Struct:
    return dict(
        x=view(rows(work, x)),
        out=view(Out(rows(work, out))),
        weight=dense(work, weight, dtypes.float32),
        bias=dense(work, bias, dtypes.float32),
        dim=intent.dim,
        centre=isinstance(intent, Norm) and intent.kind == "layer",
        eps=np.float32(intent.eps if isinstance(intent, Norm) else 0),
    )


def matrices(work: Encoder, out: Tensor, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """A product's out, a and transposed b, each with one batch axis."""
    batch = out.shape[:-2]

    def flat(x: Tensor) -> Tensor:
        return reshaped(
            work, x._broadcast((*batch, *x.shape[-2:])), (math.prod(batch), *x.shape[-2:])
        )

    return flat(out), flat(a), flat(b).transpose(1, 2)


def gemm(
    intent: GEMM, out: Tensor, a: Tensor, b: Tensor, alpha: float = 1, beta: float = 0
) -> Struct:
    return dict(
        a=view(a, 3),
        b=view(b, 3),
        out=view(Out(out)),
        m=out.shape[1],
        n=intent.n,
        k=intent.k,
        alpha=np.float32(alpha),
        beta=np.float32(beta),
    )


def linear(
    work: Encoder,
    intent: Linear,
    out: Tensor,
    x: Tensor,
    weight: Packed,
    up: Packed | None = None,
    norm: Tensor | None = None,
    scale: Tensor | float = 1,
    bias: Tensor | None = None,
    residual: Tensor | None = None,
) -> Iterator[tuple[Struct, Segment, Segment | None]]:
    """One launch for each segment of the weight. `x` is a matrix already."""
    out = rows(work, out)
    residual = None if residual is None else rows(work, residual)
    scales = dense(work, scale, dtypes.float32) if isinstance(scale, Tensor) else None
    bias = dense(work, bias, dtypes.float32)
    for index, (columns, segment) in enumerate(weight._parts()):
        twin = up._segments[index] if up else None
        struct = dict(
            x=view(x),
            out=view(Out(out[:, columns])),
            residual=view(None if residual is None else residual[:, columns]),
            weight=segment.data,
            up=twin and twin.data,
            norm=norm,
            scale=None if scales is None else scales[columns],
            bias=None if bias is None else bias[columns],
            rows=len(x),
            columns=segment.rows,
            depth=intent.in_features,
            activation=_ACTIVATIONS.index(intent.activation),
            alpha=np.float32(1 if isinstance(scale, Tensor) else scale),
            eps=np.float32(intent.norm_eps or 0),
        )
        yield struct, segment, twin


def route(work: Encoder, intent: Route, out: Tensor, logits: Tensor, shares: Tensor) -> Struct:
    return dict(
        logits=view(rows(work, logits)),
        choices=Out(out),
        shares=Out(shares),
        experts=intent.experts,
        top_k=intent.top_k,
        rivals=intent.top_k if intent.renormalize else intent.experts,
    )


def expert_linear(
    work: Encoder,
    intent: ExpertLinear,
    out: Tensor,
    x: Tensor,
    choices: Tensor,
    weight: Packed,
    up: Packed | None = None,
) -> Iterator[tuple[Struct, Segment, Segment | None]]:
    """As `linear`, with a row of out for each choice. Row r reads row `r // fan` of x."""
    out, listed = rows(work, out), dense(work, choices, dtypes.int32)
    for index, (columns, segment) in enumerate(weight._parts()):
        twin = up._segments[index] if up else None
        struct = dict(
            x=view(x),
            out=view(Out(out[:, columns])),
            choices=listed,
            weight=segment.data,
            up=twin and twin.data,
            expert_bytes=np.uint64(segment.data.shape[1]),
            rows=len(out),
            columns=segment.rows,
            depth=intent.in_features,
            activation=_ACTIVATIONS.index(intent.activation),
            fan=len(out) // len(x),
            experts=intent.experts,
        )
        yield struct, segment, twin


def mix(
    work: Encoder,
    intent: Mix,
    out: Tensor,
    x: Tensor,
    shares: Tensor,
    residual: Tensor | None = None,
) -> Struct:
    return dict(
        x=view(rows(work, x)),
        out=view(Out(out)),
        residual=view(None if residual is None else rows(work, residual)),
        shares=dense(work, shares, dtypes.float32),
        top_k=intent.top_k,
        dim=intent.dim,
    )


def embedding(
    work: Encoder, out: Tensor, ids: Tensor, table: Packed | Tensor
) -> Iterator[tuple[Struct, str]]:
    """One launch, and its format, for each segment of the table."""
    ids = unit_stride(work, reshaped(work, ids, (ids.size,)))
    if isinstance(table, Packed):
        parts = [(span, segment.data, segment.format) for span, segment in table._parts()]
    else:
        parts = [(slice(0, len(table)), rows(work, table), UNPACKED)]
    for span, data, format in parts:
        struct = dict(
            ids=view(ids),
            table=view(data),
            out=view(Out(rows(work, out))),
            start=span.start,
            stop=span.stop,
            vocabulary=table.shape[0],
            dim=table.shape[1],
        )
        yield struct, format


def rope(
    work: Encoder, intent: RoPE, out: Tensor, q: Tensor, positions: Tensor, **cache: Tensor
) -> Struct:
    batch, heads, tokens, dim = q.shape

    def by_token(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        return unit_stride(
            work, reshaped(work, x.transpose(1, 2), (batch * tokens, x.shape[1] * dim))
        )

    inputs = tuple(map(by_token, (q, cache.get("k"), cache.get("v"))))
    keys, values, table = cache.get("keys"), cache.get("values"), cache.get("page_table")
    pages, kv_heads, page_size, _ = (0, 0, 1, 0) if keys is None else keys.shape
    return dict(
        inputs=inputs,
        out=Out(out),
        pools=tuple(None if pool is None else Out(pool) for pool in (keys, values)),
        positions=dense(work, positions._broadcast((batch, tokens)), dtypes.int32),
        turns=work.constant(intent.frequencies, intent.turns),
        page_table=dense(work, table, dtypes.int32),
        strides=tuple(0 if x is None else x.strides[0] for x in inputs),
        type=code(q),
        out_type=code(out),
        cache_type=0 if keys is None else code(keys),
        heads=heads,
        kv_heads=kv_heads,
        dim=dim,
        tokens=tokens,
        page_size=page_size,
        table_width=0 if table is None else table.shape[1],
        pages=pages,
    )


def attention(
    work: Encoder,
    intent: Attention,
    out: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    page_table: Tensor | None = None,
    lengths: Tensor | None = None,
) -> Struct:
    """Plain k and v pass as a pool in which each sequence has one page of its own."""
    q = unit_stride(work, q)
    if k.strides != v.strides or k.strides[-1] != 1:
        k, v = copied(work, k), copied(work, v)
    work.bounded = intent.causal or lengths is not None  # Costs count every key.
    return dict(
        q=q,
        k=k,
        v=v,
        out=Out(out),
        page_table=dense(work, page_table, dtypes.int32),
        lengths=dense(work, lengths, dtypes.int32),
        q_strides=q.strides[:3],
        kv_strides=k.strides[:3],
        type=code(q),
        kv_type=code(k),
        out_type=code(out),
        heads=intent.heads,
        kv_heads=intent.kv_heads,
        tokens=q.shape[2],
        dim=intent.head_dim,
        page_size=k.shape[2],
        table_width=1 if page_table is None else page_table.shape[1],
        pages=k.shape[0],
        window=min(intent.window or 2**30, 2**30) if intent.causal else 0,
        scale=np.float32(intent.scale),
    )


def sample(
    work: Encoder,
    out: Tensor,
    logits: Tensor,
    logprobs: Tensor | None = None,
    **given: Tensor | float,
) -> Struct:
    def per_row(name: str) -> Tensor | None:
        dtype, default, *_ = SETTINGS[name]
        value = given.get(name, default)
        if isinstance(value, Tensor):
            return dense(work, value, dtype)
        return work.run(Fill(dtype=dtype), work.empty(out.shape, dtype), value=value)

    logits = rows(
        work, logits if logits.dtype == dtypes.float32 else copied(work, logits, dtypes.float32)
    )
    return dict(
        logits=view(logits),
        tokens=Out(out),
        logprobs=None if logprobs is None else Out(logprobs),
        **{name: per_row(name) for name in SETTINGS},
        vocabulary=logits.shape[1],
    )
