// An expression with REDUCTIONS along its last axis. A workgroup takes a row, and each thread every
// THREADS-th run of eight elements, whether or not it can load them together.
//
// Bit i of MAXIMA is set if reduction i is a maximum, not a sum. Bit i of INTEGERS is set if it
// reduces integers. No subgroup operation is used, so the bits do not depend on the subgroup size.
#include "operands.slang"

groupshared uint64_t each[THREADS], few[16];

// After the operands, the inputs are the column and the reductions so far.
struct Reduced<X : IOperands> : IOperands {
    X x;
    uint column;
    uint64_t bits[REDUCTIONS];

    uint64_t after(uint i) { return i == OPERANDS ? column : bits[(i - OPERANDS - 1) % REDUCTIONS]; }
    float readFloat(uint i) { return i < OPERANDS ? x.readFloat(i % OPERANDS) : asfloat(uint(after(i))); }
    int64_t readInt(uint i) { return i < OPERANDS ? x.readInt(i % OPERANDS) : int64_t(after(i)); }
};

bool isLargest(uint reduction) { return (MAXIMA >> reduction & 1) != 0; }
bool isInteger(uint reduction) { return (INTEGERS >> reduction & 1) != 0; }

uint64_t combine(uint reduction, uint64_t first, uint64_t second) {
    if (isInteger(reduction)) {
        return !isLargest(reduction) ? first + second : int64_t(first) > int64_t(second) ? first : second;
    }
    float x = asfloat(uint(first)), y = asfloat(uint(second));
    return bitsOf(!isLargest(reduction) ? x + y : ordered(x, y) ? max(x, y) : NAN);
}

uint64_t overWorkgroup(uint reduction, uint64_t own, uint t) {
    each[t] = own;
    GroupMemoryBarrierWithGroupSync();
    var folded = own;
    if (t < 16) {
        FOR(i, THREADS / 16 - 1) folded = combine(reduction, folded, each[t + 16 * (i + 1)]);
        few[t] = folded;
    }
    GroupMemoryBarrierWithGroupSync();
    folded = few[0];
    FOR(i, 15) folded = combine(reduction, folded, few[i + 1]);
    return folded;
}

[shader("compute")][numthreads(THREADS, 1, 1)]
void main(uint3 id : SV_GroupID, uint t : SV_GroupIndex) {
    var at = Element(id.x + a.firstWorkgroup, 1);
    uint64_t bits[REDUCTIONS] = {};
    FOR(r, REDUCTIONS) {
        uint64_t folded = !isLargest(r) ? 0 : isInteger(r) ? 1ull << 63 : bitsOf(-INFINITY);
        for (uint first = 8 * t; first < a.shape.w; first += 8 * THREADS) {
#ifdef TYPES
            at.index.w = first;
            var x = Neighbours(at);
            FOR(i, 8) {
                x.lane = i;
                folded = combine(r, folded, term(r, Reduced<Neighbours>(x, first + i, bits)));
            }
#else
            [loop] for (at.index.w = first; at.index.w < min(first + 8, a.shape.w); at.index.w++) {
                folded = combine(r, folded, term(r, Reduced<Element>(at, at.index.w, bits)));
            }
#endif
        }
        bits[r] = overWorkgroup(r, folded, t);
    }

#ifdef WHOLE_ROWS
    for (at.index.w = 8 * t; at.index.w < a.shape.w; at.index.w += 8 * THREADS) {
        var x = Neighbours(at);
        Eight results;
        FOR(i, 8) {
            x.lane = i;
            results[i] = result(Reduced<Neighbours>(x, at.index.w + i, bits));
        }
        x.write(results);
    }
#else
    let width = a.out.strides.w != 0 ? a.shape.w : 1;
    for (at.index.w = t; at.index.w < width; at.index.w += THREADS) {
        at.write(result(Reduced<Element>(at, at.index.w, bits)));
    }
#endif
}
