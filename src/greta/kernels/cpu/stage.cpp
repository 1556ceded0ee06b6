// Rows of floats as the quantised and the paired products read them. A task is a row.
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

// As bfloat16, with zeros up to a whole group.
KERNEL greta_stage_pairs(const StageArguments& a, uint32_t row) {
  auto* out = reinterpret_cast<uint16_t*>(a.out[row].address);
  for (size_t k = 0; k < tiles(a.depth, kGroup) * kGroup; k += kLanes) {
    store(out + k, to_bf16(k < a.depth ? a.x[row].read(k, a.depth - k) : Floats{}));
  }
}

}  // namespace greta
