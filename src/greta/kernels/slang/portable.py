"""The portable arithmetic on Vulkan, where it has kernels of its own."""

from typing import Any

from greta import dtypes
from greta.intents import Attention, Linear, Norm
from greta.intents.portable.ops import KEYS, sharpness
from greta.kernels import arguments, objections, operands
from greta.kernels.operands import tiles
from greta.kernels.slang.attention import most_keys
from greta.kernels.slang.launch import THREADS, aligned, launch
from greta.kernels.slang.products import decoder
from greta.kernels.table import Encoder, Kernel, as_portable
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

# These spread the work, and have no bearing on the bits.
_WIDTH = 8
_SPLITS = 16


def _norm(work: Encoder, intent: Norm, out: Tensor, **given: Tensor) -> None:
    struct = arguments.normalise(work, intent, out, **given)
    launch(work, "portable_norm", out.size // intent.dim, struct, THREADS=THREADS, PORTABLE=True)


def _linear(work: Encoder, intent: Linear, out: Tensor, x: Tensor, **given: Any) -> None:
    x = operands.rows(work, x)
    columns = 2 if work.info.software else 4  # of a thread; fewer compile much faster
    rows = columns if intent.phase == "prefill" else 1
    for struct, segment, up in arguments.linear(work, intent, out, x, **given):
        sides, down = 2 if up else 1, tiles(len(x), rows)
        launch(
            work,
            "portable_linear",
            down * tiles(sides * segment.rows, _WIDTH),
            struct,
            8 * x.size * sides * segment.rows,  # It takes several operations a term.
            down * sides * segment.data.nbytes,
            **decoder(segment.format),
            X_TYPE=operands.code(x),
            ALIGNED=aligned(x),
            ROWS=rows,
            COLUMNS=columns,
            TEAMS=_WIDTH // columns,
            PORTABLE=True,
        )


def _attention(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    rows, dim = out.size // intent.head_dim, intent.head_dim
    struct = arguments.attention(work, intent, out, **given)
    struct["scale"] = sharpness(intent)
    cost, name = 4 * rows * most_keys(struct) * dim, "portable_attention"
    symbols: dict[str, Any] = dict(
        DIM=dim,
        KV_TYPE=struct["kv_type"],
        ALIGNED=aligned(struct["q"], struct["k"], struct["v"]),
        PORTABLE=True,
    )
    blocks = tiles(struct["page_size"] * struct["table_width"], KEYS)
    if intent.phase == "prefill" or not blocks:
        launch(work, name, rows, struct, 4 * cost, cost, **symbols, SPLITS=0, MERGE=False)
        return
    partials = work.empty((rows, blocks, dim + 2), dtypes.float32)
    groups, split = rows * min(blocks, _SPLITS), {**struct, "out": Out(partials)}
    launch(work, name, groups, split, 4 * cost, cost, **symbols, SPLITS=_SPLITS, MERGE=False)
    merge = {**struct, "q": partials, "k": None, "v": None}
    launch(work, name, rows, merge, **symbols, SPLITS=0, MERGE=True)


KERNELS = as_portable(
    Kernel(Linear, "fused vector", "a thread a chain", _linear, objections.to_portable_product),
    Kernel(Attention, "fused vector", "one workgroup a query, or several in decode", _attention),
    Kernel(Norm, "vector", "one workgroup a row", _norm),
)
