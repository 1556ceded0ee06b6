// A row of x as the portable products read it. An Input is what one thread consumes in one
// iteration (a turn).
//
// For weights of the float type AS_FLOATS, an Input is a run of eight floats, rounded by `shorten`.
// A row stores the first half of every run and then the second halves, so that neighbouring threads
// read neighbouring bytes.
//
// Otherwise it is a group of integers, each 256 * high + low + 128 in the bytes of Digits. Without
// the 128, two signed bytes could not reach 32,767. The sums in Digits are those of the integers.
#pragma once
#include "formats.slang"
#include "portable.slang"

#ifdef AS_FLOATS
static const uint TURNS = EIGHTS;  // in a group

struct Input {
    Eight values;

    static Address locate(Address staged, uint row, uint groups, uint run, uint half) {
        return staged + wide(row, 4 * GROUP * groups) + 16 * (half * EIGHTS * groups + run);
    }

    static Input load(Address staged, uint row, uint groups, uint run) {
        let first = load16(locate(staged, row, groups, run, 0));
        return { eight(asfloat(first), asfloat(load16(locate(staged, row, groups, run, 1)))) };
    }
};
#else
#define DIGITS 2
#include "digits.slang"

static const uint TURNS = 1;

typealias Input = Digits;
#endif
