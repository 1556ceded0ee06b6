"""The C++ kernels. CMake builds them once for each instruction set."""

import math
from functools import partial
from typing import Any

from greta import dtypes
from greta.expressions import Function
from greta.intents import (
    Attention,
    Checksum,
    Embedding,
    Norm,
    RoPE,
    Sample,
    Score,
    Steer,
)
from greta.intents.attention import NARROW
from greta.intents.forms import Form, Staged
from greta.intents.portable.ops import sharpness
from greta.kernels import arguments, elementwise, layouts, logits, objections
from greta.kernels import structs as shared
from greta.kernels.cpu import delta, experts, expressions, products, structs
from greta.kernels.cpu.launch import PANEL, TILE_ROWS, launch, named
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Kernel, KernelFamily, Operands, with_portable
from greta.runtime.tensor import Tensor

_ELEMENTS = 16384  # per task, as in elementwise.cpp
_WIDE_ROWS = 24  # as in attention.cpp


def _elementwise(work: Encoder, function: Function, given: shared.Elementwise) -> None:
    struct = given.into(structs.Elementwise, program=expressions.address(function))
    if function.reduces:
        launch(work, "rowwise", math.prod(struct.shape[:-1]), struct)
    else:
        launch(work, "elementwise", tiles(math.prod(struct.shape), _ELEMENTS), struct)


def _gather(work: Encoder, struct: shared.Gather) -> None:
    launch(work, "gather", tiles(struct.out.size, _ELEMENTS), struct, nbytes=2 * struct.out.nbytes)


def _checksum(work: Encoder, intent: Checksum, out: Tensor, x: Tensor) -> None:
    launch(work, "checksum", len(x), shared.Checksum(x=x, out=out, words=intent.WORDS))


def _norm(work: Encoder, intent: Norm, out: Tensor | Staged, **given: Tensor) -> None:
    struct = arguments.norm(work, intent, out.data if isinstance(out, Staged) else out, **given)
    launch(work, named(intent, "norm"), len(struct.x), struct)


def _embedding(work: Encoder, intent: Embedding, out: Tensor, ids: Tensor, table: Any) -> None:
    for struct, format in arguments.embedding(work, out, ids, table):
        launch(work, f"embedding_{format}", ids.size, struct, nbytes=2 * out.nbytes)


def _rope(work: Encoder, intent: RoPE, out: Tensor, **given: Tensor) -> None:
    batch, _, tokens, _ = out.shape
    struct = arguments.rope(work, intent, out, **given).into(
        structs.Rope,
        pairs=intent.rotary_dim // 2,
        interleaved=bool(intent.interleaved),
        scale=intent.scale,
        key_scales=given.get("key_scales"),
        value_scales=given.get("value_scales"),
        staged_keys=work.empty((given["k"].size,), dtypes.float32)
        if "key_scales" in given
        else None,
    )
    nbytes = 2 * sum(given[name].nbytes for name in ("q", "k", "v") if name in given)
    launch(work, named(intent, "rope"), batch * tokens, struct, nbytes=nbytes)


def _attention_rows(intent: Attention, queries: int, threads: int) -> int:
    """The number of queries in a task's tile, which does not affect the bits.

    Models with wide heads often have a single KV head, so a decode step has work for every thread
    only if the tiles are small.
    """
    if intent.wider_dim <= NARROW:
        return TILE_ROWS
    return min(max(tiles(queries, threads), 4), _WIDE_ROWS)


def _joined(intent: Attention, q: Tensor, rows: int, threads: int) -> int:
    """How many batch entries one decode task takes, leaving at least two tasks per thread."""
    batch, heads, tokens, _ = q.shape
    if intent.phase != "decode" or intent.numerics == "portable" or tokens > 1:
        return 1
    most = min(rows * intent.kv_heads // heads, batch * intent.kv_heads // (2 * threads))
    return tiles(batch, tiles(batch, most)) if most else 1


def _attention(work: Encoder, intent: Attention, out: Any, **given: Tensor) -> None:
    q, threads = given["q"], work.info.threads
    batch, heads, tokens, dim = q.shape
    rows = _attention_rows(intent, batch * heads * tokens, threads)
    plain = arguments.attention(work, intent, out, **given)
    joined = _joined(intent, q, rows, threads) if "page_table" in given else 1
    struct = plain.into(structs.Attention, tile_rows=rows, joined=joined, batch=batch)
    tasks = tiles(batch, joined) * intent.kv_heads * tiles(tokens * heads // intent.kv_heads, rows)
    nbytes = 2 * batch * intent.kv_heads * struct.capacity * dim * intent.kv_dtype.itemsize
    name = f"attention_{intent.phase}"
    if intent.numerics == "portable":
        name, struct.scale = "portable_attention", float(sharpness(intent))
    launch(work, name, tasks, struct, 4 * given["q"].size * struct.capacity, nbytes)


def _sample(work: Encoder, intent: Sample, out: Tensor, **given: Any) -> None:
    weights = work.empty((out.size, intent.vocabulary), dtypes.float32)
    struct = logits.sample(work, out, **given).into(structs.Sample, weights=weights)
    launch(work, named(intent, "sample"), out.size, struct)


def _steer(work: Encoder, intent: Steer, out: Tensor, **given: Tensor) -> None:
    launch(work, "steer", len(out), logits.steer(work, out, **given))


def _score(work: Encoder, intent: Score, out: tuple[Tensor, Tensor], **given: Tensor) -> None:
    launch(work, named(intent, "score"), len(out[0]), logits.score(work, out, **given))


_ROW = "one task a row"

FAMILY = KernelFamily(
    rescales=False,
    pack=partial(layouts.side_by_side, panel=PANEL),
    panel=PANEL,
    kernels=[
        *products.KERNELS,
        *experts.KERNELS,
        *delta.KERNELS,
        Kernel(
            Attention,
            "attention",
            "fused vector",
            "online softmax over blocks of 32 keys",
            _attention,
            operands=lambda a, _: {str(a.kv_dtype): Operands(Form(dtypes.float32), dtypes.float32)},
        ),
        Kernel(
            Attention,
            "portable_attention",
            "fused vector",
            "one task a tile of queries",
            _attention,
            numerics="portable",
        ),
        *with_portable(
            Kernel(
                Norm, "norm", "vector", f"{_ROW}, in float32", _norm, writes=products.writes_groups
            ),
            Kernel(
                RoPE,
                "rope",
                "fused vector",
                "one task a token, in float32",
                _rope,
                objections.to_plain_rope,
            ),
            Kernel(Embedding, "embedding", "vector", "one task a token", _embedding),
            Kernel(Sample, "sample", "vector", f"{_ROW}; thresholds by bisection", _sample),
            Kernel(Steer, "steer", "fused vector", _ROW, _steer),
            Kernel(Score, "score", "vector", f"{_ROW}; alternatives by insertion", _score),
        ),
        Kernel(Checksum, "checksum", "vector", _ROW, _checksum),
        *elementwise.kernels(_elementwise, _gather),
    ],
)
