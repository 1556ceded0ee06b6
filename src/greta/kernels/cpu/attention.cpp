// Flash attention. A task takes a tile of the queries that share one KV head.
//
// Keys are processed in blocks of kPanel at absolute positions. A fully masked block leaves a
// query's accumulators unchanged, so its result does not depend on the other queries in the tile.
#include "attention.h"

#include "cache_codes.h"

namespace greta {

constexpr float kHidden = -1e30f;  // as in intents/attention.py
// The queries per task for heads over kNarrow. More would overflow a thread's stack.
constexpr int kWideRows = 24;

// One block of keys and values as floats, for heads of up to kDim.
template <int kDim>
struct KeyBlock {
  static constexpr int kStride = kDim + 16;  // Rows a power of two apart would share cache sets.

  alignas(64) float keys[kPanel][kStride];
  alignas(64) float values[kDim / kPanel][kPanel][kPanel];  // panels for multiply()

  void fetch(const AttentionArguments& a, const Queries& tile, int32_t first, Range wanted) {
    const size_t padded = tiles(std::max(a.dim, a.v_dim), kPanel) * kPanel;
    for (int32_t j = 0; j < kPanel; j++) {
      const Slot slot(a, tile, first + j, wanted);
      size_t d = 0;
      if (slot.present) {
        Slot(a, tile, first + j + kPanel / 2, wanted).prefetch(a);
        if (a.k_scales) {
          dequantise(a, slot, j);
          continue;
        }
        d = a.kv_type == DType::f16    ? widen<DType::f16>(a, slot, j)
            : a.kv_type == DType::bf16 ? widen<DType::bf16>(a, slot, j)
                                       : widen<DType::f32>(a, slot, j);
      }
      for (; d < padded; d += kLanes) {
        store(&keys[j][d], slot.key(a, d));
        store(&values[d / kPanel][j][d % kPanel], slot.value(a, d));
      }
    }
  }

  // Converts key j and its value to floats, in whole panels, which need no bounds checks. Returns
  // the number of dimensions done.
  template <DType kType>
  INLINE size_t widen(const AttentionArguments& a, const Slot& slot, int32_t j) {
    const Elements k = Elements{a.k, kType} + slot.at, v = Elements{a.v, kType} + slot.value_at;
    const size_t panels = std::min(a.dim, a.v_dim) / kPanel;
    for (size_t panel = 0; panel < panels; panel++) {
      UNROLL for (int d = 0; d < kPanel; d += kLanes) {
        store(&keys[j][panel * kPanel + d], k.read(panel * kPanel + d));
        store(&values[panel][j][d], v.read(panel * kPanel + d));
      }
    }
    return panels * kPanel;
  }

  INLINE void dequantise(const AttentionArguments& a, const Slot& slot, int32_t j) {
    static_assert(CacheCodes::kGroup == kPanel);
    const CacheCodes k = CacheCodes{a.k, a.k_scales} + slot.at;
    const CacheCodes v = CacheCodes{a.v, a.v_scales} + slot.value_at;
    for (size_t d = 0; d < a.dim; d += kPanel) (k + d).read_group(&keys[j][d]);
    for (size_t d = 0; d < a.v_dim; d += kPanel) (v + d).read_group(values[d / kPanel][j]);
  }

  // Prefill: with many queries, it pays to transpose the keys into a panel for multiply().
  void score_many(const float (*q)[kStride], size_t rows, size_t dim, Sums scores) const {
    alignas(64) float panel[kDim][kPanel];
    for (size_t d = 0; d < dim; d += kLanes) {
      for (int j = 0; j < kPanel; j += kLanes) {
        Floats square[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) square[i] = load(&keys[j + i][d]);
        transpose(square);
        UNROLL for (int i = 0; i < kLanes; i++) store(&panel[d + i][j], square[i]);
      }
    }
    std::memset(scores, 0, rows * sizeof scores[0]);
    multiply(Strided{q[0], kStride}, rows, panel[0], dim, scores[0]);
  }

