// What the two tiled products have in common.
#pragma once
#include "formats.slang"

// Takes the sums of two neighbouring columns, which may lie past the edges.
interface ISink {
    void put(uint row, uint column, float2 sums);
};
