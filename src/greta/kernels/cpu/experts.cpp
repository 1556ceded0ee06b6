// Mixture of experts: routing, the expert matmuls, and the weighted sum of their results.
#include "experts.h"

#include "panel.h"

namespace greta {

// A task is a row.
KERNEL(route, RouteArguments, task) {
  const auto* logits = reinterpret_cast<const float*>(a.logits[task].address);
  const auto score = [&](size_t e) {
    return a.sigmoid ? 1 / (1 + exp(splat(-logits[e]))[0]) : logits[e];
  };
  float keys[kMaxExperts];
  int32_t ranked[kMaxExperts];
  for (size_t e = 0; e < a.experts; e++) keys[e] = score(e) + (a.bias ? a.bias[e] : 0);
  rank_experts(a, keys, ranked);

  float peak = -INFINITY, total = a.least_total;
  for (size_t r = 0; r < a.rivals; r++) peak = std::max(peak, logits[ranked[r]]);
  const auto weight = [&](size_t e) {
    return a.sigmoid ? score(e) : exp(splat(logits[e] - peak))[0];
  };
  for (size_t r = 0; r < a.rivals; r++) total += weight(ranked[r]);
  for (size_t r = 0; r < a.top_k; r++) {
    const size_t e = ranked[r];
    a.choices[size_t{task} * a.top_k + r] = e;
    a.shares[size_t{task} * a.top_k + r] = weight(e) / total * (a.scales ? a.scales[e] : 1);
  }
}

template <class Format>
void expert_product(Gathered<Input<Format>> x, size_t rows, const char* weight, size_t column,
                    size_t depth, Sums sums) {
  multiply_panel<Format>(x, rows, panel_of<Format>(weight, column, depth), depth, sums);
}

#define DEFINE(name, ...)                                         \
  KERNEL(expert_linear_##name, ExpertLinearArguments, task) {     \
    run_expert_task(a, task, expert_product<__VA_ARGS__>, false); \
  }
FOR_EACH_FORMAT(DEFINE)
FOR_EACH_PAIRED_FORMAT(DEFINE)
#undef DEFINE

// A task is a row.
KERNEL(mix, MixArguments, task) {
  const size_t first = size_t{task} * a.top_k;
  for (size_t d = 0; d < a.dim; d += kLanes) {
    Floats sum{};
    for (size_t pair = first; pair < first + a.top_k; pair++) {
      sum = madd(splat(a.shares ? a.shares[pair] : 1), a.x[pair].read(d, a.dim - d), sum);
    }
    if (a.residual.address) sum += a.residual[task].read(d, a.dim - d);
    a.out[task].write(d, sum, a.dim - d);
  }
}

}  // namespace greta
