// Shared memory for int8 fragments: VECTORS vectors of 16 bytes.
//
// A fragment load's offset and stride count array elements, so an element must be no longer than
// the REACH bytes that a fragment reads from a row. A vector is CELLS elements.
#pragma once
#include "tensors.slang"

static const uint WORDS = REACH < 16 ? 2 : 4, CELLS = 4 / WORDS;

groupshared vector<uint, WORDS> cells[CELLS * VECTORS];

// `word` may lie past the vector at `at`.
void putWord(uint at, uint word, uint value) { cells[CELLS * at + word / WORDS][word % WORDS] = value; }
float floatAt(uint at, uint word) { return asfloat(cells[CELLS * at + word / WORDS][word % WORDS]); }

void putVector(uint at, uint4 value) {
    FOR(c, CELLS) {
        vector<uint, WORDS> cell;
        FOR(i, WORDS) cell[i] = value[WORDS * c + i];
        cells[CELLS * at + c] = cell;
    }
}
