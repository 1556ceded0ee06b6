// The one vector type that every kernel is written over. Nothing else names an instruction set.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__AVX2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A kernel runs one task of a launch. Its first parameter is the launch's argument struct.
#define KERNEL extern "C" __attribute__((visibility("default"))) void
#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 32")

namespace greta {

#if defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

using Floats = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = uint16_t __attribute__((vector_size(2 * kLanes)));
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

INLINE Ints lane_indices() {
  Ints indices;
  UNROLL for (int i = 0; i < kLanes; i++) indices[i] = i;
  return indices;
}

// a * b + c. The build forbids contraction, so this is the only place where a product may fuse.
INLINE Floats madd(Floats a, Floats b, Floats c) {
#if defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#else
  return a * b + c;
#endif
}

template <class Combine>
INLINE float reduce(Floats x, Combine combine) {
  float lanes[kLanes];
  store(lanes, x);
  UNROLL for (int width = kLanes / 2; width > 0; width /= 2) {
    UNROLL for (int i = 0; i < width; i++) lanes[i] = combine(lanes[i], lanes[i + width]);
  }
  return lanes[0];
}

INLINE float sum_of(Floats x) {
  return reduce(x, [](float a, float b) { return a + b; });
}

INLINE float max_of(Floats x) {
  return reduce(x, [](float a, float b) { return a > b ? a : b; });
}

// Lane j of vector i changes places with lane i of vector j.
INLINE void transpose(Floats (&square)[kLanes]) {
#if defined(__AVX2__)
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

INLINE Words widen(const void* shorts) {
#if defined(__AVX2__)
  return bits_as<Words>(_mm256_cvtepu16_epi32(load<__m128i>(shorts)));
#else
  return __builtin_convertvector(load<Shorts>(shorts), Words);
#endif
}

// Byte j of each word, times 2^24.
INLINE Ints byte_on_top(Words words, int j) {
#if defined(__AVX2__)
  const Ints from = ((lane_indices() % 4 * 4 + j) << 24) | 0x808080;  // 0x80 gives a zero.
  return bits_as<Ints>(_mm256_shuffle_epi8(bits_as<__m256i>(words), bits_as<__m256i>(from)));
#else
  return bits_as<Ints>(words << (24 - 8 * j) & 0xff000000u);
#endif
}

// Each byte, which is below 16, replaced by that entry of the table.
INLINE Words look_up(const int8_t (&table)[16], Words codes) {
#if defined(__AVX2__)
  const __m256i twice = _mm256_broadcastsi128_si256(load<__m128i>(table));
  return bits_as<Words>(_mm256_shuffle_epi8(twice, bits_as<__m256i>(codes)));
#elif defined(__aarch64__)
  return bits_as<Words>(vqtbl1q_s8(vld1q_s8(table), bits_as<uint8x16_t>(codes)));
#else
  Bytes bytes = bits_as<Bytes>(codes);
  for (int i = 0; i < 4 * kLanes; i++) bytes[i] = table[bytes[i]];
  return bits_as<Words>(bytes);
#endif
}

INLINE Floats load_bf16(const void* from) { return bits_as<Floats>(widen(from) << 16); }

INLINE Floats load_f16(const void* from) {
#if defined(__AVX2__)
  return _mm256_cvtph_ps(load<__m128i>(from));
#else
  const Words half = widen(from), magnitude = half & 0x7fff;
  const Words normal = (magnitude << 13) + (112u << 23);
  const Words denormal = bits_as<Words>(to_floats(bits_as<Ints>(magnitude)) * 0x1p-24f);
  const Words finite = magnitude < 0x400 ? denormal : normal;
  return bits_as<Floats>((magnitude < 0x7c00 ? finite : normal | 0x7f800000u) | (half >> 15 << 31));
#endif
}

// Both round to nearest even.
INLINE Shorts to_bf16(Floats x) {
  const Words bits = bits_as<Words>(x);
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(x == x ? rounded : bits >> 16 | 0x40, Shorts);
}

INLINE Shorts to_f16(Floats x) {
#if defined(__AVX2__)
  return bits_as<Shorts>(_mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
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
