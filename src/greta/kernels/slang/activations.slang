#pragma once

// In the order of intents/activations.py.
enum Activation : uint { none, relu, silu, gelu, geluTanh };

// The normal distribution function, by Abramowitz and Stegun 7.1.26: within 1e-7.
float normalCdf(float x) {
    let t = 1 / (1 + 0.3275911 * 0.70710678 * abs(x));
    let series = 0.254829592
        + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    let tail = 0.5 * series * t * exp(-0.5 * x * x);
    return x < 0 ? tail : 1 - tail;
}

// Vulkan's division is only defined for divisors up to 2^126.
float sigmoid(float x) { return 1 / (1 + exp(min(-x, 87))); }

float activate(Activation activation, float x) {
    switch (activation) {
        case Activation.relu: return x < 0 ? 0 : x;
        case Activation.silu: return x * sigmoid(x);
        case Activation.gelu: return x * normalCdf(x);
        case Activation.geluTanh: return x * sigmoid(1.59576912 * (x + 0.044715 * x * x * x));
        default: return x;
    }
}
