// Quantises a row of X_TYPE to Digits, after RMSNorm if NORMED.
//
// A workgroup quantises SPAN groups in shared memory, and a thread eight values at a time. Neither
// SPAN nor THREADS affects the bits.
#pragma once
#include "digits.slang"

static const uint LEAST_PEAK = (127 - 100) << 23;  // 2^-100, whose step can still be inverted
static const uint LAST = Digits.VECTORS - 1;
static const uint TURNS = (SPAN * EIGHTS + THREADS - 1) / THREADS;
static const uint SQUARE_CHAINS = 512;

// The layout is that of a staged row. Until a group is finished, its last vector holds the largest
// magnitude of each eight values.
groupshared uint4 rounded[Digits.VECTORS][SPAN];
groupshared float squares[NORMED ? SQUARE_CHAINS : 1];
groupshared float4 fewSquares[NORMED ? 8 : 1];

// With no branch around them, a thread's loads are in flight together.
Eight padded(Elements x, uint k) {
    var values = x.read8(ALIGNED ? min(k, a.depth - 8) : k, a.depth, ALIGNED);
    FOR(i, 8) values[i] = k < a.depth ? values[i] : 0;
    return values;
}

void addSquares(Elements x, uint t) {
    float sums[SQUARE_CHAINS / THREADS] = {};
    [loop] for (uint first = 8 * t; first < a.depth; first += 8 * SQUARE_CHAINS) FOR(i, SQUARE_CHAINS / THREADS) {
        let values = padded(x, first + 8 * i * THREADS);
        sums[i] = chain(values, values, sums[i]);
    }
    FOR(i, SQUARE_CHAINS / THREADS) squares[t + i * THREADS] = sums[i];
}

float stepOf(uint group) {
    let peaks = rounded[LAST][group];
    return asfloat(max(max(peaks.x, peaks.y), max(peaks.z, peaks.w))) * (1 / LARGEST);
}

// The digits of four values, as one packed word per digit, the most significant first.
uint2 digitsOf(float4 x) {
    // Added to 1.5 * 2^23, a float leaves its nearest integer in the lowest bits. The further 128
    // carries into the upper digit where the lower is negative.
    let bits = asuint(x + (12582912.0 + 128));
    let even = bits.x & 0xffff | bits.z << 16;
    let odd = bits.y & 0xffff | bits.w << 16;
    let lower = (even & 0x00ff00ff | odd << 8 & 0xff00ff00) ^ 0x80808080u;
    return uint2(DIGITS == 1 ? lower : even >> 8 & 0x00ff00ff | odd & 0xff00ff00, lower);
}

// Quantises the groups from `first` on, except for their last vectors. Every thread of the
// workgroup must call it.
void roundGroups(uint row, uint first, uint t) {
    let x = Rows(a.x.address, DType(X_TYPE), a.x.stride).row(row);
    Eight values[TURNS];
    FOR(u, TURNS) {
        let k = first * GROUP + 8 * (t + u * THREADS);
        values[u] = padded(x, k);
        if (NORMED) {
            let gains = padded(floats(a.norm), k);
            FOR(i, 8) values[u][i] *= gains[i];
        }
    }
    if (NORMED) addSquares(x, t);

    let part = t % EIGHTS;
    FOR(u, TURNS) if (t + u * THREADS < SPAN * EIGHTS) {
        // Compared as bits, a NaN or an infinity is the peak, and so propagates to the result.
        var peak = LEAST_PEAK;
        FOR(i, 8) peak = max(peak, magnitude(values[u][i]));
        rounded[LAST][(t + u * THREADS) / EIGHTS][part] = peak;
    }
    GroupMemoryBarrierWithGroupSync();

    FOR(u, TURNS) if (t + u * THREADS < SPAN * EIGHTS) {
        let group = (t + u * THREADS) / EIGHTS;
        let inverse = 1 / stepOf(group);
        FOR(h, 2) {
            let v = values[u];
            let digits = digitsOf(FOUR_OF(v, h) * inverse);
            FOR(digit, DIGITS) rounded[2 * digit + part / 2][group][part % 2 * 2 + h] = digits[digit];
        }
    }
    if (NORMED && t < 32) {
        float sum = 0;
        FOR(i, SQUARE_CHAINS / 32) sum += squares[t + 32 * i];
        fewSquares[t / 4][t % 4] = sum;
    }
    GroupMemoryBarrierWithGroupSync();
}

Digits roundedGroup(uint group) {
    Digits x;
    FOR(i, Digits.VECTORS) x.vectors[i] = rounded[i][group];
    return x;
}

// The group with its last vector filled in: the scale and the sums, times any RMSNorm factor.
Digits finishedGroup(uint group) {
    var x = roundedGroup(group);
    int2 sums = 0;
    FOR(digit, DIGITS) {
        sums <<= 8;
        FOR(i, 8) sums[i / 4] += dot4(x.word(digit, i), 0x01010101u);
    }
    var floats = float4(1, sums.x + sums.y, sums.x, sums.y) * stepOf(group);
    if (NORMED) {
        float4 four = 0;
        FOR(i, 8) four += fewSquares[i];
        floats *= rsqrt((four.x + four.y + four.z + four.w) / a.depth + a.eps);
    }
    x.vectors[LAST] = asuint(floats);
    return x;
}
