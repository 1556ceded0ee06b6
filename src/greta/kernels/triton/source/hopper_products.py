"""Products of many rows on Hopper, with the bits of `products.linear`.

The kernel is persistent and warp-specialised. One producer warp fills a ring buffer. Each consumer
warpgroup takes 64 weight rows and runs independently, so one dequantises while the other's matmuls
run.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper

from greta.kernels.triton.source import fragments, hopper_epilogue, ring
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Several,
    Tile,
    named,
    parted,
    prefetch,
)
from greta.kernels.triton.source.formats import PANEL, STEP, TURN, panels
from greta.kernels.triton.source.products import place, split_of

HEIGHT = gl.constexpr(64)  # weight rows of one warpgroup
BY_THREAD = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))
FIRST, SECOND = gl.constexpr(0), gl.constexpr(1)  # the consumer warpgroups


@gluon.jit
def specialised(
    x: Pointer,
    x_stride: Scalar,
    weights: Several,
    row_stride: Scalar,
    fits: Several,
    partial: Pointer,
    epilogue: Several,
    rows: Scalar,
    columns: Scalar,
    depth: Scalar,
    CODEC: gl.constexpr,
    FUNCTION: gl.constexpr,
    ROWS: gl.constexpr,
    PART: gl.constexpr,
    GROUPS: gl.constexpr,
    SPLITS: gl.constexpr,
    STAGES: gl.constexpr,
    OVERLAP: gl.constexpr,
) -> None:
    """x and 16-bit weights go through the ring. Quantised weights are loaded into registers."""
    gl.static_assert(GROUPS <= 2)
    TYPE: gl.constexpr = x.dtype.element_ty if CODEC is None else named(CODEC.operand)
    DEPTH: gl.constexpr = 1024 // TYPE.primitive_bitwidth
    parts: Several = ()
    for top in gl.static_range(0, ROWS, PART):
        parts += (ring.stages(TYPE, STAGES, min(PART, ROWS - top), DEPTH),)
    held: Several = ()
    for _ in gl.static_range(GROUPS if CODEC is None else 0):
        held += (ring.stages(TYPE, STAGES, HEIGHT, DEPTH),)
    state = ring.barriers(STAGES, GROUPS), parts, held

    ring.await_previous_kernel()
    x = x.to(gl.pointer_type(TYPE))
    sources = [ring.source(x, rows, depth, x_stride, part.shape[1]) for part in parts]
    if CODEC is None:  # A gate and an up weight are interleaved, as in `fragments.own_rows`.
        RUN: gl.constexpr = HEIGHT if len(weights) == 1 else PANEL // 2
        sources += [ring.source(weight, columns, depth, row_stride, RUN) for weight in weights]
    COLUMNS: gl.constexpr = GROUPS * HEIGHT // len(weights)
    sizes = gl.cdiv(rows, ROWS), gl.cdiv(columns, COLUMNS), rows, columns, depth, row_stride
    # fmt: off
    if GROUPS == 1:
        gl.warp_specialize([
            (_multiply, (state, sizes, weights, fits, partial, epilogue,
                         FIRST, CODEC, FUNCTION, ROWS, COLUMNS, SPLITS)),
            (_fetch, (state, sizes, sources, weights, CODEC, ROWS, COLUMNS, SPLITS)),
        ], [1], [40])
    else:
        gl.warp_specialize([
            (_multiply, (state, sizes, weights, fits, partial, epilogue,
                         FIRST, CODEC, FUNCTION, ROWS, COLUMNS, SPLITS)),
            (_multiply, (state, sizes, weights, fits, partial, epilogue,
                         SECOND, CODEC, FUNCTION, ROWS, COLUMNS, SPLITS)),
            (_fetch, (state, sizes, sources, weights, CODEC, ROWS, COLUMNS, SPLITS)),
        ], [4, 1], [232, 40])
    # fmt: on


@gluon.jit
def _tile(index: Scalar, sizes: Several, ROWS: gl.constexpr, SPLITS: gl.constexpr) -> Several:
    """A tile's index along M and along N, its split-K index, and that split's range of K."""
    down, across, _, _, depth, _ = sizes
    row, column = place(index % (down * across), down, across, ROWS, 1)
    split = index // (down * across)
    first, length = split_of(split, depth, SPLITS)
    return row, column, split, first, first + length


@gluon.jit
def _fetch(
    state: Several,
    sizes: Several,
    sources: Several,
    weights: Several,
    CODEC: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    SPLITS: gl.constexpr,
) -> None:
    barriers, parts, held = state
    SIDES: gl.constexpr = len(weights)
    RUN: gl.constexpr = HEIGHT if SIDES == 1 else PANEL // 2
    turn = 0
    for index in range(gl.program_id(0), sizes[0] * sizes[1] * SPLITS, gl.num_programs(0)):
        row, column, _, first, last = _tile(index, sizes, ROWS, SPLITS)
        for done in range(first, last, parts[0].shape[2]):
            if CODEC is not None:  # Prefetch the consumers' weights into L2.
                lane = gl.arange(0, 32, gl.BlockedLayout([1], [32], [1], [0]))
                n = column * COLUMNS + lane // SIDES * PANEL
                weight = gl.where(lane % SIDES == 0, weights[0], weights[SIDES - 1])
                asks = (n < gl.minimum((column + 1) * COLUMNS, sizes[3])) & (done % STEP == 0)
                step = panels(weight, n, sizes[5]) + done // STEP * CODEC.panel_words
                prefetch(step, gl.where(asks, 4 * CODEC.panel_words, 0))
            full = ring.claim(barriers, turn, 128 * (ROWS + len(held) * HEIGHT))
            for i in gl.static_range(len(held)):
                for r in gl.static_range(0, HEIGHT, RUN):
                    top = column * COLUMNS + (i * HEIGHT + r) // (SIDES * RUN) * RUN
                    source, room = sources[len(parts) + r // RUN % SIDES], ring.at(held[i], turn)
                    ring.load(source, [top, done], full, room.slice(r, RUN))
            for i in gl.static_range(len(parts)):
                m = row * ROWS + i * parts[0].shape[1]
                ring.load(sources[i], [m, done], full, ring.at(parts[i], turn))
            turn += 1
    ring.release_next_kernel()


@gluon.jit
def _multiply(
    state: Several,
    sizes: Several,
    weights: Several,
    fits: Several,
    partial: Pointer,
    epilogue: Several,
    GROUP: gl.constexpr,
    CODEC: gl.constexpr,
    FUNCTION: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    SPLITS: gl.constexpr,
) -> None:
    parts = state[1]
    down, across, rows, columns, _, row_stride = sizes
    SIDES: gl.constexpr = len(weights)
    CHUNK: gl.constexpr = (
        hopper_epilogue.chunk(epilogue[0].dtype, epilogue[4]) if SPLITS == 1 else 32
    )
    turn = 0
    for index in range(gl.program_id(0), down * across * SPLITS, gl.num_programs(0)):
        row, column, split, first, last = _tile(index, sizes, ROWS, SPLITS)
        span = column * COLUMNS + GROUP * (HEIGHT // SIDES), columns - 1, row_stride
        sums = [_zeros(part) for part in parts]
        if CODEC is None:
            sums, turn = _plain(state, sums, turn, GROUP, gl.cdiv(last - first, 64))
        else:
            warp, line, group = fragments.places(gl.arange(0, 128, BY_THREAD), 32)
            own = fragments.own_rows(weights, fits, span, warp, line, 32), group
            if CODEC.undecoded:
                sums, turn = _undecoded(state, sums, turn, own, first // TURN, last // TURN, CODEC)
            else:
                sums, turn = _decoded(state, sums, turn, own, first // TURN, last // TURN, CODEC)

        pieces: Several = ()
        for i in gl.static_range(len(parts)):
            cut = hopper_epilogue.chunks(sums[i], CHUNK)
            for j in gl.static_range(len(cut)):
                sides = _sides(cut[j], weights, span, CODEC)
                top = row * ROWS + i * parts[0].shape[1] + j * cut[0].shape[1]
                pieces += ((sides, (top, span[0])),)
        if SPLITS == 1:
            hopper_epilogue.finish(pieces, epilogue, (rows, columns), FUNCTION)
        else:
            hopper_epilogue.keep_split(pieces, partial, split, (rows, columns), SPLITS)


@gluon.jit
def _zeros(part: Tile) -> Tile:
    ROWS: gl.constexpr = part.shape[1]
    INSTRUCTION: gl.constexpr = [16, ROWS, 256 // part.dtype.primitive_bitwidth]
    return gl.zeros(
        [HEIGHT, ROWS], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], INSTRUCTION)
    )


@gluon.jit
def _sides(sums: Tile, weights: Several, span: Several, CODEC: gl.constexpr) -> Several:
    """Each weight's sums, as [rows of x, columns]."""
    sides = [gl.permute(side, (1, 0)) for side in fragments.sides_of(sums, len(weights))]
    if CODEC is not None and CODEC.undecoded:
        n = gl.arange(0, sides[0].shape[1], gl.SliceLayout(0, sides[0].type.layout))[None, :]
        scaled: Several = ()
        for side in gl.static_range(len(sides)):
            scaled += (sides[side] * fragments.row_scales(weights[side], span[0] + n, span, CODEC),)
        sides = scaled
    return sides


