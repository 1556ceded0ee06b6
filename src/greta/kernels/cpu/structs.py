"""The C++ kernels' arguments: the shared ones, with what only this family needs."""

from dataclasses import dataclass
from typing import Annotated, TypeAlias

import numpy as np

from greta.kernels import delta, routing
from greta.kernels import structs as shared
from greta.kernels.fields import F32, U32, OutAddress, OutFloats, OutRows, Rows, Struct, Type

Program: TypeAlias = Annotated[int, Type("const Instruction*", "", 8, np.uint64)]


@dataclass(kw_only=True)
class Elementwise(shared.Elementwise):
    program: Program


@dataclass(kw_only=True)
class Gemm(shared.Gemm):
    by_row: U32  # Bit i is set if operand i has one value per row.
    epilogue: Program


@dataclass(kw_only=True)
class Linear(shared.Linear):
    runs: U32  # the number of tasks among which one row tile's panels are divided
    by_row: U32
    epilogue: Program


@dataclass(kw_only=True)
class ExpertLinear(shared.ExpertLinear):
    epilogue: Program


@dataclass(kw_only=True)
class Stage(Struct):
    x: Rows
    out: OutRows
    depth: U32


@dataclass(kw_only=True)
class Rope(shared.Rope):
    pairs: U32  # rotated pairs per head
    interleaved: U32
    scale: F32
    key_scales: OutAddress  # only for a quantised cache
    value_scales: OutAddress
    staged_keys: OutFloats  # scratch for the rotated k, before it is quantised


@dataclass(kw_only=True)
class Attention(shared.Attention):
    tile_rows: U32  # the maximum number of queries per task
    batch: U32
    joined: U32  # batch entries per task; more than 1 only in decode


@dataclass(kw_only=True)
class Sample(shared.Sample):
    weights: OutFloats  # scratch, [rows, vocabulary]


ALL: tuple[type[Struct], ...] = (
    *(Elementwise, Gemm, Linear, ExpertLinear, Stage, Rope, Attention, Sample),
    *(shared.Checksum, shared.Embedding, shared.Gather, shared.Norm),
    *(shared.Score, shared.Steer, routing.Mix, routing.Route, *delta.STRUCTS),
)
