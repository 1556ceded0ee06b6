// out = activation(alpha * scale * x @ weight.T + bias) * (x @ up.T) + residual
#include "activations.h"
#include "formats.h"
#include "tensors.h"

namespace greta {

struct LinearArguments {
  Rows x, out, residual;  // x is float32
  const char *weight, *up;
  const float *norm, *scale, *bias;  // The planner applies a norm beforehand.
  uint32_t rows, columns, depth;
  Activation activation;
  float alpha, eps;
};

// How far ahead to ask for weights. The hardware's own prefetch stops at every page.
constexpr int kPrefetchBytes = 2048;

// One row is bound by memory, so weights go straight from the decoder into the sums.
template <class Format>
void stream_panel(const float* x, const char* block, size_t depth, float* sums) {
  constexpr int kStep = 4;  // inputs that every format decodes from whole words
  Floats sum[kPanelVectors] = {};
  const auto add = [&](int k) __attribute__((always_inline)) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      sum[v] = madd(splat(x[k]), Format::at(block, k, v * kLanes), sum[v]);
    }
  };
  for (; depth >= kGroup; depth -= kGroup, x += kGroup, block += Format::kBytes) {
    _Pragma("GCC unroll 1") for (int step = 0; step < kGroup / kStep; step++) {
      constexpr int kStepBytes = Format::kBytes / (kGroup / kStep);
      UNROLL for (int line = 0; line < kStepBytes; line += 64) {
        __builtin_prefetch(block + step * kStepBytes + line + kPrefetchBytes);
      }
      UNROLL for (int k = 0; k < kStep; k++) add(step * kStep + k);
    }
  }
  for (size_t k = 0; k < depth; k++) add(k);
  UNROLL for (int v = 0; v < kPanelVectors; v++) store(sums + v * kLanes, sum[v]);
}

// More rows share one decoding of each slice of the panel. The bits are those of stream_panel.
template <class Format>
void multiply_panel(const float* x, size_t stride, size_t rows, const char* block, size_t depth,
                    Sums sums) {
  if (rows == 1) return stream_panel<Format>(x, block, depth, sums[0]);
  std::memset(sums, 0, rows * sizeof sums[0]);
  alignas(64) float slice[kDepth][kPanel];
  for (size_t start = 0; start < depth; start += kDepth) {
    const size_t count = std::min<size_t>(kDepth, depth - start);
    for (size_t group = 0; group < count; group += kGroup, block += Format::kBytes) {
      for (int line = 0; line < Format::kBytes; line += 64) {
        __builtin_prefetch(block + kDepth / kGroup * Format::kBytes + line, 0, 2);
      }
      UNROLL for (int k = 0; k < kGroup; k++) {
        for (int column = 0; column < kPanel; column += kLanes) {
          store(&slice[group + k][column], Format::at(block, k, column));
        }
      }
    }
    multiply(x + start, stride, rows, slice[0], count, sums[0]);
  }
}

template <class Format>
void linear(const LinearArguments& a, uint32_t task) {
  const size_t panels = tiles(a.columns, kPanel);
  const size_t first_row = task / panels * kTileRows, first_column = task % panels * kPanel;
  const size_t rows = std::min<size_t>(kTileRows, a.rows - first_row);
  const auto* x = reinterpret_cast<const float*>(a.x[first_row].address);

  alignas(64) Sums sums, up;
  multiply_panel<Format>(x, a.x.stride, rows, panel_of<Format>(a.weight, first_column, a.depth),
                         a.depth, sums);
  if (a.up)
    multiply_panel<Format>(x, a.x.stride, rows, panel_of<Format>(a.up, first_column, a.depth),
                           a.depth, up);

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

#define DEFINE(name, Format) \
  KERNEL greta_linear_##name(const LinearArguments& a, uint32_t task) { linear<Format>(a, task); }
FOR_EACH_FORMAT(DEFINE)

}  // namespace greta
