"""One segment's product: its tile, its rows in the right form, and one of three kernels."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.dtypes import DType
from greta.intents import ExpertLinear, Linear, formats
from greta.intents.formats import Segment
from greta.kernels.operands import tiles
from greta.kernels.triton import layout, tables, tuning
from greta.kernels.triton.launch import Options, Varying, launch
from greta.kernels.triton.layout import PANEL, STEP
from greta.kernels.triton.tables import Tile, ceiling
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out, Work

_FINISH_BLOCK = 512
_STREAM_ROWS = 8
_STREAM_REGISTERS = 128  # so that a unit holds 16 warps, and a layer runs in one wave
_LONGEST_LONE_NORM = 8192  # The row waits in registers.


class Ending(NamedTuple):
    """What source/ending.py does with the sums."""

    out: Out
    out_stride: int
    residual: Tensor | None = None
    residual_stride: int | None = None
    factors: Tensor | None = None
    alpha: float | None = None
    scale: Tensor | None = None
    bias: Tensor | None = None

    def of(self, columns: slice) -> "Ending":
        residual, scale, bias = (
            None if x is None else x[..., columns] for x in (self.residual, self.scale, self.bias)
        )
        out = Out(self.out.tensor[..., columns])
        return self._replace(out=out, residual=residual, scale=scale, bias=bias)


class Experts(NamedTuple):
    members: Tensor  # [experts, rows]
    counts: Tensor
    top_k: int
    sharing: int  # how many rows of the result come from one of x


@dataclass
class Rows:
    """A layer's input. It is staged once for segments that follow each other and are alike."""

    x: Tensor
    gain: Tensor | None
    eps: float | None
    form: tuple[DType, bool] | None = None  # the type, and whether in the packed order
    staged: tuple[Tensor, Tensor | None] = field(init=False)  # the rows, and their factors

    def stage(self, work: Work, form: tuple[DType, bool]) -> None:
        (dtype, packed), (count, depth), self.form = form, self.x.shape, form
        if self.x.dtype == dtype and self.gain is None and not packed:
            self.staged = self.x, None
            return
        width = tiles(depth, STEP) * STEP if packed else depth
        scaled = self.gain is not None or dtype == dtypes.float16
        factors = work.empty((count,), dtypes.float32) if scaled else None
        self.staged = work.empty((count, width), dtype), factors
        block = _stage_block(width)
        each = 8 if count < work.info.units else 16  # values a thread
        launch(
            work,
            "staging.stage",
            count,
            Options(warps=min(block // each, 512) // work.info.subgroup_size or 1),
            x=self.x,
            stride=self.x.strides[0],
            gain=self.gain,
            out=Out(self.staged[0]),
            factors=None if factors is None else Out(factors),
            depth=depth,
            width=width,
            eps=float(self.eps or 0),
            PACKED=packed,
            BLOCK=block,
        )


def _stage_block(width: int) -> int:
    return ceiling(width, 256, 16384)


def operand(format: str) -> DType:
    """The type in which both operands enter the matrix unit."""
    dtype = formats.resolve(format).dtype
    return dtypes.float16 if dtype is None else dtype


def matrix(segment: Segment) -> Tensor:
    """A segment's floats, or its 32-bit words, in as many equal runs as it has padded rows."""
    dtype, data = formats.resolve(segment.format).dtype, segment.data
    dtype = dtypes.int32 if dtype is None else dtype
    rows = len(data) * tiles(segment.rows, PANEL) * PANEL
    width = data.nbytes // rows // dtype.itemsize
    return Tensor(data.memory, (rows, width), (width, 1), dtype, data.offset)


def parts(device: DeviceInfo, intent: Linear | ExpertLinear, format: str, columns: int) -> int:
    sides = 2 if intent.up_format else 1
    columns *= intent.top_k if isinstance(intent, ExpertLinear) else 1
    kind = tables.kind(formats.resolve(format).dtype)
    return tables.parts(device, kind, intent.phase, sides, columns, intent.in_features)


class Product:
    """With the gate's segment and the up weight's, if there are both."""

    def __init__(
        self,
        work: Work,
        intent: Linear | ExpertLinear,
        segments: tuple[Segment, ...],
        experts: Experts | None,
    ) -> None:
        self.work, self.intent, self.experts = work, intent, experts
        self.format, self.columns = segments[0].format, segments[0].rows
        self.codec = layout.codec(self.format)
        self.weights = tuple(map(matrix, segments))
        # The powers of two that bring the largest weights just under 2^15.
        self.fits = tuple(2.0 ** min(100, 15 - math.frexp(s.peak)[1]) for s in segments)
        self.parts = parts(work.info, intent, self.format, self.columns)

    def launch(self, rows: Rows, ending: Ending) -> None:
        work, depth, results = self.work, self.intent.in_features, len(ending.out.tensor)
        tile, whole = self._tile(results), self.parts == 1 and not self.experts
        form = operand(self.format), self.codec is not None
        if results == 1 and whole and form == (dtypes.bfloat16, False):
            raw = rows.gain is not None or rows.x.dtype != dtypes.bfloat16
            if raw and (rows.gain is None or depth <= _LONGEST_LONE_NORM):
                rows.form = None
                norm = None if rows.gain is None else (rows.gain, float(rows.eps or 0))
                return self._tiled(tile, rows.x, ending, norm, lone=_stage_block(depth))

        beside = rows.form == form
        if not beside:
            rows.stage(work, form)
        x, ending = rows.staged[0], ending._replace(factors=rows.staged[1])
        few = tile.rows == _STREAM_ROWS >= results and not self.experts
        if whole and copyable(work.info, tile, x, self.weights[0]):
            weights = tuple(weight[: self.columns] for weight in self.weights)
            return persistent(work, tile, x, weights, ending, self.intent.activation)
        if few and self.codec and not self.codec.tabled and tables.extras(work.info):
            return self._stream(x, ending, beside)
        return self._tiled(tile, x, ending)

    def _tile(self, results: int) -> Tile:
        device, sides = self.work.info, len(self.weights)
        # Each row of the result may have an expert of its own.
        busy = min(len(self.experts.counts), results) if self.experts else 1
        rows, columns = tiles(results, busy), busy * sides * self.columns
        kind = tables.kind(formats.resolve(self.format).dtype)
        usual = tables.product(device, kind, rows, self.parts * columns)
        shape = tuning.Shape(
            self.format, self.intent.phase, ceiling(rows), sides, columns, self.intent.in_features
        )
        tile = tuning.tile(device, shape, usual)
        tile = tile._replace(columns=max(tile.columns, PANEL * sides))
        if self.codec:
            # A dot within one field of the narrowest plane is decoded in registers, and warps that
            # shared a panel would each decode it.
            depth = min(tile.depth, 16 * (self.codec.high or self.codec.low))
            tile = tile._replace(depth=depth, warps=min(tile.warps, tile.columns // sides // PANEL))
        return tile

    def _tiled(
        self,
        tile: Tile,
        x: Tensor,
        ending: Ending,
        norm: tuple[Tensor, float] | None = None,
        lone: int = 0,
    ) -> None:
        work, intent, experts, parts = self.work, self.intent, self.experts, self.parts
        results, sides, columns = len(ending.out.tensor), len(self.weights), self.columns
        grids, rows = experts.members.shape if experts else (1, results)
        each, depth = self.weights[0].size // grids, intent.in_features
        mfma = tables.product_mfma(
            work.info, operand(self.format), intent.phase, intent.out_features
        )
        partial = (
            work.empty((results, parts, sides, columns), dtypes.float32) if parts > 1 else None
        )
        launch(
            work,
            "products.linear",
            grids * parts * tiles(rows, tile.rows) * tiles(sides * columns, tile.columns),
            Options(tile.warps, tile.stages, mfma),
            2 * results * sides * columns * depth,
            x.nbytes + sides * min(grids, results) * self.weights[0].nbytes // grids,
            x=x,
            x_stride=x.strides[0],
            weights=self.weights,
            row_stride=self.weights[0].strides[0],
            fits=self.fits if self.codec else None,
            experts=experts and (experts.members, experts.counts, each, Varying(experts.sharing)),
            partial=None if partial is None else Out(partial),
            ending=ending if partial is None else None,
            rows=Varying(rows),
            columns=columns,
            depth=depth,
            norm=norm,
            CODEC=self.codec,
            ACTIVATION=intent.activation if partial is None else None,
            ROWS=tile.rows,
            COLUMNS=tile.columns // sides,
            DEPTH=tile.depth,
            RAGGED=self.codec is None and depth % tile.depth != 0,
            PARTS=parts,
            LONE=lone if norm else bool(lone),
            DIES=tables.table(work.info).dies,
        )
        if partial is not None:
            launch(
                work,
                "products.finish",
                results * tiles(columns, _FINISH_BLOCK),
                partial=partial,
                ending=ending,
                sharing=Varying(experts.sharing if experts else 1),
                columns=columns,
                GATED=sides - 1,
                ACTIVATION=intent.activation,
                PARTS=parts,
                BLOCK=_FINISH_BLOCK,
            )

    def _stream(self, x: Tensor, ending: Ending, beside: bool) -> None:
        launch(
            self.work,
            "streaming.stream",
            tiles(self.columns, PANEL),
            Options(warps=self.parts * len(self.weights), registers=_STREAM_REGISTERS),
            2 * x.size * len(self.weights) * self.columns,
            x=x,
            x_stride=x.strides[0],
            weights=self.weights,
            row_stride=Varying(self.weights[0].strides[0]),
            fits=self.fits,
            ending=ending,
            rows=Varying(len(x)),
            columns=Varying(self.columns),
            steps=Varying(x.shape[1] // STEP),
            CODEC=self.codec,
            ACTIVATION=self.intent.activation,
            PARTS=self.parts,
            BESIDE=beside,
        )


def copyable(device: DeviceInfo, tile: Tile, *matrices: Tensor) -> bool:
    """Whether the tile wants TMA, and these rows of 16-bit values start where it can read them."""
    return (
        tile.persistent > 0
        and tables.extras(device)
        and all(
            x._span().start % 16 == x.strides[0] % 8 == 0 and x.strides[0] >= x.shape[1] > 0
            for x in matrices
        )
    )


def persistent(
    work: Work,
    tile: Tile,
    x: Tensor,
    weights: tuple[Tensor, ...],
    ending: Ending,
    activation: str | None,
) -> None:
    (rows, depth), sides, columns = x.shape, len(weights), len(weights[0])
    down, slots = tiles(rows, tile.rows), tile.persistent * work.info.units
    count = down * tiles(sides * columns, tile.columns)
    groups = min(count, slots)
    # A last wave that would leave half of the units idle takes tiles of half the width.
    cut = (count - count % slots) // down * tile.columns // sides
    left = down * tiles(sides * (columns - cut), tile.columns)
    if tile.columns == 256 and cut > 0 and count < 8 * slots and 0 < 2 * left <= slots:
        narrow = tile._replace(columns=128, stages=5)
        for part, span in ((tile, slice(cut)), (narrow, slice(cut, None))):
            halves = tuple(weight[span] for weight in weights)
            persistent(work, part, x, halves, ending.of(span), activation)
        return
    launch(
        work,
        "hopper.persistent",
        groups,
        Options(tile.warps, tile.stages, descriptors=1 + sides),
        2 * rows * sides * columns * depth,
        x=x,
        x_stride=Varying(x.strides[0]),
        weights=weights,
        row_stride=Varying(weights[0].strides[0]),
        ending=ending,
        rows=Varying(rows),
        columns=columns,
        depth=Varying(depth),
        groups=Varying(groups),
        ACTIVATION=activation,
        ROWS=tile.rows,
        COLUMNS=tile.columns // sides,
        DEPTH=tile.depth,
    )