@gluon.jit
def _wait(begun: Several, OTHERS: gl.constexpr) -> Several:
    """Wait until at most OTHERS wgmmas are in flight."""
    if len(begun) == 1:
        return (hopper.warpgroup_mma_wait(OTHERS, begun),)
    else:
        return hopper.warpgroup_mma_wait(OTHERS, begun)


@gluon.jit
def _plain(
    state: Several, sums: Several, turn: Scalar, GROUP: gl.constexpr, count: Scalar
) -> Several:
    """The main loop for 16-bit weights. A stage's wgmmas start before the previous stage's end."""
    barriers, parts, held = state
    begun = [hopper.warpgroup_mma_init(zeros) for zeros in sums]
    for done in range(count):
        ring.wait(barriers, turn + done)
        tile = ring.at(held[GROUP], turn + done)
        further: Several = ()
        for i in gl.static_range(len(parts)):
            rows = ring.at(parts[i], turn + done).permute((1, 0))
            further += (hopper.warpgroup_mma(tile, rows, begun[i], is_async=True),)
        begun = [hopper.warpgroup_mma_init(each) for each in _wait(further, len(parts))]
        ring.release(barriers, turn + done - 1, done > 0)
    sums = _wait(begun, 0)
    ring.release(barriers, turn + count - 1)
    return sums, turn + count


