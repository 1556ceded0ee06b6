// Rows of x times one panel of a packed weight. `x(r)` gives row r, as `Input<Format>`.
#pragma once

#include "paired.h"
#include "quantised.h"

namespace greta {

// A single row is memory-bound, so decoded weights go straight into the accumulators. `depth` must
// consist of whole groups.
template <class Format>
__attribute__((noinline)) void stream_panel(const float* x, const char* panel, size_t depth,
                                            float* sums) {
  Floats sum[kPanelVectors] = {};
  decode<Format>(panel, 0, depth, kStreamAhead,
                 [&](size_t k, int v, Floats values) __attribute__((always_inline)) {
                   sum[v] = madd(splat(x[k]), values, sum[v]);
                 });
  UNROLL for (int v = 0; v < kPanelVectors; v++) store(sums + v * kLanes, sum[v]);
}

// Up to this many rows, storing an unpacked slice would cost more than it saves.
constexpr size_t kFewRows = 16;

// For a few rows and 16-bit weights. Each row tile widens the weights again, and prefetches its
// part of the next slice.
template <class Format, class Inputs>
__attribute__((noinline)) void stream_rows(Inputs x, size_t rows, const char* panel, size_t depth,
                                           Sums sums) {
  constexpr size_t kQuadBytes = Format::kBytes / (kGroup / 4), kPasses = kPanelVectors / 2;
  for (size_t start = 0; start < depth; start += kDepth) {
    const size_t stop = std::min(depth, start + kDepth);
    const char* wanted = panel + start / 4 * kQuadBytes + kSliceBytes<Format>;
    each_tile(rows, [&](size_t row, auto tile) {
      constexpr int kRows = tile;
      const size_t step = kQuadBytes * kRows / (rows * kPasses);
      NO_UNROLL for (int column = 0; column < kPanel; column += 2 * kLanes) {
        const Format left(panel, start, column), right(panel, start, column + kLanes);
        Floats sum[kRows][2];
        UNROLL for (int r = 0; r < kRows; r++) {
          UNROLL for (int v = 0; v < 2; v++) sum[r][v] = load(&sums[row + r][column + v * kLanes]);
        }
        NO_UNROLL for (size_t k = start; k < stop; k += 4, wanted += step) {
          UNROLL for (size_t line = 0; line < kQuadBytes / kPasses; line += 64) {
            __builtin_prefetch(wanted + line);
          }
          UNROLL_HOT for (int j = 0; j < 4; j++) {
            const Floats w[2] = {left.at(k, j), right.at(k, j)};
            UNROLL for (int r = 0; r < kRows; r++) {
              const Floats value = splat(x(row + r)[k + j]);
              UNROLL for (int v = 0; v < 2; v++) sum[r][v] = madd(value, w[v], sum[r][v]);
            }
            // Without this barrier, GCC keeps a bf16 pair in a register that an accumulator needs.
            asm("" ::: "memory");
          }
        }
        UNROLL for (int r = 0; r < kRows; r++) {
          UNROLL for (int v = 0; v < 2; v++) store(&sums[row + r][column + v * kLanes], sum[r][v]);
        }
      }
    });
  }
}

// Streams the weights for few rows. Otherwise it unpacks each slice of the panel once for all the
// rows. Every path gives the same bits.
template <class Format, class Inputs>
void multiply_floats(Inputs x, size_t rows, const char* panel, size_t depth, Sums sums) {
  size_t start = 0;
  if (rows == 1) {
    start = depth / kGroup * kGroup;
    stream_panel<Format>(x(0), panel, start, sums[0]);
  } else {
    std::memset(sums, 0, rows * sizeof sums[0]);
    if constexpr (std::is_base_of_v<Plain<2>, Format>) {
      start = rows <= kFewRows ? depth / kGroup * kGroup : 0;
      stream_rows<Format>(x, rows, panel, start, sums);
    }
  }
  alignas(64) float slice[kDepth][kPanel];
  for (; start < depth; start += kDepth) {
    const size_t count = std::min<size_t>(kDepth, depth - start);
    unpack<Format>(panel, start, count, slice[0]);
    multiply(x.from(0, start), rows, slice[0], count, sums[0]);
  }
}

template <class Format, class Inputs>
INLINE void multiply_panel(Inputs x, size_t rows, const char* panel, size_t depth, Sums sums) {
  if constexpr (Format::kIntegral) {
    multiply_codes<Format>(x, rows, panel, depth, sums);
  } else if constexpr (std::is_same_v<Format, PairedBF16>) {
    multiply_pairs(x, rows, panel, depth, sums);
  } else {
    multiply_floats<Format>(x, rows, panel, depth, sums);
  }
}

}  // namespace greta
