"""From an intent and its operands to the structs of structs.py."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from greta import dtypes
from greta.expressions import Function
from greta.intents import GEMM, Attention, ExpertLinear, Linear, Norm, RoPE
from greta.intents.formats import Packed, Segment, segments
from greta.intents.forms import Staged
from greta.intents.products import UNPACKED
from greta.kernels import structs
from greta.kernels.operands import copied, dense, reshaped, rows, unit_stride
from greta.kernels.table import Encoder
from greta.runtime import internal
from greta.runtime.layout import Shape
from greta.runtime.tensor import Tensor


def norm(
    work: Encoder,
    intent: Norm,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> structs.Norm:
    return structs.Norm(
        x=rows(work, x),
        out=rows(work, out),
        weight=dense(work, weight, dtypes.float32),
        bias=dense(work, bias, dtypes.float32),
        dim=intent.dim,
        centre=intent.kind == "layer",
        eps=intent.eps,
    )


def gemm(
    work: Encoder, intent: GEMM, out: Tensor, a: Tensor, b: Tensor, **rest: Any
) -> tuple[structs.Gemm, Function]:
    """The GEMM's struct, and its epilogue function."""
    batch, (function, given) = out.shape[:-2], intent.epilogue_for(out, **rest)

    def flat(x: Tensor) -> Tensor:
        whole = internal.broadcast(x, (*batch, *x.shape[-2:]))
        return reshaped(work, whole, (math.prod(batch), *x.shape[-2:]))

    struct = structs.Gemm(
        a=flat(a),
        b=flat(b).transpose(1, 2),
        out=rows(work, out),
        m=out.shape[-2],
        rows=out.size // intent.n,
        columns=intent.n,
        depth=intent.k,
        operands=tuple(term(work, operand, out.shape) for operand in given),
    )
    return struct, function


class Product(NamedTuple):
    """One launch of a matmul. The struct's x has not yet been converted to the kernel's form."""

    struct: structs.Linear
    epilogue: Function
    sides: list[Segment]  # the weight's segment, and the up weight's if there is one

    @property
    def format(self) -> str:
        return self.sides[0].format

    @property
    def width(self) -> int:
        """The matmul's N, counting both the gate and the up weight."""
        return len(self.sides) * self.struct.columns

    @property
    def weight_bytes(self) -> int:
        """The bytes of weights that one row of x is multiplied with."""
        return len(self.sides) * self.sides[0].data.shape[1]


def products(
    work: Encoder,
    intent: Linear | ExpertLinear,
    out: Tensor | Staged,
    x: Tensor | Staged,
    weight: Packed,
    up: Packed | None = None,
    choices: Tensor | None = None,
    **operands: Any,
) -> Iterator[Product]:
    """One launch for each segment of the weight. `x` must already be two-dimensional."""
    function, given = intent.epilogue_for(**operands)
    terms = [term(work, operand, out.shape) for operand in given]
    out = out if isinstance(out, Staged) else rows(work, out)
    source, choices = x.data if isinstance(x, Staged) else x, dense(work, choices, dtypes.int32)
    for columns, sides in segments(weight, up):
        target = out.columns(columns) if isinstance(out, Staged) else out[:, columns]
        struct = structs.Linear(
            x=source,
            out=target,
            weight=sides[0].data,
            up=sides[1].data if up else None,
            rows=len(target),
            columns=sides[0].rows,
            depth=intent.in_features,
            operands=tuple(y[..., columns] if isinstance(y, Tensor) else y for y in terms),
        )
        if isinstance(intent, ExpertLinear):
            struct = struct.into(
                structs.ExpertLinear,
                fan=len(target) // len(source),
                choices=choices,
                expert_bytes=sides[0].data.shape[1],
                experts=intent.experts,
            )
        yield Product(struct, function, sides)


def term(work: Encoder, x: Tensor | float, shape: Shape) -> Tensor | float:
    """An epilogue's operand as a number, a vector or a matrix, for a result of that shape."""
    if not isinstance(x, Tensor):
        return float(x)
    x = x[..., :1] if x.strides[-1:] == (0,) else x
    if x.shape == shape[-1:]:
        return unit_stride(work, x)
    matrix = rows(work, internal.broadcast(x, (*shape[:-1], *(x.shape[-1:] or (1,)))))
    return (
        matrix
        if matrix.shape[1] == shape[-1]
        else internal.broadcast(matrix, (len(matrix), shape[-1]))
    )


