// A row of logits as fixed-point softmax weights, whose sums are exact in any order.
#pragma once

#include "portable.h"

namespace greta::portable {

constexpr float kWhole = 0x1p38f;  // the weight of the likeliest token

INLINE Floats tidy_logits(Floats x) { return x == -INFINITY ? x : tidy(x); }

INLINE int64_t part_of(int64_t mass, float fraction) {
  const int64_t by = std::max(0.f, fraction) * 0x1p24f;
  return (mass >> 24) * by + ((mass & 0xffffff) * by >> 24);
}

// An exact sum of weights. Each is split into two 19-bit halves, which are added in int32 lanes.
class Mass {
 public:
  INLINE void add(Floats weights) {
    const Ints high = __builtin_convertvector(weights * 0x1p-19f, Ints);
    high_ += high;
    low_ += __builtin_convertvector(weights - to_floats(high) * 0x1p19f, Ints);
    if (++count_ % 2048 == 0) total();
  }

  INLINE int64_t total() {
    for (int i = 0; i < kLanes; i++) total_ += (int64_t{high_[i]} << 19) + low_[i];
    high_ = low_ = Ints{};
    return total_;
  }

 private:
  Ints high_{}, low_{};
  int64_t total_ = 0, count_ = 0;
};

struct Logits {
  const float* values;
  size_t size;
  float peak;  // not finite if the row has a NaN or +inf, or is all -inf

  Logits(const float* values, size_t size) : values(values), size(size) {
    Floats top = splat(-INFINITY);
    for (size_t i = 0; i < size; i += kLanes)
      top = at(i) == at(i) ? max(at(i), top) : splat(INFINITY);
    peak = max_of(top);
  }

  // Lanes past the end of the row read as -inf.
  INLINE Floats at(size_t i) const {
    if (i + kLanes <= size) return tidy_logits(load(values + i));
    const Ints inside = lane_indices() < static_cast<int32_t>(size - i);
    return inside ? tidy_logits(floats(values).read(i, size - i)) : splat(-INFINITY);
  }

  INLINE float operator[](size_t i) const { return tidy_logits(splat(values[i]))[0]; }

  // The weights from i on, as floats that callers truncate. `inverse_temperature` includes the
  // factor log2(e).
  INLINE Floats weights(size_t i, float inverse_temperature) const {
    const Floats x = at(i);
    return x == -INFINITY ? Floats{}
                          : exp2(max(x - peak, splat(kLowest)) * inverse_temperature) * kWhole;
  }

  float log_total() const {
    if (!std::isfinite(peak)) return NAN;
    Mass mass;
    for (size_t i = 0; i < size; i += kLanes) mass.add(weights(i, kLog2E));
    const int64_t all = mass.total();
    return log(splat(float(all >> 39) * 2 + float(all >> 15 & 0xffffff) * 0x1p-23f))[0];
  }
};

}  // namespace greta::portable
