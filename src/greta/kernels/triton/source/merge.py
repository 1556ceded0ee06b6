"""The merge of split-KV attention's splits, with the bits of `flash.join`."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import (
    INFINITY,
    Pointer,
    Scalar,
    Several,
    begin,
    parted,
    wide,
)
from greta.kernels.triton.source.flash import factors, finish, joined_sum


@triton.jit
def merge(
    sums: Pointer,
    statistics: Pointer,
    lengths: Pointer,
    out: Pointer,
    ending: Several,
    heads: Scalar,
    rows: Scalar,
    keys: Scalar,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
    SPLITS: tl.constexpr,
    BATCH: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """Merge one head's splits in ascending order, with the loads of BATCH splits in flight."""
    begin(OVERLAP)
    head, d = wide(tl.program_id(0)), tl.arange(0, WIDTH)
    if lengths is not None:
        keys = tl.minimum(tl.load(lengths + head // rows), keys)
    used = tl.minimum(tl.cdiv(keys, SPAN), SPLITS)

    peak, total = tl.full((), -INFINITY, tl.float32), tl.zeros((1,), tl.float32)
    mixed = tl.zeros((WIDTH,), tl.float32)
    for first in range(0, used, BATCH):
        own = tl.arange(0, BATCH)
        at, there = statistics + 2 * (head * SPLITS + first + own), first + own < used
        peaks, totals = tl.load(at, there, -INFINITY), tl.load(at + 1, there, 0.0)
        earlier = tl.load(at - 2, (own > 0) & (first + own <= used), -INFINITY)
        splits: Several = ()
        for i in tl.static_range(BATCH):
            slot = head * SPLITS + first + i
            splits += (tl.load(sums + slot * DIM + d, (first + i < used) & (d < DIM), 0.0),)
        # A maximum is the same in any order, so the factors of all splits are found at once.
        earlier = tl.maximum(tl.associative_scan(earlier, 0, _higher), peak)
        higher, old, new = factors(earlier, peaks)
        olds, news, totals = parted(old[None, :]), parted(new[None, :]), parted(totals[None, :])
        for i in tl.static_range(BATCH):
            total = tl.fma(total, olds[i], totals[i] * news[i])
            mixed = joined_sum(mixed, olds[i], splits[i], news[i])
        peak = tl.max(higher, 0)
    normaliser = finish(peak, tl.sum(total, 0), ending, head, head % heads, True)
    tl.store(out + head * DIM + d, mixed * normaliser, d < DIM)


@triton.jit
def _higher(x: Scalar, y: Scalar) -> Scalar:
    return tl.maximum(x, y)
