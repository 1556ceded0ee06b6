// A variant of linear_dot_stream.slang for many rows, with the same bits. The matrix units compute
// each group's exact integer sums, and the float additions keep the same order.
//
// A workgroup takes ROWS rows of x and EACH fragments of weight rows. Each step loads FAN
// consecutive groups of both into shared memory, and subgroup s takes group s. The steps visit K
// one chain (see stream.slang) at a time, so subgroup s finishes its chains in order, and their
// total is part s of each sum.
#define CENTRED false
#include "cells.slang"
#include "levels.slang"
#include "linear.slang"
#include "matrices.slang"

// A fragment's M is SIDE weight rows, its N is SIDE rows of x, and its K is REACH bytes.
typealias LevelFragment = CoopMat<int8_t, MemoryScope.Subgroup, SIDE, REACH, CoopMatMatrixUse.MatrixA>;
typealias DigitFragment = CoopMat<int8_t, MemoryScope.Subgroup, REACH, SIDE, CoopMatMatrixUse.MatrixB>;
typealias IntegerFragment = CoopMat<int, MemoryScope.Subgroup, SIDE, SIDE, CoopMatMatrixUse.MatrixAccumulator>;

static const uint THREADS = FAN * SUBGROUP, TALL = ROWS / SIDE, COLUMNS = EACH * SIDE;

// If a fragment's K spans both sub-blocks of a group, a vector of zeros is stored between their
// levels. A fragment that starts at the first sub-block, or at the zeros, then covers only one.
static const bool PARTED = SUB_BLOCK < REACH;
static const uint LEVEL_VECTORS = PARTED ? 3 : 2;

// The regions of shared memory, in vectors. Each pitch is padded by one, against bank conflicts.
static const uint LEVEL_PITCH = FAN * LEVEL_VECTORS + 1, DIGIT_PITCH = FAN * 2 + 1;
static const uint COLUMN_PITCH = COLUMNS / 4 + 1, ROW_PITCH = ROWS / 4 + 1;
static const uint DIGITS_AT = COLUMNS * LEVEL_PITCH;
// Each sub-block's scale and offset.
static const uint SCALES_AT = DIGITS_AT + DIGITS * ROWS * DIGIT_PITCH;
// The scale (step) of x, and each sub-block's sum of x.
static const uint STEPS_AT = SCALES_AT + 2 * SUB_BLOCKS * FAN * COLUMN_PITCH;
static const uint END = STEPS_AT + (1 + SUB_BLOCKS) * FAN * ROW_PITCH;
static const uint PARTS = FAN * ROWS * COLUMN_PITCH;  // The epilogue reuses this memory.
static const uint VECTORS = END > PARTS ? END : PARTS;

uint levelsAt(uint column, uint group) { return column * LEVEL_PITCH + group * LEVEL_VECTORS; }
uint digitsAt(uint digit, uint row) { return DIGITS_AT + (digit * ROWS + row) * DIGIT_PITCH; }
uint scalesAt(uint kind, uint group) { return SCALES_AT + (kind * FAN + group) * COLUMN_PITCH; }
uint stepsAt(uint kind, uint group) { return STEPS_AT + (kind * FAN + group) * ROW_PITCH; }

// A thread's part of a step, on its way from global to shared memory. One load is a group of a
// weight row, or half a group of a row of x.
struct Loads {
    static const uint OF_WEIGHTS = COLUMNS * FAN, OF_X = 2 * ROWS * FAN;
    static const uint WEIGHT_LOADS = (OF_WEIGHTS + THREADS - 1) / THREADS, X_LOADS = (OF_X + THREADS - 1) / THREADS;

    Stored weights[WEIGHT_LOADS];
    uint4 digits[X_LOADS][DIGITS];
    uint2 floats[X_LOADS];

    // A swizzle against bank conflicts: two neighbouring columns swap in every other set of four
    // groups.
    static uint columnOf(uint load) { return load / FAN % COLUMNS ^ (PARTED ? 0 : load / 4 % 2); }
    static uint rowOf(uint load) { return load / 2 / FAN % ROWS; }

    __init(Packed<FORMAT> packed, uint firstRow, uint firstColumn, uint first, uint t) {
        FOR(i, WEIGHT_LOADS) {
            let row = packed.row(firstColumn + columnOf(t + i * THREADS));
            weights[i] = Stored(row, GROUPS, min(first + t % FAN, GROUPS - 1));
        }
        let group = min(first + t / 2 % FAN, GROUPS - 1);
        FOR(i, X_LOADS) {
            let row = inputOf(firstRow + rowOf(t + i * THREADS));
            FOR(d, DIGITS) digits[i][d] = load16(Digits.locate(a.x.address, row, GROUPS, group, 2 * d + t % 2));
            floats[i] = loadAligned<8>((uint2*)Digits.locate(a.x.address, row, GROUPS, group, 2 * DIGITS) + t % 2);
        }
    }

