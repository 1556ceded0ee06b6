"""Attention on Vulkan."""

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import Attention
from greta.kernels import arguments
from greta.kernels.arguments import Struct
from greta.kernels.operands import tiles
from greta.kernels.slang.launch import aligned, launch
from greta.kernels.table import Encoder, Kernel
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_KEYS = 64  # as in attention.slang
_QUERIES = 32  # as in attention_prefill.slang
_SPLITS = 16  # It spreads the work, and has no bearing on the bits.


def _symbols(struct: Struct) -> dict[str, int]:
    return dict(
        DIM=struct["dim"],
        KV_TYPE=struct["kv_type"],
        ALIGNED=aligned(struct["q"], struct["k"], struct["v"]),
    )


def most_keys(struct: Struct) -> int:
    """The lengths are on the device, so costs are those of the longest that the table allows."""
    capacity: int = struct["page_size"] * struct["table_width"]
    return min(capacity, (struct["window"] or capacity) + 2 * _KEYS)


def _prefill(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    batch, heads, tokens, dim = out.shape
    struct = arguments.attention(work, intent, out, **given)
    groups = batch * heads * tiles(tokens, _QUERIES)
    elements = groups * most_keys(struct) * dim
    launch(
        work,
        "attention_prefill",
        groups,
        struct,
        4 * _QUERIES * elements,
        4 * elements,
        **_symbols(struct),
    )


def _decode(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    rows, dim = out.size // intent.head_dim, intent.head_dim
    struct = arguments.attention(work, intent, out, **given)
    blocks = tiles(struct["page_size"] * struct["table_width"], _KEYS)
    partials = work.empty((rows, blocks, dim + 2), dtypes.float32)
    elements, symbols = rows * most_keys(struct) * dim, _symbols(struct)
    groups, split = rows * min(blocks, _SPLITS), {**struct, "out": Out(partials)}
    launch(
        work,
        "attention_decode",
        groups,
        split,
        4 * elements,
        4 * elements,
        SPLITS=_SPLITS,
        **symbols,
    )
    merge = {**struct, "q": partials, "k": None, "v": None}
    launch(work, "attention_merge", rows, merge, DIM=dim, KV_TYPE=0, ALIGNED=False)


def _decode_objection(intent: Attention, device: DeviceInfo) -> str | None:
    return None if intent.phase == "decode" else "prefill has queries enough to share each key"


_BLOCKS = f"blocks of {_KEYS} keys; float32 operands"

KERNELS = [
    Kernel(
        Attention,
        "vector",
        f"side by side, then merged in order: {_BLOCKS}",
        _decode,
        _decode_objection,
    ),
    Kernel(Attention, "fused vector", f"online softmax over {_BLOCKS}", _prefill),
]
