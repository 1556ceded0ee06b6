"""The arguments that only the Slang kernels take, or that they add to the shared ones."""

from dataclasses import dataclass

from greta.kernels import structs as shared
from greta.kernels.fields import (
    F32,
    U32,
    Address,
    Floats,
    Matrices,
    OutAddress,
    OutFloats,
    OutWords,
    Rows,
    Struct,
    Words,
)


@dataclass(kw_only=True)
class Gemm(shared.Gemm):
    a_scales: Floats  # of each row, if a and b are staged
    b_scales: Floats


@dataclass(kw_only=True)
class Linear(shared.Linear):
    eps: F32 = 0
    norm: Floats = None  # RMSNorm's weight or, if x is staged with row scales, those scales
    fit: F32  # the power of two that brings the weights into fp16's range
    up_fit: F32


@dataclass(kw_only=True)
class PlacedLinear(shared.ExpertLinear):
    places: U32
    order: Words  # the (row, expert) pair in each tile row, from group.slang


@dataclass(kw_only=True)
class ExpertLinear(PlacedLinear, Linear):
    pass


@dataclass(kw_only=True)
class Stage(Struct):
    x: Matrices
    norm: Floats
    halves: OutAddress
    scales: OutFloats
    rows: U32
    depth: U32
    eps: F32


@dataclass(kw_only=True)
class StageDigits(Struct):
    x: Rows
    norm: Floats
    staged: OutAddress
    depth: U32
    eps: F32


@dataclass(kw_only=True)
class Group(Struct):
    choices: Words
    order: OutWords
    pairs: U32
    tile: U32


@dataclass(kw_only=True)
class Attention(shared.Attention):
    rows: U32  # sequences times tokens
    splits: U32 = 0  # in decode, the KV splits that the partial results have room for
    spread: U32 = 0  # the workgroups that share a query's splits, round-robin


@dataclass(kw_only=True)
class WholeHeadRope(shared.Rope):
    """RoPE with norms or a q8_0 cache. It is separate so that plain RoPE fits the push
    constants."""

    q_norm: Address
    k_norm: Address
    key_scales: OutAddress
    value_scales: OutAddress
