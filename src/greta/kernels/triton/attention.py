"""Attention on CUDA and HIP."""

from dataclasses import replace
from typing import Any, NamedTuple

from greta import dtypes
from greta.compilers.triton.job import Constant
from greta.drivers.protocol import DeviceInfo
from greta.intents import Attention
from greta.intents.forms import Form
from greta.kernels import arguments, structs
from greta.kernels.operands import next_power_of_two, tiles
from greta.kernels.table import Encoder, Kernel, Operands, Variant, launch_first
from greta.kernels.triton import hopper, tables
from greta.kernels.triton.launch import Options, Varying, launch, stride
from greta.kernels.triton.tables import AttentionTile
from greta.runtime import internal
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_SPECIALISED_ROWS = 128
_RING_STAGES = 5
_MERGE_REGISTERS = 255  # Without maxnreg, ptxas keeps to 32 registers and serialises the loads.


def _mask(struct: structs.Attention) -> tuple[Any, ...] | None:
    """The mask's address, key stride and batch stride, then its head and token strides unless both
    are 0."""
    if struct.mask is None:
        return None
    batch, *rows, key = struct.mask_strides
    return struct.mask, stride(key), batch, *(rows if any(rows) else ())


class _Call(NamedTuple):
    work: Encoder
    intent: Attention
    struct: structs.Attention
    tile: AttentionTile
    out: Tensor
    k: Tensor  # as the struct has them
    v: Tensor

    @property
    def keys(self) -> int:
        """The most keys that a sequence can have."""
        s = self.struct
        return min(s.table_width * s.page_size, 2**30) if s.pages else 0

    @property
    def ending(self) -> tuple[Any, ...]:
        return self.struct.sinks, None if self.struct.lse is None else Out(self.struct.lse)

    @property
    def paging(self) -> tuple[Any, ...] | None:
        s = self.struct
        table = s.page_table
        return None if table is None else (table, Varying(s.table_width), Varying(s.pages))

    @property
    def cost(self) -> tuple[int, int]:
        """FLOPs, and bytes of memory traffic."""
        out, intent = self.out, self.intent
        values = len(out) * intent.kv_heads * self.keys * out.shape[3]
        return 4 * out.size * self.keys, 2 * values * intent.kv_dtype.itemsize

    def blocks(self, rows: int) -> int:
        batch, heads, tokens, _ = self.out.shape
        kv_heads: int = self.intent.kv_heads
        return batch * tiles(tokens * heads // kv_heads, rows) * kv_heads

    def sizes(self) -> dict[str, Any]:
        s, intent = self.struct, self.intent
        return dict(
            kv_heads=Varying(intent.kv_heads),
            tokens=Varying(s.tokens),
            keys=Varying(self.keys),
            window=Varying(s.window) if intent.causal else None,
            scale=float(intent.scale),
            SHARING=intent.heads // intent.kv_heads,
            DIM=s.dim,
            PAGE=None if s.page_table is None else s.page_size,
            KEYS=self.tile.keys,
        )


def _tiled(call: _Call) -> None:
    work, intent, struct, tile, out, k, v = call
    page, paged = struct.page_size, struct.page_table is not None
    batch, heads, tokens, dim = out.shape
    if struct.mask is not None:
        tile = tables.with_mask(work.info, tile)

    # Splits beyond the most keys that there can be would only add zeros.
    span, blocks = tile.run * tile.keys, call.blocks(tile.rows)
    splits = min(tile.splits, next_power_of_two(tiles(call.keys, span), least=2))
    workers = next_power_of_two(tiles(tile.fill * work.info.sms, blocks), most=splits)
    sums, statistics = out, None
    if workers > 1:
        sums = work.empty((batch, tokens, heads, splits, dim), dtypes.float32)
        statistics = work.empty((batch, tokens, heads, splits, 2), dtypes.float32)
    mfma = tables.attention_mfma(work.info, intent)
    # The dependent page table load needs pipeline stages too.
    stages = 2 * tile.stages - 1 if paged else tile.stages
    launch(
        work,
        "attention.attention",
        blocks * workers,
        Options(tile.warps, stages, mfma, registers=tile.registers),
        *call.cost,
        q=struct.q,
        k=k,
        v=v,
        k_scales=struct.k_scales,
        v_scales=struct.v_scales,
        out=Out(sums),
        statistics=None if statistics is None else Out(statistics),
        paging=call.paging,
        lengths=struct.lengths,
        mask=_mask(struct),
        ending=call.ending if statistics is None else (None, None),
        q_strides=struct.q_strides,
        k_strides=struct.k_strides,
        v_strides=None if struct.v_strides == struct.k_strides else struct.v_strides,
        **call.sizes(),
        cap=float(intent.softcap) if intent.softcap else None,
        workers=Varying(workers) if workers > 1 else Constant(1),
        V_DIM=dim,
        ROWS=tile.rows,
        ENTRIES=tile.keys // page if paged and tile.keys % page == 0 else tile.keys,
        RUN=tile.run,
        SPLITS=splits,
        WINDOWED=intent.window is not None,
        SCREENED=paged and intent.window is not None and tokens > 1,
        EARLY=paged and workers > 1 and _prefetches(call),
        WGMMA=work.info.target == "sm_90" and tile.rows >= 64,
    )
    if statistics is not None:
        width, crowded = next_power_of_two(dim, 16), batch * tokens * heads > work.info.sms
        launch(
            work,
            "merge.merge",
            batch * tokens * heads,
            Options(
                warps=next_power_of_two(width // (128 if crowded else 32), most=4),
                registers=_MERGE_REGISTERS,
            ),
            sums=sums,
            statistics=statistics,
            lengths=struct.lengths,
            out=Out(out),
            ending=call.ending,
            heads=Varying(heads),
            rows=Varying(tokens * heads),
            keys=Varying(call.keys),
            DIM=dim,
            WIDTH=width,
            SPAN=span,
            SPLITS=splits,
            BATCH=min(splits, 64 if call.keys > 4096 and width <= 128 and not crowded else 8),
        )


def _prefetches(call: _Call) -> bool:
    s = call.struct
    alike = s.v_strides == s.k_strides and s.dim == s.v_dim in (64, 128, 256)
    return alike and call.intent.window is None and tables.hopper_features(call.work.info)


def _specialised(call: _Call) -> None:
    s, count = call.struct, call.blocks(_SPECIALISED_ROWS)
    launch(
        call.work,
        "hopper_attention.specialised",
        min(count, call.work.info.sms),
        Options(descriptors=2),
        *call.cost,
        q=s.q,
        k=call.k,
        v=call.v,
        out=Out(call.out),
        paging=call.paging,
        lengths=s.lengths,
        ending=call.ending,
        q_strides=s.q_strides,
        k_strides=s.k_strides,
        **call.sizes(),
        tiles=Varying(count),
        pool_rows=Varying(_pool_rows(call.k)),
        STAGES=_RING_STAGES,
    )


def _pool_rows(keys: Tensor) -> int:
    """The rows of the key pool when TMA views it as a matrix whose row stride is the key stride."""
    last = sum((size - 1) * step for size, step in zip(keys.shape, keys.strides, strict=True))
    return last // keys.strides[2] + 1


def _tma_reads(call: _Call) -> bool:
    s = call.struct
    page, head, key = s.k_strides
    if (
        s.v_strides != s.k_strides
        or key < s.dim
        or any(step % 8 or step < 0 for step in s.k_strides)
    ):
        return False
    # In that matrix, either each head has its own rows, or a row holds all heads side by side. In
    # both cases no row reaches past the tensor.
    in_rows = (key == s.dim and head % key == 0) or s.kv_heads * s.dim == s.kv_heads * head == key
    whole = s.page_table is None or (s.page_size >= 8 and s.page_size.bit_count() == 1)
    aligned = all(internal.is_aligned(x, 16) for x in (call.k, call.v))
    return in_rows and page % key == 0 and whole and aligned and 0 < _pool_rows(call.k) < 2**31


def _fits_specialised(call: _Call) -> bool:
    intent, s, tile = call.intent, call.struct, call.tile
    plain = s.mask is None and not (intent.window or intent.softcap or intent.quantised)
    tall = tile.rows >= 64 and tile.splits == 1 and s.tokens * s.heads // s.kv_heads > 64
    heads = s.dim == s.v_dim in (64, 128)
    return intent.causal and plain and tall and heads and call.keys > 0 and _tma_reads(call)


_VARIANTS = (
    Variant(
        "specialised",
        "causal prefill with heads of 64 or 128, where some warps only fetch",
        _specialised,
        _fits_specialised,
        lambda format, device: hopper.has_wgmma(device),
    ),
    Variant("tiled", "any other attention", _tiled),
)


def _attention(work: Encoder, intent: Attention, results: Any, **given: Tensor) -> None:
    struct = arguments.attention(work, intent, results, **given)
    out, k, v = struct.out, struct.k, struct.v
    assert out is not None and k is not None and v is not None  # noqa: PT018
    call = _Call(work, intent, struct, tables.attention(work.info, intent), out, k, v)
    launch_first(_VARIANTS, str(intent.kv_dtype), work.info, call)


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
    variants=_VARIANTS,
)

KERNELS = [replace(_FLASH, path="matrix", objection=_rounds), _FLASH]
