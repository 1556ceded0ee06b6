"""The arguments of the kernels that the C++ and Slang families both have.

This is their only declaration. Each family writes its own structs from it, as `NameArguments`.
"""

from dataclasses import dataclass

from greta.kernels.fields import (
    F32,
    U32,
    U64,
    Address,
    Code,
    Floats,
    Ints,
    Longs,
    Matrices,
    Operands,
    OutAddress,
    OutFloats,
    OutInts,
    OutOperand,
    OutRows,
    OutWords,
    Rows,
    Struct,
    Terms,
    U32x3,
    U32x4,
    Words,
)


@dataclass(kw_only=True)
class Elementwise(Struct):
    shape: U32x4
    out: OutOperand  # If there is one result per row, the last stride is 0.
    operands: Operands


@dataclass(kw_only=True)
class Gather(Struct):
    """Copies operand 0 to `out`, reading each element at the extra offset given by operand 1."""

    shape: U32x4
    out: OutOperand
    reach: Address  # the whole source tensor, so that the runtime tracks every possible read
    missing: U64  # the bits to write where the offset is negative
    operands: Operands


@dataclass(kw_only=True)
class Checksum(Struct):
    x: Words
    out: OutWords
    words: U32  # per row


@dataclass(kw_only=True)
class Norm(Struct):
    x: Rows
    out: OutRows
    weight: Floats
    bias: Floats
    dim: U32
    centre: U32  # LayerNorm subtracts the mean.
    eps: F32


@dataclass(kw_only=True)
class Gemm(Struct):
    a: Matrices  # [m, depth]
    b: Matrices  # [columns, depth]
    out: OutRows
    m: U32
    rows: U32  # m times the number of matrices
    columns: U32
    depth: U32
    operands: Terms  # of the epilogue


@dataclass(kw_only=True)
class Linear(Struct):
    """The matmul with one segment of a weight, and of an up weight if there is one."""

    x: Rows  # in the form that the kernel reads
    out: OutRows
    weight: Address
    up: Address
    rows: U32
    columns: U32
    depth: U32
    operands: Terms  # of the epilogue


@dataclass(kw_only=True)
class ExpertLinear(Linear):
    """Each row of `out` is a (token, chosen expert) pair. Pair p reads row p / fan of x."""

    fan: U32
    choices: Words
    expert_bytes: U64
    experts: U32


@dataclass(kw_only=True)
class Embedding(Struct):
    ids: Rows
    table: Rows
    out: OutRows
    start: U32  # `table` is the segment for the ids in [start, stop).
    stop: U32
    vocabulary: U32
    dim: U32


@dataclass(kw_only=True)
class Rope(Struct):
    q: Address
    k: Address
    v: Address
    out: OutAddress
    keys: OutAddress
    values: OutAddress
    positions: Ints
    turns: Longs  # each pair's frequency, in 2^-64 of a turn
    page_table: Words
    q_stride: U32
    k_stride: U32
    v_stride: U32
    type: Code
    out_type: Code
    cache_type: Code
    heads: U32
    kv_heads: U32
    dim: U32
    tokens: U32
    page_size: U32
    table_width: U32
    pages: U32


@dataclass(kw_only=True)
class Attention(Struct):
    q: Address
    k: Address
    v: Address
    out: OutAddress  # [batch, tokens, heads, v_dim]
    page_table: Words  # If null, page b holds all of sequence b.
    lengths: Ints
    q_strides: U32x3
    k_strides: U32x3
    type: Code
    kv_type: Code
    out_type: Code
    heads: U32
    kv_heads: U32
    tokens: U32
    dim: U32
    page_size: U32
    table_width: U32
    pages: U32
    window: U32  # the most keys that a causal query sees; 0 if not causal
    scale: F32
    v_strides: U32x3
    v_dim: U32
    softcap: F32  # 0 for none
    mask_type: Code
    mask_strides: U32x4
    mask: Address  # [batch, heads, tokens, keys]
    sinks: Floats
    lse: OutFloats  # [batch, tokens, heads]
    k_scales: Address  # only for a quantised cache
    v_scales: Address

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.page_size * self.table_width


@dataclass(kw_only=True)
class Sample(Struct):
    logits: Rows  # float32
    tokens: OutInts
    logprobs: OutFloats
    temperature: Floats
    top_k: Ints
    top_p: Floats
    min_p: Floats
    seed: Longs
    choice: Words
    position: Words
    vocabulary: U32


@dataclass(kw_only=True)
class Steer(Struct):
    logits: Floats
    out: OutFloats
    slots: Words
    seen: Words
    factors: Floats
    bias: Floats
    allowed: Words
    slot_count: U32
    vocabulary: U32


@dataclass(kw_only=True)
class Score(Struct):
    logits: Floats
    out: OutFloats
    tokens: Words
    counts: Ints
    best: OutInts
    alternatives: U32
    vocabulary: U32
