// Rows of floats as the quantised products read them. A task is a row.
#include <numeric>

#include "portable.h"
#include "staged.h"

namespace greta {

struct StageArguments {
  Rows x, out;
  uint32_t depth;
};

// The largest magnitude comes to lie in [2^14, 2^15). Values are rounded to nearest even.
INLINE void stage(const Floats (&values)[kGroup / kLanes], Staged& group) {
  Floats powers{};  // A NaN counts as an infinity.
  for (Floats x : values) powers = max(powers, bits_as<Floats>(bits_as<Words>(x) & 0x7f800000u));
  const uint32_t exponent = std::max(bits_as<uint32_t>(max_of(powers)) >> 23, 15u);
  const float stretch = bits_as<float>((254 + 14 - exponent) << 23);
  group.scale = exponent == 255 ? NAN : bits_as<float>((exponent - 14) << 23);

  constexpr float kRound = 0x1.8p23f, kLimit = 32767;
  int16_t levels[kGroup];
  UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
    const Floats level = -max(-max(values[v] * stretch, splat(-kLimit)), splat(-kLimit));
    store(levels + v * kLanes, __builtin_convertvector(bits_as<Words>(level + kRound), Shorts));
  }
  for (int half = 0; half < 2; half++) {
    group.totals[half] = std::accumulate(levels + 16 * half, levels + 16 * (half + 1), 0);
  }
  group.totals[2] = group.totals[0] + group.totals[1];
  for (int k = 0; k < kGroup; k += 4) std::swap(levels[k + 1], levels[k + 2]);
  std::memcpy(group.pairs, levels, sizeof levels);
}

INLINE void stage_row(const StageArguments& a, uint32_t row, bool flush) {
  const Elements x = a.x[row];
  auto* out = reinterpret_cast<Staged*>(a.out[row].address);
  for (size_t first = 0; first < a.depth; first += kGroup) {
    Floats values[kGroup / kLanes];
    UNROLL for (int v = 0; v < kGroup / kLanes; v++) {
      const size_t k = first + v * kLanes;
      values[v] = k < a.depth ? x.read(k, a.depth - k) : Floats{};
      if (flush) values[v] = portable::flushed(values[v]);
    }
    stage(values, *out++);
  }
}

KERNEL greta_stage(const StageArguments& a, uint32_t row) { stage_row(a, row, false); }
KERNEL greta_portable_stage(const StageArguments& a, uint32_t row) { stage_row(a, row, true); }

}  // namespace greta
