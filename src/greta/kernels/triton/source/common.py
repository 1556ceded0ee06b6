"""What all kernels share."""

from typing import TypeAlias

import triton
import triton.language as tl

Pointer: TypeAlias = tl.tensor
Scalar: TypeAlias = tl.tensor
Tile: TypeAlias = tl.tensor
Several: TypeAlias = tl.tuple

INFINITY = tl.constexpr(float("inf"))
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def begin(OVERLAP: tl.constexpr) -> None:
    """With programmatic dependent launch, let the next kernel start and wait for the previous
    one."""
    if OVERLAP:
        tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()


@triton.jit
def prefetch(start: Tile, size: Tile) -> None:
    """Have Hopper bring that many bytes, a multiple of 16, into its L2 cache.

    It changes no result, so a kernel may call it before waiting for the previous kernel.
    """
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; }",
        "=r,l,r",
        [start.to(tl.int64) & -16, size],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def prefetch_lines(at: Tile, wanted: Tile) -> None:
    """Like `prefetch`, for the cache line at each address. A warp issues all of its lines at once,
    where it would issue its lanes' ranges one by one."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.s32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
        "=r,l,r",
        [at.to(tl.int64), wanted.to(tl.int32)],
        tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def load_first(PTX: tl.constexpr) -> None:
    """A scheduling fence. Without it, ptxas delays earlier loads to save registers."""
    if PTX:
        tl.inline_asm_elementwise("bar.warp.sync -1;", "=r", [], tl.int32, False, 1)


@triton.jit
def wide(x: Tile) -> Tile:
    return tl.cast(x, tl.int64)


@triton.constexpr_function
def named(name: str) -> tl.dtype:
    return tl.dtype(name)


@triton.jit
def nan() -> Scalar:
    return tl.full((), 0x7FC00000, tl.int32).to(tl.float32, bitcast=True)


@triton.jit
def power_of_two(exponent: Tile) -> Tile:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def excess(peak: Tile) -> Tile:
    """The exponent e for which `peak` / 2^e lies in [2^14, 2^15), at the top of float16's range."""
    exponent = (peak.to(tl.int32, bitcast=True) >> 23 & 255) - 127 - 14
    return tl.minimum(tl.maximum(exponent, -100), 113)


@triton.jit
def repeated(x: Tile, TIMES: tl.constexpr) -> Tile:
    return tl.reshape(tl.broadcast_to(x[:, None], (x.shape[0], TIMES)), (x.shape[0] * TIMES,))


@triton.jit
def joined(parts: Several) -> Tile:
    """Tensors of one shape, side by side along a new last axis. Their count is a power of two."""
    COUNT: tl.constexpr = len(parts)
    first = parts[0]
    for _ in tl.static_range(6):
        if len(parts) > 1:
            halved: Several = ()
            for i in tl.static_range(len(parts) // 2):
                halved += (tl.join(parts[i], parts[i + len(parts) // 2]),)
            parts = halved
    return tl.reshape(parts[0], first.shape + (COUNT,))  # noqa: RUF005


@triton.jit
def parted(x: Tile) -> Several:
    """The inverse of `joined`."""
    parts: Several = (x,)
    for _ in tl.static_range(6):
        if parts[0].shape[-1] > 1:
            even: Several = ()
            odd: Several = ()
            for i in tl.static_range(len(parts)):
                two = tl.split(tl.reshape(parts[i], x.shape[:-1] + (parts[0].shape[-1] // 2, 2)))  # noqa: RUF005
                even, odd = even + (two[0],), odd + (two[1],)  # noqa: RUF005
            parts = even + odd
    return [tl.reshape(part, x.shape[:-1]) for part in parts]


@triton.jit
def tree_of(terms: Several) -> Tile:
    """The pairwise tree sum of a tuple of tensors."""
    for _ in tl.static_range(6):
        if len(terms) > 1:
            halved: Several = ()
            for i in tl.static_range(0, len(terms), 2):
                halved += (terms[i] + terms[i + 1],)
            terms = halved
    return terms[0]


@triton.jit
def tree_sum(x: Tile) -> Scalar:
    """A pairwise tree sum, whose order is fixed. That of tl.sum depends on the tile's layout, which
    the compiler picks by a tensor's alignment."""
    for _ in tl.static_range(16):
        if x.shape[0] > 16:
            x = tl.sum(tl.reshape(x, (x.shape[0] // 2, 2)), 1)
    # The remaining terms lie in several warps, and are exchanged only once.
    return tl.sum(tree_of(parted(x[None, :])), 0)


@triton.jit
def tree_sums(x: Tile) -> Tile:
    """The same sum as `tree_sum`, along the second axis."""
    for _ in tl.static_range(8):
        if x.shape[1] > 2:
            x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    return tl.sum(x, 1)
