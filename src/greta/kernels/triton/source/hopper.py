"""Products of many rows and 16-bit weights on Hopper, with the bits of `products.linear`.

The kernel is persistent and warp-specialised. One producer warp fills a ring buffer, and goes on to
the next tile during the epilogue. Each consumer warpgroup takes 64 rows of x. A gate and an up
weight lie one above the other in a stage, so one wgmma takes both.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from greta.kernels.triton.source import hopper_epilogue, ring
from greta.kernels.triton.source.common import Pointer, Scalar, Several
from greta.kernels.triton.source.products import place

HEIGHT, ROWS, DEPTH = gl.constexpr(64), gl.constexpr(128), gl.constexpr(64)
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the consumer warpgroups


@gluon.jit
def persistent(
    x: Pointer,
    x_stride: Scalar,
    weights: Several,
    row_stride: Scalar,
    epilogue: Several,
    rows: Scalar,
    columns: Scalar,
    depth: Scalar,
    FUNCTION: gl.constexpr,
    COLUMNS: gl.constexpr,
    STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """A tile has COLUMNS of each weight."""
    TYPE: gl.constexpr = x.dtype.element_ty
    state = (
        ring.barriers(STAGES, 2),
        ring.stages(TYPE, STAGES, ROWS, DEPTH),
        ring.stages(TYPE, STAGES, len(weights) * COLUMNS, DEPTH),
    )
    ring.await_previous_kernel()
    sources = [ring.source(weight, columns, depth, row_stride, COLUMNS) for weight in weights]
    sources += (ring.source(x, rows, depth, x_stride, ROWS),)
    sizes = gl.cdiv(rows, ROWS), gl.cdiv(columns, COLUMNS), gl.cdiv(depth, DEPTH), (rows, columns)
    gl.warp_specialize(
        [
            (_multiply, (state, sizes, epilogue, FIRST, COLUMNS, FUNCTION)),
            (_multiply, (state, sizes, epilogue, SECOND, COLUMNS, FUNCTION)),
            (_fetch, (state, sizes, sources, COLUMNS)),
        ],
        [4, 1],
        [232, 40],
    )


@gluon.jit
def _fetch(
    state: Several,
    sizes: Several,
    sources: Several,
    COLUMNS: gl.constexpr,
) -> None:
    barriers, rows, weights = state
    down, across, steps, _ = sizes
    turn = 0
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        row, column = place(tile, down, across, ROWS, 1)
        top, left = row * ROWS, column * COLUMNS
        for step in range(steps):
            full = ring.claim(barriers, turn, 2 * DEPTH * (ROWS + weights.shape[1]))
            ring.load(sources[len(sources) - 1], [top, step * DEPTH], full, ring.at(rows, turn))
            for side in gl.static_range(len(sources) - 1):
                room = ring.at(weights, turn).slice(side * COLUMNS, COLUMNS)
                ring.load(sources[side], [left, step * DEPTH], full, room)
            turn += 1
    ring.release_next_kernel()


@gluon.jit
def _multiply(
    state: Several,
    sizes: Several,
    epilogue: Several,
    GROUP: gl.constexpr,
    COLUMNS: gl.constexpr,
    FUNCTION: gl.constexpr,
) -> None:
    barriers, rows, weights = state
    down, across, steps, size = sizes
    WIDTH: gl.constexpr = weights.shape[1]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    CHUNK: gl.constexpr = hopper_epilogue.chunk(epilogue[0].dtype, epilogue[4])
    turn = 0
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        begun = hopper.warpgroup_mma_init(gl.zeros([HEIGHT, WIDTH], gl.float32, SUMS))
        for step in range(steps):
            ring.wait(barriers, turn)
            own = ring.at(rows, turn).slice(GROUP * HEIGHT, HEIGHT)
            further = hopper.warpgroup_mma(
                own, ring.at(weights, turn).permute((1, 0)), begun, is_async=True
            )
            begun = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (further,)))
            ring.release(barriers, turn - 1, step > 0)
            turn += 1
        sums = hopper_epilogue.chunks(hopper.warpgroup_mma_wait(0, (begun,)), CHUNK)
        ring.release(barriers, turn - 1)

        row, column = place(tile, down, across, ROWS, 1)
        pieces: Several = ()
        for i in gl.static_range(COLUMNS // CHUNK):
            corner = row * ROWS + GROUP * HEIGHT, column * COLUMNS + i * CHUNK
            pieces += ((sums[i :: COLUMNS // CHUNK], corner),)
        hopper_epilogue.finish(pieces, epilogue, size, FUNCTION)
