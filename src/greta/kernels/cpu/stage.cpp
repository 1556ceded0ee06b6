// Converts rows of floats to the forms that matmuls read. A task is a row.
#include "portable.h"
#include "staged.h"

namespace greta {

template <class Map>
INLINE void stage_groups(const StageArguments& a, uint32_t row, Map f) {
  for (size_t first = 0; first < a.depth; first += kGroup) {
    write_group(a.out[row], first, a.depth,
                [&](size_t k) { return f(a.x[row].read(k, a.depth - k)); });
  }
}

KERNEL(stage_groups, StageArguments, row) {
  stage_groups(a, row, [](Floats x) { return x; });
}

KERNEL(stage_flushed_groups, StageArguments, row) {
  stage_groups(a, row, [](Floats x) { return portable::flushed(x); });
}

// As bfloat16, with zeros up to a whole group.
KERNEL(stage_pairs, StageArguments, row) {
  auto* out = reinterpret_cast<uint16_t*>(a.out[row].address);
  for (size_t k = 0; k < tiles(a.depth, kGroup) * kGroup; k += kLanes) {
    store(out + k, to_bf16(k < a.depth ? a.x[row].read(k, a.depth - k) : Floats{}));
  }
}

}  // namespace greta
