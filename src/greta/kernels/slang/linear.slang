// What the linear kernels share.
//
// If GATED, the matmul's columns alternate between `weight` and `up`. A place is a row index of the
// tiled matmul. With EXPERTS, group.slang assigns (row, expert) pairs to places so that a tile has
// one expert. `a.rows` then counts pairs, and `a.fan` of them read one row of x.
#pragma once
#include "epilogue.slang"
#include "tiles.slang"

#ifdef EXPERTS
uint places() { return a.places; }
uint rowIn(uint place) { return a.order[place]; }
uint inputOf(uint row) { return min(row, a.rows - 1) / a.fan; }
uint64_t expertOf(uint row) { return a.choices[row] * a.expertBytes; }
#else
uint places() { return a.rows; }
uint rowIn(uint place) { return place; }  // past the last row if the place is empty
uint inputOf(uint row) { return min(row, a.rows - 1); }
uint64_t expertOf(uint row) { return 0; }  // the byte offset of the expert's weights
#endif

Packed<FORMAT> weightsOf(uint row) {
    let skip = expertOf(row);
    return { a.weight + skip, GATED ? a.up + skip : 0, a.columns, tiles(a.depth, GROUP) };
}

struct Epilogue : ISink {
    float2 finished(uint place, uint column, float2 sums) {
        let row = rowIn(place);
        if (GATED) return resultAt(row, column / 2, sums.x, sums.y);
        return float2(resultAt(row, column, sums.x, 0), resultAt(row, column + 1, sums.y, 0));
    }

    void store(uint place, uint column, float2 values) {
        let row = rowIn(place);
        storeAt(row, GATED ? column / 2 : column, values.x);
        if (!GATED) storeAt(row, column + 1, values.y);
    }
};
