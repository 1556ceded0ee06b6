"""The sequences of an op with a recurrent state.

`batch` is (positions, offsets, slots, rows, tokens per row, slot count). A token's place is its
flat index in [rows, tokens], padding included.
"""

import triton
import triton.language as tl

from greta.kernels.triton.source.common import Pointer, Scalar, Several, Tile, begin, wide


@triton.jit
def rows_of(batch: Several, sequence: Tile) -> tuple[Tile, Tile]:
    """A sequence's first row, and the row after its last."""
    offsets, rows = batch[1] + sequence, batch[3]
    first = tl.minimum(tl.maximum(tl.load(offsets), 0), rows)
    return first, tl.minimum(tl.maximum(tl.load(offsets + 1), first), rows)


@triton.jit
def slot_of(batch: Several, row: Scalar, WRITTEN: tl.constexpr) -> tuple[Scalar, Scalar]:
    """The slot that a row reads (or, if WRITTEN, writes), and whether that slot is in range."""
    slot = tl.load(batch[2] + 2 * row + WRITTEN)
    return wide(slot), (slot >= 0) & (slot < batch[5])


@triton.jit
def is_padding(batch: Several, place: Scalar) -> Scalar:
    return tl.load(batch[0] + place) < 0


@triton.jit
def chunks_of_row(batch: Several, CHUNK: tl.constexpr) -> Scalar:
    """In prefill each row has room for this many chunks, which `ordering` fills."""
    return tl.cdiv(batch[4], CHUNK)


@triton.jit
def padding_of(batch: Several, chunk: Scalar, CHUNK: tl.constexpr) -> tuple[Tile, Tile]:
    """Chunk c also zeroes the padding's results in the c-th CHUNK-wide range of the unpacked rows.
    Return that range's places, and which of them are padding."""
    across, tokens = chunks_of_row(batch, CHUNK), batch[4]
    columns = chunk % across * CHUNK + tl.arange(0, CHUNK)
    places = chunk // across * tokens + columns
    return wide(places), tl.load(batch[0] + places, columns < tokens, 0) < 0


@triton.jit
def ordering(
    batch: Several,
    order: Pointer,
    owners: Pointer,
    CHUNK: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAP: tl.constexpr,
) -> None:
    """List each sequence's tokens without padding, so that chunks do not depend on the row width.

    A sequence's places start at its first row of `order`, and are followed by -1. For each row,
    `owners` has its sequence (or -1) and that sequence's token count. A thread block writes one row
    of both tables, so every entry is written exactly once, even if the offsets are invalid.
    """
    begin(OVERLAP)
    positions, rows, tokens = batch[0], batch[3], batch[4]
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    owner = -1
    for done in range(0, rows, BLOCK):
        candidates = tl.minimum(done + i, rows - 1)
        firsts, ends = rows_of(batch, candidates)
        holders = tl.where((firsts <= row) & (row < ends), candidates, -1)
        owner = tl.maximum(owner, tl.max(holders, 0))
    first, end = rows_of(batch, tl.maximum(owner, 0))
    stop = tl.where(owner < 0, first, end) * tokens

    room = chunks_of_row(batch, CHUNK) * CHUNK
    skipped = tl.maximum(row - first, 0) * room
    length = 0
    for done in range(first * tokens, stop, BLOCK):
        real = (tl.load(positions + done + i, done + i < stop, -1) >= 0).to(tl.int32)
        at = length + tl.cumsum(real, 0) - 1 - skipped
        tl.store(order + row * room + at, done + i, (real != 0) & (at >= 0) & (at < room))
        length += tl.sum(real, 0)
    for done in range(tl.maximum(length - skipped, 0), room, BLOCK):
        tl.store(order + row * room + done + i, -1, done + i < room)
    tl.store(owners + 2 * row, owner)
    tl.store(owners + 2 * row + 1, length)
