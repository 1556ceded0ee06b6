// What the default and portable MoE kernels share. A pair is a token and one expert that it chose.
#pragma once

#include <numeric>

#include "epilogue.h"
#include "product.h"

namespace greta {

constexpr int kMaxExperts = 1024;

INLINE float as_ranked(float key) { return std::isnan(key) ? INFINITY : key; }

// Puts the indices of the `wanted` highest keys first in `order`. Ties go to the lower index.
inline void rank(const float* keys, size_t count, size_t wanted, int32_t* order) {
  std::iota(order, order + count, 0);
  std::partial_sort(order, order + wanted, order + count, [&](int32_t i, int32_t j) {
    return keys[i] != keys[j] ? keys[i] > keys[j] : i < j;
  });
}

inline void keep_best_groups(const RouteArguments& a, float* keys) {
  const size_t size = a.experts / a.groups;
  float sums[kMaxExperts];
  int32_t order[kMaxExperts];
  for (size_t g = 0; g < a.groups; g++) {
    rank(keys + g * size, size, 2, order);
    sums[g] = as_ranked(keys[g * size + order[0]] + keys[g * size + order[1]]);
  }
  rank(sums, a.groups, a.top_groups, order);
  for (size_t r = a.top_groups; r < a.groups; r++) {
    std::fill_n(keys + order[r] * size, size, -INFINITY);
  }
}

// Sorts the best max(rivals, top_k) experts to the front of `ranked`, and overwrites `keys`.
inline void rank_experts(const RouteArguments& a, float* keys, int32_t* ranked) {
  std::transform(keys, keys + a.experts, keys, [](float key) { return as_ranked(key); });
  if (a.top_groups < a.groups) keep_best_groups(a, keys);
  rank(keys, a.experts, std::max(a.rivals, a.top_k), ranked);
}

// A matmul's input rows, given as a list of pointers.
template <class T>
struct Gathered {
  const T* const* rows;
  size_t start;

  INLINE const T* operator()(size_t row) const { return rows[row] + start; }
  INLINE Gathered from(size_t row, size_t k) const { return {rows + row, start + k}; }
};

// Multiplies the rows with the panel of a weight that starts at `column`.
template <class T>
using PanelProduct = void (*)(Gathered<T> x, size_t rows, const char* weight, size_t column,
                              size_t depth, Sums sums);

// A task computes one panel of one expert, for all the pairs that chose that expert. With fewer
// pairs than experts, tasks are indexed by pair instead, and only an expert's first pair does the
// work.
template <class T>
__attribute__((noinline)) void run_expert_task(const ExpertLinearArguments& a, uint32_t task,
                                               PanelProduct<T> multiply, bool portable) {
  const size_t panels = tiles(a.columns, kPanel);
  const size_t slot = task / panels, first_column = task % panels * kPanel;
  const uint32_t expert = a.rows < a.experts ? a.choices[slot] : slot;
  if (a.rows < a.experts && std::count(a.choices, a.choices + slot, expert)) return;

  for (size_t next = 0; next < a.rows;) {
    size_t pairs[kTileRows], rows = 0;
    const T* x[kTileRows];
    for (; next < a.rows && rows < kTileRows; next++) {
      if (a.choices[next] != expert) continue;
      x[rows] = reinterpret_cast<const T*>(a.x[next / a.fan].address);
      pairs[rows++] = next;
    }
    if (rows == 0) return;

    const auto product = [&](const char* weight, Sums sums) {
      multiply({x, 0}, rows, weight + expert * a.expert_bytes, first_column, a.depth, sums);
    };
    alignas(64) Sums sums[2];
    product(a.weight, sums[0]);
    if (a.up) product(a.up, sums[1]);
    const Epilogue epilogue{a.epilogue, a.operands, a.out, a.columns, portable, 0};
    epilogue.finish(sums[0][0], sums[1][0], rows, Listed{pairs, first_column});
  }
}

}  // namespace greta
