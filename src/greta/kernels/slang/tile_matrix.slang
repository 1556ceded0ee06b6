// A block of left @ right.T on the matrix units: fp16 operands, fp32 sums.
//
// DOWN x ACROSS subgroups each hold TALL x WIDE fragments. A step copies STEP groups of both
// operands to one of BUFFERS buffers in shared memory, while the next step's loads are in flight.
#pragma once
#include "matrices.slang"
#include "tiles.slang"

static const uint THREADS = DOWN * ACROSS * SUBGROUP;
static const uint TILE_ROWS = DOWN * TALL * SIDE, TILE_COLUMNS = ACROSS * WIDE * SIDE;
static const uint PARTS = STEP * EIGHTS;  // of a row in one step
static const uint PITCH = PARTS + 1;      // One vector of padding avoids bank conflicts.
static const uint LEFT_LOADS = TILE_ROWS * PARTS / THREADS, RIGHT_LOADS = TILE_COLUMNS * PARTS / THREADS;
static const uint BUFFER = (TILE_ROWS + TILE_COLUMNS) * PITCH;

// The epilogue reuses this memory, for STRIP fragments of each subgroup at a time.
static const uint STRIP = 2, STRIP_PITCH = STRIP * SIDE / 4 + 1;
static const uint STRIPS = DOWN * ACROSS * SIDE * STRIP_PITCH;

groupshared uint4 tile[BUFFERS * BUFFER > STRIPS ? BUFFERS * BUFFER : STRIPS];

// What a thread loads of one operand in a step, on its way from global to shared memory.
struct Loads<Format : IFormat, let COUNT : uint> {
    // Neighbouring threads read neighbouring floats, but the parts of a quantised group share their
    // words and scales, so one thread takes them together.
    static uint together() { return Format.isQuantised() ? min(COUNT, EIGHTS) : 1; }

    // The row and the part of a thread's load i.
    static uint2 place(uint t, uint i) {
        let threads = PARTS / together();  // of a row
        return uint2(t / threads + i / together() * (THREADS / threads), t % threads * together() + i % together());
    }

    // Where the whole group is one thread's, this does not depend on the thread.
    static uint inGroup(uint t, uint i) { return together() == EIGHTS ? i % EIGHTS : place(t, i).y % EIGHTS; }

    Address rows[COUNT];
    Raw raw[COUNT];

    [mutating] void fetch(uint groups, uint step, uint t) {
        FOR(i, COUNT) {
            let group = step * STEP + place(t, i - i % together()).y / EIGHTS;
            let row = rows[i - i % together()];
            if (together() == EIGHTS) raw[i] = Format.fetchOfAll(row, groups, group, inGroup(t, i));
            else raw[i] = Format.fetch(row, groups, group, inGroup(t, i));
        }
    }

    // `fits` are the powers of two that bring even rows, and odd ones, into fp16's range.
    void put(uint start, float2 fits, uint t) {
        FOR(i, COUNT) {
            let at = place(t, i);
            let fit = at.x % 2 == 0 ? fits.x : fits.y;
            tile[start + at.x * PITCH + at.y] =
                Format.isHalf() ? raw[i].first : halvesOf(Format.decodeTimes(raw[i], inGroup(t, i), fit));
        }
    }
};

// `left` is fp16, from stage.slang. The number of groups is a multiple of STEP.
void multiplyTile<Left : IRows, Format : IFormat, Sink : ISink>(
    Left left, Packed<Format> right, float2 fits, Sink sink, uint firstRow, uint firstColumn, uint t) {
    let subgroup = subgroupIndex();
    let ownRow = subgroup / ACROSS * TALL * SIDE;
    let ownColumn = subgroup % ACROSS * WIDE * SIDE;
    let steps = right.groups / STEP;

    Loads<f16, LEFT_LOADS> x;
    Loads<Format, RIGHT_LOADS> w;
    FOR(i, LEFT_LOADS) x.rows[i] = left.row(firstRow + x.place(t, i).x);
    FOR(i, RIGHT_LOADS) w.rows[i] = right.row(firstColumn + w.place(t, i).x);
    x.fetch(right.groups, 0, t);
    w.fetch(right.groups, 0, t);

    SumFragment sums[TALL][WIDE];
    FOR(i, TALL) FOR(j, WIDE) sums[i][j] = SumFragment(0.0);
    for (uint step = 0; step < steps; step++) {
        let start = step % BUFFERS * BUFFER;
        if (BUFFERS == 1) GroupMemoryBarrierWithGroupSync();
        x.put(start, 1, t);
        w.put(start + TILE_ROWS * PITCH, fits, t);
        x.fetch(right.groups, min(step + 1, steps - 1), t);
        w.fetch(right.groups, min(step + 1, steps - 1), t);
        GroupMemoryBarrierWithGroupSync();

        FOR_PRODUCTS(q, STEP * GROUP / SIDE) {
            let at = start + q * SIDE / 8;
            RightFragment columns[WIDE];
            FOR(j, WIDE) {
                columns[j] = RightFragment.Load<BY_COLUMNS>(tile, at + (TILE_ROWS + ownColumn + j * SIDE) * PITCH, PITCH);
            }
            FOR(i, TALL) {
                let rows = LeftFragment.Load<BY_ROWS>(tile, at + (ownRow + i * SIDE) * PITCH, PITCH);
                FOR(j, WIDE) sums[i][j] = coopMatMulAdd<float, false>(rows, columns[j], sums[i][j]);
            }
        }
    }
    GroupMemoryBarrierWithGroupSync();

    static const uint PAIRS = STRIP * SIDE / 2;  // in a row of a strip
    static const uint BATCH = SIDE < 16 ? 1 : SIDE * PAIRS / SUBGROUP;
    let mine = subgroup * SIDE * STRIP_PITCH;
    [loop] for (uint turn = 0; turn < TALL * WIDE / STRIP; turn++) {
        subgroupBarrier();
        FOR(i, TALL) FOR(j, WIDE) if (turn == (i * WIDE + j) / STRIP) {
            sums[i][j].Store<BY_ROWS>(tile, mine + j % STRIP * SIDE / 4, STRIP_PITCH);
        }
        subgroupBarrier();
        let corner = uint2(
            firstRow + ownRow + turn * STRIP / WIDE * SIDE, firstColumn + ownColumn + turn * STRIP % WIDE * SIDE);
        [loop] for (uint first = WaveGetLaneIndex(); first < SIDE * PAIRS; first += BATCH * SUBGROUP) {
            uint2 at[BATCH];
            float2 values[BATCH];
            FOR(b, BATCH) {
                let pair = first + b * SUBGROUP;
                let four = asfloat(tile[mine + pair / PAIRS * STRIP_PITCH + pair % PAIRS / 2]);
                at[b] = corner + uint2(pair / PAIRS, pair % PAIRS * 2);
                values[b] = sink.finished(at[b].x, at[b].y, pair % 2 == 0 ? four.xy : four.zw);
            }
            FOR(b, BATCH) sink.store(at[b].x, at[b].y, values[b]);
        }
    }
}
