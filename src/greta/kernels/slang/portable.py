"""The Vulkan kernels that serve only portable mode."""

from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import Attention, ExpertLinear, Linear, Norm
from greta.intents.formats import FORMATS, GROUP, Format
from greta.intents.forms import Form
from greta.intents.portable.arithmetic import CHAINS, RUN
from greta.intents.portable.ops import KEYS, sharpness
from greta.kernels import arguments, objections, operands
from greta.kernels import structs as shared
from greta.kernels.operands import next_power_of_two, tiles
from greta.kernels.slang import attention, experts, staging, structs, tiling
from greta.kernels.slang.launch import THREADS, aligned, launch
from greta.kernels.slang.products import decoder, epilogue_symbols
from greta.kernels.table import Encoder, Kernel, as_portable
from greta.runtime.tensor import Tensor

_TEAMS = 4  # as in portable_attention.slang
_SPLITS = 32


class _Tile(NamedTuple):
    """The symbols of portable_linear.slang. They do not affect the bits."""

    ROWS: int
    EACH: int
    AHEAD: int
    THREADS: int


def _tile(device: DeviceInfo, format: Format, rows: int) -> _Tile:
    if device.software:  # A software driver compiles large tiles slowly.
        return _Tile(min(rows, 2), 2, 1 if format.integral else 2, 128)
    if rows == 1 and tiling.is_measured(device):
        return _Tile(1, 2, 1, 128) if format.integral else _Tile(1, 1, 4, 128)
    if rows == 1:
        return _Tile(1, 2, 2 if format.integral else 4, 128)
    if rows <= 4:
        return _Tile(4, 2, 1 if format.integral else 2, 128)
    if tiling.is_measured(device):
        return _Tile(8, 4, 1, 256) if rows <= 8 else _Tile(16, 4, 1, 128)
    return _Tile(8, 2 if format.integral else 4, 1, 256)


def _norm(work: Encoder, intent: Norm, out: Tensor, **given: Tensor) -> None:
    struct = arguments.norm(work, intent, out, **given)
    symbols: dict[str, Any] = dict(THREADS=THREADS, ALIGNED=aligned(struct.x), PORTABLE=True)
    launch(work, "portable_norm", len(struct.x), struct, **symbols)


def _form(floats: str | None) -> dict[str, Any]:
    """The symbols of portable_inputs.slang."""
    return {"PORTABLE": True} | ({"AS_FLOATS": floats} if floats else {})


def _staged(
    work: Encoder, x: Tensor, floats: str | None, norm: Tensor | None, eps: float
) -> Tensor:
    """Stage x for weights of the float format `floats`, or as int8 digits if that is None."""
    count, depth = x.shape
    form = Form(dtypes.float32, unit=GROUP) if floats else staging.TWO_DIGITS
    staged = work.empty((count, form.width(depth)), form.dtype)
    struct = structs.StageDigits(x=x, norm=norm, staged=staged, depth=depth, eps=eps)
    workgroups = count * tiles(depth, RUN * THREADS)
    symbols = staging.of_rows(x, norm) | _form(floats)
    launch(work, "portable_stage", workgroups, struct, THREADS=THREADS, **symbols)
    return staged


def _placed(work: Encoder, struct: shared.ExpertLinear, tile: int) -> structs.PlacedLinear:
    assert struct.choices is not None
    order = None if tile == 1 else experts.group(work, struct.choices, struct.experts, tile)
    places = struct.rows if order is None else order.size
    return struct.into(structs.PlacedLinear, places=places, order=order)


def _linear(
    work: Encoder,
    intent: Linear | ExpertLinear,
    out: Tensor,
    x: Tensor,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    x, norm = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    staged = cache(lambda floats: _staged(work, x, floats, norm, intent.norm_eps or 0))
    stacked = intent.experts if isinstance(intent, ExpertLinear) else 1
    for each in arguments.products(work, intent, out, x, **given):
        struct, places, format = each.struct, each.struct.rows, FORMATS[each.format]
        floats = None if format.integral else format.as_floats
        struct.x, tile = staged(floats), _tile(work.info, format, tiles(places, stacked))
        symbols = _form(floats) | decoder(each.format) | epilogue_symbols(each) | tile._asdict()
        if format.integral:
            symbols["DOTS"] = int(work.info.integer_dots)
        else:
            symbols["EXACT"] = int(floats != "f32")
        if isinstance(struct, shared.ExpertLinear):
            struct = _placed(work, struct, tile.ROWS)
            places, symbols["EXPERTS"] = struct.places, True
        down = tiles(places, tile.ROWS)
        launch(
            work,
            "portable_linear",
            down * tiles(each.width, tile.THREADS // CHAINS * tile.EACH),
            struct,
            4 * down * tile.ROWS * struct.depth * each.width,  # At worst, nothing is fused.
            down * each.weight_bytes,
            each.epilogue,
            **symbols,
        )


def _attention(work: Encoder, intent: Attention, out: Tensor, **given: Tensor) -> None:
    rows, dim = out.size // intent.head_dim, intent.head_dim
    struct = arguments.attention(work, intent, out, **given)
    struct.scale = float(sharpness(intent))
    cost, name = 4 * rows * attention.most_keys(struct) * dim, "portable_attention"
    sharing, blocks = intent.heads // intent.kv_heads, tiles(struct.capacity, KEYS)
    heads, width = min(sharing, _TEAMS), next_power_of_two(dim, _TEAMS * RUN)
    symbols: dict[str, Any] = attention.symbols(struct) | dict(HEADS=heads, WIDTH=width)
    symbols["PORTABLE"] = True
    bundles = rows // sharing * tiles(sharing, heads)
    if intent.phase == "prefill" or not blocks:
        launch(work, name, bundles, struct, 4 * cost, cost, **symbols, SPLITS=0, MERGE=False)
        return
    partials = work.empty((rows, blocks, dim + 2), dtypes.float32)
    split, merge = replace(struct, out=partials), replace(struct, q=partials, k=None, v=None)
    workgroups = bundles * min(blocks, _SPLITS)
    launch(work, name, workgroups, split, 4 * cost, cost, **symbols, SPLITS=_SPLITS, MERGE=False)
    launch(work, name, bundles, merge, **symbols, SPLITS=0, MERGE=True)


KERNELS = as_portable(
    *(
        Kernel(
            product,
            "portable_linear",
            "fused vector",
            "a thread a chain",
            _linear,
            objections.to_portable_staged_product,
        )
        for product in (Linear, ExpertLinear)
    ),
    Kernel(
        Attention,
        "portable_attention",
        "fused vector",
        "one workgroup for heads that share keys, or several in decode",
        _attention,
    ),
    Kernel(Norm, "portable_norm", "vector", "one workgroup a row", _norm),
)
