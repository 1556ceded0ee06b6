// What the linear kernels share.
#pragma once

#include "epilogue.h"

namespace greta {

// A tile of rows, times one panel.
struct LinearTile {
  size_t row, column, rows;

  template <class T>
  Strided<T> inputs(const LinearArguments& a) const {
    return {reinterpret_cast<const T*>(a.x[row].address), a.x.stride * a.x[0].size() / sizeof(T)};
  }
};

// The first panel of a run, which is one task's consecutive panels. Later runs are shorter, so that
// threads finish together even if their speeds differ.
INLINE size_t first_panel(size_t run, size_t runs, size_t panels) {
  const size_t spare = panels - runs, left = runs - run;
  return run + spare - spare * left / runs * left / runs;
}

// `kTile(a, tile, sums)` writes the weight's accumulators to sums[0], and the up weight's to
// sums[1].
template <auto kTile>
INLINE void run_task(const LinearArguments& a, uint32_t task, bool portable) {
  const size_t panels = tiles(a.columns, kPanel), run = task % a.runs;
  const size_t row = size_t{task} / a.runs * kTileRows;
  const size_t rows = std::min<size_t>(kTileRows, a.rows - row);
  const size_t end = first_panel(run + 1, a.runs, panels);
  const Epilogue epilogue{a.epilogue, a.operands, a.out, a.columns, portable, a.by_row};
  alignas(64) Sums sums[2];
  // With one row, several panels share an epilogue call: one strip would not amortise its overhead.
  alignas(64) float waiting[2][Epilogue::kStrips][kPanel];
  size_t count = 0;
  for (size_t panel = first_panel(run, a.runs, panels); panel < end; panel++) {
    kTile(a, {row, panel * kPanel, rows}, sums);
    if (rows > 1) {
      epilogue.finish(sums[0][0], sums[1][0], rows, Evenly{{row, panel * kPanel}, {1, 0}});
      continue;
    }
    for (int side = 0; side < (a.up ? 2 : 1); side++) {
      std::memcpy(waiting[side][count], sums[side][0], sizeof waiting[0][0]);
    }
    if (++count == Epilogue::kStrips || panel + 1 == end) {
      const Evenly places{{row, (panel + 1 - count) * kPanel}, {0, kPanel}};
      epilogue.finish(waiting[0][0], waiting[1][0], count, places);
      count = 0;
    }
  }
}

}  // namespace greta
