"""One segment's product: its tile, and the variants that can launch it."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import ExpertLinear, Linear, formats
from greta.intents.formats import Segment
from greta.intents.forms import Form, Staged
from greta.kernels import arguments, operands, structs, tuning
from greta.kernels.operands import tiles
from greta.kernels.table import Encoder, Variant
from greta.kernels.triton import hopper, layout, staging, tables
from greta.kernels.triton.epilogue import Epilogue
from greta.kernels.triton.launch import Options, Varying, launch
from greta.kernels.triton.layout import PANEL, STEP
from greta.kernels.triton.tables import Tile, next_power_of_two
from greta.kernels.triton.tuning import SEARCH
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_FINISH_BLOCK = 512
_GATHER_BLOCK = 1024
_ROOMY_ROWS = 64  # In a taller tile, empty rows cost more than decoding again.
RING = 200 << 10
_STREAM_AHEAD = 1
_STREAM_REGISTERS = 128  # so that an SM holds 16 warps, and a layer runs in one wave
_LONGEST_LONE_NORM = 8192  # The row waits in registers.


class Rows(NamedTuple):
    """A product's tiles down the rows."""

    tiles: int
    routing: tuple[Any, ...] | None = None  # as source/experts.py takes it
    experts: int = 1  # the most whose weights are read


@dataclass
class Input:
    """A layer's rows. They are staged once for segments that follow each other and are alike."""

    x: Tensor | Staged
    gain: Tensor | None
    latest: Staged | None = None  # what the launch before read, if that was a product of these rows


def matrix(segment: Segment) -> Tensor:
    """A segment's floats, or its 32-bit words, in as many equal runs as it has padded rows."""
    dtype, data = formats.resolve(segment.format).dtype, segment.data
    dtype = dtypes.int32 if dtype is None else dtype
    rows = len(data) * tiles(segment.rows, PANEL) * PANEL
    width = data.nbytes // rows // dtype.itemsize
    return Tensor(data.memory, (rows, width), (width, 1), dtype, data.offset)


