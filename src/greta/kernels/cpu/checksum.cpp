// The XOR of each row's words. It is memory-bound, so it measures read bandwidth.
#include "tensors.h"

namespace greta {

KERNEL(checksum, ChecksumArguments, row) {
  constexpr int kLine = 16, kAhead = 512;  // words
  const uint32_t* x = a.x + size_t{row} * a.words;
  Words folded{};
  for (size_t at = 0; at < a.words; at += kLine) {
    __builtin_prefetch(x + at + kAhead);
    UNROLL for (int i = 0; i < kLine; i += kLanes) folded ^= load<Words>(x + at + i);
  }
  a.out[row] = 0;
  for (int i = 0; i < kLanes; i++) a.out[row] ^= folded[i];
}

}  // namespace greta
