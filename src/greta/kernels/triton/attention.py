"""Attention and RoPE on CUDA and HIP."""

from greta import dtypes
from greta.compilers.triton.job import Constant
from greta.drivers.protocol import DeviceInfo
from greta.intents import Attention, RoPE
from greta.kernels import arguments
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Kernel, with_portable
from greta.kernels.triton import tables
from greta.kernels.triton.launch import Options, Varying, launch
from greta.kernels.triton.tables import ceiling
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_ROPE_ELEMENTS = 512  # that a group turns


def _attention(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    struct = arguments.attention(work, intent, out, **given)
    batch, heads, tokens, dim = out.shape
    tile, width = tables.attention(work.info, intent), ceiling(dim, 16)
    sharing, paged = heads // intent.kv_heads, struct["page_table"] is not None
    page = struct["page_size"]
    keys = min(struct["table_width"] * page, 2**30) if struct["pages"] else 0
    paging = (struct["page_table"], struct["lengths"], struct["table_width"], struct["pages"])

    # Chains beyond the most keys that there can be would only add zeros.
    span = tile.run * tile.keys
    chains = min(tile.chains, ceiling(tiles(keys, span), least=2))
    sums, statistics = out, None
    if chains > 1:
        sums = work.empty((batch, tokens, heads, chains, dim), dtypes.float32)
        statistics = work.empty((batch, tokens, heads, chains, 2), dtypes.float32)
    groups = batch * tiles(tokens * sharing, tile.rows) * intent.kv_heads
    workers = ceiling(tiles(tile.fill * work.info.units, groups), most=chains)
    stages = 2 * tile.stages - 1 if paged else tile.stages  # The page table's load takes a share.
    launch(
        work,
        "attention.attention",
        groups * workers,
        Options(tile.warps, stages, tables.attention_mfma(work.info, intent)),
        4 * out.size * keys,
        2 * batch * intent.kv_heads * keys * dim * intent.kv_dtype.itemsize,
        q=struct["q"],
        k=struct["k"],
        v=struct["v"],
        out=Out(sums),
        statistics=None if statistics is None else Out(statistics),
        paging=(*paging[:2], *map(Varying, paging[2:])) if paged else None,
        q_strides=struct["q_strides"],
        kv_strides=struct["kv_strides"],
        kv_heads=Varying(intent.kv_heads),
        tokens=Varying(tokens),
        keys=Varying(keys),
        window=Varying(struct["window"]) if intent.causal else None,
        scale=float(intent.scale),
        workers=Varying(workers) if chains > 1 else Constant(1),
        SHARING=sharing,
        DIM=dim,
        PAGE=page if paged else None,
        WIDTH=width,
        ROWS=tile.rows,
        KEYS=tile.keys,
        ENTRIES=tile.keys // page if paged and tile.keys % page == 0 else tile.keys,
        RUN=tile.run,
        CHAINS=chains,
        WINDOWED=intent.window is not None,
    )
    if statistics is not None:
        launch(
            work,
            "attention.merge",
            batch * tokens * heads,
            Options(
                warps=ceiling(width // (128 if groups * sharing > work.info.units else 32), most=4)
            ),
            sums=sums,
            statistics=statistics,
            lengths=struct["lengths"],
            out=Out(out),
            rows=Varying(tokens * heads),
            keys=Varying(keys),
            DIM=dim,
            WIDTH=width,
            SPAN=span,
            CHAINS=chains,
        )


def _rope(work: Encoder, intent: RoPE, out: Tensor, **given: Tensor) -> None:
    struct = arguments.rope(work, intent, out, **given)
    batch, heads, tokens, dim = out.shape
    (q, k, v), (q_stride, k_stride, v_stride) = struct["inputs"], struct["strides"]
    sizes = (Varying(struct[name]) for name in ("table_width", "tokens", "pages", "page_size"))
    cache = (k, k_stride, v, v_stride, *struct["pools"], struct["page_table"], *sizes)
    together = max(1, _ROPE_ELEMENTS // ceiling(dim))
    launch(
        work,
        "rope.rope",
        batch * tokens * (tiles(heads, together) + tiles(struct["kv_heads"], together)),
        Options(),
        0,
        2 * sum(x.nbytes for x in (q, k, v) if x is not None),
        q=q,
        q_stride=q_stride,
        out=Out(out),
        positions=struct["positions"],
        turns=struct["turns"],
        cache=None if k is None else cache,
        heads=Varying(heads),
        kv_heads=Varying(struct["kv_heads"]),
        scale=float(intent.scale),
        DIM=dim,
        ROTARY=intent.rotary_dim,
        INTERLEAVED=intent.interleaved,
        WIDTH=ceiling(dim),
        HEADS=together,
        PORTABLE=intent.numerics == "portable",
    )


def _rounds(intent: Attention, device: DeviceInfo) -> str | None:
    if intent.kv_dtype == dtypes.float32 and not tables.has_mfma(device):
        return "these matrix units would round float32 operands"
    return None


def _details(intent: Attention, device: DeviceInfo) -> str:
    tile, mfma = tables.attention(device, intent), tables.attention_mfma(device, intent)
    facts = [f"{intent.kv_dtype} operands", f"blocks of {tile.keys} keys"]
    facts += [f"{tile.chains} chains"] * (tile.chains > 1) + [f"MFMA {mfma}x{mfma}"] * bool(mfma)
    return ", ".join(facts)


_FLASH = "flash attention; float32 softmax and sums"

KERNELS = [
    Kernel(Attention, "matrix", _FLASH, _attention, _rounds, details=_details),
    Kernel(Attention, "fused vector", _FLASH, _attention, details=_details),
    *with_portable(Kernel(RoPE, "fused vector", "one pass, in float32", _rope)),
]
