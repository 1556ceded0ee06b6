// Rows of x times a weight, and times an up weight if there is one. x's elements are Input<Format>.
#include "linear.h"

#include "panel.h"

namespace greta {

template <class Format>
void linear_tile(const LinearArguments& a, const LinearTile& tile, Sums* sums) {
  for (int side = 0; side < (a.up ? 2 : 1); side++) {
    const char* panel = panel_of<Format>(side ? a.up : a.weight, tile.column, a.depth);
    multiply_panel<Format>(tile.inputs<Input<Format>>(a), tile.rows, panel, a.depth, sums[side]);
  }
}

#define DEFINE(name, ...)                               \
  KERNEL(linear_##name, LinearArguments, task) {        \
    run_task<linear_tile<__VA_ARGS__>>(a, task, false); \
  }
FOR_EACH_FORMAT(DEFINE)
FOR_EACH_PAIRED_FORMAT(DEFINE)
#undef DEFINE

}  // namespace greta
