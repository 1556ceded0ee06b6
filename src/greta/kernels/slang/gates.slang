// The functions of a delta net's gates. No exponential here can overflow.
#pragma once
#include "tensors.slang"

float sigmoid(float x) {
    let small = exp(-abs(x));
    return (x < 0 ? small : 1) / (1 + small);
}

// A GPU's log is inaccurate near 1, which matters for a head that decays slowly. So log(1 + y) is
// computed as the series of 2 atanh(y / (2 + y)).
float softplus(float x) {
    let small = exp(-abs(x));
    let z = small / (2 + small);
    float series = 0;
    FOR(i, 7) series = fma(series, z * z, 2.0 / (13 - 2 * i));
    return fma(series, z, max(x, 0));
}
