"""The CUDA and HIP kernels that serve only portable mode."""

from functools import cache
from typing import Any, NamedTuple

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import Attention, ExpertLinear, Linear, Norm
from greta.intents.formats import FORMATS, GROUP, Format
from greta.intents.portable.ops import KEYS, sharpness
from greta.kernels import arguments, objections, operands
from greta.kernels.operands import next_power_of_two, tiles
from greta.kernels.table import Encoder, Kernel, as_portable
from greta.kernels.triton import layout, multiply, tables
from greta.kernels.triton.epilogue import Epilogue
from greta.kernels.triton.launch import Options, Varying, launch
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_SPAN = 1024  # as in source/portable_rows.py


class _Tile(NamedTuple):
    least: int  # the fewest rows for which this tile is used
    rows: int
    columns: int
    steps: int  # runs or groups of a chain that a thread loads at once
    threads: int
    stages: int = 1
    registers: int = 0


# Tiles do not affect the bits.
_FLOATS = _Tile(5, 8, 32, 1, 256), _Tile(2, 4, 16, 2, 128), _Tile(1, 1, 8, 4, 128)
_INTEGERS = _Tile(17, 32, 32, 1, 256), _Tile(2, 4, 16, 1, 256), _Tile(1, 1, 16, 2, 256)
_HOPPER_FLOATS = _Tile(9, 8, 16, 1, 64, registers=168), *_FLOATS[:2], _Tile(1, 1, 4, 4, 128)
_HOPPER_INTEGERS = (
    _Tile(128, 32, 64, 1, 256, stages=3),
    _Tile(17, 32, 32, 1, 256, stages=2, registers=128),  # so that an SM holds two thread blocks
    *_INTEGERS[1:],
)
_HEADS = 4
_SPLITS = 32


def _norm(work: Encoder, intent: Norm, out: Tensor, **given: Tensor) -> None:
    struct = arguments.norm(work, intent, out, **given)
    launch(
        work,
        "portable_rows.norm",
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


def _staged(
    work: Encoder, x: Tensor, weights: str | None, rms: tuple[Tensor, float] | None
) -> tuple[Tensor, Tensor | None]:
    """Stage x for weights of the float format `weights`. If that is None, stage it as int8 digits,
    and also return the groups' scales and sums."""
    count, depth = x.shape
    spans = tiles(depth, _SPAN)
    if weights:
        data, groups = work.empty((count, spans * _SPAN), dtypes.float32), None
    else:
        data = work.empty((count, 2, spans * _SPAN), dtypes.int8)
        groups = work.empty((count, 4, spans * _SPAN // GROUP), dtypes.float32)
    launch(
        work,
        "portable_rows.stage",
        count * spans,
        Options(warps=128 // work.info.subgroup_size),
        x=x,
        stride=x.strides[0],
        rms=rms,
        out=Out(data),
        groups=None if groups is None else Out(groups),
        depth=depth,
        WEIGHTS=weights,
    )
    return data, groups


def _tile(device: DeviceInfo, format: Format, rows: int) -> _Tile:
    hopper = device.target == "sm_90"
    floats, integers = (_HOPPER_FLOATS, _HOPPER_INTEGERS) if hopper else (_FLOATS, _INTEGERS)
    return next(tile for tile in (integers if format.integral else floats) if rows >= tile.least)


def _linear(
    work: Encoder,
    intent: Linear | ExpertLinear,
    out: Tensor,
    x: Tensor,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    x, gains = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    rms = None if gains is None else (gains, float(intent.norm_eps or 0))
    staged = cache(lambda weights: _staged(work, x, weights, rms))
    experts = intent.experts if isinstance(intent, ExpertLinear) else 1
    for each in arguments.products(work, intent, out, x, **given):
        struct, (weight, *up) = each.struct, map(multiply.matrix, each.sides)
        format = FORMATS[each.format]
        tile = _tile(work.info, format, tiles(struct.rows, experts))
        down = multiply.rows_of(work, struct, weight, tile.rows)
        warps = tile.threads // work.info.subgroup_size
        launch(
            work,
            "portable_products.linear",
            down.tiles * tiles(struct.columns, tile.columns),
            Options(warps, mfma=16 if tables.has_mfma(work.info) else 0, registers=tile.registers),
            2 * struct.rows * struct.depth * each.width,
            x=staged(None if format.integral else format.as_floats),
            weight=weight,
            up=up[0] if up else None,
            stride=weight.strides[0],
            routing=down.routing,
            **Epilogue(each.epilogue, struct.out, struct.operands).arguments(portable=True),
            rows=Varying(down.tiles * tile.rows if down.routing else len(x)),
            columns=Varying(struct.columns),
            depth=intent.in_features,
            CODEC=layout.codec(each.format),
            ROWS=tile.rows,
            COLUMNS=tile.columns,
            STEPS=tile.steps,
            STAGES=tile.stages,
            THREADS=tile.threads,
            LANES=work.info.subgroup_size,
            PTX=work.info.backend == "cuda",
            HOPPER=tables.hopper_features(work.info),
        )


def _attention(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    rows, dim = out.size // intent.head_dim, intent.head_dim
    struct = arguments.attention(work, intent, out, **given)
    keys, sharing = struct.capacity, intent.heads // intent.kv_heads
    width = next_power_of_two(dim, 16)
    names = ("heads", "kv_heads", "tokens", "page_size", "table_width", "pages", "window")

    def run(inputs: bool, target: Out | None, partials: Tensor | Out | None, splits: int) -> None:
        heads = next_power_of_two(sharing, most=_HEADS) if inputs else 1
        launch(
            work,
            "portable_attention.attention",
            rows // sharing * tiles(sharing, heads) * splits,
            Options(warps=tiles(width, work.info.subgroup_size) if inputs else 1),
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
            WIDTH=width,
            HEADS=heads,
            PAGE=struct.page_size if inputs and struct.page_table is not None else None,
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
            objections.to_portable_staged_product,
        )
        for product in (Linear, ExpertLinear)
    ),
    Kernel(
        Attention,
        "portable_attention",
        "fused vector",
        "one thread block for heads that share keys, or several in decode",
        _attention,
    ),
    Kernel(Norm, "portable_norm", "vector", "one thread block a row", _norm),
)
