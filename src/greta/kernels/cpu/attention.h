// What the attention kernels share.
#pragma once

#include "product.h"
#include "tensors.h"

namespace greta {

constexpr int kNarrow = 256, kMaxDim = 576;  // as in intents/attention.py

// The keys from `begin` up to `end`.
struct Range {
  int32_t begin, end;
};

// A tile of queries that share one KV head. Each row is a (token, query head) pair. In decode, the
// tile may span several batch entries that are consecutive tokens of one sequence.
struct Queries {
  const AttentionArguments& a;
  size_t group, first_batch, kv_head, first_row, rows;
  size_t last_batch;  // This entry's page table covers the keys of the whole tile.

  Queries(const AttentionArguments& a, uint32_t task) : a(a), group(a.heads / a.kv_heads) {
    const size_t row_tiles = tiles(a.tokens * group, a.tile_rows);
    first_batch = task / row_tiles / a.kv_heads * a.joined, kv_head = task / row_tiles % a.kv_heads;
    // Late tiles see the most keys, so they run first.
    first_row = (row_tiles - 1 - task % row_tiles) * a.tile_rows;
    rows = std::min<size_t>(a.tile_rows, a.tokens * group - first_row);
    last_batch = first_batch;
  }

  size_t batch(size_t r) const { return first_batch + (first_row + r) / group / a.tokens; }
  size_t token(size_t r) const { return (first_row + r) / group % a.tokens; }
  size_t head(size_t r) const { return kv_head * group + (first_row + r) % group; }

  Range visible(size_t r) const {
    const int32_t capacity = a.page_size * a.table_width;
    const int32_t length = a.lengths ? std::clamp(a.lengths[batch(r)], 0, capacity) : capacity;
    const int32_t end = length - a.tokens + token(r) + 1;
    return a.window ? Range{std::max<int32_t>(0, end - a.window), end} : Range{0, length};
  }

  Elements query(size_t r) const {
    return Elements{a.q, a.type} +
           (batch(r) * a.q_strides[0] + head(r) * a.q_strides[1] + token(r) * a.q_strides[2]);
  }

  size_t place(size_t r) const { return (batch(r) * a.tokens + token(r)) * a.heads + head(r); }
  Elements result(size_t r) const { return Elements{a.out, a.out_type} + place(r) * a.v_dim; }

  Elements mask(size_t r) const {
    const uint32_t* strides = a.mask_strides;
    return Elements{a.mask, a.mask_type} +
           (batch(r) * strides[0] + head(r) * strides[1] + token(r) * strides[2]);
  }
};

// The location of a key and its value in the pools. Keys outside `wanted` read as zero, because
// unused cache slots may hold anything. A wanted key on an invalid page reads as NaN.
struct Slot {
  size_t at, value_at;
  bool present;
  float absent;

  Slot() = default;
  INLINE Slot(const AttentionArguments& a, const Queries& tile, int32_t key, Range wanted) {
    const bool used = key >= wanted.begin && key < wanted.end;
    const uint32_t page = used && a.page_table
                              ? a.page_table[tile.last_batch * a.table_width + key / a.page_size]
                              : tile.last_batch;
    const size_t slot = key % a.page_size;
    const auto by = [&](const uint32_t* strides) {
      return size_t{page} * strides[0] + tile.kv_head * strides[1] + slot * strides[2];
    };
    at = by(a.k_strides), value_at = by(a.v_strides);
    present = used && page < a.pages;
    absent = used && !present ? NAN : 0.f;
  }

  INLINE void prefetch(const AttentionArguments& a) const {
    const size_t size = Elements{a.k, a.kv_type}.size();
    for (size_t byte = 0; present && byte < std::min(a.dim, a.v_dim) * size; byte += 64) {
      __builtin_prefetch(a.k + at * size + byte);
      __builtin_prefetch(a.v + value_at * size + byte);
    }
  }

  INLINE Floats key(const AttentionArguments& a, size_t d) const {
    return present && d < a.dim ? Elements{a.k, a.kv_type}.read(at + d, a.dim - d) : splat(absent);
  }

  INLINE Floats value(const AttentionArguments& a, size_t d) const {
    if (!present || d >= a.v_dim) return splat(absent);
    return Elements{a.v, a.kv_type}.read(value_at + d, a.v_dim - d);
  }
};

}  // namespace greta
