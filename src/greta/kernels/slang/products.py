"""GEMM, Linear and ExpertLinear on Vulkan."""

from collections.abc import Iterator
from functools import cache
from typing import Any, TypeAlias

import numpy as np

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.dtypes import DType
from greta.intents import GEMM, ExpertLinear, Linear
from greta.intents.formats import FORMATS, GROUP, Segment
from greta.intents.forms import Form, Staged
from greta.kernels import arguments, fields, objections, operands
from greta.kernels import structs as shared
from greta.kernels.operands import next_power_of_two, tiles
from greta.kernels.slang import experts, staging, structs, tiling
from greta.kernels.slang.launch import aligned, launch
from greta.kernels.slang.tiling import StreamTile, matrix_tile, stream_tile
from greta.kernels.table import Encoder, Kernel, Operands
from greta.kernels.tuning import Problem
from greta.runtime.tensor import Tensor

_Product: TypeAlias = Linear | ExpertLinear

_VECTOR_TILE = 64  # as in tile_vector.slang
_DOT_TILE = 64
_NUMBER = 15  # as in epilogue.slang
_NARROW = 512  # outputs. With so few, tiles would leave most of a GPU idle.


def decoder(name: str) -> dict[str, Any]:
    """The symbols of formats.slang."""
    format = FORMATS[name]
    if format.dtype is not None:
        return dict(FORMAT=name)
    low, high, *_ = *format.planes, 0
    table = np.resize(np.array(format.table, np.int8), 16).view(np.uint32)
    return dict(
        FORMAT="quantised",
        LOW_BITS=low,
        HIGH_BITS=high,
        ZERO=format.zero,
        SCALE_TYPE=fields.short_name(format.scale_type.held),
        OFFSETS=format.offsets,
        BLOCK=format.block,
        SUB_BLOCK=format.sub_block,
        FACTOR_WIDTH=format.factor_width if format.factor_bits else 0,
        E4M3_CODES=int(format.e4m3_codes),
        E4M3_FACTORS=int(format.e4m3_factors),
        **({"TABLE": ",".join(f"{word}u" for word in table)} if format.table else {}),
    )


def _gemm_vector(work: Encoder, intent: GEMM, out: Tensor, **given: Any) -> None:
    plain, epilogue = arguments.gemm(work, intent, out, **given)
    workgroups = len(plain.a) * tiles(plain.m, _VECTOR_TILE) * tiles(intent.n, _VECTOR_TILE)
    struct = plain.into(structs.Gemm, a_scales=None, b_scales=None)
    flops = 2 * workgroups * _VECTOR_TILE**2 * intent.k
    launch(work, "gemm", workgroups, struct, flops, function=epilogue, steady=True, **_terms(plain))


def _fragments(device: DeviceInfo) -> dict[str, Any]:
    """The symbols of matrices.slang."""
    return dict(SIDE=device.matrix_size, SUBGROUP=device.subgroup_size)


def _gemm_matrix(work: Encoder, intent: GEMM, out: Tensor, **given: Any) -> None:
    (plain, epilogue), info = arguments.gemm(work, intent, out, **given), work.info
    problem = Problem("f16", "prefill", next_power_of_two(plain.m), 1, intent.n, intent.k, "matrix")
    tile = matrix_tile(info, problem)
    (a, a_scales), (b, b_scales) = (staging.matrices(work, x) for x in (plain.a, plain.b))
    struct = plain.into(structs.Gemm, a=a, b=b, a_scales=a_scales, b_scales=b_scales)
    each = tiles(plain.m, tile.rows(info)) * tiles(intent.n, tile.columns(info))
    flops, symbols = 2 * out.size * intent.k, _fragments(info) | tile._asdict() | _terms(plain)
    launch(work, "gemm", len(a) * each, struct, flops, function=epilogue, steady=True, **symbols)


def _terms(struct: shared.Gemm | shared.Linear) -> dict[str, Any]:
    """The symbols of epilogue.slang."""
    terms = struct.out, *struct.operands
    codes = (dtypes.CODES[x.dtype] if isinstance(x, Tensor) else _NUMBER for x in terms)
    types = sum(code << 4 * index for index, code in enumerate(codes))
    return {"TYPES": f"{types:#x}ull", "BY_ROW": fields.by_row(struct.operands)}


def epilogue_symbols(product: arguments.Product) -> dict[str, Any]:
    return {"GATED": len(product.sides) > 1} | _terms(product.struct)