    void put(uint t) {
        FOR(i, WEIGHT_LOADS) if (OF_WEIGHTS % THREADS == 0 || t + i * THREADS < OF_WEIGHTS) {
            let column = columnOf(t + i * THREADS);
            let levels = weights[i].decode();
            FOR(h, 2) putVector(levelsAt(column, t % FAN) + h * (LEVEL_VECTORS - 1), levels.vectors[h]);
            FOR(kind, 2 * SUB_BLOCKS) putWord(scalesAt(kind, t % FAN), column, levels.vectors[2][kind]);
        }
        FOR(i, X_LOADS) if (OF_X % THREADS == 0 || t + i * THREADS < OF_X) {
            let row = rowOf(t + i * THREADS);
            FOR(d, DIGITS) putVector(digitsAt(d, row) + t % (2 * FAN), digits[i][d]);
            // Even threads have the step and the sum, and odd ones the sums of the halves.
            if (SUB_BLOCKS == 2 || t % 2 == 0) putWord(stepsAt(t % 2, t / 2 % FAN), row, floats[i].x);
            if (t % 2 == SUB_BLOCKS - 1) putWord(stepsAt(SUB_BLOCKS, t / 2 % FAN), row, floats[i].y);
        }
    }
};

// A fragment load with stride 0 broadcasts one value per weight row, or per row of x.
SumFragment ofColumns(uint kind, uint group, uint j) {
    return SumFragment.Load<BY_COLUMNS>(cells, CELLS * (scalesAt(kind, group) + j * SIDE / 4), 0);
}

SumFragment ofRows(uint kind, uint group, uint i) {
    return SumFragment.Load<BY_ROWS>(cells, CELLS * (stepsAt(kind, group) + i * SIDE / 4), 0);
}

SumFragment fma(SumFragment x, SumFragment y, SumFragment sums) {
    [unroll] for (int i = 0; i < SumFragment.GetLength(); i++) sums[i] = fma(x[i], y[i], sums[i]);
    return sums;
}

// A sub-block's integer sums, for fragment i of the rows and fragment j of the columns.
SumFragment integerSums(uint group, uint sub, uint i, uint j) {
    IntegerFragment sums[DIGITS];
    FOR(d, DIGITS) sums[d] = IntegerFragment(0);
    FOR(q, PARTED ? 1 : SUB_BLOCK / REACH) {
        let k = CELLS * sub + q * REACH / 4 / WORDS;
        let levels = LevelFragment.Load<BY_ROWS>(cells, CELLS * levelsAt(j * SIDE, group) + k, CELLS * LEVEL_PITCH);
        FOR(d, DIGITS) {
            let at = CELLS * (digitsAt(d, i * SIDE) + 2 * group) + (PARTED ? 0 : k);
            let digits = DigitFragment.Load<BY_COLUMNS>(cells, at, CELLS * DIGIT_PITCH);
            sums[d] = coopMatMulAdd<int, false>(levels, digits, sums[d]);
        }
    }
    return SumFragment(sums[0] * 256 + sums[1]);
}

// The same arithmetic as Levels.dot, on fragments.
SumFragment dot(uint group, uint i, uint j, SumFragment sums) {
    SumFragment scaled;
    FOR(sub, SUB_BLOCKS) {
        let integer = integerSums(group, sub, i, j);
        if (sub == 0) scaled = ofColumns(0, group, j) * integer;
        else scaled = fma(ofColumns(2 * sub, group, j), integer, scaled);
        if (OFFSETS || ZERO != 0) sums = fma(ofColumns(2 * sub + 1, group, j), ofRows(1 + sub, group, i), sums);
    }
    return fma(scaled, ofRows(0, group, i), sums);
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    let workgroup = id.x + a.firstWorkgroup;
    let firstRow = workgroup % tiles(a.rows, ROWS) * ROWS;
    let firstColumn = workgroup / tiles(a.rows, ROWS) * COLUMNS;
    let packed = weightsOf(firstRow);
    let own = subgroupIndex();

    var loads = Loads(packed, firstRow, firstColumn, 0, t);
    prepareLevels(t);
    if (PARTED) for (uint at = t; at < COLUMNS * FAN; at += THREADS) putVector(levelsAt(at / FAN, at % FAN) + 1, 0);

    SumFragment parts[TALL][EACH];
    FOR(i, TALL) FOR(j, EACH) parts[i][j] = SumFragment(0.0);
    [loop] for (uint chain = 0; chain < min(CHAINS, GROUPS); chain += FAN) {
        SumFragment sums[TALL][EACH];
        FOR(i, TALL) FOR(j, EACH) sums[i][j] = SumFragment(0.0);
        [loop] for (uint first = chain; first < GROUPS; first += CHAINS) {
            loads.put(t);
            loads = Loads(packed, firstRow, firstColumn, first + CHAINS < GROUPS ? first + CHAINS : chain + FAN, t);
            GroupMemoryBarrierWithGroupSync();
            if (GROUPS % FAN == 0 || first + own < GROUPS) {
                FOR(i, TALL) FOR(j, EACH) sums[i][j] = dot(own, i, j, sums[i][j]);
            }
            GroupMemoryBarrierWithGroupSync();
        }
        FOR(i, TALL) FOR(j, EACH) parts[i][j] = parts[i][j] + sums[i][j];
    }

    FOR(i, TALL) FOR(j, EACH) {
        let at = (own * ROWS + i * SIDE) * COLUMN_PITCH + j * SIDE / 4;
        parts[i][j].Store<BY_COLUMNS>(cells, CELLS * at, CELLS * COLUMN_PITCH);
    }
    GroupMemoryBarrierWithGroupSync();
    for (uint at = 2 * t; at < ROWS * COLUMNS; at += 2 * THREADS) {
        float2 pair = 0;
        FOR(part, FAN) FOR(c, 2) pair[c] += floatAt((part * ROWS + at / COLUMNS) * COLUMN_PITCH, at % COLUMNS + c);
        Epilogue().put(firstRow + at / COLUMNS, firstColumn + at % COLUMNS, pair);
    }
}
