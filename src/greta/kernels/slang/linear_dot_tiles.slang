// Linear for prefill, through packed dot products. x comes from stage_digits.slang.
//
// A workgroup computes TILE x TILE outputs, and a thread 8 x 4. Each output accumulates its groups
// in ascending order.
#define CENTRED true
#include "levels.slang"
#include "linear.slang"

static const uint THREADS = 128, STEP = THREADS / TILE;

// Both structs have an odd number of vectors, which avoids bank conflicts.
groupshared Digits tileLeft[STEP][TILE];
groupshared Levels tileRight[STEP][TILE];

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let down = tiles(places(), TILE);
    let firstRow = (id.x + a.firstWorkgroup) % down * TILE;
    let firstColumn = (id.x + a.firstWorkgroup) / down * TILE;
    if (rowIn(firstRow) >= a.rows) return;

    // Each thread loads one group of x and one of the weights. Even columns take the first half of
    // the slots.
    let slot = t / STEP;
    let packed = weightsOf(rowIn(firstRow));
    let input = inputOf(rowIn(firstRow + slot));
    let weights = packed.row(firstColumn + slot % 32 * 2 + slot / 32);
    let y = t / 16;
    let x = t % 16;

    prepareLevels(t);
    float sums[8][4] = {};
    for (uint first = 0; first < packed.groups; first += STEP) {
        let group = min(first + t % STEP, packed.groups - 1);
        let stored = Stored(weights, packed.groups, group);
        let digits = Digits.load(a.x.address, input, packed.groups, group);
        GroupMemoryBarrierWithGroupSync();
        tileLeft[t % STEP][slot] = digits;
        tileRight[t % STEP][slot] = stored.decode();
        GroupMemoryBarrierWithGroupSync();
        [loop] for (uint q = 0; q < min(STEP, packed.groups - first); q++) {
            Levels w[4];
            FOR(j, 4) w[j] = tileRight[q][x + 16 * j];
#if SOFTWARE
            [loop]  // lavapipe emulates dot products, and compiles each one slowly.
#else
            [ForceUnroll]
#endif
            for (uint i = 0; i < 8; i++) {
                let row = tileLeft[q][y + 8 * i];
                FOR(j, 4) sums[i][j] = w[j].dot(row, sums[i][j]);
            }
        }
    }

    // This loop keeps a single copy of the epilogue's code, without indexing registers dynamically.
    [loop] for (uint turn = 0; turn < 16; turn++) {
        float2 pair = 0;
        FOR(i, 8) FOR(j, 2) if (turn == 2 * i + j) pair = float2(sums[i][j], sums[i][j + 2]);
        Epilogue().put(firstRow + y + 8 * (turn / 2), firstColumn + 2 * (x + 16 * (turn % 2)), pair);
    }
}
