// The sequences of an op with a recurrent state. A token's place is its flat index in [rows,
// tokens], padding included.
#pragma once
#include "tensors.slang"

uint boundary(uint index) { return uint(clamp(a.offsets[index], 0, int(a.rows))); }

struct Sequence {
    uint firstRow, endRow;

    __init(uint index) {
        firstRow = boundary(index);
        endRow = max(boundary(index + 1), firstRow);
    }

    bool isEmpty() { return firstRow == endRow; }
    uint source() { return a.slots[2 * firstRow]; }
};

uint slotAfter(uint row) { return a.slots[2 * row + 1]; }
bool isSlot(uint slot) { return slot < a.slotCount; }

#ifdef CHUNK
// In prefill each row has room for this many chunks, which order.slang fills.
uint chunksOfRow() { return tiles(a.tokens, CHUNK); }

// Chunk c also zeroes the padding's results in the c-th CHUNK-wide range of the unpacked rows. This
// returns the place of that range's token i if it is padding, and otherwise -1.
int paddingOf(uint chunk, uint i) {
    let column = chunk % chunksOfRow() * CHUNK + i;
    let place = chunk / chunksOfRow() * a.tokens + column;
    if (column >= a.tokens) return -1;
    return a.positions[place] < 0 ? int(place) : -1;
}
#endif
