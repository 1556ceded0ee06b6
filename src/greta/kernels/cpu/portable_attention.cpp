// Attention in portable mode. A task takes a tile of the queries that share one KV head.
#include "attention.h"
#include "portable_tile.h"

namespace greta::portable {

constexpr int kKeys = 64;
constexpr size_t kTogether = 12;  // rows at a time, so that their sums stay in the L1 cache

// One block of keys and values, as panels for extend().
struct KeyBlock {
  alignas(64) float keys[kKeys / kPanel][kNarrow][kPanel];
  alignas(64) float values[kNarrow / kPanel][kKeys][kPanel];

  // Returns whether all the values are finite.
  bool fetch(const AttentionArguments& a, const Queries& tile, int32_t first, size_t runs,
             Range wanted) {
    Floats non_finite{};
    for (size_t j = 0; j < runs * kRun; j += kLanes) {
      Slot slots[kLanes];
      for (int i = 0; i < kLanes; i++) {
        slots[i] = Slot(a, tile, first + j + i, wanted);
        Slot(a, tile, first + j + i + kLanes, wanted).prefetch(a);
      }
      for (size_t d = 0; d < tiles(a.dim, kPanel) * kPanel; d += kLanes) {
        Floats square[kLanes];
        for (int i = 0; i < kLanes; i++) {
          square[i] = flushed(slots[i].key(a, d));
          const Floats value = flushed(slots[i].value(a, d));
          store(&values[d / kPanel][j + i][d % kPanel], value);
          non_finite += value - value;
        }
        transpose(square);
        for (int i = 0; i < kLanes; i++) store(&keys[j / kPanel][d + i][j % kPanel], square[i]);
      }
    }
    return sum_of(non_finite) == 0;
  }
};

// A portable matmul over at most kChains runs, so that each run is a whole chain.
static void product(DType type, Strided<float> x, size_t rows, const float* panel, size_t runs,
                    Sums sums) {
  Tree tree;
  for (size_t run = 0; run < runs; run++) {
    (type == DType::f32 ? extend<false, Strided<float>>
                        : extend<true, Strided<float>>)(x.from(0, run * kRun), rows,
                                                        panel + run * kRun * kPanel, 1, nullptr,
                                                        tree, tree.after(run, runs, sums));
  }
}

// A query's online softmax over the key blocks so far.
struct Merged {
  float mass = 0, peak = kLowest;
  float old, fresh;  // the rescaling factors of the earlier blocks, and of the latest

  // Turns the query's dot products with a block's keys into weights, and updates the softmax.
  INLINE void weigh(const AttentionArguments& a, const Sums* dots, size_t row, Range visible,
                    float* weights) {
    const auto seen = [&](int j) {
      return (lane_indices() + j >= visible.begin) & (lane_indices() + j < visible.end);
    };
    Floats top = splat(kLowest);
    for (int j = 0; j < kKeys; j += kLanes) {
      const Floats scores = tidy(load(&dots[j / kPanel][row][j % kPanel]) * a.scale);
      store(weights + j, seen(j) ? scores : splat(kLowest));
      top = max(load(weights + j), top);
    }
    const float own = max_of(top), higher = std::max(peak, own);
    for (int j = 0; j < kKeys; j += kLanes) {
      store(weights + j, seen(j) ? shorten(exp2(load(weights + j) - own), a.kv_type) : Floats{});
    }
    const Floats factors = exp2(Floats{peak - higher, own - higher});
    old = factors[0], fresh = factors[1], peak = higher;
    const auto weight = [&](size_t j) { return load(weights + j); };
    mass = mass * old + total<kKeys / kRun>(kKeys, weight) * fresh;
  }
};

KERNEL(portable_attention, AttentionArguments, task) {
  const Queries tile(a, task);
  const size_t padded = tiles(a.dim, kPanel) * kPanel;
  alignas(64) float q[kTileRows][kNarrow], sums[kTileRows][kNarrow];
  Range visible[kTileRows] = {};
  Merged merged[kTileRows];
  for (size_t r = 0; r < tile.rows; r++) {
    visible[r] = tile.visible(r);
    const Elements query = tile.query(r);
    for (size_t d = 0; d < padded; d += kLanes) {
      store(&q[r][d], d < a.dim ? shorten(query.read(d, a.dim - d), a.kv_type) : Floats{});
      store(&sums[r][d], Floats{});
    }
  }

  const Range wanted{visible[0].begin, visible[tile.rows - 1].end};
  KeyBlock block;
  alignas(64) Sums dots[kKeys / kPanel];
  alignas(64) float weights[kTogether][kKeys];
  for (int32_t first = wanted.begin / kKeys * kKeys; first < wanted.end; first += kKeys) {
    const size_t runs =
        tiles(std::min(kKeys, wanted.end - first), kRun);  // The rest weigh nothing.
    // A zero weight does not cancel a non-finite value. If the block has one, it is fetched again
    // for each query, with only the keys that the query may see.
    const bool shared = block.fetch(a, tile, first, runs, wanted);
    const size_t together = shared ? kTogether : 1;
    for (size_t row = 0; row < tile.rows; row += together) {
      const size_t rows = std::min(together, tile.rows - row);
      if (visible[row + rows - 1].end <= first) continue;
      if (!shared) block.fetch(a, tile, first, runs, visible[row]);
      for (size_t half = 0; half * kPanel < runs * kRun; half++) {
        product(a.kv_type, {q[row], kNarrow}, rows, block.keys[half][0], tiles(a.dim, kRun),
                dots[half]);
      }
      for (size_t r = 0; r < rows; r++) {
        const Range own{visible[row + r].begin - first, visible[row + r].end - first};
        merged[row + r].weigh(a, dots, r, own, weights[r]);
      }
      for (size_t d = 0; d < padded; d += kPanel) {
        product(a.kv_type, {weights[0], kKeys}, rows, block.values[d / kPanel][0], runs, dots[0]);
        for (size_t r = 0; r < rows; r++) {
          const Merged& by = merged[row + r];
          UNROLL for (int c = 0; c < kPanel; c += kLanes) {
            float* sum = &sums[row + r][d + c];
            store(sum, tidy(load(sum) * by.old + tidy(load(&dots[0][r][c])) * by.fresh));
          }
        }
      }
    }
  }

  for (size_t r = 0; r < tile.rows; r++) {
    const Floats normaliser = reciprocal(splat(std::max(merged[r].mass, 1.f)));
    const Elements out = tile.result(r);
    for (size_t d = 0; d < a.dim; d += kLanes) {
      out.write(d, tidy(load(&sums[r][d]) * normaliser), a.dim - d);
    }
  }
}

}  // namespace greta::portable
