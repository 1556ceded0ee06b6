// Norms and softmax. A task is a row.
#include "portable.h"

namespace greta {

struct RowArguments {
  Rows x, out;
  const float *weight, *bias;
  uint32_t dim;
  uint32_t centre;  // LayerNorm subtracts the mean.
  float eps;
};

// Folds f(element) over a row, lane by lane.
template <class Map, class Combine>
INLINE Floats fold(Elements x, size_t dim, float neutral, Map f, Combine combine) {
  Floats folded = splat(neutral);
  for (size_t d = 0; d < dim; d += kLanes) {
    const Floats value = f(x.read(d, dim - d));
    folded =
        combine(folded, lane_indices() < static_cast<int32_t>(dim - d) ? value : splat(neutral));
  }
  return folded;
}

template <class Map>
INLINE float sum_over(Elements x, size_t dim, Map f) {
  return sum_of(fold(x, dim, 0, f, [](Floats a, Floats b) { return a + b; }));
}

KERNEL greta_norm(const RowArguments& a, uint32_t row) {
  const Elements x = a.x[row], out = a.out[row];
  const float mean = a.centre ? sum_over(x, a.dim, [](Floats v) { return v; }) / a.dim : 0;
  const float squares = sum_over(x, a.dim, [&](Floats v) { return (v - mean) * (v - mean); });
  const float shrink = 1 / std::sqrt(squares / a.dim + a.eps);
  for (size_t d = 0; d < a.dim; d += kLanes) {
    const size_t count = a.dim - d;
    Floats y = (x.read(d, count) - mean) * shrink;
    if (a.weight) y *= floats(a.weight).read(d, count);
    if (a.bias) y += floats(a.bias).read(d, count);
    out.write(d, y, count);
  }
}

KERNEL greta_portable_norm(const RowArguments& a, uint32_t row) {
  using namespace portable;
  const Elements x = a.x[row], out = a.out[row];
  const Floats share = reciprocal(splat(a.dim));
  const auto value = [&](size_t d) { return tidy(x.read(d, a.dim - d)); };
  const Floats mean = a.centre ? tidy(total(a.dim, value) * share) : Floats{};
  const auto centred = [&](size_t d) { return a.centre ? tidy(value(d) - mean) : value(d); };
  const float squares = total(a.dim, [&](size_t d) { return centred(d) * centred(d); });
  const Floats shrink = inverse_root(squares * share + tidy(a.eps));
  for (size_t d = 0; d < a.dim; d += kLanes) {
    const size_t count = a.dim - d;
    Floats y = tidy(centred(d) * shrink);
    if (a.weight) y *= tidy(floats(a.weight).read(d, count));
    if (a.bias) y += tidy(floats(a.bias).read(d, count));
    out.write(d, tidy(y), count);
  }
}

KERNEL greta_softmax(const RowArguments& a, uint32_t row) {
  const Elements x = a.x[row], out = a.out[row];
  const float peak = max_of(fold(x, a.dim, -INFINITY, [](Floats v) { return v; }, max));
  const float total = sum_over(x, a.dim, [&](Floats v) { return exp(v - peak); });
  for (size_t d = 0; d < a.dim; d += kLanes) {
    out.write(d, exp(x.read(d, a.dim - d) - peak) / total, a.dim - d);
  }
}

}  // namespace greta
