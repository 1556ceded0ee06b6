// The vector types that all kernels use. This is the only file with intrinsics.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

// The build defines GRETA_AVX2, GRETA_NEON or neither. GRETA_AVX512 comes with GRETA_AVX2.
#if defined(GRETA_AVX2)
#include <immintrin.h>
#elif defined(GRETA_NEON)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")
#define NO_UNROLL _Pragma("GCC unroll 1")
#if defined(GRETA_AVX2) || defined(GRETA_NEON)
#define UNROLL_HOT _Pragma("GCC unroll 4")
#else
#define UNROLL_HOT NO_UNROLL  // The fallback build favours compile time over speed.
#endif

namespace greta {

#if defined(GRETA_AVX512)
constexpr int kLanes = 16;
using Native = __m512i;
using HalfNative = __m256i;
#define X86(name) _mm512_##name
#elif defined(GRETA_AVX2)
constexpr int kLanes = 8;
using Native = __m256i;
using HalfNative = __m128i;
#define X86(name) _mm256_##name
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
using Pairs = int16_t __attribute__((vector_size(4 * kLanes)));
using UnsignedPairs = uint16_t __attribute__((vector_size(4 * kLanes)));
using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

template <class T = Floats>
INLINE T load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
INLINE void store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class To, class From>
INLINE To bits_as(From value) {
  static_assert(sizeof(To) == sizeof(From));
  return load<To>(&value);
}

INLINE Floats splat(float x) { return x - Floats{}; }
INLINE Floats to_floats(Ints x) { return __builtin_convertvector(x, Floats); }
INLINE Floats max(Floats a, Floats b) { return a > b ? a : b; }
INLINE Floats abs(Floats x) { return bits_as<Floats>(bits_as<Words>(x) & 0x7fffffffu); }

// Broadcasts the word as a float, which AMD's processors do as part of the load.
INLINE Words splat_word(const uint32_t* word) {
#if defined(GRETA_AVX2)
  return bits_as<Words>(X86(set1_ps)(load<float>(word)));
#else
  return Words{} + *word;
#endif
}

INLINE Ints lane_indices() {
  Ints indices;
  UNROLL for (int i = 0; i < kLanes; i++) indices[i] = i;
  return indices;
}

// a * b + c. The build forbids contraction, so this is the only place where a product may fuse.
INLINE Floats madd(Floats a, Floats b, Floats c) {
#if defined(GRETA_AVX2)
  return X86(fmadd_ps)(a, b, c);
#elif defined(GRETA_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// Lane i of the result is lane `from(i)` of x. This compiles to one shuffle.
template <class From>
INLINE Floats permuted(Floats x, From from) {
  Floats result;
  UNROLL for (int i = 0; i < kLanes; i++) result[i] = x[from(i)];
  return result;
}

template <class Combine>
INLINE float reduce(Floats x, Combine combine) {
  UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    x = combine(x, permuted(x, [=](int i) { return i ^ width; }));
  }
  return x[0];
}

INLINE float sum_of(Floats x) {
  return reduce(x, [](Floats a, Floats b) { return a + b; });
}

INLINE float max_of(Floats x) { return reduce(x, max); }

// Lane j of vector i changes places with lane i of vector j.
INLINE void transpose(Floats (&square)[kLanes]) {
#if defined(GRETA_AVX512)
  UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    const Ints lane = lane_indices(), first = (lane & width) != 0 ? lane - width + kLanes : lane;
    UNROLL for (int i = 0; i < kLanes; i++) {
      if (i & width) continue;
      const Floats a = square[i], b = square[i + width];
      square[i] = _mm512_permutex2var_ps(a, bits_as<Native>(first), b);
      square[i + width] = _mm512_permutex2var_ps(a, bits_as<Native>(first + width), b);
    }
  }
#elif defined(GRETA_AVX2)
  Floats pairs[8], fours[8];
  UNROLL for (int i = 0; i < 8; i += 2) {
    pairs[i] = _mm256_unpacklo_ps(square[i], square[i + 1]);
    pairs[i + 1] = _mm256_unpackhi_ps(square[i], square[i + 1]);
  }
  UNROLL for (int i = 0; i < 8; i += 2) {
    const int first = i / 4 * 4 + i / 2 % 2;
    fours[i] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0x44);
    fours[i + 1] = _mm256_shuffle_ps(pairs[first], pairs[first + 2], 0xee);
  }
  UNROLL for (int i = 0; i < 4; i++) {
    square[i] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x20);
    square[i + 4] = _mm256_permute2f128_ps(fours[i], fours[i + 4], 0x31);
  }
