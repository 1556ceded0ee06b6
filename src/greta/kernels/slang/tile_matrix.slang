// A block of left @ right.T on the matrix units: fp16 operands, fp32 sums.
//
// DOWN x ACROSS subgroups of SUBGROUP threads each hold TALL x WIDE fragments of SIDE x SIDE.
#pragma once
#include "tiles.slang"
using namespace linalg;

static const uint THREADS = DOWN * ACROSS * SUBGROUP;
static const uint TILE_ROWS = DOWN * TALL * SIDE, TILE_COLUMNS = ACROSS * WIDE * SIDE;
// A step of the sum is one group. The spare vector spreads rows over the banks.
static const uint PITCH = EIGHTS + 1;
static const uint SLOTS = THREADS / EIGHTS;
static const uint LEFT_LOADS = (TILE_ROWS + SLOTS - 1) / SLOTS;
static const uint RIGHT_LOADS = (TILE_COLUMNS + SLOTS - 1) / SLOTS;

typealias LeftFragment = CoopMat<half, MemoryScope.Subgroup, SIDE, SIDE, CoopMatMatrixUse.MatrixA>;
typealias RightFragment = CoopMat<half, MemoryScope.Subgroup, SIDE, SIDE, CoopMatMatrixUse.MatrixB>;
typealias SumFragment =
    CoopMat<float, MemoryScope.Subgroup, SIDE, SIDE, CoopMatMatrixUse.MatrixAccumulator>;

groupshared uint4 tileLeft[LEFT_LOADS * SLOTS * PITCH];
groupshared uint4 tileRight[RIGHT_LOADS * SLOTS * PITCH];
groupshared float tileSums[DOWN * ACROSS * SIDE * SIDE];

uint subgroupIndex() {
    return spirv_asm { OpCapability GroupNonUniform; result:$$uint = OpLoad builtin(SubgroupId:uint) };
}

// `fit` is the power of two that brings the weights into fp16's range.
uint4 asHalves<Format : IFormat>(Raw raw, uint part, float fit) {
    if (Format.isHalf()) return raw.first;
    let values = Format.decode(raw, part);
    uint4 pairs;
    FOR(i, 4) pairs[i] = bit_cast<uint>(half2(float2(values[2 * i], values[2 * i + 1]) * fit));
    return pairs;
}

// The row and the part of a thread's load i. Neighbouring threads read neighbouring floats, but
// the parts of a quantised group share their words and scales, so one thread takes them together.
uint2 loadOf<Format : IFormat>(uint t, uint i) {
    let together = Format.isQuantised() ? min(RIGHT_LOADS, EIGHTS) : 1;
    let threads = EIGHTS / together;  // of a row
    return uint2(t / threads + i / together * (THREADS / threads), t % threads * together + i % together);
}

// `left` is staged. `fits` holds the factor of even columns and that of odd ones.
void multiplyTile<Left : IRows, Format : IFormat, Sink : ISink>(
    Left left, Packed<Format> right, float2 fits, Sink sink, uint firstRow, uint firstColumn, uint t) {
    let subgroup = subgroupIndex();
    let top = subgroup / ACROSS * TALL * SIDE;
    let side = subgroup % ACROSS * WIDE * SIDE;

    Address leftRows[LEFT_LOADS], rightRows[RIGHT_LOADS];
    Raw a[LEFT_LOADS], b[RIGHT_LOADS];
    FOR(i, LEFT_LOADS) {
        let at = loadOf<f16>(t, i);
        leftRows[i] = left.row(firstRow + min(at.x, TILE_ROWS - 1));
        a[i] = f16.fetch(leftRows[i], right.groups, 0, at.y);
    }
    FOR(i, RIGHT_LOADS) {
        let at = loadOf<Format>(t, i);
        rightRows[i] = right.row(firstColumn + at.x);
        b[i] = Format.fetch(rightRows[i], right.groups, 0, at.y);
    }

    SumFragment sums[TALL][WIDE];
    FOR(i, TALL) FOR(j, WIDE) sums[i][j] = SumFragment(0.0);
    for (uint group = 0; group < right.groups; group++) {
        GroupMemoryBarrierWithGroupSync();
        FOR(i, LEFT_LOADS) {
            let at = loadOf<f16>(t, i);
            tileLeft[at.x * PITCH + at.y] = a[i].first;
        }
        FOR(i, RIGHT_LOADS) {
            let at = loadOf<Format>(t, i);
            tileRight[at.x * PITCH + at.y] = asHalves<Format>(b[i], at.y, at.x % 2 == 0 ? fits.x : fits.y);
        }
        GroupMemoryBarrierWithGroupSync();

        let next = min(group + 1, right.groups - 1);
        FOR(i, LEFT_LOADS) a[i] = f16.fetch(leftRows[i], right.groups, next, loadOf<f16>(t, i).y);
        FOR(i, RIGHT_LOADS) b[i] = Format.fetch(rightRows[i], right.groups, next, loadOf<Format>(t, i).y);

#if SIDE < 16
        [loop]  // Only lavapipe has such small fragments, and it compiles each product slowly.
#else
        [ForceUnroll]
#endif
        for (uint q = 0; q < GROUP / SIDE; q++) {
            RightFragment w[WIDE];
            FOR(j, WIDE) {
                let at = (side + j * SIDE) * PITCH + q * SIDE / 8;
                w[j] = RightFragment.Load<CoopMatMatrixLayout.ColumnMajor>(tileRight, at, PITCH);
            }
            FOR(i, TALL) {
                let at = (top + i * SIDE) * PITCH + q * SIDE / 8;
                let x = LeftFragment.Load<CoopMatMatrixLayout.RowMajor>(tileLeft, at, PITCH);
                FOR(j, WIDE) sums[i][j] = coopMatMulAdd<float, false>(x, w[j], sums[i][j]);
            }
        }
    }

    // Which thread holds which element is the driver's secret, so fragments leave through memory.
    let mine = subgroup * SIDE * SIDE;
    [loop] for (uint turn = 0; turn < TALL * WIDE; turn++) {
        GroupMemoryBarrierWithGroupSync();
        FOR(i, TALL) FOR(j, WIDE) if (turn == i * WIDE + j) {
            sums[i][j].Store<CoopMatMatrixLayout.RowMajor>(tileSums, mine, SIDE);
        }
        GroupMemoryBarrierWithGroupSync();
        [loop] for (uint at = 2 * WaveGetLaneIndex(); at < SIDE * SIDE; at += 2 * SUBGROUP) {
            let row = top + turn / WIDE * SIDE + at / SIDE;
            let column = side + turn % WIDE * SIDE + at % SIDE;
            sink.put(firstRow + row, firstColumn + column, float2(tileSums[mine + at], tileSums[mine + at + 1]));
        }
    }
}
