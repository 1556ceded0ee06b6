"""The C++ kernels. CMake builds them once for each instruction set."""

import os
from functools import partial
from typing import Any

import numpy as np

from greta import dtypes
from greta.compilers.programs import program
from greta.drivers.cpu import kernels_path
from greta.drivers.protocol import Binary, DeviceInfo
from greta.dtypes import DType
from greta.intents import (
    GEMM,
    Attention,
    Checksum,
    Embedding,
    ExpertLinear,
    Linear,
    Mix,
    Norm,
    RoPE,
    Route,
    Sample,
    Score,
    Softmax,
    Steer,
)
from greta.intents.base import Summing
from greta.intents.formats import FORMATS, GROUP, Segment
from greta.intents.portable.arithmetic import CHAINS, RUN
from greta.intents.portable.ops import sharpness
from greta.kernels import arguments, elementwise, layouts, logits, objections, operands
from greta.kernels.arguments import Struct
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Family, Kernel, as_portable, with_portable
from greta.runtime.tensor import Tensor
from greta.runtime.work import Argument, Out

# The shapes of a task, as in product.h and elementwise.cpp.
_PANEL = 32
_TILE_ROWS = 96
_ELEMENTS = 16384
_RUN_BYTES = 2 << 20
_STAGED_WORDS = 20  # of a group, as in staged.h

_IN_ORDER = "float32 operands, each sum in ascending order"
_IN_PAIRS = "bfloat16 operands, each sum by pairs in ascending order"
_IN_GROUPS = "int16 operands with a scale for each 32, summed exactly and then in ascending order"


def _launch(
    work: Encoder, name: str, tasks: int, struct: Struct, flops: int = 0, nbytes: int = 0
) -> None:
    def binary() -> Binary:
        return Binary(f"greta_{name}", os.fsencode(kernels_path(work.info.target)))

    work.launch(program(work.device, name, binary), tasks, struct, flops, nbytes)


def _named(intent: Summing, kernel: str) -> str:
    return f"portable_{kernel}" if intent.numerics == "portable" else kernel


def _elementwise(work: Encoder, struct: Struct) -> None:
    _launch(work, "elementwise", tiles(struct["count"], _ELEMENTS), struct)


def _checksum(work: Encoder, intent: Checksum, out: Tensor, x: Tensor) -> None:
    _launch(work, "checksum", len(x), dict(x=x, out=Out(out), words=intent.WORDS))


