// What the two products for decoding share. Both read each weight once for ROWS rows of x.
//
// They use split-K over threads. A team of CHAINS threads streams EACH weight rows, and each thread
// keeps its own partial sum (a chain) of every output. The chains are reduced to FAN parts, and the
// parts to the total. Only CHAINS and FAN affect the bits. A thread prefetches its weights AHEAD
// steps.
#pragma once
#include "linear.slang"

static const uint TEAMS = THREADS / CHAINS, COLUMNS = TEAMS * EACH;
static const uint HELD = AHEAD > 0 ? AHEAD : 1;  // steps whose weights are in registers
// The number of rows whose chains are reduced in one round.
static const uint AT_ONCE = ROWS * EACH > 16 ? 16 / EACH : ROWS;

groupshared float chains[AT_ONCE * COLUMNS][CHAINS + FAN];
groupshared float parts[ROWS * COLUMNS][FAN];

// The outputs that a thread works on. Workgroups that read the same weights are neighbours, so that
// the cache serves all but one.
struct Task {
    uint firstRow, firstColumn;  // of the workgroup
    uint team, lane;

    __init(uint workgroup, uint t) {
        let down = tiles(a.rows, ROWS);
        firstRow = workgroup % down * ROWS;
        firstColumn = workgroup / down * COLUMNS;
        team = t / CHAINS;
        lane = t % CHAINS;
    }
};

// Reduces the chains to `parts`, for `total`. It ends with a barrier.
void addChains(float sums[ROWS][EACH], Task task, uint t) {
    FOR(round, ROWS / AT_ONCE) {
        FOR(r, AT_ONCE) FOR(c, EACH) {
            chains[r * COLUMNS + task.team * EACH + c][task.lane] = sums[round * AT_ONCE + r][c];
        }
        GroupMemoryBarrierWithGroupSync();
        FOR(u, (AT_ONCE * COLUMNS * FAN + THREADS - 1) / THREADS) {
            let at = (t + u * THREADS) / FAN;
            if (at >= AT_ONCE * COLUMNS) continue;
            float sum = 0;
            FOR(i, CHAINS / FAN) sum += chains[at][t % FAN + i * FAN];
            parts[round * AT_ONCE * COLUMNS + at][t % FAN] = sum;
        }
        GroupMemoryBarrierWithGroupSync();
    }
}

float total(uint row, uint column) {
    float sum = 0;
    FOR(i, FAN) sum += parts[row * COLUMNS + column][i];
    return sum;
}

static const uint SIDES = GATED ? 2 : 1, RESULTS = COLUMNS / SIDES;  // of a row

// Applies the epilogue to result `at` of the workgroup's ROWS x RESULTS, and stores it.
void finishOne(Task task, uint at, float factor) {
    let row = at / RESULTS;
    let column = at % RESULTS;
    let up = GATED ? total(row, SIDES * column + SIDES - 1) * factor : 1;
    finish(task.firstRow + row, task.firstColumn / SIDES + column, total(row, SIDES * column) * factor, up);
}
