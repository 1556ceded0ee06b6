"""Attention on Vulkan."""

from dataclasses import replace
from typing import Any

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import Attention, PagedAttention
from greta.intents.attention import NARROW
from greta.intents.forms import Form
from greta.kernels import arguments, structs
from greta.kernels.operands import tiles
from greta.kernels.slang import structs as own
from greta.kernels.slang import tiling
from greta.kernels.slang.launch import aligned, launch
from greta.kernels.table import Encoder, Kernel, Operands
from greta.runtime.tensor import Tensor

_KEYS = 64  # as in attention.slang
_QUERIES = 32  # as in attention_prefill.slang
_DECODE_THREADS, _TURNS = 128, 4  # as in attention_decode.slang
_SPLITS = 64
_MATRIX_DIM = 128  # the largest head whose fragments fit a subgroup's registers
_ENOUGH = 1024  # decode workgroups. With many rows, further ones would mostly find no keys.


def symbols(struct: structs.Attention) -> dict[str, Any]:
    """The preprocessor symbols of attention.slang."""
    asked = {
        "CAPPED": struct.softcap,
        "LENGTHS": struct.lengths is not None,
        "SINKS": struct.sinks is not None,
        "LSE": struct.lse is not None,
    }
    return {
        "DIM": max(struct.dim, struct.v_dim),
        "K_DIM": struct.dim,
        "V_DIM": struct.v_dim,
        "KV_TYPE": dtypes.CODES[struct.kv_type],
        "ALIGNED": aligned(struct.q, struct.k, struct.v),
        "ALIKE": struct.k_strides == struct.v_strides,
        **{name: True for name, value in asked.items() if value},
        **({} if struct.mask is None else {"MASK_TYPE": dtypes.CODES[struct.mask_type]}),
    }


def _sizes(intent: Attention, q: Tensor) -> tuple[int, ...]:
    """The batch, the heads, the tokens, and the larger of the key and value head sizes."""
    return (*q.shape[:3], intent.wider_dim)


def most_keys(struct: structs.Attention) -> int:
    """A bound on the keys that a query reads, for cost estimates. The lengths are on the device."""
    return min(struct.capacity, (struct.window or struct.capacity) + 2 * _KEYS)


def _screening(intent: Attention, queries: int) -> dict[str, Any]:
    """SCREENED (see attention.slang), for a tile of `queries` over a paged sliding window."""
    return {"SCREENED": queries} if isinstance(intent, PagedAttention) and intent.window else {}


def _prefill(work: Encoder, intent: Attention, out: Any, **given: Tensor) -> None:
    batch, heads, tokens, dim = _sizes(intent, given["q"])
    struct = arguments.attention(work, intent, out, **given)
    strips = tiles(struct.v_dim, NARROW)
    workgroups = batch * heads * tiles(tokens, _QUERIES) * strips
    nbytes = 4 * workgroups * most_keys(struct) * dim
    named: dict[str, Any] = symbols(struct) | {"STRIPS": strips} | _screening(intent, _QUERIES)
    launch(work, "attention_prefill", workgroups, struct, _QUERIES * nbytes, nbytes, **named)


def _reading(struct: structs.Attention) -> dict[str, Any]:
    """The symbols of keys.slang."""
    return symbols(struct) | {"PAGE": 0 if struct.page_table is None else struct.page_size}


