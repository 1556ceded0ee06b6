// Batched a @ b.T with a fused epilogue, for matrices with any strides.
#include "epilogue.h"
#include "product.h"
#include "tensors.h"

namespace greta {

// Packs b[columns][depth] into panel[depth][kPanel]. If the depth is contiguous, as in a plain
// weight, it transposes kLanes x kLanes squares in registers.
static void fill_panel(float (*panel)[kPanel], Elements from, const Matrices& b, size_t columns,
                       size_t depth) {
  for (size_t c = 0; c < columns; c += kLanes) {
    size_t k = 0;
    for (; b.column_stride == 1 && c + kLanes <= columns && k + kLanes <= depth; k += kLanes) {
      Floats square[kLanes];
      UNROLL for (int i = 0; i < kLanes; i++) square[i] = from.read((c + i) * b.row_stride + k);
      transpose(square);
      UNROLL for (int i = 0; i < kLanes; i++) store(&panel[k + i][c], square[i]);
    }
    for (; k < depth; k++) {
      const size_t at = c * b.row_stride + k * b.column_stride;
      store(&panel[k][c], from.gather(at, b.row_stride, columns - c));
    }
  }
}

KERNEL(gemm, GemmArguments, task) {
  const size_t panels = tiles(a.columns, kPanel), row_tiles = tiles(a.m, kTileRows);
  const size_t batch = task / panels / row_tiles;
  const size_t first_row = task / panels % row_tiles * kTileRows,
               first_column = task % panels * kPanel;
  const size_t rows = std::min<size_t>(kTileRows, a.m - first_row);
  const size_t columns = std::min<size_t>(kPanel, a.columns - first_column);
  const Elements left = a.a[batch] + first_row * a.a.row_stride;
  const Elements right = a.b[batch] + first_column * a.b.row_stride;

  alignas(64) Sums sums;
  alignas(64) float x[kTileRows][kDepth], panel[kDepth][kPanel] = {};
  std::memset(sums, 0, rows * sizeof sums[0]);
  for (size_t start = 0; start < a.depth; start += kDepth) {
    const size_t depth = std::min<size_t>(kDepth, a.depth - start);
    for (size_t r = 0; r < rows; r++) {
      for (size_t k = 0; k < depth; k += kLanes) {
        const size_t at = r * a.a.row_stride + (start + k) * a.a.column_stride;
        store(&x[r][k], left.gather(at, a.a.column_stride, depth - k));
      }
    }
    fill_panel(panel, right + start * a.b.column_stride, a.b, columns, depth);
    multiply(Strided{x[0], kDepth}, rows, panel[0], depth, sums[0]);
  }

  const Epilogue epilogue{a.epilogue, a.operands, a.out, a.columns, false, a.by_row};
  epilogue.finish(sums[0], nullptr, rows, Evenly{{batch * a.m + first_row, first_column}, {1, 0}});
}

}  // namespace greta
