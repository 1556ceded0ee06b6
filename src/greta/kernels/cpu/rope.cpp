// RoPE of q and k, and the write of k and v to the cache. A task is a token.
#include "tensors.h"

namespace greta {

struct RopeArguments {
  char *q, *k, *v, *out, *keys, *values;
  const int32_t* positions;
  const uint64_t* turns;  // each pair's frequency, in 2^-64 of a turn
  const int32_t* page_table;
  uint32_t q_stride, k_stride, v_stride;
  DType type, out_type, cache_type;
  uint32_t heads, kv_heads, dim, tokens, page_size, table_width, pages;
};

KERNEL greta_rope(const RopeArguments& a, uint32_t task) {
  const size_t token = task, pairs = a.dim / 2;
  const int32_t position = a.positions[token];
  const uint32_t entry = position / a.page_size;
  const bool listed = position >= 0 && entry < a.table_width;
  const uint32_t page = listed ? a.page_table[token / a.tokens * a.table_width + entry] : a.pages;

  for (size_t pair = 0; pair < pairs; pair += kLanes) {
    const size_t count = pairs - pair;
    Floats cos{}, sin{};
    for (size_t i = 0; i < std::min<size_t>(count, kLanes); i++) {
      const double angle = static_cast<int64_t>(a.turns[pair + i] * position) * (M_PI * 0x1p-63);
      cos[i] = std::cos(angle);
      sin[i] = std::sin(angle);
    }
    const auto move = [&](Elements from, Elements to, bool turn) {
      const Floats low = from.read(pair, count), high = from.read(pairs + pair, count);
      to.write(pair, turn ? low * cos - high * sin : low, count);
      to.write(pairs + pair, turn ? high * cos + low * sin : high, count);
    };

    for (size_t head = 0; head < a.heads; head++) {
      move(Elements{a.q, a.type} + (token * a.q_stride + head * a.dim),
           Elements{a.out, a.out_type} + (token * a.heads + head) * a.dim, true);
    }
    for (size_t head = 0; page < a.pages && head < a.kv_heads; head++) {
      const size_t slot =
          ((size_t{page} * a.kv_heads + head) * a.page_size + position % a.page_size) * a.dim;
      move(Elements{a.k, a.type} + (token * a.k_stride + head * a.dim),
           Elements{a.keys, a.cache_type} + slot, true);
      move(Elements{a.v, a.type} + (token * a.v_stride + head * a.dim),
           Elements{a.values, a.cache_type} + slot, false);
    }
  }
}

}  // namespace greta
