// out = activation(alpha * scale * x @ weight.T + bias) * (x @ up.T) + residual
#include "activations.h"
#include "panel.h"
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

template <class Format>
void linear_tile(const LinearArguments& a, size_t first_row, size_t first_column) {
  const size_t rows = std::min<size_t>(kTileRows, a.rows - first_row);
  const auto* first = reinterpret_cast<const Input<Format>*>(a.x[first_row].address);
  const Strided x{first, a.x.stride * a.x[0].size() / sizeof *first};

  const auto product = [&](const char* weight, Sums sums) {
    multiply_panel<Format>(x, rows, panel_of<Format>(weight, first_column, a.depth), a.depth, sums);
  };
  alignas(64) Sums sums, up;
  product(a.weight, sums);
  if (a.up) product(a.up, up);

  for (size_t r = 0; r < rows; r++) {
    for (size_t c = 0; c < kPanel && first_column + c < a.columns; c += kLanes) {
      const size_t row = first_row + r, column = first_column + c, count = a.columns - column;
      Floats y = load(&sums[r][c]) * a.alpha;
      if (a.scale) y *= floats(a.scale).read(column, count);
      if (a.bias) y += floats(a.bias).read(column, count);
      y = activate(a.activation, y);
      if (a.up) y *= load(&up[r][c]);
      if (a.residual.address) y += a.residual[row].read(column, count);
      a.out[row].write(column, y, count);
    }
  }
}

template <class Format>
void linear(const LinearArguments& a, uint32_t task) {
  const size_t panels = tiles(a.columns, kPanel), run = task % a.runs;
  for (size_t panel = run * panels / a.runs; panel < (run + 1) * panels / a.runs; panel++) {
    linear_tile<Format>(a, size_t{task} / a.runs * kTileRows, panel * kPanel);
  }
}

#define DEFINE(name, ...)                                               \
  KERNEL greta_linear_##name(const LinearArguments& a, uint32_t task) { \
    linear<__VA_ARGS__>(a, task);                                       \
  }
FOR_EACH_FORMAT(DEFINE)
#undef DEFINE

}  // namespace greta