class _Launch:
    """One segment of a product, as linear.slang takes it."""

    def __init__(self, work: Encoder, intent: _Product, product: arguments.Product) -> None:
        self._work, self._intent, self.product = work, intent, product
        self.places = product.struct.rows
        fits = dict(fit=_fit(product.sides[0]), up_fit=_fit(product.sides[-1]))
        self.struct = (
            product.struct.into(structs.Linear, **fits)
            if isinstance(intent, Linear)
            else product.struct.into(structs.ExpertLinear, **fits, places=self.places, order=None)
        )

    def problem(self, kernel: str) -> Problem:
        """The tuning key. With experts, `rows` is the average number per expert."""
        intent, struct, rows = self._intent, self.struct, self.struct.rows
        if isinstance(intent, ExpertLinear):
            kernel, rows = f"{kernel} of experts", tiles(rows, intent.experts)
        sizes = next_power_of_two(rows), len(self.product.sides), struct.columns, struct.depth
        return Problem(self.product.format, intent.phase, *sizes, kernel)

    def in_tiles(self, name: str, rows: int, columns: int, **more: Any) -> None:
        if isinstance(struct := self.struct, structs.ExpertLinear):
            assert struct.choices is not None
            struct.order = experts.group(self._work, struct.choices, struct.experts, rows)
            self.places = struct.places = struct.order.size
        down, width = tiles(self.places, rows), self.product.width
        flops = 2 * down * rows * width * struct.depth
        self.run(name, down * tiles(width, columns), flops=flops, **more)

    def streaming(self, name: str, problem: Problem, tile: StreamTile, **more: Any) -> None:
        down, width = tiles(self.places, tile.ROWS), self.product.width
        self.run(
            name,
            down * tiles(width, tile.columns(self._work.info, problem)),
            flops=2 * down * tile.ROWS * width * problem.depth,
            nbytes=down * self.product.weight_bytes,
            CHAINS=tiling.chains(problem),
            FAN=tiling.fan(problem),
            **more,
        )

    def run(self, name: str, workgroups: int, **more: Any) -> None:
        symbols = decoder(self.product.format) | epilogue_symbols(self.product) | more
        if isinstance(self.struct, structs.ExpertLinear):
            symbols["EXPERTS"] = True
        epilogue = self.product.epilogue
        launch(self._work, name, workgroups, self.struct, function=epilogue, steady=True, **symbols)


def _launches(
    work: Encoder, intent: _Product, out: Tensor, x: Tensor | Staged, **given: Any
) -> Iterator[_Launch]:
    return (
        _Launch(work, intent, each) for each in arguments.products(work, intent, out, x, **given)
    )


