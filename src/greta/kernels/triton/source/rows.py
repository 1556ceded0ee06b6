"""Kernels in which a thread block takes one row."""

import triton
import triton.language as tl

from greta.kernels.triton.source import formats
from greta.kernels.triton.source.common import (
    Pointer,
    Scalar,
    Tile,
    begin,
    nan,
    tree_sum,
    wide,
)
from greta.kernels.triton.source.formats import PANEL, STEP


@triton.jit
def _read(x: Pointer, k: Tile, dim: Scalar, padding: tl.constexpr) -> Tile:
    return tl.load(x + k, k < dim, padding).to(tl.float32)


@triton.jit
def norm(
    x: Pointer,
    stride: Scalar,
    weight: Pointer,
    bias: Pointer,
    out: Pointer,
    dim: Scalar,
    eps: Scalar,
    CENTRE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    begin(OVERLAP)
    row, k = wide(tl.program_id(0)), tl.arange(0, BLOCK)
    x += row * stride

    mean = 0.0
    if CENTRE:
        sums = tl.zeros((BLOCK,), tl.float32)
        for done in range(0, dim, BLOCK):
            sums += _read(x, done + k, dim, 0.0)
        mean = tree_sum(sums) / dim
    squares = tl.zeros((BLOCK,), tl.float32)
    for done in range(0, dim, BLOCK):
        value = tl.where(done + k < dim, _read(x, done + k, dim, 0.0) - mean, 0.0)
        squares = tl.fma(value, value, squares)
    factor = tl.rsqrt(tree_sum(squares) / dim + eps)

    for done in range(0, dim, BLOCK):
        value = (_read(x, done + k, dim, 0.0) - mean) * factor
        if weight is not None:
            value *= _read(weight, done + k, dim, 0.0)
        if bias is not None:
            value += _read(bias, done + k, dim, 0.0)
        tl.store(out + row * dim + done + k, value, done + k < dim)


@triton.jit
def embedding(
    ids: Pointer,
    table: Pointer,
    row_stride: Scalar,
    out: Pointer,
    start: Scalar,
    stop: Scalar,
    vocabulary: Scalar,
    dim: Scalar,
    CODEC: tl.constexpr,
    PTX: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """`table` holds rows `start` to `stop` of a larger one. A thread block takes BLOCK values."""
    begin(OVERLAP)
    across = tl.cdiv(dim, BLOCK)
    token, block = wide(tl.program_id(0) // across), tl.program_id(0) % across
    id = wide(tl.load(ids + token))
    k = block * BLOCK + tl.arange(0, BLOCK)
    out += token * dim

    if id < 0 or id >= vocabulary:
        tl.store(out + k, nan(), k < dim)
    elif id >= start and id < stop:
        if CODEC is None:
            tl.store(out + k, _read(table + (id - start) * row_stride, k, dim, 0.0), k < dim)
        else:
            row = tl.full((STEP // 32,), id - start, tl.int32)
            step = formats.panels(table, row, row_stride) + block * CODEC.panel_words
            values = formats.values(step, row % PANEL, tl.arange(0, STEP // 32), CODEC, PTX)
            tl.store(out + k, tl.reshape(values, (STEP,)), k < dim)


@triton.jit
def checksum(x: Pointer, out: Pointer, WORDS: tl.constexpr, OVERLAP: tl.constexpr) -> None:
    begin(OVERLAP)
    row = wide(tl.program_id(0))
    tl.store(out + row, tl.xor_sum(tl.load(x + row * WORDS + tl.arange(0, WORDS)), 0))
