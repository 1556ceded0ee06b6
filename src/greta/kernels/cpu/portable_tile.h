// The register tile of portable matmuls, which computes one chain at a time.
#pragma once

#include "portable.h"
#include "product.h"

namespace greta::portable {

// The pairwise sum of the chains, kept like a binary counter: level i holds the sum of 2^i finished
// chains.
struct Tree {
  alignas(64) Sums levels[5];

  // How to finish a chain: add level i for each bit i of `joins`, and store the result at `to`.
  struct Step {
    unsigned joins;
    float* to;
  };

  INLINE Step after(unsigned chain, unsigned chains, Sums result) {
    if (chain + 1 == chains) return {chain, result[0]};
    return {chain & ~(chain + 1), levels[__builtin_ctz(~chain)][0]};
  }

  template <int kRows>
  INLINE void finish(Floats (&sum)[kRows][2], size_t at, Step step) const {
    for (unsigned joins = step.joins; joins; joins &= joins - 1) {
      const float* level = levels[__builtin_ctz(joins)][0] + at;
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int v = 0; v < 2; v++) sum[r][v] += load(level + r * kPanel + v * kLanes);
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < 2; v++) store(step.to + at + r * kPanel + v * kLanes, sum[r][v]);
    }
  }
};

// Computes x[rows][runs * kRun] @ panel[runs * kRun][kPanel], starting from the accumulators `from`
// unless that is null, and then applies `step`.
template <bool kExact, class Inputs>
__attribute__((noinline)) void extend(Inputs x, size_t rows, const float* panel, size_t runs,
                                      const float* from, const Tree& tree, Tree::Step step) {
  each_tile(rows, [&](size_t row, auto tile) __attribute__((always_inline)) {
    constexpr int kRows = tile;
    NO_UNROLL for (int column = 0; column < kPanel; column += 2 * kLanes) {
      const size_t at = row * kPanel + column;
      Floats sum[kRows][2];
      UNROLL for (int r = 0; r < kRows; r++) {
        UNROLL for (int v = 0; v < 2; v++) {
          sum[r][v] = from ? load(from + at + r * kPanel + v * kLanes) : Floats{};
        }
      }
      for (size_t first = 0; first < runs * kRun; first += 4) {
        UNROLL for (size_t k = first; k < first + 4; k++) {
          const float* w = panel + k * kPanel + column;
          const Floats left = load(w), right = load(w + kLanes);
          UNROLL for (int r = 0; r < kRows; r++) {
            const Floats value = splat(x(row + r)[k]);
            sum[r][0] = add_product<kExact>(value, left, sum[r][0]);
            sum[r][1] = add_product<kExact>(value, right, sum[r][1]);
          }
        }
      }
      tree.finish(sum, at, step);
    }
  });
}

}  // namespace greta::portable
