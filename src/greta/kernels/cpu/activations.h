#pragma once

#include "simd.h"

namespace greta {

// In the order of intents/activations.py.
enum class Activation : uint32_t { none, relu, silu, gelu, gelu_tanh };

// The normal distribution function, by Abramowitz and Stegun 7.1.26: within 1e-7.
INLINE Floats normal_cdf(Floats x) {
  const Floats t = 1.f / madd(abs(x), splat(0.3275911f * 0.70710678f), splat(1.f));
  Floats series = splat(1.061405429f);
  for (float c : {-1.453152027f, 1.421413741f, -0.284496736f, 0.254829592f}) {
    series = madd(series, t, splat(c));
  }
  const Floats tail = 0.5f * series * t * exp(-0.5f * x * x);
  return x < 0.f ? tail : 1.f - tail;
}

INLINE Floats activate(Activation activation, Floats x) {
  switch (activation) {
    case Activation::relu: return x < 0.f ? Floats{} : x;
    case Activation::silu: return x / (1.f + exp(-x));
    case Activation::gelu: return x * normal_cdf(x);
    case Activation::gelu_tanh: return x / (1.f + exp(-1.59576912f * (x + 0.044715f * x * x * x)));
    default: return x;
  }
}

}  // namespace greta
