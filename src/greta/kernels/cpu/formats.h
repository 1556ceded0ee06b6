// Decoders of packed weights, in the layout of layouts.side_by_side.
//
// A weight [out, in] is cut into panels of kPanel outputs, and a panel into blocks of kBlock
// inputs, which take kBytes each. `Format(panel, k, column)` decodes kLanes outputs from `column`
// on, for the kSubBlock inputs from k on, which share one scale. Its `at(k, j)` gives the weights
// of input k + j, where k is a multiple of 4 and j is below 4.
#pragma once

#include "product.h"
#include "tensors.h"

namespace greta {

constexpr int kGroup = 32;

template <int kSize>
struct Plain {
  static constexpr bool kIntegral = false;
  static constexpr int kBlock = kGroup, kSubBlock = kGroup, kBytes = kSize * kGroup * kPanel;
  const char* panel;
  int column;

  Plain() = default;
  INLINE Plain(const char* panel, size_t, int column) : panel(panel), column(column) {}
};

struct F32 : Plain<4> {
  using Plain::Plain;
  INLINE Floats at(size_t k, int j) const { return load(panel + 4 * ((k + j) * kPanel + column)); }
};

struct F16 : Plain<2> {
  using Plain::Plain;
  INLINE Floats at(size_t k, int j) const {
    return load_f16(panel + 2 * ((k + j) * kPanel + column));
  }
};

// Consecutive inputs are stored in pairs, so that one shift or mask widens a whole vector.
struct BF16 : Plain<2> {
  using Plain::Plain;
  INLINE Words pair(size_t k, int j) const {
    return load<Words>(panel + 2 * k * kPanel + 4 * (j / 2 * kPanel + column));
  }
  static INLINE Floats half(Words pair, int j) {
    return bits_as<Floats>(j % 2 ? pair & 0xffff0000u : pair << 16);
  }
  INLINE Floats at(size_t k, int j) const { return half(pair(k, j), j); }
};

// The same layout, for matmuls that round x to bfloat16 too (paired.h).
struct PairedBF16 : BF16 {};

// Decodes the FP8 (E4M3) number in byte j of each word. No intermediate is a float32 denormal,
// which some processors handle slowly.
INLINE Floats e4m3(Words bytes, int j) {
  const Words on_top = bytes << (24 - 8 * j);
  const Floats normal = bits_as<Floats>((on_top >> 4 & 0x07f00000u) + (120u << 23));
  // Decode it as a denormal too. That reading is the smaller one only if the exponent field is 0.
  const Floats denormal = madd(normal, splat(2), splat(-0x1p-6f));
  const Floats magnitude = denormal < normal ? denormal : normal;
  return bits_as<Floats>(bits_as<Words>(magnitude) | (on_top & 0x80000000u));
}

// FP8 values span too wide a range for int16, so this format uses the float kernels.
template <int kValues>
struct FP8 {
  static constexpr bool kIntegral = false;
  static constexpr int kBlock = kValues, kSubBlock = kGroup, kBytes = (4 + kBlock) * kPanel;
  const char* codes;  // the start of the block's codes
  Floats scale;

  FP8() = default;
  INLINE FP8(const char* panel, size_t k, int column) {
    const char* block = panel + k / kBlock * kBytes + 4 * column;
    scale = load(block);
    codes = block + 4 * kPanel;
  }

  INLINE Floats at(size_t k, int j) const {
    return e4m3(load<Words>(codes + k % kBlock * kPanel), j) * scale;
  }
};

// FOR_EACH_FORMAT supplies the parameters, from intents.formats.Format. kFactorSpan is the number
// of inputs per sub-block scale (factor), or 0 if the format has none.
template <int kLow, int kHigh, int kZeroCode, bool kHasOffsets, int kValues, int kFactorSpan,
          bool kE4M3Factors, class Table, DType kScales>
struct Quantised {
  static constexpr bool kIntegral = true, kOffsets = kHasOffsets, kTable = !std::is_void_v<Table>;
  static constexpr int kZero = kZeroCode;
  static constexpr int kBlock = kValues, kGroups = kBlock / kGroup;
  static constexpr int kSubBlock = kFactorSpan ? kFactorSpan : kGroup;
  static constexpr int kFactorWidth = 16 * kSubBlock / kGroup / (1 + kOffsets);
  // Where a block's fields start.
  static constexpr int kFactors = (kOffsets || kScales == DType::f32 ? 4 : 2) * kPanel;
  static constexpr int kHighPlane = kFactors + (kFactorSpan ? 2 * kGroups * kPanel : 0);
  static constexpr int kLowPlane = kHighPlane + 4 * kHigh * kGroups * kPanel;
  static constexpr int kBytes = kLowPlane + 4 * kLow * kGroups * kPanel;

  const char *low, *high;  // the group's two bit planes
  Floats scale, offset;

