// What the two tiled products have in common.
#pragma once
#include "formats.slang"

// An epilogue for two neighbouring columns, which may lie past the edges. `store` may alias what
// `finished` loads, so to keep many loads in flight, a kernel calls `finished` for a whole batch
// before it stores any.
interface ISink {
    float2 finished(uint row, uint column, float2 sums);
    void store(uint row, uint column, float2 values);
    void put(uint row, uint column, float2 sums) { store(row, column, finished(row, column, sums)); }
};
