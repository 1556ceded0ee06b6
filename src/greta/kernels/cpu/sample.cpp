// Drawing a token, as intents/sample.py defines it. A task is a row.
#include "portable_mass.h"

namespace greta {

static float uniform(uint64_t seed, uint32_t choice, uint32_t position) {
  uint32_t c0 = position, c1 = choice, c2 = 0, c3 = 0, k0 = seed, k1 = seed >> 32;
  for (int round = 0; round < 10; round++, k0 += 0x9E3779B9, k1 += 0xBB67AE85) {
    const uint64_t p0 = uint64_t{0xD2511F53} * c0, p1 = uint64_t{0xCD9E8D57} * c2;
    c0 = (p1 >> 32) ^ c1 ^ k0, c1 = p1, c2 = (p0 >> 32) ^ c3 ^ k1, c3 = p0;
  }
  return (c0 >> 8) * 0x1p-24f;
}

struct Row {
  const float* logits;
  float* weights;
  size_t size;

  // Lanes past the end of the row read as -inf.
  INLINE Floats at(size_t i) const {
    if (i + kLanes <= size) return load(logits + i);
    return lane_indices() < static_cast<int32_t>(size - i) ? floats(logits).read(i, size - i)
                                                           : splat(-INFINITY);
  }

  template <class Term>
  INLINE float sum(Term term) const {
    Floats total{};
    for (size_t i = 0; i < size; i += kLanes) total += term(i);
    return sum_of(total);
  }

  float count_from(float least) const {
    return sum([&](size_t i) { return at(i) >= least ? splat(1) : Floats{}; });
  }

  float mass_from(float least) const {
    return sum(
        [&](size_t i) { return at(i) >= least ? floats(weights).read(i, size - i) : Floats{}; });
  }
};

// The largest float that passes a monotonic test (all smaller floats pass too), by bisection on its
// bits.
template <class Test>
float highest(Test passes) {
  const auto as_float = [](uint32_t rank) {
    return bits_as<float>(rank >> 31 ? rank & 0x7fffffff : ~rank);
  };
  uint32_t rank = 0;
  for (uint32_t bit = 1u << 31; bit; bit >>= 1) {
    if (passes(as_float(rank | bit))) rank |= bit;
  }
  return rank ? as_float(rank) : -INFINITY;
}

static int32_t draw(const SampleArguments& a, uint32_t r, const Row& row, float peak) {
  for (size_t i = 0; i < row.size; i += kLanes) {
    floats(row.weights).write(i, exp((row.at(i) - peak) / a.temperature[r]), row.size - i);
  }
  float least = -INFINITY;
  if (a.top_k[r] > 0 && static_cast<size_t>(a.top_k[r]) < row.size) {
    least = highest([&](float x) { return row.count_from(x) >= a.top_k[r]; });
  }
  if (a.top_p[r] < 1) {
    const float wanted = a.top_p[r] * row.mass_from(least);
    least = highest([&](float x) { return x <= peak && row.mass_from(x) >= wanted; });
  }

  const float lightest = std::min(a.min_p[r], 1.f);
  const auto weight = [&](size_t i) {
    return row.logits[i] >= least && row.weights[i] >= lightest ? row.weights[i] : 0;
  };
  double total = 0;
  for (size_t i = 0; i < row.size; i++) total += weight(i);
  const double target = total * uniform(a.seed[r], a.choice[r], a.position[r]);
  double below = 0;
  for (size_t i = 0; i < row.size; i++) {
    if ((below += weight(i)) > target) return i;
  }
  return -1;
}

KERNEL(sample, SampleArguments, r) {
  const Row row{reinterpret_cast<const float*>(a.logits[r].address),
                a.weights + size_t{r} * a.vocabulary, a.vocabulary};
  Floats top = splat(-INFINITY);
  for (size_t i = 0; i < row.size; i += kLanes) top = max(row.at(i), top);
  const float peak = max_of(top);
  // This is NaN if the row has a NaN or +inf, or is all -inf.
  const float total = row.sum([&](size_t i) { return exp(row.at(i) - peak); });

  int32_t token = -1;
  if (!std::isnan(total)) {
    token = a.temperature[r] > 0 ? draw(a, r, row, peak)
                                 : std::find(row.logits, row.logits + row.size, peak) - row.logits;
  }
  a.tokens[r] = token;
  if (a.logprobs) a.logprobs[r] = token < 0 ? NAN : row.logits[token] - peak - std::log(total);
}

namespace portable {

static int32_t draw(const SampleArguments& a, uint32_t r, const Logits& row, float temperature) {
  const Elements weights = floats(a.weights + size_t{r} * row.size);
  const float inverse_temperature = tidy(reciprocal(splat(temperature)) * kLog2E)[0];
  for (size_t i = 0; i < row.size; i += kLanes) {
    weights.write(i, row.weights(i, inverse_temperature), row.size - i);
  }
  // The number of logits that are at least `least`, or their total weight if `weighed`.
  const auto above = [&](float least, bool weighed) {
    Mass mass;
    for (size_t i = 0; i < row.size; i += kLanes) {
      const Floats each = weighed ? weights.read(i, row.size - i) : splat(1);
      mass.add(row.at(i) >= least ? each : Floats{});
    }
    return mass.total();
  };
  float least = -INFINITY;
  if (a.top_k[r] > 0 && static_cast<size_t>(a.top_k[r]) < row.size) {
    least = highest([&](float x) { return above(x, false) >= a.top_k[r]; });
  }
  if (a.top_p[r] < 1) {
    const int64_t wanted = part_of(above(least, true), a.top_p[r]);
    least = highest([&](float x) { return x <= row.peak && above(x, true) >= wanted; });
  }

  const int64_t lightest = std::min(std::max(0.f, a.min_p[r]), 1.f) * kWhole;
  const auto weight = [&](size_t i) {
    const int64_t one = load<float>((weights + i).address);
    return one >= lightest && row[i] >= least ? one : 0;
  };
  int64_t left = 0;
  for (size_t i = 0; i < row.size; i++) left += weight(i);
  left = part_of(left, uniform(a.seed[r], a.choice[r], a.position[r]));
  for (size_t i = 0; i < row.size; i++) {
    if ((left -= weight(i)) < 0) return i;
  }
  return -1;
}

KERNEL(portable_sample, SampleArguments, r) {
  const Logits row(reinterpret_cast<const float*>(a.logits[r].address), a.vocabulary);
  int32_t token = 0;
  if (!std::isfinite(row.peak)) {
    token = -1;
  } else if (const float temperature = tidy(a.temperature[r]); temperature > 0) {
    token = draw(a, r, row, temperature);
  } else if (row.peak != 0) {
    token = std::find(row.values, row.values + row.size, row.peak) - row.values;
  } else {
    while (row[token] != 0) token++;
  }
  a.tokens[r] = token;
  if (a.logprobs) a.logprobs[r] = token < 0 ? NAN : row[token] - row.peak - row.log_total();
}

}  // namespace portable
}  // namespace greta
