// What the linear kernels share.
#pragma once

#include "activations.h"
#include "product.h"
#include "tensors.h"

namespace greta {

struct LinearArguments {
  Rows x, out, residual;  // x is made of Input<Format>
  const char *weight, *up;
  const float *norm, *scale, *bias;  // The planner applies a norm beforehand.
  uint32_t rows, columns, depth;
  Activation activation;
  float alpha, eps;
  uint32_t runs;  // into how many tasks the panels are cut
};

// A tile of rows, times one panel.
struct LinearTile {
  size_t row, column, rows;

  template <class T>
  Strided<T> inputs(const LinearArguments& a) const {
    return {reinterpret_cast<const T*>(a.x[row].address), a.x.stride * a.x[0].size() / sizeof(T)};
  }
};

template <auto kTile>
INLINE void run_task(const LinearArguments& a, uint32_t task) {
  const size_t panels = tiles(a.columns, kPanel), run = task % a.runs;
  const size_t row = size_t{task} / a.runs * kTileRows;
  for (size_t panel = run * panels / a.runs; panel < (run + 1) * panels / a.runs; panel++) {
    kTile(a, {row, panel * kPanel, std::min<size_t>(kTileRows, a.rows - row)});
  }
}

}  // namespace greta