def _matrix(work: Encoder, intent: Attention, out: Any, **given: Tensor) -> None:
    (batch, heads, tokens, dim), side = _sizes(intent, given["q"]), work.info.matrix_size or 0
    plain = arguments.attention(work, intent, out, **given)
    tile = tiling.attention_tile(work.info)
    struct, queries = plain.into(own.Attention, rows=batch * tokens), tile.SUBGROUPS * side
    workgroups = batch * struct.kv_heads * tiles(tokens * heads // struct.kv_heads, queries)
    nbytes = 4 * workgroups * most_keys(struct) * dim
    named = _reading(struct) | {"Q_TYPE": dtypes.CODES[struct.type]} | tile._asdict()
    named |= {"SIDE": side, "SUBGROUP": work.info.subgroup_size} | _screening(intent, queries)
    named["ALIGNED"] &= aligned(plain.out)
    launch(
        work, "attention_matrix", workgroups, struct, queries * nbytes, nbytes, None, True, **named
    )


def _block(dim: int) -> int:
    """The number of keys that a decode workgroup processes per iteration."""
    return _TURNS * min(max(_DECODE_THREADS // tiles(dim, 8), 2), 16)


def _decode(work: Encoder, intent: Attention, out: Any, **given: Tensor) -> None:
    batch, heads, tokens, dim = _sizes(intent, given["q"])
    plain = arguments.attention(work, intent, out, **given)
    splits = max(1, min(_SPLITS, tiles(plain.capacity, _block(dim))))
    sharing = heads // plain.kv_heads
    tile = tiling.decode_tile(work.info, batch * tokens * heads, most_keys(plain))
    teams = tiles(sharing, tile.HEADS)
    spread = min(splits, tiles(_ENOUGH, batch * tokens * plain.kv_heads * teams))
    struct = plain.into(own.Attention, rows=batch * tokens, splits=splits, spread=spread)
    partials = work.empty((struct.rows * heads, splits, dim + 2), dtypes.float32)
    cost = 4 * struct.rows * most_keys(struct) * dim
    blocks: dict[str, Any] = dict(SPLITS=_SPLITS, BLOCK=_block(dim))
    launch(
        work,
        "attention_decode",
        spread * struct.rows * struct.kv_heads * teams,
        replace(struct, out=partials),
        cost * heads,
        cost * struct.kv_heads * teams,
        steady=True,
        HEADS=tiles(sharing, teams),
        AHEAD=tile.AHEAD,
        **blocks,
        **_reading(struct),
    )
    merge = replace(struct, q=partials, k=None, v=None, mask=None, softcap=0)
    merge = replace(merge, k_scales=None, v_scales=None)
    plain_rows: dict[str, Any] = symbols(merge) | dict(KV_TYPE=0, ALIGNED=False, ALIKE=True)
    strips = tiles(struct.v_dim, NARROW)
    workgroups = struct.rows * heads * strips
    blocks |= dict(STRIPS=strips, BATCH=tile.BATCH)
    launch(work, "attention_merge", workgroups, merge, steady=True, **blocks, **plain_rows)


def _decode_objection(intent: Attention, device: DeviceInfo) -> str | None:
    return None if intent.phase == "decode" else "prefill has queries enough to share each key"


def _matrix_objection(intent: Attention, device: DeviceInfo) -> str | None:
    if not device.matrix_size:
        return "the device has no fp16 cooperative matrices"
    if intent.kv_dtype == dtypes.float32:
        return "float32 keys would be rounded"
    if any(
        dim % device.matrix_size or dim > _MATRIX_DIM
        for dim in (intent.head_dim, intent.v_head_dim)
    ):
        return f"heads are not a multiple of {device.matrix_size}, up to {_MATRIX_DIM}"
    lanes = device.subgroup_size // device.matrix_size
    return None if lanes in (1, 2, 4) else "a subgroup does not divide among a fragment's rows"


def _operands(intent: Attention, device: DeviceInfo) -> dict[str, Operands]:
    return {str(intent.kv_dtype): Operands(Form(dtypes.float32), dtypes.float32)}


def _matrix_operands(intent: Attention, device: DeviceInfo) -> dict[str, Operands]:
    return {str(intent.kv_dtype): Operands(Form(dtypes.float16, "row"), dtypes.float16)}


KERNELS = [
    Kernel(
        Attention,
        "attention_decode",
        "vector",
        "split-KV; query heads that share keys share their loads",
        _decode,
        _decode_objection,
        operands=_operands,
        settings=lambda intent, device: {
            "splits": _SPLITS,
            "block": _block(intent.wider_dim),
        },
    ),
    Kernel(
        Attention,
        "attention_matrix",
        "matrix",
        "online softmax over blocks of 32 keys, with both products on cooperative matrices",
        _matrix,
        _matrix_objection,
        operands=_matrix_operands,
    ),
    Kernel(
        Attention,
        "attention_prefill",
        "fused vector",
        f"online softmax over blocks of {_KEYS} keys",
        _prefill,
        operands=_operands,
    ),
]