#else
  float lanes[kLanes][kLanes];
  std::memcpy(lanes, square, sizeof lanes);
  UNROLL for (int i = 0; i < kLanes; i++) {
    UNROLL for (int j = 0; j < kLanes; j++) square[i][j] = lanes[j][i];
  }
#endif
}

// Lane i of the result is the sum of vector i. It overwrites the vectors.
INLINE Floats sums_of(Floats (&square)[kLanes]) {
#if defined(GRETA_AVX512)  // Adding after each transpose round halves the next one's work.
  UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    const Ints lane = lane_indices(), first = (lane & width) != 0 ? lane - width + kLanes : lane;
    UNROLL for (int i = 0; i < width; i++) {
      const Floats a = square[i], b = square[i + width];
      square[i] = _mm512_permutex2var_ps(a, bits_as<Native>(first), b) +
                  _mm512_permutex2var_ps(a, bits_as<Native>(first + width), b);
    }
  }
#else
  transpose(square);
  UNROLL for (int i = 1; i < kLanes; i++) square[0] += square[i];
#endif
  return square[0];
}

INLINE Words widen(const void* shorts) {
#if defined(GRETA_AVX2)
  return bits_as<Words>(X86(cvtepu16_epi32)(load<HalfNative>(shorts)));
#else
  return __builtin_convertvector(load<Shorts>(shorts), Words);
#endif
}

// Exact int16 dot products, as by PMADDWD: each 32-bit lane accumulates the products of one pair.
class Dots {
 public:
#if defined(GRETA_AVX2)
  INLINE void add(Words a, Words b) {
    const auto left = bits_as<Native>(a), right = bits_as<Native>(b);
#if defined(GRETA_AVX512)
    sum_ = bits_as<Ints>(_mm512_dpwssd_epi32(bits_as<Native>(sum_), left, right));
#else
    sum_ += bits_as<Ints>(_mm256_madd_epi16(left, right));
#endif
    asm("" : "+v"(sum_));  // Else the compiler reorders the additions, and runs out of registers.
  }
  INLINE Ints total() const { return sum_; }
#elif defined(GRETA_NEON)
  INLINE void add(Words a, Words b) {
    const auto left = bits_as<int16x8_t>(a), right = bits_as<int16x8_t>(b);
    sum_ = vmlal_s16(sum_, vget_low_s16(left), vget_low_s16(right));
    upper_ = vmlal_high_s16(upper_, left, right);
  }
  INLINE Ints total() const { return vpaddq_s32(sum_, upper_); }
#else
  INLINE void add(Words a, Words b) {
    const auto high = [](Words pairs) { return bits_as<Ints>(pairs) >> 16; };
    sum_ += high(a << 16) * high(b << 16) + high(a) * high(b);
  }
  INLINE Ints total() const { return sum_; }
#endif

 private:
  Ints sum_{};
#if defined(GRETA_NEON)
  Ints upper_{};
#endif
};

#if defined(GRETA_AVX512)
// sum + the products of two pairs of bfloat16. Only a processor with AVX512_BF16 may get here.
INLINE Floats dot_bf16(Words a, Words b, Floats sum) {
  return _mm512_dpbf16_ps(sum, bits_as<__m512bh>(a), bits_as<__m512bh>(b));
}
#endif

// Bytes 0 and 2 of each word, or 1 and 3, as a pair of 16-bit integers.
template <bool kSigned>
INLINE Words pair_of(Words bytes, bool odd) {
  if (kSigned) return bits_as<Words>(bits_as<Pairs>(odd ? bytes : bytes << 8) >> 8);
  return odd ? bits_as<Words>(bits_as<UnsignedPairs>(bytes) >> 8) : bytes & 0x00ff00ffu;
}

