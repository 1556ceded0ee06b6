// out = activation(alpha * scale * x @ weight.T + bias) * (x @ up.T) + residual
#include "linear.h"

#include "panel.h"

namespace greta {

template <class Format>
void linear_tile(const LinearArguments& a, const LinearTile& tile) {
  const auto x = tile.inputs<Input<Format>>(a);

  const auto product = [&](const char* weight, Sums sums) {
    multiply_panel<Format>(x, tile.rows, panel_of<Format>(weight, tile.column, a.depth), a.depth,
                           sums);
  };
  alignas(64) Sums sums, up;
  product(a.weight, sums);
  if (a.up) product(a.up, up);

  for (size_t r = 0; r < tile.rows; r++) {
    for (size_t c = 0; c < kPanel && tile.column + c < a.columns; c += kLanes) {
      const size_t row = tile.row + r, column = tile.column + c, count = a.columns - column;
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

#define DEFINE(name, ...)                                               \
  KERNEL greta_linear_##name(const LinearArguments& a, uint32_t task) { \
    run_task<linear_tile<__VA_ARGS__>>(a, task);                        \
  }
FOR_EACH_FORMAT(DEFINE)
FOR_EACH_PAIRED_FORMAT(DEFINE)
#undef DEFINE

}  // namespace greta
