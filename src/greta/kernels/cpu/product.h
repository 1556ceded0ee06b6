// The register-tiled float32 microkernel, and the tile sizes of every matmul.
//
// SIMD lanes run along N, never along K. So each output is one chain of multiply-adds in ascending
// order, whatever the number of rows, the blocking or the vector width.
#pragma once

#include <type_traits>

#include "simd.h"

namespace greta {

constexpr int kPanel = 32;     // outputs per panel
constexpr int kTileRows = 96;  // rows per task
constexpr int kDepth = 128;    // inputs unpacked at a time, to stay in the L1 cache
constexpr int kPanelVectors = kPanel / kLanes;
// Each row takes two accumulators. This leaves enough of the 32 or 16 registers for the operands.
constexpr int kRegisterRows = kLanes == 16 ? 12 : 6;

using Sums = float[kTileRows][kPanel];

template <bool kFused>
INLINE Floats add_product(Floats a, Floats b, Floats sum) {
  return kFused ? madd(a, b, sum) : a * b + sum;
}

// A matmul's input rows, `stride` elements apart.
template <class T>
struct Strided {
  const T* first;
  size_t stride;

  INLINE const T* operator()(size_t row) const { return first + row * stride; }
  INLINE Strided from(size_t row, size_t k) const { return {first + row * stride + k, stride}; }
};
template <class T>
Strided(const T*, size_t) -> Strided<T>;

// Calls `tile(row, count)` for row tiles that fit in registers. `count` is a compile-time constant.
template <int kRows = kRegisterRows, class Tile>
INLINE void each_tile(size_t rows, Tile tile, size_t row = 0) {
  for (; row + kRows <= rows; row += kRows) tile(row, std::integral_constant<int, kRows>());
  if constexpr (kRows > 1)
    each_tile<(kRows > 8 ? 8 : kRows > 4 ? kRows - 2 : kRows - 1)>(rows, tile, row);
}

template <int kRows, class Inputs>
INLINE void multiply_rows(Inputs x, const float* panel, size_t depth, float* sums,
                          size_t sums_stride) {
  for (int column = 0; column < kPanel; column += 2 * kLanes) {
    Floats sum[kRows][2];
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < 2; v++) sum[r][v] =
          load(sums + r * sums_stride + column + v * kLanes);
    }
    UNROLL_HOT for (size_t k = 0; k < depth; k++) {
      const float* w = panel + k * kPanel + column;
      const Floats left = load(w), right = load(w + kLanes);
      UNROLL for (int r = 0; r < kRows; r++) {
        const Floats value = splat(x(r)[k]);
        sum[r][0] = madd(value, left, sum[r][0]);
        sum[r][1] = madd(value, right, sum[r][1]);
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < 2; v++)
          store(sums + r * sums_stride + column + v * kLanes, sum[r][v]);
    }
  }
}

// sums[rows][kPanel] += x[rows][depth] @ panel[depth][kPanel]
template <class Inputs>
void multiply(Inputs x, size_t rows, const float* panel, size_t depth, float* sums,
              size_t sums_stride = kPanel) {
  each_tile(rows, [&](size_t row, auto count) {
    multiply_rows<count>(x.from(row, 0), panel, depth, sums + row * sums_stride, sums_stride);
  });
}

}  // namespace greta
