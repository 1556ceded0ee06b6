"""The arguments of the gated delta net's kernels.

A token's place is its index among all of a call's rows and columns, padding included.
"""

from dataclasses import dataclass
from typing import Any

from greta import dtypes, intents
from greta.kernels.fields import U32, Floats, Ints, OutFloats, Rows, Struct
from greta.kernels.operands import dense, reshaped, rows
from greta.kernels.table import Encoder
from greta.runtime.tensor import Tensor


@dataclass(kw_only=True)
class Sequences(Struct):
    positions: Ints
    offsets: Ints
    slots: Ints
    rows: U32
    tokens: U32  # per row
    slot_count: U32


@dataclass(kw_only=True)
class Convolution(Sequences):
    channels: U32
    x: Rows  # one row per place
    weight: Floats
    state: OutFloats
    out: OutFloats
    width: U32


@dataclass(kw_only=True)
class Delta(Sequences):
    value_heads: U32
    state: OutFloats
    q: Rows  # q, k, v, a and b have one row per place.
    k: Rows
    v: Rows
    a: Rows
    b: Rows
    decay: Floats
    dt_bias: Floats
    out: OutFloats
    key_heads: U32
    run: U32  # Value head h reads key head h / run % key_heads.
    key_dim: U32
    value_dim: U32


@dataclass(kw_only=True)
class StagedDelta(Delta):
    """For two launches: the first computes the coefficients, which do not depend on the state."""

    coefficients: OutFloats


STRUCTS: tuple[type[Struct], ...] = (Convolution, StagedDelta)


def convolution(
    work: Encoder,
    intent: intents.ShortConvolution,
    out: Tensor,
    x: Tensor,
    weight: Tensor,
    **batch: Tensor,
) -> Convolution:
    return Convolution(
        **_sequences(work, **batch),
        x=rows(work, x),
        weight=dense(work, weight, dtypes.float32),
        out=out,
        channels=intent.channels,
        width=intent.width,
    )


def delta(work: Encoder, intent: intents.GatedDelta, out: Tensor, **given: Tensor) -> Delta:
    places = given["positions"].size

    def by_place(x: Tensor) -> Tensor:
        return rows(work, reshaped(work, x, (places, x.size // places)))

    operands: dict[str, Any] = {name: by_place(given.pop(name)) for name in "qkvab"}
    operands |= {x: dense(work, given.pop(x), dtypes.float32) for x in ("decay", "dt_bias")}
    return Delta(
        **operands,
        **_sequences(work, **given),
        out=out,
        key_heads=intent.key_heads,
        value_heads=intent.value_heads,
        run=intent.run,
        key_dim=intent.key_dim,
        value_dim=intent.value_dim,
    )


def cost(intent: intents.GatedDelta, out: Tensor) -> tuple[int, int]:
    """The FLOPs and bytes of memory traffic, assuming that every row is its own sequence."""
    state_bytes = out.nbytes // out.shape[1] * intent.key_dim
    return 7 * out.size * intent.key_dim, 2 * state_bytes + 4 * out.nbytes


def _sequences(work: Encoder, state: Tensor, **tables: Tensor) -> dict[str, Any]:
    count, tokens = tables["positions"].shape
    sizes = dict(rows=count, tokens=tokens, slot_count=len(state), state=state)
    return sizes | {name: dense(work, x, dtypes.int32) for name, x in tables.items()}
