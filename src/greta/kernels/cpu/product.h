// The register tile under every product.
//
// Lanes run along the output, never along the sum. So each output is one chain of multiply-adds in
// ascending order, whatever the number of rows, the blocking or the vector width.
#pragma once

#include "simd.h"

namespace greta {

constexpr int kPanel = 32;     // the outputs of a task
constexpr int kTileRows = 96;  // and its rows
constexpr int kDepth = 128;    // how much of the sum is unpacked at a time, to stay in the L1 cache
constexpr int kPanelVectors = kPanel / kLanes;

using Sums = float[kTileRows][kPanel];

// Rows of a product's left side that lie `stride` apart.
struct Strided {
  const float* first;
  size_t stride;

  INLINE const float* operator()(size_t row) const { return first + row * stride; }
  INLINE Strided from(size_t row, size_t k) const { return {first + row * stride + k, stride}; }
};

template <int kRows, class Inputs>
INLINE void multiply_rows(Inputs x, const float* panel, size_t depth, float* sums,
                          size_t sums_stride) {
  for (int column = 0; column < kPanel; column += 2 * kLanes) {
    Floats sum[kRows][2];
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < 2; v++) sum[r][v] =
          load(sums + r * sums_stride + column + v * kLanes);
    }
    _Pragma("GCC unroll 4") for (size_t k = 0; k < depth; k++) {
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
  // Six rows of two vectors leave, of 16 registers, just those that the operands need.
  for (; rows >= 6; rows -= 6, x = x.from(6, 0), sums += 6 * sums_stride) {
    multiply_rows<6>(x, panel, depth, sums, sums_stride);
  }
  switch (rows) {
    case 1: return multiply_rows<1>(x, panel, depth, sums, sums_stride);
    case 2: return multiply_rows<2>(x, panel, depth, sums, sums_stride);
    case 3: return multiply_rows<3>(x, panel, depth, sums, sums_stride);
    case 4: return multiply_rows<4>(x, panel, depth, sums, sums_stride);
    case 5: return multiply_rows<5>(x, panel, depth, sums, sums_stride);
  }
}

}  // namespace greta
