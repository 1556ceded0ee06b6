"""The tiles that `greta bench --tune` tries on CUDA and HIP."""

from greta.compilers import triton
from greta.drivers.protocol import DeviceInfo
from greta.kernels.triton import launch, tables
from greta.kernels.triton.layout import STEP
from greta.kernels.triton.tables import Tile
from greta.kernels.tuning import Problem, Search


def variants(device: DeviceInfo, problem: Problem, usual: Tile) -> list[Tile]:
    """The table's tiles of about that many rows, and the usual one with one number changed."""
    kind = tables.kind(problem.format, device)
    listed = tables.table(device).products[kind]
    found = [t for t in listed if usual.rows // 2 <= t.rows <= 2 * usual.rows]
    found += [usual._replace(stages=usual.stages + step) for step in (-1, 1, 2)]
    for name in ("columns", "depth", "warps"):
        size = getattr(usual, name)
        found += [usual._replace(**{name: other}) for other in (size // 2, size * 2)]
    found += [usual._replace(columns=2 * usual.columns, warps=2 * usual.warps)]
    packed = kind in ("quantised", "8-bit")  # The weight layout fixes the depth.
    return [
        t
        for t in dict.fromkeys(found)
        if t != usual
        and t.stages >= 1
        and 1 <= t.warps <= 8
        and 16 <= t.columns <= 256
        and (t.depth == usual.depth if packed else 16 <= t.depth <= STEP)
        and (kind != "8-bit" or (t.columns >= 64 and t.warps >= 4))  # as wgmma needs
        and t.rows * t.columns <= 256 * t.warps * 32  # The sums must fit the registers.
        and (not t.specialised or t.columns in (64, 128))  # for one group of warps, or two
        and (not t.persistent or t in listed)
    ]


SEARCH = Search(
    variants,
    version=lambda: repr((triton.version(), launch.sources(), Tile._fields)),
    is_measured=lambda device: device.target == "sm_90",
)
