// The weights that one thread of a portable matmul consumes from a weight row in one turn.
//
// Fetched holds them as stored. Weights holds them decoded, for reuse across rows of x.
#pragma once
#include "portable_inputs.slang"

#ifdef AS_FLOATS
void prepareLevels(uint t) {}

struct Fetched {
    Raw raw;

    __init(Address row, uint groups, uint run) { raw = FORMAT.fetch(row, groups, run / EIGHTS, run % EIGHTS); }
};

struct Weights {
    Eight values;

    __init(Fetched fetched, uint run) { values = flushedRun(FORMAT.decode(fetched.raw, run % EIGHTS), DType.AS_FLOATS); }

    // x is shortened so that its product with a 16-bit weight is exact, so an FMA gives the same
    // bits.
    float accumulate(float sum, Input x) {
#if EXACT
        return chain(x.values, values, sum);
#else
        return extend(sum, x.values, values);
#endif
    }
};
#else
#define CENTRED true
#include "levels.slang"

typealias Fetched = Stored;

// The dot product of four signed bytes. DOTS says whether the device has an instruction for it.
int byteDot(uint x, uint y) {
#if DOTS
    return dot4(x, y);
#else
    int sum = 0;
    FOR(i, 4) sum += quantised.field(x, i, 8, true) * quantised.field(y, i, 8, true);
    return sum;
#endif
}

struct Weights {
    static const uint WORDS = SUB_BLOCK / 4;

    Levels levels;
    int middle[SUB_BLOCKS];  // 128 * the sum of the levels, for the bias in x's integers

    __init(Fetched fetched, uint group) {
        levels = fetched.decode();
        middle = {};
        FOR(sub, SUB_BLOCKS) {
            FOR(i, WORDS) middle[sub] += byteDot(0x01010101, levels.word(WORDS * sub + i));
            middle[sub] *= 128;
        }
    }

    float accumulate(float sum, Input x) {
        FOR(sub, SUB_BLOCKS) {
            int integer = 0;
            FOR(digit, DIGITS) {
                if (digit == 1) integer = 256 * integer + middle[sub];
                FOR(i, WORDS) integer += byteDot(x.word(digit, WORDS * sub + i), levels.word(WORDS * sub + i));
            }
            var term = float(integer) * levels.scale(sub);
            if (OFFSETS) term = term + (SUB_BLOCKS == 1 ? x.sum() : x.halfSum(sub)) * levels.offset(sub);
            sum = sum + term * x.step();
        }
        return sum;
    }
};
#endif
