// Decoders of packed weights.
//
// A weight [out, in] is cut into panels of kPanel outputs, and a panel into blocks of kGroup
// inputs. `at(block, k, column)` gives input k of the kLanes outputs from `column` on.
#pragma once

#include "product.h"

namespace greta {

constexpr int kGroup = 32;

// float[kGroup][kPanel]
struct F32 {
  static constexpr int kBytes = 4 * kGroup * kPanel;
  static INLINE Floats at(const char* block, int k, int column) {
    return load(block + 4 * (k * kPanel + column));
  }
};

// half[kGroup][kPanel]
struct F16 {
  static constexpr int kBytes = 2 * kGroup * kPanel;
  static INLINE Floats at(const char* block, int k, int column) {
    return load_f16(block + 2 * (k * kPanel + column));
  }
};

// bfloat16[kGroup / 2][kPanel][2], so that a shift or a mask widens a whole vector.
struct BF16 {
  static constexpr int kBytes = 2 * kGroup * kPanel;
  static INLINE Floats at(const char* block, int k, int column) {
    const Words pair = load<Words>(block + 4 * (k / 2 * kPanel + column));
    return bits_as<Floats>(k % 2 ? pair & 0xffff0000u : pair << 16);
  }
};

// The scales as half[kPanel], then int8[kGroup / 4][kPanel][4]. Their products are exact.
struct Q8_0 {
  static constexpr int kBytes = (2 + kGroup) * kPanel;
  static INLINE Floats at(const char* block, int k, int column) {
    const Words four = load<Words>(block + 2 * kPanel + 4 * (k / 4 * kPanel + column));
    const Ints value = bits_as<Ints>(four << (24 - 8 * (k % 4))) >> 24;
    return to_floats(value) * load_f16(block + 2 * column);
  }
};

#define FOR_EACH_FORMAT(DO) DO(f32, F32) DO(f16, F16) DO(bf16, BF16) DO(q8_0, Q8_0)

template <class Format>
INLINE const char* panel_of(const char* weight, size_t output, size_t depth) {
  return weight + output / kPanel * tiles(depth, kGroup) * Format::kBytes;
}

}  // namespace greta