@gluon.jit
def _decoded(
    state: Several,
    sums: Several,
    turn: Scalar,
    own: Several,
    first: Scalar,
    last: Scalar,
    CODEC: gl.constexpr,
) -> Several:
    """The main loop for weights that are dequantised. They are prefetched into registers two turns
    ahead, and each dot's weights are dequantised while the previous dot runs."""
    barriers = state[0]
    held, coming = _load_turn(own, first, last, CODEC), _load_turn(own, first + 1, last, CODEC)
    words = fragments.decoded(held, 0, CODEC, True)
    ring.wait(barriers, turn)
    for done in range(first, last):
        for half in gl.static_range(2):
            begun = _dots(words, state, turn, sums)
            # ptxas moves no code across a wait's spin loop, so these two waits pin the
            # dequantisation between them.
            ring.wait(barriers, turn)
            if half:
                held, coming = coming, _load_turn(own, done + 2, last, CODEC)
            words = fragments.decoded(held, 1 - half, CODEC, True)
            ring.wait(barriers, turn + 1, done + half < last)
            sums = _wait(begun, 0)
            ring.release(barriers, turn)
            turn += 1
    return sums, turn


@gluon.jit
def _undecoded(
    state: Several,
    sums: Several,
    turn: Scalar,
    own: Several,
    first: Scalar,
    last: Scalar,
    CODEC: gl.constexpr,
) -> Several:
    """The main loop for FP8 weights, which are prefetched into registers one step ahead."""
    held = _load_turn(own, first, last, CODEC), _load_turn(own, first + 1, last, CODEC)
    for done in range(first, last, 2):
        coming = _load_turn(own, done + 2, last, CODEC), _load_turn(own, done + 3, last, CODEC)
        for i in gl.static_range(2):
            ring.wait(state[0], turn)
            sums = _wait(_dots(fragments.decoded(held[i], 0, CODEC, True), state, turn, sums), 0)
            ring.release(state[0], turn)
            turn += 1
        held = coming
    return sums, turn


@gluon.jit
def _dots(words: Several, state: Several, turn: Scalar, sums: Several) -> Several:
    """Start the wgmmas of those weights with each part of a stage's rows."""
    parts = state[1]
    tile = fragments.operand(words, parts[0].dtype, 32, True)
    tile = gl.reshape(tile, (HEIGHT, tile.shape[2]))
    begun: Several = ()
    for i in gl.static_range(len(parts)):
        rows = ring.at(parts[i], turn).permute((1, 0))
        begun += (hopper.warpgroup_mma(_for(sums[i], tile), rows, sums[i], is_async=True),)
    return begun


@gluon.jit
def _for(sums: Tile, tile: Tile) -> Tile:
    OPERAND: gl.constexpr = gl.DotOperandLayout(
        0, sums.type.layout, 32 // tile.dtype.primitive_bitwidth
    )
    return gl.convert_layout(tile, OPERAND, assert_trivial=True)


@gluon.jit
def _load_turn(own: Several, turn: Scalar, last: Scalar, CODEC: gl.constexpr) -> Several:
    """Load a thread's weights for one turn. `own` has the thread's rows and its group."""
    at, groups = (turn >> 1) * CODEC.panel_words, own[1] + (turn & 1) * 4
    return fragments.fetch(own[0], at, groups, turn < last, CODEC, _read)


@gluon.jit
def _read(start: Tile, wanted: Scalar, COUNT: gl.constexpr) -> Several:
    """`formats.read`, with the layouts that Gluon wants."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, COUNT], [32, 1], [4, 1], [1, 0])
    at = gl.convert_layout(start, gl.SliceLayout(1, LAYOUT))[:, None]
    at += gl.arange(0, COUNT, gl.SliceLayout(0, LAYOUT))[None, :]
    words = parted(gl.load(at, wanted, cache_modifier=".cg").to(gl.uint32))
    return [gl.convert_layout(word, start.type.layout) for word in words]
