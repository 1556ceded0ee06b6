// Staged rows times one panel of a quantised weight.
//
// The products that share a scale are summed exactly, in integers. Those sums are then scaled and
// added to one chain in ascending order, whatever the number of rows or the vector width.
#pragma once

#include "staged.h"

namespace greta {

// Adds the kSubBlock inputs from k on to `sum`, given their integer dot products with the weight's
// levels. x's scale is a power of two, so kFused matters only for the offset's multiply-add.
template <int kSubBlock, bool kOffsets, bool kFused>
INLINE Floats add_sub_block(Floats sum, Ints dots, Floats scale, Floats offset, const Staged& x,
                            size_t k) {
  Floats part = to_floats(dots) * scale;
  if (kOffsets) part = add_product<kFused>(offset, to_floats(Ints{} + x.total<kSubBlock>(k)), part);
  return madd(part, splat(x.scale), sum);
}

// A single row is memory-bound, so decoded codes go straight into the dot products. Group i is
// added to row i mod `chains` of `chained`, and `chains` must be a power of two.
template <class Format, bool kFused = true>
__attribute__((noinline)) void stream_codes(const Staged* x, const char* panel, size_t depth,
                                            Sums chained, size_t chains) {
  constexpr int kSubBlock = Format::kSubBlock;
  for (size_t first = 0; first < depth; first += kGroup, x++) {
    prefetch<Format, kGroup>(panel, first, kStreamAhead);
    float* sums = chained[first / kGroup & (chains - 1)];
    UNROLL for (int sub = 0; sub < kGroup; sub += kSubBlock) {
      const auto vector = [&](int v) __attribute__((always_inline)) {
        return Format(panel, first + sub, v * kLanes);
      };
      Dots dots[kPanelVectors];
      UNROLL for (int k = sub; k < sub + kSubBlock; k += 4) {
        const Words even = x->pair(k, false), odd = x->pair(k, true);
        UNROLL_HOT for (int v = 0; v < kPanelVectors; v++) {
          dots[v].add(vector(v).pair(k, false), even);
          dots[v].add(vector(v).pair(k, true), odd);
        }
      }
      UNROLL_HOT for (int v = 0; v < kPanelVectors; v++) {
        const Ints levels = dots[v].total() - Format::kZero * x->total<kSubBlock>(sub);
        const Floats sum = load(sums + v * kLanes);
        store(sums + v * kLanes, add_sub_block<kSubBlock, Format::kOffsets, kFused>(
                                     sum, levels, vector(v).scale, vector(v).offset, *x, sub));
      }
    }
  }
}

// Part of a panel, decoded once for many rows.
template <int kSubBlock, bool kOffsets>
struct alignas(64) Levels {
  uint32_t pairs[kDepth / 2][kPanel];
  float scales[kDepth / kSubBlock][kPanel], offsets[kDepth / kSubBlock][kPanel];

  template <class Format>
  __attribute__((noinline)) void unpack(const char* panel, size_t start, size_t count) {
    const Words zeros = Words{} + 0x10001u * Format::kZero;
    for (size_t first = 0; first < count; first += kGroup) {
      UNROLL for (int sub = 0; sub < kGroup; sub += kSubBlock) {
        prefetch<Format, kSubBlock>(panel, start + first + sub, kSliceBytes<Format>);
        NO_UNROLL for (int column = 0; column < kPanel; column += kLanes) {
          const Format vector(panel, start + first + sub, column);
          store(&scales[(first + sub) / kSubBlock][column], vector.scale);
          store(&offsets[(first + sub) / kSubBlock][column], vector.offset);
          UNROLL for (int half = sub / 2; half < (sub + kSubBlock) / 2; half++) {
            const Pairs codes = bits_as<Pairs>(vector.pair(half / 2 * 4, half % 2));
            store(&pairs[first / 2 + half][column], codes - bits_as<Pairs>(zeros));
          }
        }
      }
    }
  }

  template <int kRows, bool kFused, class Inputs>
  INLINE void multiply_rows(Inputs x, size_t count, Sums sums) const {
    for (size_t sub = 0; sub < count; sub += kSubBlock) {
      const size_t group = sub / kGroup, within = sub % kGroup / 2;
      asm("" ::: "memory");  // Else GCC keeps a second copy of the sums, on the stack.
      NO_UNROLL for (int column = 0; column < kPanel; column += 2 * kLanes) {
        Dots dots[kRows][2];
        UNROLL_HOT for (int i = 0; i < kSubBlock / 2; i++) {
          const uint32_t* w = &pairs[sub / 2 + i][column];
          const Words left = load<Words>(w), right = load<Words>(w + kLanes);
          UNROLL for (int r = 0; r < kRows; r++) {
            const Words pair = splat_word(x(r)[group].pairs + within + i);
            dots[r][0].add(left, pair);
            dots[r][1].add(right, pair);
          }
        }
        UNROLL for (int v = 0; v < 2; v++) {
          const int at = column + v * kLanes;
          const Floats scale = load(&scales[sub / kSubBlock][at]);
          const Floats offset = load(&offsets[sub / kSubBlock][at]);
          UNROLL for (int r = 0; r < kRows; r++) {
            store(&sums[r][at],
                  add_sub_block<kSubBlock, kOffsets, kFused>(load(&sums[r][at]), dots[r][v].total(),
                                                             scale, offset, x(r)[group], sub));
          }
        }
      }
    }
  }

  template <bool kFused = true, class Inputs>
  __attribute__((noinline)) void multiply(Inputs x, size_t rows, size_t count, Sums sums) const {
    each_tile(rows, [&](size_t row, auto tile) {
      multiply_rows<tile, kFused>(x.from(row, 0), count, sums + row);
    });
  }
};

template <class Format, class Inputs>
void multiply_codes(Inputs x, size_t rows, const char* panel, size_t depth, Sums sums) {
  std::memset(sums, 0, rows * sizeof sums[0]);
  if (rows == 1) return stream_codes<Format>(x(0), panel, depth, sums, 1);
  Levels<Format::kSubBlock, Format::kOffsets> slice;
  for (size_t start = 0; start < depth; start += kDepth) {
    const size_t count = std::min<size_t>(kDepth, depth - start);
    slice.template unpack<Format>(panel, start, count);
    slice.multiply(x.from(0, start / kGroup), rows, count, sums);
  }
}

}  // namespace greta