  // Decode: with few queries, it is cheaper to run lanes along the head and then sum across lanes.
  __attribute__((noinline)) void score_few(const float (*q)[kStride], size_t rows, size_t dim,
                                           Sums scores) const {
    for (size_t r = 0; r < rows; r++) {
      for (int j = 0; j < kPanel; j += kLanes) {
        Floats sum[kLanes];
        UNROLL for (int i = 0; i < kLanes; i++) sum[i] = load(q[r]) * load(keys[j + i]);
        for (size_t d = kLanes; d < dim; d += kLanes) {
          const Floats query = load(&q[r][d]);
          UNROLL for (int i = 0; i < kLanes; i++) sum[i] =
              madd(query, load(&keys[j + i][d]), sum[i]);
        }
        store(&scores[r][j], sums_of(sum));
      }
    }
  }
};

// Values before a query's window may be NaN, which a zero weight would not cancel. This scans
// `keys` and returns the key after the last non-finite value, where the tile then starts.
static int32_t screen(const AttentionArguments& a, const Queries& tile, Range keys) {
  for (int32_t key = keys.end - 1; key >= keys.begin; key--) {
    const Slot slot(a, tile, key, keys);
    Floats non_finite{};
    if (a.v_scales && slot.present) {
      const CacheCodes v = CacheCodes{a.v, a.v_scales} + slot.value_at;
      for (size_t d = 0; d < a.v_dim; d += CacheCodes::kGroup) non_finite += (v + d).scale() * 0;
    } else {
      for (size_t d = 0; d < a.v_dim; d += kLanes) non_finite += slot.value(a, d) * 0;
    }
    if (sum_of(non_finite) != 0) return key + 1;
  }
  return keys.begin;
}

// Applies the soft cap and the mask to query r's scores for the block that starts at key `first`.
static void adjust(const AttentionArguments& a, const Queries& tile, size_t r, size_t first,
                   float* scores) {
  const size_t stride = a.mask_strides[3];
  for (size_t j = 0; j < kPanel; j += kLanes) {
    Floats score = load(scores + j);
    if (a.softcap != 0) {
      const Floats small = exp(abs(score) * (-2 / a.softcap));
      score = (score < 0 ? splat(-a.softcap) : splat(a.softcap)) * (1.f - small) / (1.f + small);
    }
    if (const size_t key = first + j; a.mask && key < a.page_size) {
      const Elements mask = tile.mask(r) + key * stride;
      const size_t count = std::min<size_t>(kLanes, a.page_size - key);
      Floats added{};
      if (is_float(mask.type)) added = mask.gather(0, stride, count);
      for (size_t i = 0; !is_float(mask.type) && i < count; i++) {
        added[i] = mask.address[i * stride] ? 0 : kHidden;
      }
      score = added <= kHidden ? splat(-INFINITY) : score + added;
    }
    store(scores + j, score);
  }
}

// A query's online softmax.
struct Running {
  Floats total{};
  float peak = kHidden;

  // Turns a block's scores into weights, and rescales the accumulators if the maximum has risen.
  INLINE void absorb(float* scores, Range visible, float* sums, size_t dim) {
    Floats masked[kPanelVectors], top = splat(peak);
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      const Ints key = lane_indices() + v * kLanes;
      const Ints seen = (key >= visible.begin) & (key < visible.end);
      masked[v] = seen ? load(scores + v * kLanes) : splat(-INFINITY);
      top = max(masked[v], top);
    }
    if (const float higher = max_of(top); higher > peak) {
      const Floats rescale = exp(splat(peak - higher));
      peak = higher;
      total *= rescale;
      for (size_t d = 0; d < dim; d += kLanes) store(sums + d, load(sums + d) * rescale);
    }
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      const Floats weight = exp(masked[v] - peak);
      total += weight;
      store(scores + v * kLanes, weight);
    }
  }

  // Returns the softmax normaliser for the accumulators, and writes the log-sum-exp if asked. A
  // sink counts as one more score.
  float finish(float sink, float* lse) const {
    const float top = std::max(peak, sink), rescale = exp(splat(peak - top))[0];
    const float all = sum_of(total) * rescale + exp(splat(sink - top))[0];
    if (lse) *lse = top + std::log(all);
    return all == 0 ? 0 : rescale / all;
  }
};

