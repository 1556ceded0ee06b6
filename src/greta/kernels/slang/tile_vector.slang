// A TILE x TILE block of left @ right.T on the vector units. Each sum runs along K in ascending
// order.
#pragma once
#include "tiles.slang"

static const uint TILE = 64, THREADS = 128, STEP = 16;
static const uint PITCH = STEP / 4 + 1;  // One vector of padding avoids bank conflicts.

// Gives zeros past the depth, and anything past the last row.
interface ISource {
    Eight read(uint row, uint k);
};

groupshared float4 tileLeft[TILE * PITCH];
groupshared float4 tileRight[TILE * PITCH];

void multiplyTile<Left : ISource, Right : ISource, Sink : ISink>(
    Left left, Right right, Sink sink, uint firstRow, uint firstColumn, uint depth, uint t) {
    // Each thread loads eight values of one row of each operand. Even columns take the first half
    // of the slots and odd ones the second, so that a thread's pairs come from distinct banks.
    let slot = t / 2;
    let part = t % 2;
    let row = firstRow + slot;
    let column = firstColumn + slot % 32 * 2 + slot / 32;
    let y = t / 8;
    let x = t % 8;

    float sums[4][8] = {};
    var a = left.read(row, 8 * part);
    var b = right.read(column, 8 * part);
    for (uint k = 0; k < depth; k += STEP) {
        GroupMemoryBarrierWithGroupSync();
        FOR(h, 2) {
            let at = slot * PITCH + 2 * part + h;
            tileLeft[at] = FOUR_OF(a, h);
            tileRight[at] = FOUR_OF(b, h);
        }
        GroupMemoryBarrierWithGroupSync();
        a = left.read(row, k + STEP + 8 * part);
        b = right.read(column, k + STEP + 8 * part);
        for (uint q = 0; q < STEP / 4; q++) {
            float4 rows[4];
            FOR(i, 4) rows[i] = tileLeft[(y + 16 * i) * PITCH + q];
            FOR(j, 8) {
                let w = tileRight[(x + 8 * j) * PITCH + q];
                FOR(i, 4) sums[i][j] = chain(rows[i], w, sums[i][j]);
            }
        }
    }

    // This loop keeps a single copy of the epilogue's code, without indexing registers dynamically.
    [loop] for (uint turn = 0; turn < 16; turn++) {
        float2 pair = 0;
        FOR(i, 4) FOR(j, 4) if (turn == 4 * i + j) pair = float2(sums[i][j], sums[i][j + 4]);
        sink.put(firstRow + y + 16 * (turn / 4), firstColumn + 2 * (x + 8 * (turn % 4)), pair);
    }
}
