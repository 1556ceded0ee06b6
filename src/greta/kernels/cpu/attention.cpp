// Flash attention. A task takes a tile of the queries that share one key head.
//
// Keys come in blocks of kPanel at absolute positions. A block that a query cannot see leaves its
// sums as they are, so the result does not depend on which other queries are in the tile.
#include "product.h"
#include "tensors.h"

namespace greta {

constexpr int kMaxDim = 256;

struct AttentionArguments {
  char *q, *k, *v, *out;                // out is [batch, tokens, heads, dim]
  const int32_t *page_table, *lengths;  // Without them, sequence b is all of page b.
  uint32_t q_strides[3], kv_strides[3];
  DType type, kv_type, out_type;
  uint32_t heads, kv_heads, tokens, dim, page_size, table_width, pages;
  uint32_t window;  // 0 if not causal
  float scale;
};

// The keys from `begin` up to `end`.
struct Range {
  int32_t begin, end;
};

// One block of keys and values as floats. Those outside the wanted range are zero, because unused
// slots of the cache may hold anything.
struct KeyBlock {
  alignas(64) float keys[kPanel][kMaxDim];
  alignas(64) float values[kMaxDim / kPanel][kPanel][kPanel];  // panels for multiply()

  void fetch(const AttentionArguments& a, size_t batch, size_t head, int32_t first, Range wanted) {
    const Elements k{a.k, a.kv_type}, v{a.v, a.kv_type};
    const size_t padded = tiles(a.dim, kPanel) * kPanel;
    for (int32_t j = 0; j < kPanel; j++) {
      const int32_t key = first + j;
      const bool used = key >= wanted.begin && key < wanted.end;
      const uint32_t page =
          used && a.page_table ? a.page_table[batch * a.table_width + key / a.page_size] : batch;
      const size_t at = size_t{page} * a.kv_strides[0] + head * a.kv_strides[1] +
                        size_t{key % a.page_size} * a.kv_strides[2];
      const Floats absent = splat(used && page >= a.pages ? NAN : 0.f);
      for (size_t d = 0; d < padded; d += kLanes) {
        const bool present = used && page < a.pages && d < a.dim;
        store(&keys[j][d], present ? k.read(at + d, a.dim - d) : absent);
        store(&values[d / kPanel][j][d % kPanel], present ? v.read(at + d, a.dim - d) : absent);
      }
    }
  }

  // For many queries it pays to transpose the keys.
  void score_many(const float (*q)[kMaxDim], size_t rows, size_t dim, Sums scores) const {
    alignas(64) float panel[kMaxDim][kPanel];
    for (size_t d = 0; d < dim; d++) {
      for (int j = 0; j < kPanel; j++) panel[d][j] = keys[j][d];
    }
    std::memset(scores, 0, rows * sizeof scores[0]);
    multiply(Strided{q[0], kMaxDim}, rows, panel[0], dim, scores[0]);
  }

  void score_few(const float (*q)[kMaxDim], size_t rows, size_t dim, Sums scores) const {
    for (size_t r = 0; r < rows; r++) {
      for (int j = 0; j < kPanel; j += 4) {
        Floats sum[4] = {};
        for (size_t d = 0; d < dim; d += kLanes) {
          UNROLL for (int i = 0; i < 4; i++) sum[i] =
              madd(load(&q[r][d]), load(&keys[j + i][d]), sum[i]);
        }
        UNROLL for (int i = 0; i < 4; i++) scores[r][j + i] = sum_of(sum[i]);
      }
    }
  }
};

// A query's online softmax.
struct Running {
  Floats total{};
  float peak = -1e30f;

