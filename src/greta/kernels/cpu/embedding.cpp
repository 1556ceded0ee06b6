// Embedding lookup. A task handles one id, and a launch handles one segment of the table.
#include "formats.h"
#include "tensors.h"

namespace greta {

// `read(row, d, count)` gives a vector of the segment's row, with d ascending.
template <class Read>
INLINE void embed(const EmbeddingArguments& a, uint32_t task, Read read) {
  const uint64_t id = a.ids[task].integer(0);
  const bool known = id < a.vocabulary;
  if (known && (id < a.start || id >= a.stop)) return;
  for (size_t d = 0; d < a.dim; d += kLanes) {
    a.out[task].write(d, known ? read(id - a.start, d, a.dim - d) : splat(NAN), a.dim - d);
  }
}

template <class Format>
void embed_packed(const EmbeddingArguments& a, uint32_t task) {
  static_assert(Format::kSubBlock % kLanes == 0);
  embed(a, task, [&](size_t row, size_t d, size_t) {
    const char* panel = panel_of<Format>(a.table.address, row, a.dim);
    const Format vector(panel, d, row % kPanel / kLanes * kLanes);
    Floats values{};
    NO_UNROLL for (int i = 0; i < kLanes; i++) {
      values[i] = vector.at(d + i / 4 * 4, i % 4)[row % kLanes];
    }
    return values;
  });
}

KERNEL(embedding_tensor, EmbeddingArguments, task) {
  embed(a, task, [&](size_t row, size_t d, size_t count) { return a.table[row].read(d, count); });
}

#define DEFINE(name, ...) \
  KERNEL(embedding_##name, EmbeddingArguments, task) { embed_packed<__VA_ARGS__>(a, task); }
FOR_EACH_FORMAT(DEFINE)
#undef DEFINE

}  // namespace greta
