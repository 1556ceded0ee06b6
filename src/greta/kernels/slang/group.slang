// Sorts the (row, expert) pairs by expert, so that each matmul tile has a single expert. A place is
// an index into the sorted, padded list.
//
// A workgroup takes an expert. If n pairs chose lower-numbered experts, its first tile is n / tile
// + expert. That leaves room for every expert without a prefix sum over their tile counts. Unused
// places are EMPTY.
#include "tensors.slang"

static const uint EMPTY = 0xffffffffu;

groupshared uint2 counts[THREADS];  // of a thread's pairs: those of lower experts, and of this one

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let expert = id.x + a.firstWorkgroup;
    let choices = a.choices;
    let order = a.order;

    uint2 own = 0;
    for (uint pair = t; pair < a.pairs; pair += THREADS) {
        own += uint2(uint(choices[pair] < expert), uint(choices[pair] == expert));
    }
    counts[t] = own;
    GroupMemoryBarrierWithGroupSync();
    uint2 all = 0;
    uint before = 0;
    for (uint other = 0; other < THREADS; other++) {
        if (other == t) before = all.y;
        all += counts[other];
    }

    let start = (all.x / a.tile + expert) * a.tile;
    let stop = ((all.x + all.y) / a.tile + expert + 1) * a.tile;
    var place = start + before;
    for (uint pair = t; pair < a.pairs; pair += THREADS) {
        if (choices[pair] == expert) order[place++] = pair;
    }
    for (place = start + all.y + t; place < stop; place += THREADS) order[place] = EMPTY;
}
