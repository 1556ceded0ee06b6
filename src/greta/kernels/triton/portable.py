"""The portable arithmetic on CUDA and HIP, where it has kernels of its own."""

from typing import Any

from greta import dtypes
from greta.intents import Attention, Linear, Norm
from greta.intents.portable.ops import KEYS, sharpness
from greta.kernels import arguments, objections, operands
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Kernel, as_portable
from greta.kernels.triton import layout, multiply
from greta.kernels.triton.launch import Options, Varying, launch
from greta.kernels.triton.tables import ceiling
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

# These spread the work, and have no bearing on the bits.
_ROWS = {"prefill": 4, "decode": 1}
_COLUMNS = 8
_SPLITS = 16
_THREADS = 256


def _norm(work: Encoder, intent: Norm, out: Tensor, **given: Tensor) -> None:
    struct = arguments.normalise(work, intent, out, **given)
    x, _, stride = struct["x"]
    launch(
        work,
        "portable.norm",
        len(x),
        x=x,
        stride=stride,
        weight=struct["weight"],
        bias=struct["bias"],
        out=Out(out),
        dim=intent.dim,
        eps=struct["eps"],
        CENTRE=struct["centre"],
        BLOCK=1024,
    )


def _linear(work: Encoder, intent: Linear, out: Tensor, x: Tensor, **given: Any) -> None:
    x, rows = operands.rows(work, x), _ROWS[intent.phase]
    for struct, segment, up in arguments.linear(work, intent, out, x, **given):
        weight, sides = multiply.matrix(segment), 2 if up else 1
        (residual, _, residual_stride), (target, _, out_stride) = struct["residual"], struct["out"]
        launch(
            work,
            "portable.linear",
            tiles(len(x), rows) * tiles(segment.rows, _COLUMNS),
            Options(warps=_THREADS // work.info.subgroup_size),
            2 * x.size * sides * segment.rows,
            x=x,
            weight=weight,
            up=up and multiply.matrix(up),
            scale=struct["scale"],
            bias=struct["bias"],
            residual=residual,
            out=target,
            strides=(x.strides[0], weight.strides[0], residual_stride, out_stride),
            rows=Varying(len(x)),
            columns=Varying(segment.rows),
            depth=intent.in_features,
            alpha=struct["alpha"],
            CODEC=layout.codec(segment.format),
            ACTIVATION=intent.activation,
            ROWS=rows,
            COLUMNS=_COLUMNS,
        )


def _attention(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    rows, dim = out.size // intent.head_dim, intent.head_dim
    struct = arguments.attention(work, intent, out, **given)
    keys = struct["page_size"] * struct["table_width"]
    names = ("heads", "kv_heads", "tokens", "page_size", "table_width", "pages", "window")

    def run(inputs: bool, target: Out | None, partials: Tensor | Out | None, splits: int) -> None:
        launch(
            work,
            "portable.attention",
            rows * splits,
            Options(warps=_THREADS // work.info.subgroup_size if inputs else 1),
            4 * out.size * keys * inputs,
            **{name: struct[name] if inputs else None for name in "qkv"},
            out=target,
            partials=partials,
            table=struct["page_table"],
            lengths=struct["lengths"],
            q_strides=struct["q_strides"],
            kv_strides=struct["kv_strides"],
            sizes=(*(Varying(struct[name]) for name in names), Varying(splits)),
            sharpness=sharpness(intent),
            DIM=dim,
            WIDTH=ceiling(dim, 16),
        )

    if intent.phase == "prefill" or not keys:
        run(True, Out(out), None, 1)
    else:
        partials = work.empty((rows, tiles(keys, KEYS), dim + 2), dtypes.float32)
        run(True, None, Out(partials), min(partials.shape[1], _SPLITS))
        run(False, Out(out), partials, 1)


KERNELS = as_portable(
    Kernel(Linear, "fused vector", "chains side by side", _linear, objections.to_portable_product),
    Kernel(Attention, "fused vector", "one group a query, or several in decode", _attention),
    Kernel(Norm, "vector", "one group a row", _norm),
)
