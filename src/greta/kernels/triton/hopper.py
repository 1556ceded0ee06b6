"""Launching the persistent product, whose tiles come through TMA."""

from greta.drivers.protocol import DeviceInfo
from greta.kernels.operands import tiles
from greta.kernels.triton import tables
from greta.kernels.triton.epilogue import Epilogue
from greta.kernels.triton.launch import Options, Varying, launch
from greta.kernels.triton.tables import Tile
from greta.runtime import internal
from greta.runtime.tensor import Tensor
from greta.runtime.work import Work

WHEN = "many rows that start on 16 bytes, with tiles fed by TMA"
RING_BYTES = 208 << 10  # The epilogue takes the rest of the shared memory.


def offered(format: str, device: DeviceInfo) -> bool:
    tiles = tables.table(device).products[tables.kind(format, device)]
    return has_wgmma(device) and any(tile.persistent for tile in tiles)


def has_wgmma(device: DeviceInfo) -> bool:
    return device.target == "sm_90" and tables.hopper_features(device)


def tma_reads(x: Tensor) -> bool:
    """Whether TMA can load this matrix of 16-bit values."""
    return internal.is_aligned(x, 16) and x.strides[0] % 8 == 0 and x.strides[0] >= x.shape[1] > 0


def persistent(
    work: Work, tile: Tile, x: Tensor, weights: tuple[Tensor, ...], epilogue: Epilogue
) -> None:
    (rows, depth), sides, columns = x.shape, len(weights), len(weights[0])
    down, slots = tiles(rows, tile.rows), work.info.sms
    count = down * tiles(sides * columns, tile.columns)
    # A last wave that would leave half of the SMs idle takes tiles of half the width.
    cut = (count - count % slots) // down * tile.columns // sides
    left = down * tiles(sides * (columns - cut), tile.columns)
    if tile.columns == 256 and cut > 0 and count < 8 * slots and 0 < 2 * left <= slots:
        narrow = tile._replace(columns=128)
        for own, span in ((tile, slice(cut)), (narrow, slice(cut, None))):
            persistent(work, own, x, tuple(weight[span] for weight in weights), epilogue.of(span))
        return
    launch(
        work,
        "hopper.persistent",
        min(count, slots),
        Options(descriptors=1 + sides),
        2 * rows * sides * columns * depth,
        x=x,
        x_stride=Varying(x.strides[0]),
        weights=weights,
        row_stride=Varying(weights[0].strides[0]),
        **epilogue.arguments(),
        rows=Varying(rows),
        columns=columns,
        depth=Varying(depth),
        COLUMNS=tile.columns // sides,
        STAGES=RING_BYTES // (128 * (tile.rows + tile.columns)),
    )
