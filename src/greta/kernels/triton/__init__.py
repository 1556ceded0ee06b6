"""The Triton kernels, for CUDA and HIP. They are compiled on first use."""

from typing import Any, get_args

import numpy as np

from greta import dtypes
from greta.intents import Checksum, Embedding, Mix, Norm, Route, Softmax
from greta.intents.activations import ACTIVATIONS
from greta.intents.elementwise import Operation
from greta.intents.formats import Packed
from greta.kernels import elementwise, operands
from greta.kernels.arguments import Struct
from greta.kernels.operands import dense, tiles
from greta.kernels.table import Encoder, Family, Kernel, with_portable
from greta.kernels.triton import attention, layout, logits, multiply, portable, products
from greta.kernels.triton.launch import Options, Varying, launch, retyped, stride
from greta.kernels.triton.tables import ceiling
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_SLOW_COPIES = 1 << 18  # Handing over to a copy engine and back takes longer than these do.
_BLOCK = 1024  # the elements of a group that sums nothing
_EACH = 16  # the elements of a row that one thread takes; twice that for two sums


def _elementwise(work: Encoder, struct: Struct) -> None:
    given = (struct["out"].tensor, struct["a"], struct["b"])
    out, a, b = (
        None if x is None else retyped(x, list(dtypes.CODES)[code])
        for x, code in zip(given, struct["types"], strict=True)
    )
    assert out is not None
    constant = struct["constant"]
    # Axes of one element only lead.
    axes = max(1, sum(size > 1 for size in struct["shape"]))
    launch(
        work,
        "elementwise.elementwise",
        tiles(struct["count"], _BLOCK),
        out=Out(out),
        a=a,
        b=b,
        constant=np.uint32(constant).view(np.float32) if out.dtype in dtypes.FLOATS else constant,
        shape=struct["shape"][-axes:][1:],
        strides=tuple((*steps[-axes:-1], stride(steps[-1])) for steps in struct["strides"]),
        count=struct["count"],
        OPERATION=get_args(Operation)[struct["operation"]],
        ACTIVATION=list(ACTIVATIONS)[struct["activation"]],
        BLOCK=_BLOCK,
    )


def _checksum(work: Encoder, intent: Checksum, out: Tensor, x: Tensor) -> None:
    launch(work, "rows.checksum", len(x), Options(warps=8), x=x, out=Out(out), WORDS=intent.WORDS)


def _normalise(
    work: Encoder,
    intent: Norm | Softmax,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    x, block = operands.rows(work, x), ceiling(intent.dim, 64, 4096)
    each = _EACH if isinstance(intent, Norm) and intent.kind == "rms" else 2 * _EACH
    options = Options(warps=ceiling(block // each // work.info.subgroup_size))
    source: Struct = dict(x=x, stride=x.strides[0])
    target: Struct = dict(out=Out(out), dim=intent.dim, BLOCK=block)
    if isinstance(intent, Softmax):
        launch(work, "rows.softmax", len(x), options, **source, **target)
        return
    weight, bias = (y if y is None else operands.unit_stride(work, y) for y in (weight, bias))
    source.update(weight=weight, bias=bias)
    target.update(eps=float(intent.eps), CENTRE=intent.kind == "layer")
    launch(work, "rows.norm", len(x), options, **source, **target)


def _embedding(work: Encoder, intent: Embedding, out: Tensor, ids: Tensor, table: Any) -> None:
    if isinstance(table, Packed):
        parts = [
            (span, multiply.matrix(part), layout.codec(part.format))
            for span, part in table._parts()
        ]
    else:
        matrix = operands.rows(work, table)
        parts = [(slice(0, len(matrix)), matrix, None)]
    flat = dense(work, ids, ids.dtype)
    vocabulary, dim = table.shape
    for span, data, codec in parts:
        launch(
            work,
            "rows.embedding",
            ids.size * tiles(dim, layout.STEP),
            Options(warps=1),
            0,
            2 * out.nbytes,
            ids=flat,
            table=data,
            row_stride=data.strides[0],
            out=Out(out),
            start=Varying(span.start),
            stop=Varying(span.stop),
            vocabulary=Varying(vocabulary),
            dim=dim,
            CODEC=codec,
            BLOCK=layout.STEP,
        )


def _route(work: Encoder, intent: Route, out: Tensor, logits: Tensor, shares: Tensor) -> None:
    logits = operands.rows(work, logits)
    launch(
        work,
        "experts.route",
        len(logits),
        Options(warps=1),
        logits=logits,
        stride=Varying(logits.strides[0]),
        choices=Out(out),
        shares=Out(shares),
        experts=Varying(intent.experts),
        top_k=Varying(intent.top_k),
        RENORMALIZE=intent.renormalize,
        BLOCK=ceiling(intent.experts, 64),
    )


def _mix(
    work: Encoder,
    intent: Mix,
    out: Tensor,
    x: Tensor,
    shares: Tensor,
    residual: Tensor | None = None,
) -> None:
    residual = None if residual is None else operands.rows(work, residual)
    launch(
        work,
        "experts.mix",
        len(x) * tiles(intent.dim, _BLOCK),
        x=dense(work, x, x.dtype),
        shares=dense(work, shares, shares.dtype),
        residual=residual,
        residual_stride=None if residual is None else residual.strides[0],
        out=Out(out),
        dim=intent.dim,
        top_k=Varying(intent.top_k),
        BLOCK=_BLOCK,
    )


FAMILY = Family(
    pack=layout.pack,
    panel=layout.PANEL,
    casts={"bf16": dtypes.bfloat16},
    kernels=[
        *products.KERNELS,
        *attention.KERNELS,
        *logits.KERNELS,
        *portable.KERNELS,
        Kernel(Norm, "vector", "one group a row, in float32", _normalise),
        Kernel(Softmax, "vector", "one group a row, in float32", _normalise),
        *with_portable(Kernel(Embedding, "vector", "groups along each token's row", _embedding)),
        Kernel(Route, "vector", "one warp a row, in float32", _route),
        Kernel(Mix, "vector", "one pass, in float32", _mix),
        Kernel(Checksum, "vector", "one group a row", _checksum),
        *elementwise.kernels(_elementwise, _SLOW_COPIES),
    ],
)
