// The functions of intents/portable/arithmetic.py. The build marks every operation NoContraction.
#pragma once
#include "tensors.slang"

static const uint RUN = 8;  // consecutive terms that go to one chain
static const uint CHAINS = 32;
static const uint FLOOR = 77u << 23;  // the bits of 2^-50
static const float LOG2_E = 1.44269504;
static const float LOWEST = asfloat(0xff7fffffu);

// Flushes magnitudes under FLOOR to +0, and every non-finite value to the same NaN.
float tidy(float x) {
    return asfloat(magnitude(x) < FLOOR ? 0 : magnitude(x) < 0x7f800000u ? asuint(x) : 0x7fc00000u);
}

// A cheaper `tidy` that only flushes to zero. It suffices for a factor of a sum that is tidied at
// the end.
float flushed(float x) { return asfloat(magnitude(x) < FLOOR ? 0 : asuint(x)); }

// Rounds off the low bits of x, so that its product with a value of type `other` is exact.
float shorten(float x, DType other) {
    let unit = other == DType.f32 ? 1u : other == DType.f16 ? 1u << 11 : 1u << 8;
    return asfloat(asuint(tidy(x)) + unit / 2 & ~(unit - 1));
}

float portableExp2(float x) {
    let under = asuint(x) > 0xc2480000u && asuint(x) <= 0xff800000u;  // -50, and -inf
    let inside = under ? 0 : x;
    let n = int(0.5 - inside);
    let f = inside + float(n);
    let high = ((1.54035304e-4 * f + 1.33335581e-3) * f + 9.61812911e-3) * f + 5.55041087e-2;
    return under ? 0 : (((high * f + 0.240226507) * f + 0.693147181) * f + 1) * powerOfTwo(-n);
}

// This and inverseRoot take three Newton steps, as a device's own division and root may differ.
float reciprocal(float x) {
    var y = asfloat(0x7ef311c7 - asint(x));
    FOR(i, 3) y = y * (2 - x * y);
    return y;
}

float inverseRoot(float x) {
    var y = asfloat(0x5f375a86 - (asint(x) >> 1));
    FOR(i, 3) y = y * (1.5 - 0.5 * x * y * y);
    return y;
}

float portableLog(float x) {
    let exponent = asint(x) - 0x3f3504f3 >> 23;
    let mantissa = asfloat(asint(x) - (exponent << 23));
    let z = (mantissa - 1) * reciprocal(mantissa + 1);
    let s = z * z;
    let series = (((0.222222222 * s + 0.285714286) * s + 0.4) * s + 0.666666667) * s + 2;
    return float(exponent) * 0.693147181 + z * series;
}

// Flushes values that were loaded as `type`. A nonzero float16 is never under FLOOR.
Eight flushedRun(Eight values, DType type) {
    if (type != DType.f16) FOR(i, RUN) values[i] = flushed(values[i]);
    return values;
}

// Adds one run of products to a chain (a serial partial sum), without FMA.
float extend(float sum, Eight x, Eight other) {
    FOR(i, RUN) sum = sum + x[i] * other[i];
    return sum;
}

// A pairwise tree sum.
float tree<let COUNT : uint>(float chains[COUNT]) {
    var sums = chains;
    FOR(level, 5) FOR(i, COUNT) {
        if (i % (2u << level) == 0 && i + (1u << level) < COUNT) {
            sums[i] = sums[i] + sums[(i + (1u << level)) % COUNT];
        }
    }
    return sums[0];
}
