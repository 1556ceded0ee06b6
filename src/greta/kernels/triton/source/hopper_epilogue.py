"""The epilogue of a warpgroup's wgmma sums.

A thread's sums are scattered over many rows of the result. So they go through shared memory in
chunks, after which each thread loads and stores 16 bytes at a time.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, wide
from greta.kernels.triton.source.epilogue import fetch, has_matrix, result
from greta.kernels.triton.source.products import keep


@gluon.constexpr_function
def chunk(out: gl.dtype, operands: Several) -> int:
    """The width at which a chunk of 64 rows takes 8 KiB of shared memory."""
    return 32 if has_matrix(operands) else 1024 // out.element_ty.primitive_bitwidth


@gluon.jit
def chunks(sums: Tile, CHUNK: gl.constexpr) -> Several:
    """Cut the last axis into pieces of at most CHUNK. Every value stays in its thread."""
    pieces: Several = (sums,)
    for _ in gl.static_range(3):
        if pieces[0].shape[1] > CHUNK:
            halved: Several = ()
            for i in gl.static_range(len(pieces)):
                both = gl.reshape(pieces[i], (sums.shape[0], 2, pieces[i].shape[1] // 2))
                halved += gl.split(gl.permute(both, (0, 2, 1)))
            pieces = halved
    LAYOUT: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, pieces[0].shape[1], 16])
    return [gl.convert_layout(each, LAYOUT, assert_trivial=True) for each in pieces]


@gluon.jit
def _by_rows(x: Tile, RUN: gl.constexpr) -> Tile:
    ALONG: gl.constexpr = x.shape[1] // RUN
    return gl.convert_layout(x, gl.BlockedLayout([1, RUN], [32 // ALONG, ALONG], [4, 1], [1, 0]))


@gluon.jit
def _places(x: Tile, corner: Several) -> Several:
    m = corner[0] + gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
    return m, corner[1] + gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]


@gluon.jit
def _fetched(sums: Tile, corner: Several, epilogue: Several, size: Several) -> Several:
    m, n = _places(_by_rows(sums, 4) if has_matrix(epilogue[4]) else sums, corner)
    return fetch(epilogue, m, m, n, m < size[0], size[1])


@gluon.jit
def finish(pieces: Several, epilogue: Several, size: Several, FUNCTION: gl.constexpr) -> None:
    """A piece is (the sums of each weight, their first row and column). `size` is the result's.

    The function runs in whichever layout moves the fewest bytes through shared memory.
    """
    out, stride = epilogue[0], epilogue[1]
    coming = _fetched(pieces[0][0][0], pieces[0][1], epilogue, size)
    for i in gl.static_range(len(pieces)):
        sides, fetched = pieces[i][0], coming
        if i + 1 < len(pieces):  # The compiler moves no load ahead of a store.
            coming = _fetched(pieces[i + 1][0][0], pieces[i + 1][1], epilogue, size)
        if has_matrix(epilogue[4]):
            sides = [_by_rows(side, 4) for side in sides]
        values = result(sides[0], sides[len(sides) - 1], epilogue, fetched, FUNCTION)
        values = gl.broadcast(values, sides[0])[0].to(out.dtype.element_ty)
        if not has_matrix(epilogue[4]):
            values = _by_rows(values, 128 // values.dtype.primitive_bitwidth)
        m, n = _places(values, pieces[i][1])
        gl.store(out + wide(m) * stride + n, values, (m < size[0]) & (n < size[1]))


@gluon.jit
def keep_split(
    pieces: Several, partial: Pointer, split: Scalar, size: Several, SPLITS: gl.constexpr
) -> None:
    for i in gl.static_range(len(pieces)):
        sides = [_by_rows(side, 4) for side in pieces[i][0]]
        m, n = _places(sides[0], pieces[i][1])
        keep(partial, sides, wide(m) * SPLITS + split, n, m < size[0], size[1])
