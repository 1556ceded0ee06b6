"""The operands, tile and row tiling of a matmul with one segment of a weight."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from greta import dtypes
from greta.drivers.protocol import DeviceInfo
from greta.intents import ExpertLinear, Linear, formats
from greta.intents.formats import Segment
from greta.intents.forms import Form, Staged
from greta.kernels import arguments, operands, structs, tuning
from greta.kernels.operands import next_power_of_two, tiles
from greta.kernels.table import Encoder
from greta.kernels.triton import layout, staging, tables
from greta.kernels.triton.epilogue import Epilogue
from greta.kernels.triton.launch import Varying, launch
from greta.kernels.triton.layout import PANEL
from greta.kernels.triton.tables import Tile
from greta.kernels.triton.tuning import SEARCH
from greta.runtime.tensor import Tensor
from greta.runtime.work import Out

_GATHER_BLOCK = 1024
_ROOMY_ROWS = 64  # Above this, a tile's empty rows cost more than dequantising the weights again.


class Rows(NamedTuple):
    """A matmul's tiles along M."""

    tiles: int
    routing: tuple[Any, ...] | None = None  # as source/experts.py takes it
    experts: int = 1  # an upper bound on the experts whose weights are read


@dataclass
class Input:
    """A layer's input. Consecutive segments that read the same form share one staging pass."""

    x: Tensor | Staged
    gain: Tensor | None
    # The staged input of the previous launch, if that launch was a matmul of this input.
    latest: Staged | None = None


def matrix(segment: Segment) -> Tensor:
    """A segment's floats, or its 32-bit words, viewed as a matrix with the padded number of
    rows."""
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
        # Too few rows would share a tile for sorting to pay.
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
    """One matmul launch: with one weight segment, or with a gate segment and an up segment."""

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
        self.fits = tuple(side.float16_scale for side in product.sides)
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
        """The kernel constants that describe the weight format and the device."""
        device = self.work.info
        return dict(CODEC=self.codec, LANES=device.subgroup_size, PTX=device.backend == "cuda")

    @property
    def experts(self) -> int:
        return self.intent.experts if isinstance(self.intent, ExpertLinear) else 1

    def down(self) -> Rows:
        return rows_of(self.work, self.struct, self.weights[0], self.tile.rows)

    def cost(self, x: Tensor, down: Rows) -> tuple[int, int]:
        """FLOPs, and bytes of memory traffic."""
        sides = len(self.weights)
        flops = 2 * self.rows * sides * self.columns * self.intent.in_features
        return flops, x.nbytes + sides * down.experts * self.weights[0].nbytes // self.experts

    def _tile(self) -> Tile:
        device, sides, intent = self.work.info, len(self.weights), self.intent
        # Each row of the result may have an expert of its own.
        busy = min(self.experts, self.rows)
        rows, columns = tiles(self.rows, busy), busy * sides * self.columns
        if isinstance(intent, ExpertLinear):
            # Some experts get more rows than the average, and each extra tile dequantises their
            # weights again.
            rows = max(rows, min(2 * rows, _ROOMY_ROWS))
        usual = tables.product(
            device, tables.kind(self.format, device), rows, self.splits * columns
        )
        problem = tuning.Problem(
            self.format, intent.phase, next_power_of_two(rows), sides, columns, intent.in_features
        )
        tile = tuning.tile(SEARCH, device, problem, usual)
        tile = tile._replace(columns=max(tile.columns, PANEL * sides))
        if self.codec:  # Warps that shared a panel would each decode it.
            tile = tile._replace(warps=min(tile.warps, tile.columns // PANEL))
        return tile
