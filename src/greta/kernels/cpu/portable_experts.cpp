// Routing and mixing, as intents/portable/experts.py defines them. A task is a row.
#include "experts.h"
#include "portable.h"

namespace greta::portable {

// The sigmoid of expressions/functions.py.
INLINE Floats sigmoid(Floats x) {
  const Floats t = x * kLog2E, small = exp2(-abs(t)), large = reciprocal(1.f + small);
  return t < 0.f ? small * large : large;
}

KERNEL(portable_route, RouteArguments, row) {
  float scores[kMaxExperts], keys[kMaxExperts], weights[kMaxExperts] = {};
  for (size_t e = 0; e < a.experts; e += kLanes) {
    const size_t count = a.experts - e;
    const Floats logits = tidy(a.logits[row].read(e, count));
    const Floats score = a.sigmoid ? tidy(sigmoid(logits)) : logits;
    store(scores + e, score);
    store(keys + e, a.bias ? tidy(score + tidy(floats(a.bias).read(e, count))) : score);
  }
  const bool has_nan = std::any_of(keys, keys + a.experts, [](float x) { return std::isnan(x); });
  int32_t ranked[kMaxExperts];
  rank_experts(a, keys, ranked);

  float peak = kLowest;
  for (size_t r = 0; r < a.rivals; r++) peak = std::max(peak, scores[ranked[r]]);
  for (size_t r = 0; r < std::max(a.rivals, a.top_k); r++) {
    const float score = scores[ranked[r]];
    weights[ranked[r]] = a.sigmoid ? score : exp2(splat(score - peak) * kLog2E)[0];
  }
  const float whole = total(a.experts, [&](size_t e) { return load(weights + e); });
  const float by = has_nan ? NAN : a.rivals ? reciprocal(splat(whole + a.least_total))[0] : 1;
  for (size_t r = 0; r < a.top_k; r++) {
    const size_t e = ranked[r], at = size_t{row} * a.top_k + r;
    const float share = tidy(weights[e] * by);
    a.choices[at] = e;
    a.shares[at] = a.scales ? tidy(share * tidy(a.scales[e])) : share;
  }
}

KERNEL(portable_mix, MixArguments, row) {
  const size_t first = size_t{row} * a.top_k;
  for (size_t d = 0; d < a.dim; d += kLanes) {
    Floats sum{};
    for (size_t pair = first; pair < first + a.top_k; pair++) {
      sum += tidy(splat(a.shares ? a.shares[pair] : 1)) * tidy(a.x[pair].read(d, a.dim - d));
    }
    sum = tidy(sum);
    if (a.residual.address) sum = tidy(sum + tidy(a.residual[row].read(d, a.dim - d)));
    a.out[row].write(d, sum, a.dim - d);
  }
}

}  // namespace greta::portable
