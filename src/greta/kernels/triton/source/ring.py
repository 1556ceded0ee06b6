"""A ring of stages in Hopper's shared memory, which four warps fill and groups of four read.

Kernels that use it are written in Gluon, Triton's lower-level dialect, as Triton cannot give warps
different jobs. A `turn` counts the stages that have been used so far.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from greta.kernels.triton.source.common import Scalar, Several, Tile


@gluon.jit
def barriers(STAGES: gl.constexpr, GROUPS: gl.constexpr) -> Several:
    """For each stage, one that says it is full, and one that says it is free."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), 128)  # Each thread that fills it arrives,
        mbarrier.init(free.index(stage), GROUPS)  # and each group that reads.
    return full, free


@gluon.jit
def stages(TYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr) -> Tile:
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth)
    return gl.allocate_shared_memory(TYPE, [STAGES, ROWS, WIDTH], SWIZZLED)


@gluon.jit
def at(held: Tile, turn: Scalar) -> Tile:
    return held.index(turn % held.shape[0])


@gluon.jit
def places(held: Tile) -> tuple[Tile, Tile]:
    """A stage's rows and columns, of which a thread that fills it takes 16 bytes at a time."""
    ROWS: gl.constexpr = held.shape[1]
    WIDTH: gl.constexpr = held.shape[2]
    RUN: gl.constexpr = 128 // held.dtype.primitive_bitwidth
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, RUN], [32 * RUN // WIDTH, WIDTH // RUN], [4, 1], [1, 0])
    rows = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    return rows, gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]


@gluon.jit
def fill(ring: Several, turn: Scalar, copies: Several) -> None:
    """Each copy is the stages, the addresses of a tile, and where it is not to be zero."""
    mbarrier.wait(at(ring[1], turn), turn // ring[1].shape[0] % 2 ^ 1)
    for i in gl.static_range(len(copies)):
        held, source, wanted = copies[i]
        async_copy.async_copy_global_to_shared(at(held, turn), source, wanted)
    async_copy.mbarrier_arrive(at(ring[0], turn), increment_count=False)


@gluon.jit
def wait(ring: Several, turn: Scalar, wanted: Scalar = True) -> None:
    mbarrier.wait(at(ring[0], turn), turn // ring[0].shape[0] % 2, wanted)


@gluon.jit
def release(ring: Several, turn: Scalar, wanted: Scalar = True) -> None:
    mbarrier.arrive(at(ring[1], turn), pred=wanted)
