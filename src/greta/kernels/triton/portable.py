"""The portable arithmetic on CUDA and HIP, where it has kernels of its own."""

from typing import Any

from greta import dtypes
from greta.intents import Attention, ExpertLinear, Linear, Norm
from greta.intents.portable.ops import KEYS, sharpness
from greta.kernels import arguments, objections, operands
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Kernel, as_portable
from greta.kernels.triton import layout, multiply
from greta.kernels.triton.epilogue import Epilogue
from greta.kernels.triton.launch import Options, Varying, launch
from greta.kernels.triton.tables import next_power_of_two
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

# These spread the work, and have no bearing on the bits.
_ROWS = {"prefill": 4, "decode": 1}
_COLUMNS = 8
_SPLITS = 16
_THREADS = 256


def _norm(work: Encoder, intent: Norm, out: Tensor, **given: Tensor) -> None:
    struct = arguments.norm(work, intent, out, **given)
    launch(
        work,
        "portable.norm",
        len(struct.x),
        x=struct.x,
        stride=struct.x.strides[0],
        weight=struct.weight,
        bias=struct.bias,
        out=Out(out),
        dim=intent.dim,
        eps=float(struct.eps),
        CENTRE=struct.centre,
        BLOCK=1024,
    )


def _linear(
    work: Encoder, intent: Linear | ExpertLinear, out: Tensor, x: Tensor, **given: Any
) -> None:
    x, rows = operands.rows(work, x), _ROWS[intent.phase]
    for each in arguments.products(work, intent, out, x, **given):
        struct, (weight, *up) = each.struct, map(multiply.matrix, each.sides)
        down = multiply.rows_of(work, struct, weight, rows)
        launch(
            work,
            "portable.linear",
            down.tiles * tiles(struct.columns, _COLUMNS),
            Options(warps=_THREADS // work.info.subgroup_size),
            2 * struct.rows * struct.depth * each.width,
            x=x,
            weight=weight,
            up=up[0] if up else None,
            strides=(x.strides[0], weight.strides[0]),
            routing=down.routing,
            **Epilogue(each.epilogue, struct.out, struct.operands).arguments(portable=True),
            rows=Varying(down.tiles * rows if down.routing else len(x)),
            columns=Varying(struct.columns),
            depth=intent.in_features,
            CODEC=layout.codec(each.format),
            ROWS=rows,
            COLUMNS=_COLUMNS,
        )


def _attention(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    rows, dim = out.size // intent.head_dim, intent.head_dim
    struct = arguments.attention(work, intent, out, **given)
    keys = struct.capacity
    names = ("heads", "kv_heads", "tokens", "page_size", "table_width", "pages", "window")

    def run(inputs: bool, target: Out | None, partials: Tensor | Out | None, splits: int) -> None:
        launch(
            work,
            "portable.attention",
            rows * splits,
            Options(warps=_THREADS // work.info.subgroup_size if inputs else 1),
            4 * out.size * keys * inputs,
            **{name: getattr(struct, name) if inputs else None for name in "qkv"},
            out=target,
            partials=partials,
            table=struct.page_table,
            lengths=struct.lengths,
            q_strides=struct.q_strides,
            kv_strides=struct.k_strides,
            sizes=(*(Varying(getattr(struct, name)) for name in names), Varying(splits)),
            sharpness=sharpness(intent),
            DIM=dim,
            WIDTH=next_power_of_two(dim, 16),
        )

    if intent.phase == "prefill" or not keys:
        run(True, Out(out), None, 1)
    else:
        partials = work.empty((rows, tiles(keys, KEYS), dim + 2), dtypes.float32)
        run(True, None, Out(partials), min(partials.shape[1], _SPLITS))
        run(False, Out(out), partials, 1)


KERNELS = as_portable(
    *(
        Kernel(
            product,
            "portable_linear",
            "fused vector",
            "chains side by side",
            _linear,
            objections.to_portable_product,
        )
        for product in (Linear, ExpertLinear)
    ),
    Kernel(
        Attention,
        "portable_attention",
        "fused vector",
        "one thread block a query, or several in decode",
        _attention,
    ),
    Kernel(Norm, "portable_norm", "vector", "one thread block a row", _norm),
)