// Not inlined, or the caller's frame might hold the buffers of both head sizes at once.
template <bool kDecode, int kDim, int kRows>
__attribute__((noinline)) void attend_tile(const AttentionArguments& a, const Queries& tile) {
  constexpr int kStride = KeyBlock<kDim>::kStride;
  const size_t rows = tile.rows;
  alignas(64) float q[kRows][kStride], sums[kRows][kStride];
  Range visible[kRows] = {};
  Running running[kRows];
  for (size_t r = 0; r < rows; r++) {
    visible[r] = tile.visible(r);
    const Elements query = tile.query(r);
    for (size_t d = 0; d < a.dim; d += kLanes) store(&q[r][d], query.read(d, a.dim - d) * a.scale);
    std::memset(sums[r], 0, tiles(a.v_dim, kPanel) * kPanel * sizeof(float));
  }

  Range wanted{visible[0].begin, visible[rows - 1].end};
  if (a.page_table) wanted.begin = screen(a, tile, {wanted.begin, visible[rows - 1].begin});
  for (size_t r = 0; visible[r].begin < wanted.begin; r++) running[r].total = splat(NAN);
  KeyBlock<kDim> block;
  alignas(64) Sums scores;
  for (int32_t first = wanted.begin / kPanel * kPanel; first < wanted.end; first += kPanel) {
    block.fetch(a, tile, first, wanted);
    kDecode ? block.score_few(q, rows, a.dim, scores) : block.score_many(q, rows, a.dim, scores);
    for (size_t r = 0; r < rows; r++) {
      if (a.softcap != 0 || a.mask) adjust(a, tile, r, first, scores[r]);
      running[r].absorb(scores[r], {visible[r].begin - first, visible[r].end - first}, sums[r],
                        a.v_dim);
    }
    for (size_t d = 0; d < a.v_dim; d += kPanel) {
      multiply(Strided{scores[0], kPanel}, rows, block.values[d / kPanel][0], kPanel, &sums[0][d],
               kStride);
    }
  }

  for (size_t r = 0; r < rows; r++) {
    const float sink = a.sinks ? a.sinks[tile.head(r)] : -INFINITY;
    const float normaliser = running[r].finish(sink, a.lse ? a.lse + tile.place(r) : nullptr);
    const Elements out = tile.result(r);
    for (size_t d = 0; d < a.v_dim; d += kLanes) {
      out.write(d, load(&sums[r][d]) * normaliser, a.v_dim - d);
    }
  }
}

template <bool kDecode>
void attend(const AttentionArguments& a, const Queries& tile) {
  if (std::max(a.dim, a.v_dim) <= kNarrow) return attend_tile<kDecode, kNarrow, kTileRows>(a, tile);
  attend_tile<kDecode, kMaxDim, kWideRows>(a, tile);
}

// Adds the next batch entry to the tile if it is the next token of the same sequence. That token's
// value must be finite, because the earlier queries multiply it by a zero weight.
static bool extend(const AttentionArguments& a, Queries& tile) {
  const Range keys{tile.visible(0).begin, tile.visible(tile.rows - 1).end};
  if (keys.end == 0 || tile.visible(tile.rows).end != keys.end + 1) return false;
  const auto* table = a.page_table + tile.last_batch * a.table_width;
  const size_t first = keys.begin / a.page_size, end = tiles(keys.end, a.page_size);
  if (!std::equal(table + first, table + end, table + a.table_width + first)) return false;
  tile.last_batch++;
  if (screen(a, tile, {keys.end, keys.end + 1}) != keys.end) {
    tile.last_batch--;
    return false;
  }
  tile.rows += tile.group;
  return true;
}

KERNEL(attention_prefill, AttentionArguments, task) { attend<false>(a, Queries(a, task)); }

// Consecutive rows of one sequence (speculative drafts) form one tile, and share their KV loads.
KERNEL(attention_decode, AttentionArguments, task) {
  Queries tile(a, task);
  const size_t rows = tile.rows, end = std::min<size_t>(tile.first_batch + a.joined, a.batch);
  while (tile.first_batch < end) {
    while (tile.last_batch + 1 < end && extend(a, tile)) continue;
    attend<true>(a, tile);
    tile.first_batch = ++tile.last_batch, tile.rows = rows;
  }
}

}  // namespace greta
