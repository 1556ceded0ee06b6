// Norms. A task is a row.
#include "portable.h"
#include "staged.h"

namespace greta {

// The sum of f(element) over a row, with one accumulator per lane.
template <class Map>
INLINE float sum_over(Elements x, size_t dim, Map f) {
  Floats sums{};
  for (size_t d = 0; d < dim; d += kLanes) {
    sums += lane_indices() < static_cast<int32_t>(dim - d) ? f(x.read(d, dim - d)) : Floats{};
  }
  return sum_of(sums);
}

KERNEL(norm, NormArguments, row) {
  const Elements x = a.x[row], out = a.out[row];
  const float mean = a.centre ? sum_over(x, a.dim, [](Floats v) { return v; }) / a.dim : 0;
  const float squares = sum_over(x, a.dim, [&](Floats v) { return (v - mean) * (v - mean); });
  const float inverse_rms = 1 / std::sqrt(squares / a.dim + a.eps);
  const auto result = [&](size_t d) {
    const size_t count = a.dim - d;
    Floats y = (x.read(d, count) - mean) * inverse_rms;
    if (a.weight) y *= floats(a.weight).read(d, count);
    if (a.bias) y += floats(a.bias).read(d, count);
    return y;
  };
  for (size_t d = 0; d < a.dim; d += kGroup) write_group(out, d, a.dim, result);
}

KERNEL(portable_norm, NormArguments, row) {
  using namespace portable;
  const Elements x = a.x[row], out = a.out[row];
  const Floats inverse_dim = reciprocal(splat(a.dim));
  const auto value = [&](size_t d) { return tidy(x.read(d, a.dim - d)); };
  const Floats mean = a.centre ? tidy(total(a.dim, value) * inverse_dim) : Floats{};
  const auto centred = [&](size_t d) { return a.centre ? tidy(value(d) - mean) : value(d); };
  const float squares = total(a.dim, [&](size_t d) { return centred(d) * centred(d); });
  const Floats inverse_rms = inverse_root(squares * inverse_dim + tidy(a.eps));
  const auto result = [&](size_t d) {
    const size_t count = a.dim - d;
    Floats y = tidy(centred(d) * inverse_rms);
    if (a.weight) y *= tidy(floats(a.weight).read(d, count));
    if (a.bias) y += tidy(floats(a.bias).read(d, count));
    return tidy(y);
  };
  for (size_t d = 0; d < a.dim; d += kGroup) write_group(out, d, a.dim, result);
}

}  // namespace greta
