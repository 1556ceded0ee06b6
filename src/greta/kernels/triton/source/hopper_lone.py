"""`lone.lone` for Hopper, with the same bits.

Between two dependent kernels, the memory would stand idle for some microseconds. So a thread block
fills its SM's shared memory with weights while the previous kernel ends on other SMs. It releases
the next kernel when it has asked for nearly all of its own weights.

Four producer warps fill a ring buffer with `cp.async`. TMA would need a descriptor, which cannot be
written until the previous kernel has ended.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from greta.kernels.triton.source import ring
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    prefetch_lines,
    tree_sums,
    wide,
)
from greta.kernels.triton.source.epilogue import apply, fetch
from greta.kernels.triton.source.formats import STEP
from greta.kernels.triton.source.lone import total
from greta.kernels.triton.source.staging import rms_factor

UNASKED = gl.constexpr(3)  # the steps that are left to fetch when the next kernel is released
BY_STEP = gl.constexpr(gl.BlockedLayout([1, 8], [1, 32], [4, 1], [1, 0]))

# Triton renamed them after 3.6.
_SHARED = gl.shared_memory_descriptor
_reinterpret = getattr(_SHARED, "reinterpret", None) or _SHARED._reinterpret
_copy = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared
_barrier = getattr(gl, "barrier", None) or gl.thread_barrier


@gluon.jit
def overlapped(
    x: Pointer,
    weights: Several,
    epilogue: Several,
    columns: Scalar,
    depth: Scalar,
    norm: Several,
    FUNCTION: gl.constexpr,
    SPLITS: gl.constexpr,
    WIDTH: gl.constexpr,
    LINES: gl.constexpr,
    STEPS: gl.constexpr,
    STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """Every line has STEPS steps, so a weight's lines lie end to end. Every tile is full."""
    TYPE: gl.constexpr = weights[0].dtype.element_ty
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, 8, [1, 0])
    held = [gl.allocate_shared_memory(TYPE, [STAGES, LINES, STEP], SWIZZLED) for _ in weights]
    state = ring.barriers(STAGES, 1, WRITERS=128), held
    _barrier()
    _fetch(state, weights, 0, STAGES, STEPS)
    parts, scale = _staged(x, depth, norm, TYPE, SPLITS, STEPS, WIDTH)
    _barrier()  # Triton passes `scale` through the memory that the norm's sum has just used.
    gl.warp_specialize(
        [
            (_fetch, (state, weights, STAGES, STEPS, STEPS)),
            (_multiply, (state, parts, scale, epilogue, columns, FUNCTION, STEPS)),
        ],
        [LINES // 16],
        [96],
    )


@gluon.jit
def _fetch(
    state: Several,
    weights: Several,
    START: gl.constexpr,
    STOP: gl.constexpr,
    STEPS: gl.constexpr,
) -> None:
    barriers, held = state
    LINES: gl.constexpr = held[0].shape[1]
    line, k = _places(LINES)
    first, at = wide(gl.program_id(0)) * (LINES * STEPS * STEP), wide(line) * (STEPS * STEP) + k
    for step in range(START, STOP):
        ring.await_free(barriers, step)
        for side in gl.static_range(len(held)):
            room, source = ring.at(held[side], step), weights[side] + first + step * STEP + at
            _copy(room, source, cache_modifier=".cg")
        async_copy.mbarrier_arrive(ring.at(barriers[0], step), increment_count=False)
        if step == max(STEPS - 1 - UNASKED, 0):
            ring.release_next_kernel()


@gluon.jit
def _places(ROWS: gl.constexpr) -> tuple[Tile, Tile]:
    row = gl.arange(0, ROWS, gl.SliceLayout(1, BY_STEP))
    return row[:, None], gl.arange(0, STEP, gl.SliceLayout(0, BY_STEP))[None, :]


@gluon.jit
def _staged(
    x: Pointer,
    depth: Scalar,
    norm: Several,
    TYPE: gl.constexpr,
    SPLITS: gl.constexpr,
    STEPS: gl.constexpr,
    WIDTH: gl.constexpr,
) -> Several:
    """Wait for x, and put it in shared memory as [steps, SPLITS, STEP]. RMSNorm's factor is
    returned too."""
    piece, k = _places(WIDTH // STEP)
    at, inside = (piece % SPLITS * STEPS + piece // SPLITS) * STEP + k, piece < SPLITS * STEPS
    if norm is not None:
        line = gl.arange(0, WIDTH // 16, gl.BlockedLayout([1], [32], [4], [0])) * 16
        prefetch_lines(norm[0] + line, line < SPLITS * STEPS * STEP)
    ring.await_previous_kernel()
    values, scale = gl.load(x + at, inside, 0.0).to(gl.float32), 1.0
    gained = values if norm is None else values * gl.load(norm[0] + at, inside, 0.0)
    if norm is not None and SPLITS > 1:  # The squares are added in the order of x.
        values = gl.load(x + piece * STEP + k, inside, 0.0).to(gl.float32)
    SWIZZLED: gl.constexpr = gl.SwizzledSharedLayout(8, 1, SPLITS, [1, 0])
    parts = gl.allocate_shared_memory(TYPE, gained.shape, SWIZZLED, gained.to(TYPE))
    if norm is not None:
        IN_A_THREAD: gl.constexpr = gl.BlockedLayout([1, WIDTH // STEP], [32, 1], [4, 1], [1, 0])
        by_step = gl.reshape(tree_sums(values * values), (1, WIDTH // STEP))
        squares = gl.sum(tree_sums(gl.convert_layout(by_step, IN_A_THREAD)), 0)
        scale = rms_factor(squares, depth, norm[1])
    return _reinterpret(parts, TYPE, [WIDTH // STEP // SPLITS, SPLITS, STEP], SWIZZLED), scale


@gluon.jit
def _multiply(
    state: Several,
    parts: Tile,
    scale: Scalar,
    epilogue: Several,
    columns: Scalar,
    FUNCTION: gl.constexpr,
    STEPS: gl.constexpr,
) -> None:
    """A consumer warp takes 16 lines of each weight."""
    barriers, held = state
    LINES: gl.constexpr = held[0].shape[1]
    SPLITS: gl.constexpr = parts.shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([2, 0], [LINES // 16, 1], [16, 8])
    line = gl.arange(0, LINES, gl.SliceLayout(1, SUMS))[:, None]
    own = line % SPLITS == gl.arange(0, SPLITS, gl.SliceLayout(0, SUMS))[None, :]
    sums = [gl.zeros([LINES, SPLITS], gl.float32, SUMS) for _ in held]
    n = gl.arange(0, LINES // SPLITS, total(sums[0], own, SPLITS).type.layout)
    n += gl.program_id(0) * (LINES // SPLITS)
    fetched = scale, fetch(epilogue, 0, 0, n, True, columns)[1]
    for step in range(STEPS):
        part = parts.index(step).permute((1, 0)).load(gl.DotOperandLayout(1, SUMS, 2))
        ring.wait(barriers, step)
        further: Several = ()
        for side in gl.static_range(len(held)):
            lines = ring.at(held[side], step).load(gl.DotOperandLayout(0, SUMS, 2))
            further += (mma_v2(lines, part, sums[side]),)
        sums = further
        _barrier()
        ring.release(barriers, step)
    sums = [total(each, own, SPLITS) for each in sums]
    apply(sums[0], sums[len(sums) - 1], epilogue, fetched, 0, n, n < columns, FUNCTION)