def _normalise(work: Encoder, intent: Norm | Softmax, out: Tensor, **given: Tensor) -> None:
    name = _named(intent, "norm") if isinstance(intent, Norm) else "softmax"
    _launch(work, name, out.size // intent.dim, arguments.normalise(work, intent, out, **given))


def _gemm(work: Encoder, intent: GEMM, out: Tensor, a: Tensor, b: Tensor, **scalars: float) -> None:
    out, a, b = arguments.matrices(work, out, a, b)
    tasks = len(out) * tiles(out.shape[1], _TILE_ROWS) * tiles(intent.n, _PANEL)
    _launch(
        work, "gemm", tasks, arguments.gemm(intent, out, a, b, **scalars), 2 * out.size * intent.k
    )


def _decoder(format: str, intent: Linear | ExpertLinear, device: DeviceInfo) -> str:
    """The format's name among the product kernels."""
    paired = format == "bf16" and device.target == "avx512_bf16" and intent.numerics != "portable"
    return "paired_bf16" if paired else format


def _staged(work: Encoder, kernel: str, x: Tensor, width: int, dtype: DType, **more: int) -> Tensor:
    rows = work.empty((len(x), width), dtype)
    struct = dict(x=operands.view(x), out=operands.view(Out(rows)), depth=x.shape[1], **more)
    _launch(work, kernel, len(x), struct)
    return rows


def _inputs(work: Encoder, x: Tensor, intent: Linear | ExpertLinear) -> dict[str, Argument]:
    """The rows of x as each format of the weight reads them. All quantised ones read the same."""
    found, groups = {}, tiles(x.shape[1], GROUP)
    for dtype, format in {FORMATS[name].dtype: name for name in intent.format}.items():
        if dtype is None:
            rows = _staged(work, _named(intent, "stage"), x, groups * _STAGED_WORDS, dtypes.int32)
        elif intent.numerics == "portable":
            width, code = tiles(x.shape[1], CHAINS * RUN) * CHAINS * RUN, dtypes.CODES[dtype]
            rows = _staged(work, "portable_shorten", x, width, dtypes.float32, weights=code)
        elif _decoder(format, intent, work.info) == "paired_bf16":
            rows = _staged(work, "stage_pairs", x, groups * GROUP // 2, dtypes.uint32)
        else:
            rows = x if x.dtype == dtypes.float32 else operands.copied(work, x, dtypes.float32)
        found[dtype] = operands.view(rows)
    return {name: found[FORMATS[name].dtype] for name in intent.format}


def _operands(intent: Linear | ExpertLinear, device: DeviceInfo) -> str:
    def of(format: str) -> str:
        if FORMATS[format].dtype is None:
            return _IN_GROUPS
        return _IN_PAIRS if _decoder(format, intent, device) == "paired_bf16" else _IN_ORDER

    return "; ".join(dict.fromkeys(map(of, intent.format)))


def _runs(device: DeviceInfo, rows: int, segment: Segment) -> int:
    """Few rows are bound by memory, which streams best where a task takes many panels in a row.

    Runs get shorter, as in linear.h, so a thread's share is a long one and a short one.
    """
    step = 2 * device.threads
    wanted = step * tiles(rows * segment.data.nbytes, step * _RUN_BYTES)
    return min(wanted, tiles(segment.rows, _PANEL))


def _linear(work: Encoder, intent: Linear, out: Tensor, x: Tensor, **given: Any) -> None:
    x = operands.rows(work, x)
    inputs = _inputs(work, x, intent)
    for struct, segment, up in arguments.linear(work, intent, out, x, **given):
        struct["x"] = inputs[segment.format]
        struct["runs"] = _runs(work.info, len(x), segment)
        tasks = tiles(len(x), _TILE_ROWS) * struct["runs"]
        flops = 2 * x.size * segment.rows * (2 if up else 1)
        decoder = _decoder(segment.format, intent, work.info)
        _launch(work, _named(intent, f"linear_{decoder}"), tasks, struct, flops)


def _linear_objection(intent: Linear | ExpertLinear, device: DeviceInfo) -> str | None:
    if intent.norm_eps is not None:
        return "a norm is cheaper once a row than in every panel"
    return objections.to_packed_product(intent)


def _expert_linear(
    work: Encoder, intent: ExpertLinear, out: Tensor, x: Tensor, **given: Any
) -> None:
    x = operands.rows(work, x)
    inputs = _inputs(work, x, intent)
    for struct, segment, up in arguments.expert_linear(work, intent, out, x, **given):
        struct["x"] = inputs[segment.format]
        busy, sides = min(struct["rows"], intent.experts), 2 if up else 1
        flops = 2 * sides * struct["rows"] * segment.rows * intent.in_features
        nbytes = x.nbytes + out.nbytes + sides * busy * segment.data[0].nbytes
        tasks = busy * tiles(segment.rows, _PANEL)
        decoder = _decoder(segment.format, intent, work.info)
        _launch(work, f"expert_linear_{decoder}", tasks, struct, flops, nbytes)


def _route(work: Encoder, intent: Route, out: Tensor, **given: Tensor) -> None:
    _launch(work, "route", len(out), arguments.route(work, intent, out, **given))


def _mix(work: Encoder, intent: Mix, out: Tensor, **given: Tensor) -> None:
    _launch(work, "mix", len(out), arguments.mix(work, intent, out, **given))


def _embedding(work: Encoder, intent: Embedding, out: Tensor, ids: Tensor, table: Any) -> None:
    for struct, format in arguments.embedding(work, out, ids, table):
        _launch(work, f"embedding_{format}", ids.size, struct, nbytes=2 * out.nbytes)


def _rope(work: Encoder, intent: RoPE, out: Tensor, **given: Tensor) -> None:
    batch, _, tokens, _ = out.shape
    struct = arguments.rope(work, intent, out, **given) | dict(
        pairs=intent.rotary_dim // 2,
        interleaved=bool(intent.interleaved),
        scale=np.float32(intent.scale),
    )
    nbytes = 2 * sum(given[name].nbytes for name in ("q", "k", "v") if name in given)
    _launch(work, _named(intent, "rope"), batch * tokens, struct, nbytes=nbytes)


def _attention(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    batch, heads, tokens, _ = out.shape
    tasks = batch * intent.kv_heads * tiles(tokens * heads // intent.kv_heads, _TILE_ROWS)
    struct = arguments.attention(work, intent, out, **given)
    keys = struct["table_width"] * struct["page_size"]
    nbytes = 2 * batch * intent.kv_heads * keys * intent.head_dim * intent.kv_dtype.itemsize
    name = f"attention_{intent.phase}"
    if intent.numerics == "portable":
        name, struct["scale"] = "portable_attention", sharpness(intent)
    _launch(work, name, tasks, struct, 4 * out.size * keys, nbytes)


def _sample(work: Encoder, intent: Sample, out: Tensor, **given: Any) -> None:
    weights = work.empty((out.size, intent.vocabulary), dtypes.float32)
    _launch(
        work,
        _named(intent, "sample"),
        out.size,
        {"weights": Out(weights), **arguments.sample(work, out, **given)},
    )


def _steer(work: Encoder, intent: Steer, out: Tensor, **given: Tensor) -> None:
    _launch(work, "steer", len(out), logits.steer(work, out, **given))


def _score(work: Encoder, intent: Score, out: Tensor, **given: Tensor) -> None:
    _launch(work, _named(intent, "score"), len(out), logits.score(work, out, **given))


FAMILY = Family(
    rescales=False,
    pack=partial(layouts.side_by_side, panel=_PANEL),
    panel=_PANEL,
    kernels=[
        Kernel(GEMM, "vector", f"register tiles over gathered panels; {_IN_ORDER}", _gemm),
        Kernel(
            Linear,
            "fused vector",
            "register tiles over packed panels",
            _linear,
            _linear_objection,
            details=_operands,
        ),
        Kernel(
            ExpertLinear,
            "fused vector",
            "each expert's rows together, over packed panels",
            _expert_linear,
            _linear_objection,
            details=_operands,
        ),
        Kernel(Route, "vector", "one task a row", _route),
        Kernel(Mix, "vector", "one task a row, in float32", _mix),
        Kernel(
            Attention,
            "fused vector",
            "online softmax over blocks of 32 keys; float32 operands",
            _attention,
        ),
        Kernel(Softmax, "vector", "one task a row, in float32", _normalise),
        *with_portable(
            Kernel(Norm, "vector", "one task a row, in float32", _normalise),
            Kernel(RoPE, "fused vector", "one task a token, in float32", _rope),
            Kernel(Embedding, "vector", "one task a token", _embedding),
            Kernel(Sample, "vector", "one task a row; thresholds by bisection", _sample),
            Kernel(Steer, "fused vector", "one task a row", _steer),
            Kernel(Score, "vector", "one task a row; alternatives by insertion", _score),
        ),
        *as_portable(
            Kernel(
                Linear,
                "fused vector",
                "chain by chain over packed panels",
                _linear,
                objections.to_portable_product,
            ),
            Kernel(Attention, "fused vector", "one task a tile of queries", _attention),
        ),
        Kernel(Checksum, "vector", "one task a row", _checksum),
        *elementwise.kernels(_elementwise),
    ],
)