  Quantised() = default;
  INLINE Quantised(const char* panel, size_t k, int column) {
    const char* block = panel + k / kBlock * kBytes;
    const size_t group = k % kBlock / kGroup;
    low = block + kLowPlane + 4 * (group * kLow * kPanel + column);
    high = block + kHighPlane + 4 * (group * kHigh * kPanel + column);
    const Elements scales{const_cast<char*>(block), kScales};
    scale = scales.read(column);
    if constexpr (kOffsets && kScales == DType::f32) {  // Bits 0-3 hold a zero point.
      const Ints word = bits_as<Ints>(scale);
      scale = bits_as<Floats>(word & ~15);
      offset = -(scale * to_floats(word & 15));
    } else {
      offset = kOffsets ? scales.read(kPanel + column) : Floats{};
    }
    if constexpr (kFactorSpan > 0) {
      const Words factors = widen(block + kFactors + 2 * (group * kPanel + column));
      const int field = k % kGroup / kSubBlock * (1 + kOffsets);
      scale *= factor(factors, field);
      if (kOffsets) offset *= factor(factors, field + 1);
    }
  }

  static INLINE Floats factor(Words factors, int field) {
    if constexpr (kE4M3Factors) return e4m3(factors, field);
    const Words on_top = factors << (32 - kFactorWidth * (field + 1));
    constexpr int kDown = 32 - kFactorWidth;
    return to_floats(kOffsets ? bits_as<Ints>(on_top >> kDown) : bits_as<Ints>(on_top) >> kDown);
  }

  // One plane's bits for inputs k to k + 3, one input per byte, shifted up to bit kPlace.
  template <int kBits, int kPlace = 0>
  static INLINE Words bits_of(const char* plane, size_t k) {
    const int quad = k % kGroup / 4, down = quad / kBits * kBits - kPlace;
    const Words word = load<Words>(plane + 4 * (quad % kBits) * kPanel);
    return (down < 0 ? word << -down : word >> down) & (0x01010101u * ((1 << kBits) - 1) << kPlace);
  }

  // Inputs k and k + 2 (if `odd`, k + 1 and k + 3) as two int16s. Each is its level plus kZero.
  INLINE Words pair(size_t k, bool odd) const {
    if constexpr (kLow < 8 && kHigh == 0 && !kTable) {  // One shift and one mask will do.
      const int quad = k % kGroup / 4, down = quad / kLow * kLow + 8 * odd;
      const auto shifted = load<UnsignedPairs>(low + 4 * (quad % kLow) * kPanel) >> down;
      return bits_as<Words>(down + kLow == 16 ? shifted : shifted & uint16_t{(1 << kLow) - 1});
    }
    Words codes = bits_of<kLow>(low, k);
    if constexpr (kHigh > 0) codes |= bits_of<kHigh, kLow>(high, k);
    if constexpr (kTable) codes = look_up(Table::kLevels, codes);
    return pair_of<(kTable || kLow == 8)>(codes, odd);
  }

  INLINE Floats at(size_t k, int j) const {
    const Floats level =
        to_floats((bits_as<Ints>(pair(k, j % 2) << (j < 2 ? 16 : 0)) >> 16) - kZero);
    return kOffsets ? madd(level, scale, offset) : level * scale;
  }
};

template <class Format>
INLINE const char* panel_of(const char* weight, size_t output, size_t depth) {
  return weight + output / kPanel * tiles(depth, Format::kBlock) * Format::kBytes;
}

// Prefetches the data `ahead` bytes past the `kCount` inputs from k on. The hardware prefetcher
// stops at page boundaries.
template <class Format, int kCount>
INLINE void prefetch(const char* panel, size_t k, int ahead) {
  constexpr int kQuadBytes = Format::kBytes / (Format::kBlock / 4);
  // A block of several groups is read at several offsets at once, so prefetch one block further.
  const char* next = panel + ahead + (Format::kBlock > kGroup ? Format::kBytes : 0);
  UNROLL for (int line = 0; line < kCount / 4 * kQuadBytes; line += 64) {
    __builtin_prefetch(next + k / 4 * kQuadBytes + line);
  }
}

constexpr int kStreamAhead = 4096;
template <class Format>
constexpr int kSliceBytes = Format::kBytes * kDepth / Format::kBlock;

// Calls `use(k, v, values)` for vector v of each input k, in ascending order of k. The range from
// `start` to `stop` must consist of whole groups.
template <class Format, class Use>
INLINE void decode(const char* panel, size_t start, size_t stop, int ahead, Use use) {
  for (size_t sub = start; sub < stop; sub += Format::kSubBlock) {
    Format vectors[kPanelVectors];
    UNROLL for (int v = 0; v < kPanelVectors; v++) vectors[v] = Format(panel, sub, v * kLanes);
    NO_UNROLL for (size_t k = sub; k < sub + Format::kSubBlock; k += 4) {
      prefetch<Format, 4>(panel, k, ahead);
      UNROLL for (int v = 0; v < kPanelVectors; v++) {
        Floats values[4];
        UNROLL for (int j = 0; j < 4; j++) values[j] = vectors[v].at(k, j);
        UNROLL for (int j = 0; j < 4; j++) use(k + j, v, values[j]);
      }
    }
  }
}

// Decodes `count` inputs from `start` on, rounded up to whole groups, into slice[count][kPanel].
template <class Format>
__attribute__((noinline)) void unpack(const char* panel, size_t start, size_t count, float* slice) {
  decode<Format>(panel, start, start + tiles(count, kGroup) * kGroup, kSliceBytes<Format>,
                 [&](size_t k, int v, Floats values) __attribute__((always_inline)) {
                   store(slice + (k - start) * kPanel + v * kLanes, values);
                 });
}

}  // namespace greta
