// The functions of intents/portable/arithmetic.py. The compiler emits an FMA only for madd().
#pragma once

#include "tensors.h"

namespace greta::portable {

constexpr int kRun = 8, kChains = 32;
constexpr float kLog2E = 1.44269504f, kLowest = -0x1.fffffep127f, kLeast = 0x1p-50f;

// tidy() without canonicalising NaN and infinity. That suffices for the operands of a dot product
// whose result is tidied.
INLINE Floats flushed(Floats x) { return abs(x) < kLeast ? Floats{} : x; }

INLINE Floats tidy(Floats x) { return abs(x) < INFINITY ? flushed(x) : splat(NAN); }
INLINE float tidy(float x) { return tidy(splat(x))[0]; }

// Rounds off x's low bits, so that its product with a value of type `other` is exact and an FMA
// gives the same bits. With float32, x is only tidied, and the product must not be fused.
INLINE Floats shorten(Floats x, DType other) {
  const uint32_t unit = other == DType::f32 ? 1 : other == DType::f16 ? 1 << 11 : 1 << 8;
  return bits_as<Floats>((bits_as<Words>(tidy(x)) + unit / 2) & -unit);
}

template <class... Rest>
INLINE Floats series(Floats x, float highest, Rest... rest) {
  Floats total = splat(highest);
  ((total = total * x + rest), ...);
  return total;
}

INLINE Floats exp2(Floats x) {
  const Ints n = __builtin_convertvector(0.5f - max(x, splat(-51)), Ints);
  const Floats fraction = series(x + to_floats(n), 1.54035304e-4f, 1.33335581e-3f, 9.61812911e-3f,
                                 5.55041087e-2f, 0.240226507f, 0.693147181f, 1.f);
  return x < -50.f ? Floats{} : fraction * bits_as<Floats>((127 - n) << 23);
}

INLINE Floats reciprocal(Floats x) {
  Floats y = bits_as<Floats>(0x7ef311c7 - bits_as<Words>(x));
  for (int i = 0; i < 3; i++) y = y * (2.f - x * y);
  return y;
}

INLINE Floats inverse_root(Floats x) {
  Floats y = bits_as<Floats>(0x5f375a86 - (bits_as<Words>(x) >> 1));
  for (int i = 0; i < 3; i++) y = y * (1.5f - 0.5f * x * y * y);
  return y;
}

INLINE Floats log(Floats x) {
  const Ints exponent = (bits_as<Ints>(x) - 0x3f3504f3) >> 23;
  const Floats mantissa = bits_as<Floats>(bits_as<Ints>(x) - (exponent << 23));
  const Floats z = (mantissa - 1.f) * reciprocal(mantissa + 1.f);
  return to_floats(exponent) * 0.693147181f +
         z * series(z * z, 0.222222222f, 0.285714286f, 0.4f, 0.666666667f, 2.f);
}

INLINE void unit_circle(Words turn, Floats& cos, Floats& sin) {
  const Words quarter = (turn + (1u << 29)) >> 30;
  const Floats x = to_floats(bits_as<Ints>(turn - (quarter << 30))) * (6.28318531f * 0x1p-32f);
  const Floats s = x * x;
  const Floats along = series(s, 1 / 40320.f, -1 / 720.f, 1 / 24.f, -0.5f, 1.f);
  const Floats across = x + x * s * series(s, 1 / 362880.f, -1 / 5040.f, 1 / 120.f, -1 / 6.f);
  const Floats sign = quarter < 2 ? splat(1) : splat(-1);
  cos = (quarter % 2 == 0 ? along : -across) * sign;
  sin = (quarter % 2 == 0 ? across : along) * sign;
}

// Adds kCount chains by a pairwise tree. `chain(i)` gives the sum of chain i.
template <int kCount, class Chain>
INLINE auto tree(Chain chain, int first = 0) {
  if constexpr (kCount == 1) {
    return chain(first);
  } else {
    return tree<kCount / 2>(chain, first) + tree<kCount / 2>(chain, first + kCount / 2);
  }
}

// Sums `count` terms in portable mode's order: run i of kRun terms goes to chain i mod kCount.
// `terms(at)` gives the vector of terms from `at` on.
template <int kCount = kChains, class Terms>
INLINE float total(size_t count, Terms terms) {
  float chains[kCount] = {}, round[kCount * kRun];
  for (size_t first = 0; first < count; first += kCount * kRun) {
    for (size_t at = first; at < first + kCount * kRun; at += kLanes) {
      const Ints inside = lane_indices() < static_cast<int32_t>(count - at);
      store(round + (at - first), at >= count ? Floats{} : inside ? terms(at) : Floats{});
    }
    UNROLL for (int i = 0; i < kRun; i++) {
      for (int chain = 0; chain < kCount; chain++) chains[chain] += round[chain * kRun + i];
    }
  }
  return tree<kCount>([&](int chain) { return chains[chain]; });
}

}  // namespace greta::portable
