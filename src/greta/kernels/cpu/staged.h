// The left side of a quantised product: rows of 16-bit integers, with a scale for each group.
#pragma once

#include "formats.h"

namespace greta {

struct Staged {
  uint32_t pairs[kGroup / 2];  // of each four values, the even two and then the odd two
  int32_t totals[3];           // of the first half, the second, and both
  float scale;                 // a power of two, or NaN if a value was not finite

  template <int kShare>
  INLINE int32_t total(size_t k) const {
    return totals[kShare == kGroup ? 2 : k % kGroup / kShare];
  }

  INLINE Words pair(size_t k, bool odd) const { return splat_word(pairs + k % kGroup / 2 + odd); }
};

// What a row of x is made of, for a weight of that format.
template <class Format>
using Input =
    std::conditional_t<Format::kQuantised, Staged,
                       std::conditional_t<std::is_same_v<Format, PairedBF16>, uint32_t, float>>;

}  // namespace greta
