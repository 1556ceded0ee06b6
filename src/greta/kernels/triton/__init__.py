"""The Triton kernels, for CUDA and HIP. They are compiled on first use."""

from typing import Any

from greta.intents import Checksum, Embedding, Norm
from greta.intents.formats import Packed, segments
from greta.kernels import operands
from greta.kernels.operands import dense, tiles
from greta.kernels.table import Encoder, Kernel, KernelFamily, with_portable
from greta.kernels.triton import (
    attention,
    delta,
    elementwise,
    experts,
    layout,
    logits,
    multiply,
    portable,
    products,
    rope,
    staging,
)
from greta.kernels.triton.elementwise import row_block
from greta.kernels.triton.launch import Options, Varying, launch
from greta.kernels.triton.tuning import SEARCH
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out


def _checksum(work: Encoder, intent: Checksum, out: Tensor, x: Tensor) -> None:
    launch(work, "rows.checksum", len(x), Options(warps=8), x=x, out=Out(out), WORDS=intent.WORDS)


def _norm(
    work: Encoder,
    intent: Norm,
    out: Tensor,
    x: Tensor,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
) -> None:
    x, centred = operands.rows(work, x), intent.kind == "layer"
    weight, bias = (y if y is None else operands.unit_stride(work, y) for y in (weight, bias))
    block, options = row_block(work, intent.dim, 1 + centred)
    launch(
        work,
        "rows.norm",
        len(x),
        options,
        x=x,
        stride=x.strides[0],
        weight=weight,
        bias=bias,
        out=Out(out),
        dim=intent.dim,
        eps=float(intent.eps),
        CENTRE=centred,
        BLOCK=block,
    )


def _embedding(work: Encoder, intent: Embedding, out: Tensor, ids: Tensor, table: Any) -> None:
    if isinstance(table, Packed):
        pieces = [
            (span, multiply.matrix(segment), layout.codec(segment.format))
            for span, (segment,) in segments(table)
        ]
    else:
        matrix = operands.rows(work, table)
        pieces = [(slice(0, len(matrix)), matrix, None)]
    flat = dense(work, ids, ids.dtype)
    vocabulary, dim = table.shape
    for span, data, codec in pieces:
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
            PTX=work.info.backend == "cuda",
            BLOCK=layout.STEP,
        )


FAMILY = KernelFamily(
    pack=layout.pack,
    panel=layout.PANEL,
    search=SEARCH,
    kernels=[
        *products.KERNELS,
        *staging.KERNELS,
        *attention.KERNELS,
        *rope.KERNELS,
        *logits.KERNELS,
        *portable.KERNELS,
        Kernel(Norm, "norm", "vector", "one thread block a row, in float32", _norm),
        *with_portable(
            Kernel(
                Embedding, "embedding", "vector", "thread blocks along each token's row", _embedding
            )
        ),
        *experts.KERNELS,
        *delta.KERNELS,
        Kernel(Checksum, "checksum", "vector", "one thread block a row", _checksum),
        *elementwise.KERNELS,
    ],
)
