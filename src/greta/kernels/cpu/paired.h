// Rows of bfloat16 times one panel of a bfloat16 weight, by VDPBF16PS: two inputs per instruction.
//
// Each output is one chain over the pairs in ascending order, whatever the number of rows.
#pragma once

#include "staged.h"

namespace greta {

#if defined(GRETA_AVX512)
#define FOR_EACH_PAIRED_FORMAT(DO) DO(paired_bf16, PairedBF16)

// The packed weight is already what the instruction takes, so nothing is unpacked.
template <class Inputs>
void multiply_pairs(Inputs x, size_t rows, const char* panel, size_t depth, Sums sums) {
  constexpr size_t kPairBytes = kPanel * sizeof(uint32_t);
  const size_t pairs = tiles(depth, kGroup) * kGroup / 2;
  each_tile(rows, [&](size_t row, auto tile) {
    constexpr int kRows = tile;
    // The first row tile prefetches ahead in this panel. The others each prefetch part of the next.
    const char* wanted = panel + (row ? pairs * kPairBytes * (rows + row) / rows : kStreamAhead);
    const size_t step = row ? kPairBytes * kRows / rows : kPairBytes;
    Floats sum[kRows][kPanelVectors];
    UNROLL for (int r = 0; r < kRows; r++) sum[r][0] = sum[r][1] = Floats{};
    for (size_t i = 0; i < pairs; i++, wanted += step) {
      __builtin_prefetch(wanted);
      __builtin_prefetch(wanted + 64);
      const char* w = panel + i * kPairBytes;
      const Words left = load<Words>(w), right = load<Words>(w + sizeof(Words));
      UNROLL for (int r = 0; r < kRows; r++) {
        const Words pair = splat_word(x(row + r) + i);
        sum[r][0] = dot_bf16(pair, left, sum[r][0]);
        sum[r][1] = dot_bf16(pair, right, sum[r][1]);
      }
    }
    UNROLL for (int r = 0; r < kRows; r++) {
      UNROLL for (int v = 0; v < kPanelVectors; v++) store(sums[row + r] + v * kLanes, sum[r][v]);
    }
  });
}
#else
#define FOR_EACH_PAIRED_FORMAT(DO)
#endif

}  // namespace greta
