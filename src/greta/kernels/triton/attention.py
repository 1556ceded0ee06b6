"""Attention and RoPE on CUDA and HIP."""

from dataclasses import replace
from typing import Any

from greta import dtypes
from greta.compilers.triton.job import Constant
from greta.drivers.protocol import DeviceInfo
from greta.intents import Attention, RoPE
from greta.intents.forms import Form
from greta.kernels import arguments, objections, structs
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Kernel, Operands, with_portable
from greta.kernels.triton import tables
from greta.kernels.triton.launch import Options, Varying, launch, stride
from greta.kernels.triton.tables import next_power_of_two
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_ROPE_ELEMENTS = 512  # that a thread block turns


def _mask(struct: structs.Attention) -> tuple[Any, ...] | None:
    """Its address, then its strides by key and by sequence, and by head and token if it has any."""
    if struct.mask is None:
        return None
    batch, *rows, key = struct.mask_strides
    return struct.mask, stride(key), batch, *(rows if any(rows) else ())


def _attention(work: Encoder, intent: Attention, results: Any, **given: Tensor) -> None:
    struct = arguments.attention(work, intent, results, **given)
    out = results[0] if intent.return_lse else results
    batch, heads, tokens, dim = out.shape
    tile, width = tables.attention(work.info, intent), next_power_of_two(dim, 16)
    if struct.mask is not None:
        tile = tables.with_mask(work.info, tile)
    ending = (struct.sinks, None if struct.lse is None else Out(struct.lse))
    sharing, paged = heads // intent.kv_heads, struct.page_table is not None
    page = struct.page_size
    keys = min(struct.table_width * page, 2**30) if struct.pages else 0
    paging = (struct.page_table, Varying(struct.table_width), Varying(struct.pages))

    # Splits beyond the most keys that there can be would only add zeros.
    span = tile.run * tile.keys
    splits = min(tile.splits, next_power_of_two(tiles(keys, span), least=2))
    sums, statistics = out, None
    if splits > 1:
        sums = work.empty((batch, tokens, heads, splits, dim), dtypes.float32)
        statistics = work.empty((batch, tokens, heads, splits, 2), dtypes.float32)
    blocks = batch * tiles(tokens * sharing, tile.rows) * intent.kv_heads
    workers = next_power_of_two(tiles(tile.fill * work.info.sms, blocks), most=splits)
    stages = 2 * tile.stages - 1 if paged else tile.stages  # The page table's load takes a share.
    launch(
        work,
        "attention.attention",
        blocks * workers,
        Options(tile.warps, stages, tables.attention_mfma(work.info, intent)),
        4 * out.size * keys,
        2 * batch * intent.kv_heads * keys * dim * intent.kv_dtype.itemsize,
        q=struct.q,
        k=struct.k,
        v=struct.v,
        k_scales=struct.k_scales,
        v_scales=struct.v_scales,
        out=Out(sums),
        statistics=None if statistics is None else Out(statistics),
        paging=paging if paged else None,
        lengths=struct.lengths,
        mask=_mask(struct),
        ending=ending if splits == 1 else (None, None),
        q_strides=struct.q_strides,
        k_strides=struct.k_strides,
        v_strides=None if struct.v_strides == struct.k_strides else struct.v_strides,
        kv_heads=Varying(intent.kv_heads),
        tokens=Varying(tokens),
        keys=Varying(keys),
        window=Varying(struct.window) if intent.causal else None,
        scale=float(intent.scale),
        cap=float(intent.softcap) if intent.softcap else None,
        workers=Varying(workers) if splits > 1 else Constant(1),
        SHARING=sharing,
        DIM=struct.dim,
        V_DIM=dim,
        PAGE=page if paged else None,
        ROWS=tile.rows,
        KEYS=tile.keys,
        ENTRIES=tile.keys // page if paged and tile.keys % page == 0 else tile.keys,
        RUN=tile.run,
        SPLITS=splits,
        WINDOWED=intent.window is not None,
        SCREENED=paged and intent.window is not None and tokens > 1,
        WGMMA=work.info.target == "sm_90" and tile.rows >= 64,
    )
    if statistics is not None:
        launch(
            work,
            "attention.merge",
            batch * tokens * heads,
            Options(
                warps=next_power_of_two(
                    width // (128 if blocks * sharing > work.info.sms else 32), most=4
                )
            ),
            sums=sums,
            statistics=statistics,
            lengths=struct.lengths,
            out=Out(out),
            ending=ending,
            heads=Varying(heads),
            rows=Varying(tokens * heads),
            keys=Varying(keys),
            DIM=dim,
            WIDTH=width,
            SPAN=span,
            SPLITS=splits,
        )


def _rope(work: Encoder, intent: RoPE, out: Tensor, **given: Tensor) -> None:
    s = arguments.rope(work, intent, out, **given)
    batch, heads, tokens, dim = out.shape
    sizes = map(Varying, (s.table_width, s.tokens, s.pages, s.page_size))
    scales = {name: Out(given[name]) for name in ("key_scales", "value_scales") if name in given}
    together = max(1, _ROPE_ELEMENTS // next_power_of_two(dim))
    launch(
        work,
        "rope.rope",
        batch * tokens * (tiles(heads, together) + tiles(s.kv_heads, together)),
        Options(),
        0,
        2 * sum(x.nbytes for x in (s.q, s.k, s.v) if x is not None),
        q=s.q,
        q_stride=s.q_stride,
        out=Out(out),
        positions=s.positions,
        turns=s.turns,
        k=None if s.keys is None else (s.k, s.k_stride, Out(s.keys)),
        v=None if s.values is None else (s.v, s.v_stride, Out(s.values)),
        key_scales=scales.get("key_scales"),
        value_scales=scales.get("value_scales"),
        paging=None if s.keys is None else (s.page_table, *sizes),
        heads=Varying(heads),
        kv_heads=Varying(s.kv_heads),
        scale=float(intent.scale),
        DIM=dim,
        ROTARY=intent.rotary_dim,
        INTERLEAVED=intent.interleaved,
        WIDTH=next_power_of_two(dim),
        HEADS=together,
        PORTABLE=intent.numerics == "portable",
    )


def _rounds(intent: Attention, device: DeviceInfo) -> str | None:
    if intent.kv_dtype == dtypes.float32 and not tables.has_mfma(device):
        return "these matrix units would round float32 operands"
    return None


def _operands(intent: Attention, device: DeviceInfo) -> dict[str, Operands]:
    operand = dtypes.float16 if intent.quantised else intent.kv_dtype
    return {str(intent.kv_dtype): Operands(Form(operand), operand)}


def _settings(intent: Attention, device: DeviceInfo) -> dict[str, int]:
    tile, mfma = tables.attention(device, intent), tables.attention_mfma(device, intent)
    return {"keys": tile.keys, "split_kv": tile.splits} | ({"mfma": mfma} if mfma else {})


_FLASH = Kernel(
    Attention,
    "attention",
    "fused vector",
    "flash attention; float32 softmax and sums",
    _attention,
    operands=_operands,
    settings=_settings,
)

KERNELS = [
    replace(_FLASH, path="matrix", objection=_rounds),
    _FLASH,
    *with_portable(
        Kernel(
            RoPE, "rope", "fused vector", "one pass, in float32", _rope, objections.to_plain_rope
        )
    ),
]