def _linear_stream(
    work: Encoder,
    intent: _Product,
    out: Tensor,
    x: Tensor,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    x, norm = operands.rows(work, x), operands.dense(work, norm, dtypes.float32)
    for each in _launches(work, intent, out, x, **given):
        each.struct.norm, each.struct.eps = norm, intent.norm_eps or 0
        tile = stream_tile(work.info, problem := each.problem("stream"))
        whole = problem.depth % (8 * tiling.chains(problem) * max(tile.AHEAD, 1)) == 0
        symbols = tile._asdict() | staging.of_rows(x, norm)
        each.streaming("linear_stream", problem, tile, WHOLE=whole, **symbols)


def _linear_vector(work: Encoder, intent: _Product, out: Tensor, x: Tensor, **given: Any) -> None:
    x = operands.rows(work, x)
    for each in _launches(work, intent, out, x, **given):
        symbols: dict[str, Any] = dict(X_TYPE=dtypes.CODES[x.dtype], ALIGNED=aligned(x))
        each.in_tiles("linear_vector", _VECTOR_TILE, _VECTOR_TILE, **symbols)


def _linear_matrix(
    work: Encoder,
    intent: _Product,
    out: Tensor,
    x: Tensor | Staged,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    x, info = operands.staged(work, x, staging.HALVES, norm, intent.norm_eps), work.info
    for each in _launches(work, intent, out, x, **given):
        each.struct.norm, tile = x.scales, matrix_tile(info, each.problem("matrix"))
        symbols = _fragments(info) | tile._asdict()
        each.in_tiles("linear_matrix", tile.rows(info), tile.columns(info), **symbols)


def _linear_dots(
    work: Encoder,
    intent: _Product,
    out: Tensor,
    x: Tensor | Staged,
    norm: Tensor | None = None,
    **given: Any,
) -> None:
    x, norm = operands.matrix(work, x), operands.dense(work, norm, dtypes.float32)
    forms = _dot_operands(intent, work.info)
    staged = cache(lambda form: operands.staged(work, x, form, norm, intent.norm_eps).data)
    for each in _launches(work, intent, out, x, **given):
        form = forms[each.product.format].input
        symbols: dict[str, Any] = dict(DIGITS=form.dtype.itemsize)
        if intent.phase == "prefill":
            each.struct.x = staged(form)
            symbols |= dict(TILE=_DOT_TILE, SOFTWARE=int(work.info.software))
            each.in_tiles("linear_dot_tiles", _DOT_TILE, _DOT_TILE, **symbols)
            continue
        problem, info = each.problem("dots"), work.info
        tile, groups = stream_tile(info, problem), tiles(problem.depth, GROUP)
        if tile.INLINE and isinstance(x, Tensor):
            each.struct.norm, each.struct.eps = norm, intent.norm_eps or 0
            symbols |= staging.of_rows(x, norm)
            tile = tile._replace(INLINE=groups)
        else:
            each.struct.x, tile = staged(form), tile._replace(INLINE=0)
        if tile.MATRIX:
            symbols |= dict(ROWS=tile.ROWS, EACH=tile.EACH, GROUPS=groups)
            symbols |= _fragments(info) | {"REACH": info.byte_matrix_depth}
            each.streaming("linear_dot_matrix", problem, tile, **symbols)
        else:
            each.streaming("linear_dot_stream", problem, tile, **tile._asdict() | symbols)


def _dot_operands(intent: _Product, device: DeviceInfo) -> dict[str, Operands]:
    """Decode is memory-bound, so it can afford two int8 digits per activation. One digit halves the
    work of prefill, and its error is negligible beside that of weights of up to 4 bits."""

    def form(format: str) -> Form:
        coarse = intent.phase == "prefill" and sum(FORMATS[format].planes) <= 4
        return staging.ONE_DIGIT if coarse else staging.TWO_DIGITS

    return {format: Operands(form(format), dtypes.int8) for format in intent.format}


def _all(intent: GEMM | _Product, form: Form, weight: DType) -> dict[str, Operands]:
    formats = [str(intent.dtype)] if isinstance(intent, GEMM) else intent.format
    return dict.fromkeys(formats, Operands(form, weight))


def _matrix_operands(intent: GEMM | _Product, device: DeviceInfo) -> dict[str, Operands]:
    return _all(intent, staging.HALVES, dtypes.float16)


def _vector_operands(intent: GEMM | _Product, device: DeviceInfo) -> dict[str, Operands]:
    """The vector kernels read any float type, and widen it to float32 as they load it."""
    return _all(intent, Form(intent.dtype), dtypes.float32)


def _fit(segment: Segment) -> float:
    return 1 if segment.format == "f16" else segment.float16_scale


def _no_matrix_units(intent: GEMM | _Product, device: DeviceInfo) -> str | None:
    return None if device.matrix_size else "the device has no fp16 cooperative matrices"


def _gemm_matrix_objection(intent: GEMM, device: DeviceInfo) -> str | None:
    if intent.dtype == dtypes.float32:
        return "float32 operands would be rounded"
    return "there is nothing to sum" if intent.k == 0 else _no_matrix_units(intent, device)


def _dots_objection(intent: _Product, device: DeviceInfo) -> str | None:
    if objection := objections.to_packed_product(intent):
        return objection
    if not all(FORMATS[format].integral for format in intent.format):
        return "not all weights are quantised to integers"
    if device.matrix_size and intent.phase == "prefill":
        return "the device has cooperative matrices"
    return None if device.integer_dots else "the device does not accelerate them"


def _stream_objection(intent: _Product, device: DeviceInfo) -> str | None:
    is_router = intent.format == ("f32",) and intent.out_features <= _NARROW
    if intent.phase != "decode" and not (is_router and isinstance(intent, Linear)):
        return "prefill has rows enough to share each weight"
    return objections.to_packed_product(intent)


def _matrix_objection(intent: _Product, device: DeviceInfo) -> str | None:
    if "f32" in intent.format:
        return "float32 weights would be rounded"
    return objections.to_packed_product(intent) or _no_matrix_units(intent, device)


def _vector_objection(intent: _Product, device: DeviceInfo) -> str | None:
    if intent.norm_eps is not None:
        return "a norm is cheaper once a row than in every tile"
    return objections.to_packed_product(intent)


_MATRIX = "cooperative matrices; operands scaled by powers of two, and float32 sums"
_DOTS = "packed integer dot products; exact within a group, and float32 sums of groups"
_TILES = "register tiles; each sum in ascending order"
_STREAM = "one pass over the weights for several rows, norm included; each sum in fixed chains"

# fmt: off
KERNELS = [
    Kernel(GEMM, "gemm_matrix", "matrix", _MATRIX, _gemm_matrix, _gemm_matrix_objection,
           operands=_matrix_operands),
    Kernel(GEMM, "gemm_vector", "vector", _TILES, _gemm_vector, operands=_vector_operands),
    *(kernel for product in (Linear, ExpertLinear) for kernel in (
        Kernel(product, "linear_dots", "fused vector", _DOTS, _linear_dots, _dots_objection,
               operands=_dot_operands),
        Kernel(product, "linear_stream", "fused vector", _STREAM, _linear_stream, _stream_objection,
               operands=_vector_operands),
        Kernel(product, "linear_matrix", "matrix", _MATRIX, _linear_matrix, _matrix_objection,
               operands=_matrix_operands),
        Kernel(product, "linear_vector", "fused vector", _TILES, _linear_vector, _vector_objection,
               operands=_vector_operands),
    )),
]
# fmt: on
