// Matmuls in portable mode. A single row streams the weights in storage order; several rows are
// computed one chain at a time.
//
// Linear passes its rows as a list of pointers, as ExpertLinear does, so that each format's matmul
// is compiled only once.
#include "experts.h"
#include "linear.h"
#include "portable_tile.h"
#include "quantised.h"

namespace greta::portable {

// The offset of a run (kRun consecutive inputs) in a staged row of floats, which stores each
// chain's runs contiguously.
INLINE size_t place_of(size_t run, size_t runs) {
  return (run % kChains * tiles(runs, kChains) + run / kChains) * kRun;
}

static void stage_chains(const StageArguments& a, uint32_t row, DType weights) {
  const size_t runs = tiles(a.depth, kGroup) * (kGroup / kRun);
  for (size_t first = 0; first < a.depth; first += kGroup) {
    float group[kGroup];
    for (size_t k = first; k < first + kGroup; k += kLanes) {
      const Floats x = k < a.depth ? a.x[row].read(k, a.depth - k) : Floats{};
      store(group + (k - first), shorten(x, weights));
    }
    for (int k = 0; k < kGroup; k += kRun) {
      const Elements to = a.out[row] + place_of((first + k) / kRun, runs);
      std::memcpy(to.address, group + k, kRun * sizeof(float));
    }
  }
}

KERNEL(stage_chains_for_f32, StageArguments, row) { stage_chains(a, row, DType::f32); }
KERNEL(stage_chains_for_f16, StageArguments, row) { stage_chains(a, row, DType::f16); }
KERNEL(stage_chains_for_bf16, StageArguments, row) { stage_chains(a, row, DType::bf16); }

// Adds up a single row's chains, which are the first kChains rows of `sums`, into sums[0].
static void join(Sums sums) {
  for (int column = 0; column < kPanel; column += kLanes) {
    store(sums[0] + column, tree<kChains>([&](int chain) { return load(sums[chain] + column); }));
  }
}

template <class Format>
INLINE Floats flushed_at(Format weights, size_t k, int j) {
  return flushed(weights.at(k, j));
}

INLINE Floats flushed_at(F16 weights, size_t k, int j) {
  return weights.at(k, j);
}  // No nonzero float16 is below kLeast, so nothing needs flushing.

// Flushes both bfloat16 values of a pair at once.
INLINE Floats flushed_at(BF16 weights, size_t k, int j) {
  const Pairs pair = bits_as<Pairs>(weights.pair(k, j));
  const auto least = static_cast<int16_t>(bits_as<uint32_t>(kLeast) >> 16);
  return BF16::half(bits_as<Words>((pair & 0x7fff) < least ? Pairs{} : pair), j);
}

// Calls `use(i, v, values)` for vector v of each input i of a run, with i ascending.
template <class Format, class Use>
INLINE void decode_run(const char* panel, size_t run, int ahead, Use use) {
  prefetch<Format, kRun>(panel, run * kRun, ahead);
  UNROLL for (int i = 0; i < kRun; i++) {
    UNROLL for (int v = 0; v < kPanelVectors; v++) {
      use(i, v, flushed_at(Format(panel, run * kRun, v * kLanes), run * kRun + i / 4 * 4, i % 4));
    }
  }
}

template <class Format>
void multiply_floats(Gathered<float> x, size_t rows, const char* panel, size_t depth, Sums sums) {
  constexpr bool kExact = std::is_same_v<Format, F16> || std::is_same_v<Format, BF16>;
  const size_t runs = tiles(depth, kGroup) * (kGroup / kRun);
  if (rows == 1) {
    std::memset(sums, 0, kChains * sizeof sums[0]);
    for (size_t run = 0; run < runs; run++) {
      const float* inputs = x(0) + place_of(run, runs);
      Floats sum[kPanelVectors];
      UNROLL for (int v = 0; v < kPanelVectors; v++) sum[v] =
          load(sums[run % kChains] + v * kLanes);
      decode_run<Format>(panel, run, kStreamAhead, [&](int i, int v, Floats values) {
        sum[v] = add_product<kExact>(splat(inputs[i]), values, sum[v]);
      });
      UNROLL for (int v = 0; v < kPanelVectors; v++)
          store(sums[run % kChains] + v * kLanes, sum[v]);
    }
    return join(sums);
  }

  constexpr int kRunBytes = Format::kBytes / (Format::kBlock / kRun), kSliceRuns = kDepth / kRun;
  const size_t chains = std::min<size_t>(runs, kChains);
  alignas(64) float slice[kSliceRuns][kRun][kPanel];
  Tree tree;
  for (size_t chain = 0; chain < chains; chain++) {
    const size_t length = tiles(runs - chain, kChains);
    for (size_t done = 0; done < length; done += kSliceRuns) {
      const size_t count = std::min<size_t>(kSliceRuns, length - done);
      const size_t first = chain + done * kChains;
      for (size_t n = 0; n < count; n++) {
        decode_run<Format>(panel, first + n * kChains, kRunBytes, [&](int i, int v, Floats values) {
          store(slice[n][i] + v * kLanes, values);
        });
      }
      const bool ends = done + count == length;
      extend<kExact>(x.from(0, place_of(first, runs)), rows, slice[0][0], count,
                     done ? sums[0] : nullptr, tree,
                     ends ? tree.after(chain, chains, sums) : Tree::Step{0, sums[0]});
    }
  }
}

// For quantised weights, each run is one group of kGroup inputs.
template <class Format>
void multiply_codes(Gathered<Staged> x, size_t rows, const char* panel, size_t depth, Sums sums) {
  constexpr bool kFused = !Format::kOffsets;  // Without offsets, reuse the default mode's code.
  if (rows == 1) {
    std::memset(sums, 0, kChains * sizeof sums[0]);
    stream_codes<Format, kFused>(x(0), panel, depth, sums, kChains);
    return join(sums);
  }

  const size_t groups = tiles(depth, kGroup), chains = std::min<size_t>(groups, kChains);
  Levels<Format::kSubBlock, Format::kOffsets> slice;
  Tree tree;
  for (size_t chain = 0; chain < chains; chain++) {
    const Tree::Step step = tree.after(chain, chains, sums);
    std::memset(step.to, 0, rows * sizeof sums[0]);
    for (size_t group = chain; group < groups; group += kChains) {
      slice.template unpack<Format>(panel, group * kGroup, kGroup);
      slice.template multiply<kFused>(x.from(0, group), rows, kGroup,
                                      reinterpret_cast<float (*)[kPanel]>(step.to));
    }
    for (size_t at = 0; step.joins && at < rows * kPanel; at += 2 * kLanes) {
      Floats sum[1][2] = {{load(step.to + at), load(step.to + at + kLanes)}};
      tree.finish(sum, at, step);
    }
  }
}

template <class Format>
void product(Gathered<Input<Format>> x, size_t rows, const char* weight, size_t column,
             size_t depth, Sums sums) {
  const char* panel = panel_of<Format>(weight, column, depth);
  if constexpr (Format::kIntegral) {
    portable::multiply_codes<Format>(x, rows, panel, depth, sums);
  } else {
    portable::multiply_floats<Format>(x, rows, panel, depth, sums);
  }
}

template <class T>
__attribute__((noinline)) void multiply_tile(const LinearArguments& a, const LinearTile& tile,
                                             PanelProduct<T> multiply, Sums* sums) {
  const Strided<T> inputs = tile.inputs<T>(a);
  const T* x[kTileRows];
  for (size_t row = 0; row < tile.rows; row++) x[row] = inputs(row);
  multiply({x, 0}, tile.rows, a.weight, tile.column, a.depth, sums[0]);
  if (a.up) multiply({x, 0}, tile.rows, a.up, tile.column, a.depth, sums[1]);
}

template <class Format>
void linear_tile(const LinearArguments& a, const LinearTile& tile, Sums* sums) {
  multiply_tile(a, tile, product<Format>, sums);
}

#define DEFINE(name, ...)                                              \
  KERNEL(portable_linear_##name, LinearArguments, task) {              \
    run_task<portable::linear_tile<__VA_ARGS__>>(a, task, true);       \
  }                                                                    \
  KERNEL(portable_expert_linear_##name, ExpertLinearArguments, task) { \
    run_expert_task(a, task, product<__VA_ARGS__>, true);              \
  }
FOR_EACH_FORMAT(DEFINE)
#undef DEFINE

}  // namespace greta::portable
