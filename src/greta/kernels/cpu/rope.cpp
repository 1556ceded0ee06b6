// RoPE of q and k, and the write of k and v to the cache. A task is a token.
#include "cache_codes.h"
#include "portable.h"

namespace greta {

template <bool kPortable>
INLINE Floats kept(Floats x) {
  return kPortable ? portable::tidy(x) : x;
}

// Rotates `count` pairs of a head, from `pair` on.
template <bool kPortable>
INLINE void turn(const RopeArguments& a, Elements from, Elements to, size_t pair, size_t count,
                 Floats cos, Floats sin) {
  const size_t step = a.interleaved ? 2 : 1;
  const size_t first = pair * step, second = first + (a.interleaved ? 1 : a.pairs);
  const Floats low = kept<kPortable>(from.gather(first, step, count));
  const Floats high = kept<kPortable>(from.gather(second, step, count));
  to.scatter(first, step, kept<kPortable>(low * cos - high * sin), count);
  to.scatter(second, step, kept<kPortable>(high * cos + low * sin), count);
}

template <bool kPortable>
void rope(const RopeArguments& a, uint32_t task) {
  const size_t token = task;
  const int32_t position = a.positions[token];
  const uint32_t entry = position / a.page_size;
  const bool listed = position >= 0 && entry < a.table_width;
  const uint32_t page = listed ? a.page_table[token / a.tokens * a.table_width + entry] : a.pages;

  const size_t stored_heads = page < a.pages ? a.kv_heads : 0;
  const auto slot = [&](size_t head) {
    return ((size_t{page} * a.kv_heads + head) * a.page_size + position % a.page_size) * a.dim;
  };
  const auto staged = [&](size_t head) {
    return floats(a.staged_keys) + (token * a.kv_heads + head) * a.dim;
  };
  const auto value = [&](size_t head) {
    return Elements{a.v, a.type} + (token * a.v_stride + head * a.dim);
  };

  // Calls `move(from, to, turned)` for each head, whose first `turned` values are to be rotated.
  const auto each_head = [&](auto move) {
    for (size_t head = 0; head < a.heads; head++) {
      move(Elements{a.q, a.type} + (token * a.q_stride + head * a.dim),
           Elements{a.out, a.out_type} + (token * a.heads + head) * a.dim, 2 * a.pairs);
    }
    for (size_t head = 0; head < stored_heads; head++) {
      move(Elements{a.k, a.type} + (token * a.k_stride + head * a.dim),
           a.key_scales ? staged(head) : Elements{a.keys, a.cache_type} + slot(head), 2 * a.pairs);
      if (!a.v || a.value_scales) continue;
      move(value(head), Elements{a.values, a.cache_type} + slot(head), 0);
    }
  };

  for (size_t pair = 0; pair < a.pairs; pair += kLanes) {
    const size_t count = std::min<size_t>(a.pairs - pair, kLanes);
    Floats cos{}, sin{};
    if constexpr (kPortable) {
      Words turns{};
      for (size_t i = 0; i < count; i++) turns[i] = a.turns[pair + i] * position >> 32;
      portable::unit_circle(turns, cos, sin);
      const float scale = portable::tidy(a.scale);
      cos = portable::tidy(cos * scale), sin = portable::tidy(sin * scale);
    } else {
      for (size_t i = 0; i < count; i++) {
        const double angle = static_cast<int64_t>(a.turns[pair + i] * position) * (M_PI * 0x1p-63);
        cos[i] = a.scale * std::cos(angle);
        sin[i] = a.scale * std::sin(angle);
      }
    }
    each_head([&](Elements from, Elements to, size_t turned) {
      if (turned) turn<kPortable>(a, from, to, pair, count, cos, sin);
    });
  }
  each_head([&](Elements from, Elements to, size_t turned) {
    for (size_t d = turned; d < a.dim; d += kLanes) {
      to.write(d, kept<kPortable>(from.read(d, a.dim - d)), a.dim - d);
    }
  });

  for (size_t head = 0; a.key_scales && head < stored_heads; head++) {
    for (size_t d = 0; d < a.dim; d += CacheCodes::kGroup) {
      const size_t at = slot(head) + d;
      (CacheCodes{a.keys, a.key_scales} + at).write_group(staged(head) + d);
      if (a.v) (CacheCodes{a.values, a.value_scales} + at).write_group(value(head) + d);
    }
  }
}

KERNEL(rope, RopeArguments, task) { rope<false>(a, task); }
KERNEL(portable_rope, RopeArguments, task) { rope<true>(a, task); }

}  // namespace greta