  // Turns a block's scores into weights, and shrinks the earlier sums if the peak has risen.
  INLINE void absorb(float* scores, Range visible, float* sums, size_t dim) {
    Floats masked[kPanelVectors], top = splat(peak);
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      const Ints key = lane_indices() + v * kLanes;
      masked[v] = (key >= visible.begin) & (key < visible.end) ? load(scores + v * kLanes)
                                                               : splat(-INFINITY);
      top = max(masked[v], top);
    }
    if (const float higher = max_of(top); higher > peak) {
      const Floats shrink = exp(splat(peak - higher));
      peak = higher;
      total *= shrink;
      for (size_t d = 0; d < dim; d += kLanes) store(sums + d, load(sums + d) * shrink);
    }
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      const Floats weight = exp(masked[v] - peak);
      total += weight;
      store(scores + v * kLanes, weight);
    }
  }
};

template <auto kScore>
void attend(const AttentionArguments& a, uint32_t task) {
  // A row is a token and a head of the group. Late tiles see most keys, so they go first.
  const size_t group = a.heads / a.kv_heads, row_tiles = tiles(a.tokens * group, kTileRows);
  const size_t batch = task / row_tiles / a.kv_heads, kv_head = task / row_tiles % a.kv_heads;
  const size_t first_row = (row_tiles - 1 - task % row_tiles) * kTileRows;
  const size_t rows = std::min<size_t>(kTileRows, a.tokens * group - first_row);
  const auto token_of = [&](size_t r) { return (first_row + r) / group; };
  const auto head_of = [&](size_t r) { return kv_head * group + (first_row + r) % group; };

  const int32_t capacity = a.page_size * a.table_width;
  const int32_t length = a.lengths ? std::clamp(a.lengths[batch], 0, capacity) : capacity;
  alignas(64) float q[kTileRows][kMaxDim], sums[kTileRows][kMaxDim];
  Range visible[kTileRows] = {};
  Running running[kTileRows];
  for (size_t r = 0; r < rows; r++) {
    const int32_t end = length - a.tokens + token_of(r) + 1;
    visible[r] = a.window ? Range{std::max<int32_t>(0, end - a.window), end} : Range{0, length};
    const Elements query =
        Elements{a.q, a.type} +
        (batch * a.q_strides[0] + head_of(r) * a.q_strides[1] + token_of(r) * a.q_strides[2]);
    for (size_t d = 0; d < a.dim; d += kLanes) store(&q[r][d], query.read(d, a.dim - d) * a.scale);
    std::memset(sums[r], 0, tiles(a.dim, kPanel) * kPanel * sizeof(float));
  }

  const Range wanted{visible[0].begin, visible[rows - 1].end};
  KeyBlock block;
  alignas(64) Sums scores;
  for (int32_t first = wanted.begin / kPanel * kPanel; first < wanted.end; first += kPanel) {
    block.fetch(a, batch, kv_head, first, wanted);
    (block.*kScore)(q, rows, a.dim, scores);
    for (size_t r = 0; r < rows; r++) {
      running[r].absorb(scores[r], {visible[r].begin - first, visible[r].end - first}, sums[r],
                        a.dim);
    }
    for (size_t d = 0; d < a.dim; d += kPanel) {
      multiply(Strided{scores[0], kPanel}, rows, block.values[d / kPanel][0], kPanel, &sums[0][d],
               kMaxDim);
    }
  }

  for (size_t r = 0; r < rows; r++) {
    const float total = sum_of(running[r].total), share = total == 0 ? 0 : 1 / total;
    const Elements out = Elements{a.out, a.out_type} +
                         ((batch * a.tokens + token_of(r)) * a.heads + head_of(r)) * a.dim;
    for (size_t d = 0; d < a.dim; d += kLanes) out.write(d, load(&sums[r][d]) * share, a.dim - d);
  }
}

KERNEL greta_attention_prefill(const AttentionArguments& a, uint32_t task) {
  attend<&KeyBlock::score_many>(a, task);
}

KERNEL greta_attention_decode(const AttentionArguments& a, uint32_t task) {
  attend<&KeyBlock::score_few>(a, task);
}

}  // namespace greta
