// Lists each sequence's tokens without padding, so that chunks do not depend on the row width.
//
// A row of `order` has room for a whole number of chunks. A sequence's places (token indices) start
// at its first row, and are followed by -1. For each row, `owners` has its sequence (or -1) and
// that sequence's token count. A workgroup writes one row of both tables, so every entry is written
// exactly once, even if the offsets are invalid.
#include "sequences.slang"

groupshared uint counts[THREADS];

// The last sequence that starts at or before the row.
uint search(uint row) {
    uint low = 0, high = a.rows;
    while (high - low > 1) {
        let middle = (low + high) / 2;
        if (boundary(middle) <= row) low = middle;
        else high = middle;
    }
    return low;
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let row = id.x + a.firstWorkgroup;
    let index = search(row);
    let sequence = Sequence(index);
    let owned = sequence.firstRow <= row && row < sequence.endRow;

    let span = owned ? tiles((sequence.endRow - sequence.firstRow) * a.tokens, THREADS) : 0;
    let begin = sequence.firstRow * a.tokens + t * span;
    let end = min(begin + span, sequence.endRow * a.tokens);
    uint own = 0;
    for (uint place = begin; place < end; place++) own += uint(a.positions[place] >= 0);
    counts[t] = own;
    GroupMemoryBarrierWithGroupSync();
    uint length = 0, nth = 0;
    for (uint other = 0; other < THREADS; other++) {
        if (other == t) nth = length;
        length += counts[other];
    }

    let room = chunksOfRow() * CHUNK;
    let first = owned ? (row - sequence.firstRow) * room : 0;
    let order = a.order + row * room;
    for (uint place = begin; place < end; place++) {
        if (a.positions[place] < 0) continue;
        if (nth >= first && nth < first + room) order[nth - first] = int(place);
        nth++;
    }
    for (uint i = t; i < room; i += THREADS) {
        if (first + i >= length) order[i] = -1;
    }
    if (t < 2) a.owners[2 * row + t] = t == 1 ? int(length) : owned ? int(index) : -1;
}
