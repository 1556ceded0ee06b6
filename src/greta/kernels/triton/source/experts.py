"""The steps of a mixture of experts, other than its products."""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import INFINITY, Pointer, Scalar, begin, tree_sum, wide


@triton.jit
def route(
    logits: Pointer,
    stride: Scalar,
    choices: Pointer,
    shares: Pointer,
    experts: Scalar,
    top_k: Scalar,
    RENORMALIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    row, e = wide(tl.program_id(0)), tl.arange(0, BLOCK)
    x = tl.load(logits + row * stride + e, e < experts, -INFINITY)
    x = tl.where(x == x, x, INFINITY)
    ranks = tl.full((BLOCK,), BLOCK, tl.int32)
    for rank in range(top_k):
        open = ranks == BLOCK
        best = open & (x == tl.max(tl.where(open, x, -INFINITY), 0))
        ranks = tl.where(e == tl.min(tl.where(best, e, BLOCK), 0), rank, ranks)

    chosen = ranks < BLOCK
    weights = tl.exp(x - tl.max(x, 0))
    total = tree_sum(tl.where(chosen if RENORMALIZE else e < experts, weights, 0.0))
    tl.store(choices + row * top_k + ranks, e, chosen)
    tl.store(shares + row * top_k + ranks, weights / total, chosen)


@triton.jit
def gather(
    choices: Pointer,
    members: Pointer,
    counts: Pointer,
    rows: Scalar,
    top_k: Scalar,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """For each expert, where in `choices` it stands and how often. That is at most once a row."""
    begin(OVERLAP)
    expert = tl.program_id(0)
    count = 0
    for done in range(0, rows * top_k, BLOCK):
        at = done + tl.arange(0, BLOCK)
        mine = (tl.load(choices + at, at < rows * top_k, -1) == expert).to(tl.int32)
        slots = count + tl.cumsum(mine, 0) - 1
        tl.store(members + wide(expert) * rows + slots, at, (mine != 0) & (slots < rows))
        count += tl.sum(mine, 0)
    tl.store(counts + expert, tl.minimum(count, rows))


@triton.jit
def mix(
    x: Pointer,
    shares: Pointer,
    residual: Pointer,
    residual_stride: Scalar,
    out: Pointer,
    dim: Scalar,
    top_k: Scalar,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    across = tl.cdiv(dim, BLOCK)
    row = wide(tl.program_id(0) // across)
    d = tl.program_id(0) % across * BLOCK + tl.arange(0, BLOCK)
    sums = tl.zeros((BLOCK,), tl.float32)
    for rank in range(top_k):
        at = row * top_k + rank
        sums += tl.load(shares + at) * tl.load(x + at * dim + d, d < dim)
    if residual is not None:
        sums += tl.load(residual + row * residual_stride + d, d < dim).to(tl.float32)
    tl.store(out + row * dim + d, sums, d < dim)
