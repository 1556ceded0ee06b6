// Reading keys and values with no branch, so that many loads are in flight together.
//
// A key outside the range that a workgroup wants is replaced by the nearest one inside it, and gets
// no weight. So unused slots, which may hold anything, are never read. PAGE is the size of a page,
// or 0 if each sequence has one page of its own.
#pragma once
#include "attention.slang"

static const float LOG2_E = 1.4426950408889634;

// Eight values as loaded: q8_0 codes or aligned 16-bit pairs in `first`, or else floats in both.
struct Loaded {
    static const bool IN_PAIRS = ALIGNED && !QUANTISED && DType(KV_TYPE) != DType.f32;

    uint4 first, second;

    Eight values() {
        if (QUANTISED) return CacheCodes.decode(first);
        return IN_PAIRS ? eightOf16Bits(first, DType(KV_TYPE)) : eight(asfloat(first), asfloat(second));
    }
};

struct Key {
    uint index, page;

    __init(uint batch, int key, Range wanted) {
        index = uint(clamp(key, wanted.begin, wanted.end - 1));
        page = PAGE == 0 ? batch : a.pageTable[wide(batch, a.tableWidth) + index / max(PAGE, 1)];
    }

    // Callers treat a key on an invalid page as NaN.
    bool mapped() { return page < a.pages; }

    // If the key and value sizes differ, a `d` past the shorter one may repeat its last eight
    // dimensions. No result depends on those.
    Loaded load(Pool pool, uint kvHead, uint d) {
        let row = Row(pool, min(page, a.pages - 1), kvHead, PAGE == 0 ? index : index % max(PAGE, 1));
        let first = (ALIGNED || QUANTISED) && dimOf(pool) < DIM ? min(d, dimOf(pool) - 8) : d;
        if (QUANTISED) return { row.codes(first), uint4(0) };
        if (Loaded.IN_PAIRS) return { load16(row.elements().from(first).address), uint4(0) };
        let x = row.read8(first);
        return { asuint(FOUR_OF(x, 0)), asuint(FOUR_OF(x, 1)) };
    }
};