// Each byte, which is below 16, replaced by that entry of the table.
INLINE Words look_up(const int8_t (&table)[16], Words codes) {
#if defined(GRETA_AVX2)
  Words repeated;
  UNROLL for (int i = 0; i < kLanes; i++) repeated[i] = load<uint32_t>(table + i % 4 * 4);
  return bits_as<Words>(X86(shuffle_epi8)(bits_as<Native>(repeated), bits_as<Native>(codes)));
#elif defined(GRETA_NEON)
  return bits_as<Words>(vqtbl1q_s8(vld1q_s8(table), bits_as<uint8x16_t>(codes)));
#else
  Bytes bytes = bits_as<Bytes>(codes);
  for (int i = 0; i < 4 * kLanes; i++) bytes[i] = table[bytes[i]];
  return bits_as<Words>(bytes);
#endif
}

INLINE Floats load_int8(const void* from) {
#if defined(GRETA_AVX512)
  return to_floats(bits_as<Ints>(_mm512_cvtepi8_epi32(load<__m128i>(from))));
#elif defined(GRETA_AVX2)
  return to_floats(bits_as<Ints>(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(from)))));
#else
  using Levels = int8_t __attribute__((vector_size(kLanes)));
  return to_floats(__builtin_convertvector(load<Levels>(from), Ints));
#endif
}

INLINE Floats load_bf16(const void* from) { return bits_as<Floats>(widen(from) << 16); }

INLINE Floats load_f16(const void* from) {
#if defined(GRETA_AVX2)
  return X86(cvtph_ps)(load<HalfNative>(from));
#elif defined(GRETA_NEON)
  return vcvt_f32_f16(load<float16x4_t>(from));
#else
  const Words half = widen(from), magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + (112u << 23);
  const Words denormal = bits_as<Words>(to_floats(bits_as<Ints>(magnitude)) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? denormal : normal;
  return bits_as<Floats>((magnitude < 0x7c00 ? finite : normal | 0x7f800000u) | (half >> 15 << 31));
#endif
}

// to_bf16 and to_f16 round to nearest even.
INLINE Shorts to_bf16(Floats x) {
  const Words bits = bits_as<Words>(x);
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : bits >> 16 | 0x40, Shorts);
}

INLINE Shorts to_f16(Floats x) {
#if defined(GRETA_AVX2)
  return bits_as<Shorts>(X86(cvtps_ph)(x, _MM_FROUND_TO_NEAREST_INT));
#elif defined(GRETA_NEON)
  return bits_as<Shorts>(vcvt_f16_f32(x));
#else
  const Words bits = bits_as<Words>(abs(x));
  const Words normal = (bits - (112u << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  const Words denormal = bits_as<Words>(abs(x) + 0.5f) & 0x7ff;  // A float near 0.5 steps by 2^-24.
  Words half = abs(x) < 0x1p-14f ? denormal : normal;
  half = abs(x) < 65520.f ? half : Words{} + 0x7c00;
  half = x == x ? half : Words{} + 0x7e00;
  return __builtin_convertvector(half | (bits_as<Words>(x) >> 31 << 15), Shorts);
#endif
}

// Within 2 ulp. Exactly 1 at 0, 0 below -87, and never more than e^88.
INLINE Floats exp(Floats x) {
  constexpr float kRound = 0x1.8p23f;  // Adding it leaves the nearest integer in the low bits.
  const Floats clamped = x > 88.f ? splat(88.f) : x;
  const Floats shifted = madd(clamped, splat(1.44269504f), splat(kRound)), n = shifted - kRound;
  const Floats r = madd(n, splat(2.12194440e-4f), madd(n, splat(-0.693359375f), clamped));
  Floats series = splat(1 / 5040.f);
  for (float c : {1 / 720.f, 1 / 120.f, 1 / 24.f, 1 / 6.f, 0.5f, 1.f, 1.f}) {
    series = madd(series, r, splat(c));
  }
  return x < -87.f ? Floats{} : series * bits_as<Floats>((bits_as<Words>(shifted) + 127) << 23);
}

constexpr size_t tiles(size_t size, size_t tile) { return (size + tile - 1) / tile; }

}  // namespace greta
