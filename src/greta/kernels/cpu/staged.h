// The activations of a quantised matmul: rows of int16, with a scale for each group of kGroup.
#pragma once

#include "formats.h"

namespace greta {

struct Staged {
  uint32_t pairs[kGroup / 2];  // Each four values are stored in the order 0, 2, 1, 3.
  int32_t totals[3];           // the sums of the first half, the second half, and the group
  float scale;                 // a power of two, or NaN if a value was not finite

  template <int kSubBlock>
  INLINE int32_t total(size_t k) const {
    return totals[kSubBlock == kGroup ? 2 : k % kGroup / kSubBlock];
  }

  INLINE Words pair(size_t k, bool odd) const { return splat_word(pairs + k % kGroup / 2 + odd); }
};

// Quantises a group: scales its largest magnitude into [2^14, 2^15), and rounds to nearest even.
INLINE void stage(const Floats (&values)[kGroup / kLanes], Staged& group) {
  Floats powers{};  // A NaN counts as an infinity.
  for (Floats x : values) powers = max(powers, bits_as<Floats>(bits_as<Words>(x) & 0x7f800000u));
  const uint32_t exponent = std::max(bits_as<uint32_t>(max_of(powers)) >> 23, 15u);
  const float stretch = bits_as<float>((254 + 14 - exponent) << 23);
  group.scale = exponent == 255 ? NAN : bits_as<float>((exponent - 14) << 23);

  constexpr float kRound = 0x1.8p23f, kLimit = 32767;
  Floats halves[2] = {};  // Sums this small are exact.
  UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
    const Floats level = -max(-max(values[v] * stretch, splat(-kLimit)), splat(-kLimit)) + kRound;
    halves[2 * v * kLanes / kGroup] += level - kRound;
    const Floats paired = permuted(level, [](int i) { return i / 4 * 4 + i % 2 * 2 + i % 4 / 2; });
    store(group.pairs + v * kLanes / 2, __builtin_convertvector(bits_as<Words>(paired), Shorts));
  }
  for (int half = 0; half < 2; half++) group.totals[half] = sum_of(halves[half]);
  group.totals[2] = group.totals[0] + group.totals[1];
}

// Writes the group that starts at `first` in a row of `width` values; `value(at)` gives each
// vector. A row of an integer type is written as Staged groups, which the next matmul reads
// directly.
template <class Value>
INLINE void write_group(Elements row, size_t first, size_t width, Value value) {
  if (is_float(row.type)) {
    UNROLL for (size_t at = first; at < first + kGroup; at += kLanes) {
      if (at < width) row.write(at, value(at), width - at);
    }
    return;
  }
  Floats values[kGroup / kLanes];
  UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
    const size_t at = first + v * kLanes;
    const Ints inside = lane_indices() < static_cast<int32_t>(width - at);
    values[v] = at >= width ? Floats{} : inside ? value(at) : Floats{};
  }
  stage(values, reinterpret_cast<Staged*>(row.address)[first / kGroup]);
}

// The element type of x's rows, for a weight of that format.
template <class Format>
using Input =
    std::conditional_t<Format::kIntegral, Staged,
                       std::conditional_t<std::is_same_v<Format, PairedBF16>, uint32_t, float>>;

}  // namespace greta
