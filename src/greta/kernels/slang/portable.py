"""The portable arithmetic on Vulkan, where it has kernels of its own."""

from dataclasses import replace
from typing import Any

from greta import dtypes
from greta.intents import Attention, ExpertLinear, Linear, Norm
from greta.intents.formats import FORMATS
from greta.intents.portable.ops import KEYS, sharpness
from greta.kernels import arguments, objections, operands
from greta.kernels import structs as shared
from greta.kernels.operands import tiles
from greta.kernels.slang import attention, experts, structs
from greta.kernels.slang.launch import THREADS, aligned, launch
from greta.kernels.slang.products import decoder, epilogue_symbols
from greta.kernels.table import Encoder, Kernel, as_portable
from greta.runtime.tensor import Tensor

# These spread the work, and have no bearing on the bits.
_WIDTH = 8
_SPLITS = 16


def _norm(work: Encoder, intent: Norm, out: Tensor, **given: Tensor) -> None:
    struct = arguments.norm(work, intent, out, **given)
    launch(work, "portable_norm", len(struct.x), struct, THREADS=THREADS, PORTABLE=True)


def _placed(work: Encoder, struct: shared.ExpertLinear, tile: int) -> structs.PlacedLinear:
    assert struct.choices is not None
    order = None if tile == 1 else experts.group(work, struct.choices, struct.experts, tile)
    places = struct.rows if order is None else order.size
    return struct.into(structs.PlacedLinear, places=places, order=order)


def _linear(
    work: Encoder, intent: Linear | ExpertLinear, out: Tensor, x: Tensor, **given: Any
) -> None:
    x = operands.rows(work, x)
    columns = 2 if work.info.software else 4  # of a thread; fewer compile much faster
    rows = columns if intent.phase == "prefill" else 1
    for each in arguments.products(work, intent, out, x, **given):
        struct, places, format = each.struct, each.struct.rows, FORMATS[each.format]
        symbols: dict[str, Any] = {} if format.integral else {"AS_FLOATS": format.as_floats}
        if isinstance(struct, shared.ExpertLinear):
            struct = _placed(work, struct, rows)
            places, symbols["EXPERTS"] = struct.places, True
        down = tiles(places, rows)
        launch(
            work,
            "portable_linear",
            down * tiles(each.width, _WIDTH),
            struct,
            8 * struct.rows * struct.depth * each.width,  # It takes several operations a term.
            down * each.weight_bytes,
            each.epilogue,
            **decoder(each.format),
            **symbols,
            **epilogue_symbols(each),
            X_TYPE=dtypes.CODES[x.dtype],
            ALIGNED=aligned(x),
            ROWS=rows,
            COLUMNS=columns,
            TEAMS=_WIDTH // columns,
            PORTABLE=True,
        )


def _attention(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    rows, dim = out.size // intent.head_dim, intent.head_dim
    struct = arguments.attention(work, intent, out, **given)
    struct.scale = float(sharpness(intent))
    cost, name = 4 * rows * attention.most_keys(struct) * dim, "portable_attention"
    symbols: dict[str, Any] = attention.symbols(struct) | {"PORTABLE": True}
    blocks = tiles(struct.capacity, KEYS)
    if intent.phase == "prefill" or not blocks:
        launch(work, name, rows, struct, 4 * cost, cost, **symbols, SPLITS=0, MERGE=False)
        return
    partials = work.empty((rows, blocks, dim + 2), dtypes.float32)
    split, merge = replace(struct, out=partials), replace(struct, q=partials, k=None, v=None)
    workgroups = rows * min(blocks, _SPLITS)
    launch(work, name, workgroups, split, 4 * cost, cost, **symbols, SPLITS=_SPLITS, MERGE=False)
    launch(work, name, rows, merge, **symbols, SPLITS=0, MERGE=True)


KERNELS = as_portable(
    *(
        Kernel(
            product,
            "portable_linear",
            "fused vector",
            "a thread a chain",
            _linear,
            objections.to_portable_product,
        )
        for product in (Linear, ExpertLinear)
    ),
    Kernel(
        Attention,
        "portable_attention",
        "fused vector",
        "one workgroup a query, or several in decode",
        _attention,
    ),
    Kernel(Norm, "portable_norm", "vector", "one workgroup a row", _norm),
)
