// The matmul epilogue. With GATED, there is a second accumulator, for the up weight.
#pragma once
#include "primitives.slang"

// TYPES has four bits for the type of `out`, then for that of each operand. With the types known,
// the loads of many results can be in flight at once. BY_ROW has a bit for each operand with one
// value a row.
static const uint NUMBER = 15;  // in the place of a type, for an operand that is one number

uint typeOf(uint index) { return uint(uint64_t(TYPES) >> 4 * index) & 15; }

// The two sums, and then the OPERANDS of the launch.
struct EpilogueInputs : IOperands {
    uint row, column;
    float sum, up;

    float readFloat(uint index) {
#if OPERANDS
        if (index >= 2) {
            // Member by member: Mesa 22 cannot copy a whole struct out of the arguments.
            let at = (index - 2) % OPERANDS;
            let x = Rows(a.operands[at].address, DType(typeOf(index - 1)), a.operands[at].stride);
            return typeOf(index - 1) == NUMBER ? asfloat(x.stride) : x.row(row).read((BY_ROW >> at & 1) != 0 ? 0 : column);
        }
#endif
        return index == 0 ? sum : up;
    }

    int64_t readInt(uint index) { return opToInt(readFloat(index)); }
};

// Indices past the edges are clamped; `storeAt` discards those results.
float resultAt(uint row, uint column, float sum, float up) {
    return result(EpilogueInputs(min(row, a.rows - 1), min(column, a.columns - 1), sum, up));
}

void storeAt(uint row, uint column, float value) {
    let out = Rows(a.out.address, DType(typeOf(0)), a.out.stride);
    if (row < a.rows && column < a.columns) out.row(row).write(column, value);
}

void finish(uint row, uint column, float sum, float up) {
    storeAt(row, column, resultAt(row, column, sum, up));
}
