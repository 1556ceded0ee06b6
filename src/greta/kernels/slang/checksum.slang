// The XOR of each row of WORDS words, at the speed of a memory read. A workgroup takes a row.
#include "tensors.slang"

groupshared uint folded[THREADS];

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let row = id.x + a.firstWorkgroup;
    uint4 words = 0;
    FOR(i, WORDS / 4 / THREADS) words ^= load16(Address(a.x) + 4 * wide(row, WORDS) + 16 * (i * THREADS + t));
    folded[t] = words.x ^ words.y ^ words.z ^ words.w;
    for (uint width = THREADS / 2; width > 0; width /= 2) {
        GroupMemoryBarrierWithGroupSync();
        if (t < width) folded[t] ^= folded[t + width];
    }
    if (t == 0) a.out[row] = folded[0];
}
