// Gated DeltaNet. In both phases, a task runs the recurrence of one sequence, token by token.
//
// The chunked form pays where matmuls are cheaper than loads and stores. Here a strip of the
// state's columns stays in the L1 cache, so the recurrence is already compute-bound.
#include "tensors.h"

namespace greta::delta {

constexpr size_t kChannels = 256;  // per convolution task
constexpr size_t kColumns = 32;    // in a task's strip of the state
constexpr size_t kMaxWidth = 8, kMaxKeyDim = 128;
constexpr float kNormEps = 1e-6f;

template <bool kDecode, class Arguments>
struct Sequence {
  const Arguments& a;
  size_t size, within;  // a slot's size, and the offset of this task's part of it
  size_t begin, end;    // the sequence's places (flat token indices, see kernels/delta.py)

  Sequence(const Arguments& a, size_t index, size_t size, size_t within)
      : a(a), size(size), within(within), begin(boundary(index)), end(boundary(index + 1)) {}

  size_t boundary(size_t index) const {
    return std::clamp<int64_t>(a.offsets[index], 0, a.rows) * a.tokens;
  }
  float* slot(uint32_t s) const { return s < a.slot_count ? a.state + s * size + within : nullptr; }

  // The slots to read the initial state from, and to save the state to after `place`. Each is null
  // if there is none.
  const float* initial() const { return slot(a.slots[begin / a.tokens * 2]); }
  float* kept_after(size_t place) const {
    return kDecode || place + 1 == end ? slot(a.slots[place / a.tokens * 2 + 1]) : nullptr;
  }
};

INLINE const float* row_of(const Rows& x, size_t place) {
  return reinterpret_cast<const float*>(x.address) + place * x.stride;
}

template <bool kDecode>
void convolve(const ConvolutionArguments& a, uint32_t task) {
  const size_t across = tiles(a.channels, kChannels), index = task / across;
  const size_t first = task % across * kChannels, count = std::min(kChannels, a.channels - first);
  const size_t kept = a.width - 1;
  for (size_t place = index * a.tokens; place < (index + 1) * a.tokens; place++) {
    if (a.positions[place] < 0) std::fill_n(a.out + place * a.channels + first, count, 0.f);
  }
  const Sequence<kDecode, ConvolutionArguments> sequence(a, index, kept * a.channels, first);
  if (sequence.begin >= sequence.end) return;

  static constexpr float kZeros[kChannels] = {};
  float taps[kMaxWidth][kChannels];
  const float *window[kMaxWidth], *initial = sequence.initial();
  for (size_t i = 0; i < a.width; i++) {
    for (size_t c = 0; c < count; c++) taps[i][c] = a.weight[(first + c) * a.width + i];
    if (i < kept) window[i] = initial ? initial + i * a.channels : kZeros;
  }
  const auto advance = [&](size_t place) {
    window[kept] = row_of(a.x, place) + first;
    for (size_t c = 0; c < count; c += kLanes) {
      const size_t lanes = count - c;
      Floats sum{};
      for (size_t i = 0; i < a.width; i++) {
        sum = madd(floats(taps[i]).read(c, lanes), floats(window[i]).read(c, lanes), sum);
      }
      floats(a.out).write(place * a.channels + first + c, sum / (1.f + exp(-sum)), lanes);
    }
    std::copy_n(window + 1, kept, window);
  };
  for (size_t place = sequence.begin; place < sequence.end; place++) {
    if (a.positions[place] >= 0) advance(place);
    // The slot may be the one that `window` points into. Rows only move towards its start, so
    // copying in ascending order overwrites none that is still needed.
    float* slot = sequence.kept_after(place);
    for (size_t i = 0; slot && i < kept; i++, slot += a.channels) {
      std::memmove(slot, window[i], count * sizeof(float));
      window[i] = slot;
    }
  }
}

KERNEL(convolution_prefill, ConvolutionArguments, task) { convolve<false>(a, task); }
KERNEL(convolution_decode, ConvolutionArguments, task) { convolve<true>(a, task); }

// The scalars of one token and value head. They let the recurrence read q and k unnormalised.
struct Coefficients {
  float decay, beta;
  float q_scale, k_scale;
  float overlap;  // the dot product of the scaled q and k
};

INLINE Coefficients* coefficients_of(const StagedDeltaArguments& a, size_t place) {
  return reinterpret_cast<Coefficients*>(a.coefficients) + place * a.value_heads;
}

INLINE size_t key_offset(const StagedDeltaArguments& a, size_t head) {
  return head / a.run % a.key_heads * a.key_dim;
}

KERNEL(delta_coefficients, StagedDeltaArguments, place) {
  if (a.positions[place] < 0) {
    const size_t size = a.value_heads * a.value_dim;
    std::fill_n(a.out + place * size, size, 0.f);
    return;
  }
  for (size_t head = 0; head < a.value_heads; head++) {
    const float* q = row_of(a.q, place) + key_offset(a, head);
    const float* k = row_of(a.k, place) + key_offset(a, head);
    const auto dot = [&](const float* x, const float* y) {
      Floats sums{};
      for (size_t d = 0; d < a.key_dim; d += kLanes) sums = madd(load(x + d), load(y + d), sums);
      return sum_of(sums);
    };
    const float x = row_of(a.a, place)[head] + a.dt_bias[head];
    const float g = a.decay[head] * (std::max(x, 0.f) + std::log1p(std::exp(-std::abs(x))));
    Coefficients& own = coefficients_of(a, place)[head];
    // A decay below e^-50 is flushed to zero, as it would produce denormals, which are slow.
    own.decay = g < -50 ? 0 : std::exp(g);
    own.beta = 1 / (1 + std::exp(-row_of(a.b, place)[head]));
    own.q_scale = 1 / std::sqrt((dot(q, q) + kNormEps) * a.key_dim);
    own.k_scale = 1 / std::sqrt(dot(k, k) + kNormEps);
    own.overlap = dot(q, k) * own.q_scale * own.k_scale;
  }
}

// The recurrence over `kVectors` vectors of a head's columns, from `column` on.
template <bool kDecode, int kVectors>
void scan(const StagedDeltaArguments& a, size_t index, size_t head, size_t column) {
  const size_t depth = a.key_dim, size = depth * a.value_dim, keys = key_offset(a, head);
  const Sequence<kDecode, StagedDeltaArguments> sequence(a, index, a.value_heads * size,
                                                         head * size + column);
  if (sequence.begin >= sequence.end) return;

  // A contiguous copy of the strip. In the slot, its strided rows would map to only a few cache
  // sets.
  Floats state[kMaxKeyDim][kVectors];
  const float* initial = sequence.initial();
  for (size_t d = 0; d < depth; d++) {
    UNROLL for (int i = 0; i < kVectors; i++) {
      state[d][i] = initial ? load(initial + d * a.value_dim + i * kLanes) : Floats{};
    }
  }
  const auto advance = [&](size_t place) __attribute__((always_inline)) {
    const float *q = row_of(a.q, place) + keys, *k = row_of(a.k, place) + keys;
    const float* v = row_of(a.v, place) + head * a.value_dim + column;
    float* out = a.out + (place * a.value_heads + head) * a.value_dim + column;
    const Coefficients c = coefficients_of(a, place)[head];

    Floats recalled[kVectors] = {}, read[kVectors] = {}, update[kVectors];
    for (size_t d = 0; d < depth; d++) {
      UNROLL for (int i = 0; i < kVectors; i++) {
        recalled[i] = madd(splat(k[d]), state[d][i], recalled[i]);
        read[i] = madd(splat(q[d]), state[d][i], read[i]);
      }
    }
    UNROLL for (int i = 0; i < kVectors; i++) {
      const Floats change = c.beta * (load(v + i * kLanes) - c.decay * c.k_scale * recalled[i]);
      store(out + i * kLanes, c.decay * c.q_scale * read[i] + c.overlap * change);
      update[i] = c.k_scale * change;
    }
    for (size_t d = 0; d < depth; d++) {
      const Floats key = splat(k[d]);
      UNROLL for (int i = 0; i < kVectors; i++) {
        state[d][i] = madd(key, update[i], c.decay * state[d][i]);
      }
    }
  };
  for (size_t place = sequence.begin; place < sequence.end; place++) {
    if (a.positions[place] >= 0) advance(place);
    float* slot = sequence.kept_after(place);
    for (size_t d = 0; slot && d < depth; d++) {
      std::memcpy(slot + d * a.value_dim, state[d], sizeof state[d]);
    }
  }
}

template <bool kDecode>
void scan_strip(const StagedDeltaArguments& a, uint32_t task) {
  const size_t across = tiles(a.value_dim, kColumns), first = task % across * kColumns;
  const size_t head = task / across % a.value_heads, index = task / across / a.value_heads;
  if (a.value_dim < kColumns) return scan<kDecode, kColumns / 2 / kLanes>(a, index, head, 0);
  constexpr int kVectors = std::min<int>(kColumns / kLanes, 4);  // More would not fit in registers.
  for (size_t column = first; column < first + kColumns; column += kVectors * kLanes) {
    scan<kDecode, kVectors>(a, index, head, column);
  }
}

KERNEL(delta_prefill, StagedDeltaArguments, task) { scan_strip<false>(a, task); }
KERNEL(delta_decode, StagedDeltaArguments, task) { scan_strip<true>(a, task); }

}  // namespace greta::delta
