// A row of logits as fixed-point softmax weights (masses), whose sums are exact in any order. Every
// thread must call the functions that take `t`.
#pragma once
#include "portable.slang"
#include "reduce.slang"

typealias Mass = int64_t;

groupshared Mass masses[THREADS];
groupshared Mass fewMasses[32];

// The sum over the workgroup. It leaves each thread's own term in `masses`.
Mass groupMass(Mass own, uint t) {
    masses[t] = own;
    GroupMemoryBarrierWithGroupSync();
    if (t < 32) {
        for (uint i = t + 32; i < THREADS; i += 32) own += masses[i];
        fewMasses[t] = own;
    }
    GroupMemoryBarrierWithGroupSync();
    Mass sum = 0;
    for (uint i = 0; i < 32; i++) sum += fewMasses[i];
    return sum;
}

float tidyLogit(float x) { return asuint(x) == 0xff800000u ? x : tidy(x); }

// The weight times 2^38. It is converted in two halves, as drivers emulate float-to-int64.
Mass fixedPoint(float weight) {
    let scaled = weight * 524288.0;
    let high = int(scaled);
    return (Mass(high) << 19) + int((scaled - float(high)) * 524288.0);
}

Mass massOf(float logit, float peak, float inverseTemperature) {
    let weight = portableExp2(max(logit - peak, LOWEST) * inverseTemperature);
    return fixedPoint(asuint(logit) == 0xff800000u ? 0 : weight);
}

// mass * fraction, with the fraction truncated to 24 bits.
Mass partOf(Mass mass, float fraction) {
    let by = int(fraction * 16777216.0);
    return (mass >> 24) * by + ((mass & 0xffffff) * by >> 24);
}

float portableLogTotal(Elements logits, uint vocabulary, float peak, uint t) {
    Mass own = 0;
    float bad = 0;
    for (uint token = t; token < vocabulary; token += THREADS) {
        let logit = tidyLogit(logits.read(token));
        if (magnitude(logit) > 0x7f800000u) bad = 1;
        own += massOf(logit, peak, LOG2_E);
    }
    let mass = groupMass(own, t);
    let all = float(2 * int(mass >> 39)) + float(int(mass >> 15 & 0xffffff)) * powerOfTwo(-23);
    return groupMax(bad, t) > 0 ? NAN : portableLog(all);
}
