// The pools of a q8_0 cache, as intents/cache_codes.py describes them.
#pragma once

#include "tensors.h"

namespace greta {

// A pointer into the int8 codes, and one to the float16 scale of that code's group.
struct CacheCodes {
  static constexpr int kGroup = 32, kVectors = kGroup / kLanes;
  static constexpr float kLargest = 127;

  char *codes, *scales;

  INLINE CacheCodes operator+(size_t count) const {
    return {codes + count, scales + count / kGroup * sizeof(uint16_t)};
  }

  // The current group's scale, broadcast to all lanes.
  INLINE Floats scale() const {
    const Shorts repeated = Shorts{} + load<uint16_t>(scales);
    return load_f16(&repeated);
  }

  INLINE void read_group(float* to) const {
    const Floats factor = scale();
    UNROLL for (int i = 0; i < kGroup; i += kLanes) store(to + i, load_int8(codes + i) * factor);
  }

  // Quantises one group. A non-finite value makes its scale NaN.
  INLINE void write_group(Elements from) const {
    Floats values[kVectors], peak{}, non_finite{};
    UNROLL for (int v = 0; v < kVectors; v++) {
      values[v] = from.read(v * kLanes);
      peak = max(abs(values[v]), peak);
      non_finite += values[v] * 0;
    }
    Elements{scales, DType::f16}.write(0, splat(max_of(peak) / kLargest + sum_of(non_finite)), 1);
    const Floats step = scale(), least = splat(-kLargest);
    constexpr float kRound = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
    UNROLL for (int v = 0; v < kVectors; v++) {
      const Floats level = step > 0 ? -max(-max(values[v] / step, least), least) : Floats{};
      const Words rounded = bits_as<Words>(level + kRound);
      UNROLL for (int i = 0; i < kLanes; i++) codes[v * kLanes + i] = static_cast<char>(rounded[i]);
    }
  }
};

}  // namespace greta