def embedding(
    work: Encoder, out: Tensor, ids: Tensor, table: Packed | Tensor
) -> Iterator[tuple[structs.Embedding, str]]:
    """One launch, and its format, for each segment of the table."""
    ids = unit_stride(work, reshaped(work, ids, (ids.size,)))
    if isinstance(table, Packed):
        pieces = [(span, segment.data, segment.format) for span, (segment,) in segments(table)]
    else:
        pieces = [(slice(0, len(table)), rows(work, table), UNPACKED)]
    for span, data, format in pieces:
        struct = structs.Embedding(
            ids=ids,
            table=data,
            out=rows(work, out),
            start=span.start,
            stop=span.stop,
            vocabulary=table.shape[0],
            dim=table.shape[1],
        )
        yield struct, format


def rope(
    work: Encoder, intent: RoPE, out: Tensor, q: Tensor, positions: Tensor, **cache: Tensor
) -> structs.Rope:
    batch, heads, tokens, dim = q.shape

    def by_token(x: Tensor | None) -> Tensor | None:
        if x is None:
            return None
        return unit_stride(
            work, reshaped(work, x.transpose(1, 2), (batch * tokens, x.shape[1] * dim))
        )

    inputs = [by_token(x) for x in (q, cache.get("k"), cache.get("v"))]
    q_stride, k_stride, v_stride = (0 if x is None else x.strides[0] for x in inputs)
    keys, table = cache.get("keys"), cache.get("page_table")
    pages, kv_heads, page_size, _ = (0, 0, 1, 0) if keys is None else keys.shape
    return structs.Rope(
        q=inputs[0],
        k=inputs[1],
        v=inputs[2],
        out=out,
        keys=keys,
        values=cache.get("values"),
        positions=dense(work, internal.broadcast(positions, (batch, tokens)), dtypes.int32),
        turns=work.constant(intent.frequencies, intent.turns),
        page_table=dense(work, table, dtypes.int32),
        q_stride=q_stride,
        k_stride=k_stride,
        v_stride=v_stride,
        type=q.dtype,
        out_type=out.dtype,
        cache_type=dtypes.float32 if keys is None else keys.dtype,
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
    results: Tensor | tuple[Tensor, Tensor],
    q: Tensor,
    k: Tensor,
    v: Tensor,
    page_table: Tensor | None = None,
    lengths: Tensor | None = None,
    mask: Tensor | None = None,
    sinks: Tensor | None = None,
    k_scales: Tensor | None = None,
    v_scales: Tensor | None = None,
) -> structs.Attention:
    """Unpaged k and v are passed as a pool in which each sequence has a single page."""
    out, lse = results if isinstance(results, tuple) else (results, None)
    if intent.numerics == "portable" and k.strides != v.strides:
        k, v = copied(work, k), copied(work, v)
    q, k, v = (unit_stride(work, x) for x in (q, k, v))
    mask = None if mask is None else internal.broadcast(mask, (*q.shape[:3], k.shape[2]))
    work.bounded = intent.causal or lengths is not None  # The cost estimates count masked keys too.
    return structs.Attention(
        q=q,
        k=k,
        v=v,
        out=out,
        page_table=dense(work, page_table, dtypes.int32),
        lengths=dense(work, lengths, dtypes.int32),
        q_strides=q.strides[:3],
        k_strides=k.strides[:3],
        type=q.dtype,
        kv_type=k.dtype,
        out_type=out.dtype,
        heads=intent.heads,
        kv_heads=intent.kv_heads,
        tokens=q.shape[2],
        dim=intent.head_dim,
        page_size=k.shape[2],
        table_width=1 if page_table is None else page_table.shape[1],
        pages=k.shape[0],
        window=min(intent.window or 2**30, 2**30) if intent.causal else 0,
        scale=intent.scale,
        v_strides=v.strides[:3],
        v_dim=intent.v_head_dim,
        softcap=intent.softcap or 0,
        mask_type=dtypes.bool_ if mask is None else mask.dtype,
        mask_strides=(0, 0, 0, 0) if mask is None else mask.strides,
        mask=mask,
        sinks=dense(work, sinks, dtypes.float32),
        lse=lse,
        k_scales=k_scales,
        v_scales=v_scales,
    )
