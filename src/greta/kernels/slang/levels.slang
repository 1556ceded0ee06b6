// A group of 32 quantised weights unpacked to int8 (levels), and its dot product with Digits.
//
// CENTRED subtracts the format's ZERO from each byte, which pays if many rows share the weights.
// Otherwise ZERO is folded into the offset.
#pragma once
#include "digits.slang"

static const uint SUB_BLOCKS = GROUP / SUB_BLOCK;

struct Levels {
    static const uint VECTORS = 3;

    uint4 vectors[VECTORS];  // two of bytes, then each sub-block's scale and offset

    uint word(uint index) { return vectors[index / 4][index % 4]; }
    float scale(uint sub) { return asfloat(vectors[2][2 * sub]); }
    float offset(uint sub) { return asfloat(vectors[2][2 * sub + 1]); }

    float dot(Digits x, float sum) {
        float scaled = 0;
        FOR(sub, SUB_BLOCKS) {
            int integer = 0;
            FOR(digit, DIGITS) {
                integer <<= 8;
                FOR(i, SUB_BLOCK / 4) integer += dot4(x.word(digit, 4 * sub + i), word(4 * sub + i));
            }
            scaled = sub == 0 ? scale(sub) * float(integer) : fma(scale(sub), float(integer), scaled);
            if (OFFSETS || (ZERO != 0 && !CENTRED)) {
                sum = fma(offset(sub), SUB_BLOCKS == 1 ? x.sum() : x.halfSum(sub), sum);
            }
        }
        return fma(scaled, x.step(), sum);
    }
};

// levelsOf maps four packed codes to their levels. Every thread must first call prepareLevels.
#ifdef TABLE
groupshared uint levelOfCode[16];

void prepareLevels(uint t) {
    if (t < 16) levelOfCode[t] = uint4(TABLE)[t / 4] >> 8 * (t % 4) & 255;
    GroupMemoryBarrierWithGroupSync();
}

uint levelsOf(uint codes) {
    uint levels = 0;
    FOR(i, 4) levels |= levelOfCode[codes >> 8 * i & 15] << 8 * i;
    return levels;
}
#else
void prepareLevels(uint t) {}

// Subtracts ZERO from four bytes at once. The bias of 128 keeps a byte from borrowing from the
// next.
uint levelsOf(uint codes) {
    return CENTRED && ZERO != 0 ? (codes + (128 - ZERO) * 0x01010101u) ^ 0x80808080u : codes;
}
#endif

// A whole group as it is stored, with the widest loads that its planes allow.
struct Stored {
    Raw rest;
    uint4 low[2];

    __init(Address row, uint groups, uint group) {
        rest = quantised.fetch(row, groups, group, 0);
        low = { rest.first.xyxy, uint4(0) };
        FOR(i, LOW_BITS / 4) low[i] = load16(row + 4 * LOW_BITS * group + 16 * i);
    }

    Levels decode() {
        Levels w = {};
        FOR(part, EIGHTS) {
            let at = 2 * part % LOW_BITS;
            let words = uint2(low[at / 4][at % 4], low[at / 4][at % 4 + 1]);
            let high = quantised.spread(rest.first.zw, HIGH_BITS, part);
            let codes = quantised.spread(words, LOW_BITS, part) | high << LOW_BITS;
            FOR(i, 2) w.vectors[part / 2][part % 2 * 2 + i] = levelsOf(codes[i]);
        }
        FOR(sub, SUB_BLOCKS) {
            let by = asuint(quantised.scaleAndOffset(rest, sub * SUB_BLOCK / 8));
            FOR(i, 2) w.vectors[2][2 * sub + i] = by[i];
        }
        return w;
    }
};