def rows_of(work: Encoder, struct: structs.Linear, weight: Tensor, height: int) -> Rows:
    """With experts, this may launch the kernel that sorts their rows into tiles."""
    if not isinstance(struct, structs.ExpertLinear):
        return Rows(tiles(struct.rows, height))
    assert struct.choices is not None
    pairs, experts = struct.rows, struct.experts
    steps, busy = (weight.size // experts, Varying(struct.fan)), min(experts, pairs)
    if height == 1 or pairs <= max(struct.choices.shape[1], experts // 2):
        # So few rows would share a tile that sorting them would not pay.
        return Rows(pairs, (struct.choices, *steps), busy)
    count = experts + pairs // height
    owners, members = (work.empty((n,), dtypes.int32) for n in (count, count * height))
    launch(
        work,
        "experts.gather",
        experts,
        choices=struct.choices,
        owners=Out(owners),
        members=Out(members),
        pairs=Varying(pairs),
        ROWS=height,
        BLOCK=_GATHER_BLOCK,
    )
    return Rows(count, (owners, *steps, members), busy)


def split_k(device: DeviceInfo, intent: Linear | ExpertLinear, format: str, columns: int) -> int:
    sides = 2 if intent.up_format else 1
    columns *= intent.top_k if isinstance(intent, ExpertLinear) else 1
    return tables.split_k(
        device, tables.kind(format, device), intent.phase, sides, columns, intent.in_features
    )


class Call:
    """With the gate's segment and the up weight's, if there are both."""

    def __init__(
        self,
        work: Encoder,
        intent: Linear | ExpertLinear,
        product: arguments.Product,
        source: Input,
    ) -> None:
        self.work, self.intent, self.source, self.struct = work, intent, source, product.struct
        self.format, self.rows, self.columns = (
            product.format,
            product.struct.rows,
            product.struct.columns,
        )
        self.form = staging.form_for(intent, self.format, work.info)
        self.codec = layout.codec(self.format)
        self.weights = tuple(map(matrix, product.sides))
        # The powers of two that bring the largest weights just under 2^15.
        self.fits = tuple(2.0 ** min(100, 15 - math.frexp(s.peak)[1]) for s in product.sides)
        undone = (1 / self.fits[0], 1 / self.fits[-1]) if self.codec else None
        if self.codec and (units := staging.FLOAT8.get(self.form.dtype)):
            self.codec, undone = replace(self.codec, operand=units), None
        out, terms = product.struct.out, product.struct.operands
        self.epilogue = Epilogue(product.epilogue, out, terms, weight_scales=undone)
        self.splits = split_k(work.info, intent, self.format, self.columns)
        self.tile = self._tile()

    @property
    def as_given(self) -> Tensor | None:
        """The rows, if they need no staging."""
        x = self.source.x
        return x.data if isinstance(x, Staged) else x if self.form == Form(x.dtype) else None

    def follows_its_like(self, form: Form) -> bool:
        return self.source.latest is not None and self.source.latest.form == form

    def staged(self, form: Form | None = None) -> tuple[Tensor, Epilogue]:
        source, form = self.source, form or self.form
        if source.latest is None or not self.follows_its_like(form):
            eps = self.intent.norm_eps
            source.latest = operands.staged(self.work, source.x, form, source.gain, eps)
        return source.latest.data, self.epilogue._replace(scales=source.latest.scales)

    @property
    def decoder(self) -> dict[str, Any]:
        """What a kernel needs to know of the weights' format, and of the device that reads it."""
        device = self.work.info
        return dict(CODEC=self.codec, LANES=device.subgroup_size, PTX=device.backend == "cuda")

    @property
    def experts(self) -> int:
        return self.intent.experts if isinstance(self.intent, ExpertLinear) else 1

    def down(self) -> Rows:
        return rows_of(self.work, self.struct, self.weights[0], self.tile.rows)

    def cost(self, x: Tensor, down: Rows) -> tuple[int, int]:
        """Operations and bytes."""
        sides = len(self.weights)
        flops = 2 * self.rows * sides * self.columns * self.intent.in_features
        return flops, x.nbytes + sides * down.experts * self.weights[0].nbytes // self.experts

    def _tile(self) -> Tile:
        device, sides, intent = self.work.info, len(self.weights), self.intent
        # Each row of the result may have an expert of its own.
        busy = min(self.experts, self.rows)
        rows, columns = tiles(self.rows, busy), busy * sides * self.columns
        if isinstance(intent, ExpertLinear):
            # Some experts get more than their share, and each further tile decodes them again.
            rows = max(rows, min(2 * rows, _ROOMY_ROWS))
        usual = tables.product(device, tables.kind(self.format, device), rows, self.splits * columns)
        problem = tuning.Problem(
            self.format, intent.phase, next_power_of_two(rows), sides, columns, intent.in_features
        )
        tile = tuning.tile(SEARCH, device, problem, usual)
        tile = tile._replace(columns=max(tile.columns, PANEL * sides))
        if self.codec:  # Warps that shared a panel would each decode it.
            tile = tile._replace(warps=min(tile.warps, tile.columns // PANEL))
        return tile


def _tiled(call: Call, lone: Tensor | None = None) -> None:
    work, intent, splits, tile = call.work, call.intent, call.splits, call.tile
    x, epilogue = call.staged() if lone is None else (lone, call.epilogue)
    sides, columns, depth = len(call.weights), call.columns, intent.in_features
    down, gain = call.down(), None if lone is None else call.source.gain
    mfma = tables.product_mfma(work.info, call.form.dtype, intent.phase, intent.out_features)
    partial = _partial(call)
    launch(
        work,
        "products.linear",
        splits * down.tiles * tiles(sides * columns, tile.columns),
        Options(tile.warps, tile.stages, mfma),
        *call.cost(x, down),
        x=x,
        x_stride=x.strides[0],
        weights=call.weights,
        row_stride=call.weights[0].strides[0],
        fits=call.fits if call.codec else None,
        routing=down.routing,
        **_results(partial, epilogue),
        rows=Varying(down.tiles * tile.rows if down.routing else call.rows),
        columns=columns,
        depth=depth,
        norm=None if gain is None else (gain, float(intent.norm_eps or 0)),
        **call.decoder,
        ROWS=tile.rows,
        PART=tile.part_rows,
        COLUMNS=tile.columns // sides,
        DEPTH=tile.depth,
        RAGGED=call.codec is None and depth % tile.depth != 0,
        SPLITS=splits,
        LONE=lone is not None if gain is None else staging.block_for(depth),
        DIES=tables.table(work.info).dies,
    )
    _finish(call, partial, epilogue, len(x))


def _partial(call: Call) -> Tensor | None:
    shape = call.rows, call.splits, len(call.weights), call.columns
    return call.work.empty(shape, dtypes.float32) if call.splits > 1 else None


def _results(partial: Tensor | None, epilogue: Epilogue) -> dict[str, Any]:
    if partial is None:
        return dict(partial=None, **epilogue.arguments())
    return dict(partial=Out(partial), epilogue=None, FUNCTION=None)


def _finish(call: Call, partial: Tensor | None, epilogue: Epilogue, inputs: int) -> None:
    if partial is not None:
        launch(
            call.work,
            "products.finish",
            call.rows * tiles(call.columns, _FINISH_BLOCK),
            partial=partial,
            **epilogue.arguments(),
            sharing=Varying(call.rows // inputs),
            columns=call.columns,
            GATED=len(call.weights) - 1,
            SPLITS=call.splits,
            BLOCK=_FINISH_BLOCK,
        )


def _specialised(call: Call) -> None:
    work, tile, (x, epilogue), down = call.work, call.tile, call.staged(), call.down()
    count = call.splits * down.tiles * tiles(len(call.weights) * call.columns, tile.columns)
    stage_bytes = 128 * (tile.rows + (0 if call.codec else tile.columns))
    partial = _partial(call)
    launch(
        work,
        "hopper_products.specialised",
        min(count, work.info.sms),
        Options(descriptors=tiles(tile.rows, tile.part_rows) + (0 if call.codec else len(call.weights))),
        *call.cost(x, down),
        x=x,
        x_stride=x.strides[0],
        weights=call.weights,
        row_stride=call.weights[0].strides[0],
        fits=call.fits if call.codec else None,
        **_results(partial, epilogue),
        rows=Varying(call.rows),
        columns=call.columns,
        depth=Varying(x.shape[1]),
        CODEC=call.codec,
        ROWS=tile.rows,
        PART=tile.part_rows,
        GROUPS=tile.columns // 64,
        SPLITS=call.splits,
        STAGES=min(RING // stage_bytes, 12),
    )
    _finish(call, partial, epilogue, len(x))


def _fits_specialised(call: Call) -> bool:
    return call.tile.specialised and _tma_reads(call)


def _tma_reads(call: Call) -> bool:
    x = call.as_given
    return call.form.width(call.intent.in_features) % 8 == 0 if x is None else hopper.tma_reads(x)


def _lone_row(call: Call) -> None:
    assert isinstance(call.source.x, Tensor)
    call.source.latest = None
    _tiled(call, lone=call.source.x)


def _fits_lone_row(call: Call) -> bool:
    held = call.source.gain is None or call.intent.in_features <= _LONGEST_LONE_NORM
    return call.rows == call.splits == 1 and call.as_given is None and held


def _persistent(call: Call) -> None:
    x, epilogue = call.staged()
    weights = tuple(weight[: call.columns] for weight in call.weights)
    hopper.persistent(call.work, call.tile, x, weights, epilogue)


def _fits_persistent(call: Call) -> bool:
    return call.splits == 1 and call.tile.persistent > 0 and _tma_reads(call)


def _streaming(call: Call) -> None:
    work, beside = call.work, call.follows_its_like(staging.STREAMED)
    (x, epilogue), down = call.staged(staging.STREAMED), call.down()
    overlaps, steps = tables.hopper_features(work.info), x.shape[1] // STEP
    mfma = tables.product_mfma(work.info, x.dtype, call.intent.phase, call.columns)
    launch(
        work,
        "streaming.stream",
        down.tiles * tiles(call.columns, PANEL),
        Options(call.splits * len(call.weights), mfma=mfma, registers=_STREAM_REGISTERS),
        *call.cost(x, down),
        x=x,
        x_stride=x.strides[0],
        weights=call.weights,
        row_stride=Varying(call.weights[0].strides[0]),
        fits=call.fits,
        routing=down.routing,
        **epilogue.arguments(),
        rows=Varying(len(x)),
        columns=Varying(call.columns),
        steps=Varying(steps),
        **call.decoder,
        ROWS=call.tile.rows,
        SPLITS=call.splits,
        AHEAD=_STREAM_AHEAD if overlaps else 0,
        BESIDE=overlaps and beside and down.routing is None,
    )


def _fits_streaming(call: Call) -> bool:
    return call.tile.streamed and not isinstance(call.source.x, Staged)


def _is_quantised(format: str, device: DeviceInfo) -> bool:
    return tables.kind(format, device) == "quantised"


_STREAMING = Variant(
    "streaming",
    "a few rows, with weights going straight to registers",
    _streaming,
    _fits_streaming,
    _is_quantised,
)
_PERSISTENT = Variant("persistent", hopper.WHEN, _persistent, _fits_persistent, hopper.offered)
_TILED = Variant("tiled", "any other rows", _tiled)
VARIANTS = (
    Variant(
        "lone_row",
        "one row, which the product norms and casts itself",
        _lone_row,
        _fits_lone_row,
        lambda format, device: format == "bf16",
    ),
    _PERSISTENT,
    Variant(
        "specialised",
        "many rows, where some warps only fetch",
        _specialised,
        _fits_specialised,
        lambda format, device: hopper.has_wgmma(device) and format != "f32",
    ),
    _STREAMING,
    _TILED,
)
EXPERT_VARIANTS = (
    _STREAMING._replace(when="a few rows for each expert, with weights going straight to registers"),
    _TILED._replace(when="any other rows, in tiles of one expert each"),
)
