"""A ring buffer of pipeline stages in Hopper's shared memory. A producer fills it, usually
one warp through TMA, and groups of consumer warps read it.

Kernels that use it are written in Gluon, Triton's lower-level dialect, as Triton cannot give warps
different jobs. A `turn` counts the stages that have been used so far.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile

# Triton renamed it after 3.6.
load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def barriers(STAGES: gl.constexpr, GROUPS: gl.constexpr, WRITERS: gl.constexpr = 1) -> Several:
    """Two mbarriers for each stage: `full`, at which WRITERS threads arrive, and `free`."""
    full = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(full.index(stage), WRITERS)
        mbarrier.init(free.index(stage), GROUPS)
    return full, free


@gluon.jit
def stages(
    TYPE: gl.constexpr, STAGES: gl.constexpr, ROWS: gl.constexpr, WIDTH: gl.constexpr
) -> Tile:
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, TYPE.primitive_bitwidth)
    return gl.allocate_shared_memory(TYPE, [STAGES, ROWS, WIDTH], SWIZZLED)


@gluon.jit
def at(held: Tile, turn: Scalar) -> Tile:
    return held.index((turn.to(gl.uint32) % held.shape[0]).to(gl.int32))


@gluon.jit
def _lap(ring: Several, turn: Scalar) -> Scalar:
    return (turn.to(gl.uint32) // ring[0].shape[0] & 1).to(gl.int32)


@gluon.jit
def source(start: Pointer, rows: Scalar, width: Scalar, stride: Scalar, ROWS: gl.constexpr) -> Tile:
    """A TMA descriptor of a matrix, with a box of ROWS rows by 128 bytes. Out-of-bounds elements
    read as zeros.

    The descriptor is written to scratch memory, which is free only once the previous kernel has
    ended.
    """
    BITS: gl.constexpr = start.dtype.element_ty.primitive_bitwidth
    WIDTH: gl.constexpr = 1024 // BITS
    SWIZZLED: gl.constexpr = gl.NVMMASharedLayout(128, BITS)
    return tma.make_tensor_descriptor(start, [rows, width], [stride, 1], [ROWS, WIDTH], SWIZZLED)


@gluon.jit
def await_free(ring: Several, turn: Scalar) -> None:
    mbarrier.wait(at(ring[1], turn), _lap(ring, turn) ^ 1)


@gluon.jit
def claim(ring: Several, turn: Scalar, BYTES: gl.constexpr) -> Tile:
    """Wait until the stage is free. Return its `full` barrier, set to expect BYTES from TMA."""
    await_free(ring, turn)
    mbarrier.expect(at(ring[0], turn), BYTES)
    return at(ring[0], turn)


@gluon.jit
def wait(ring: Several, turn: Scalar, wanted: Scalar = True) -> None:
    mbarrier.wait(at(ring[0], turn), _lap(ring, turn), wanted)


@gluon.jit
def release(ring: Several, turn: Scalar, wanted: Scalar = True) -> None:
    mbarrier.arrive(at(ring[1], turn), pred=wanted)


@gluon.jit
def await_previous_kernel() -> None:
    gl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], gl.int32, False, 1)


@gluon.jit
def release_next_kernel() -> None:
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], gl.int32, False, 1)
