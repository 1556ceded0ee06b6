// A matmul's epilogue: evaluates the fused expression on a tile's accumulators, and stores it.
#pragma once

#include "interpreter.h"
#include "staged.h"

namespace greta {

// The position in the result of a strip: kPanel consecutive outputs of one row.
struct Place {
  size_t row, column;
};

struct Epilogue {
  static constexpr size_t kStrips = kBlock / kPanel;  // strips per pass of the interpreter

  const Instruction* program;
  const Rows* operands;
  Rows out;
  size_t columns;
  bool portable;
  uint32_t by_row;  // Bit i is set if operand i has one value per row.

  // Finishes `count` strips. `up` holds the accumulators of the up weight, if the matmul is gated,
  // and `places(i)` gives the position of strip i.
  template <class Places>
  __attribute__((noinline)) void finish(const float* sums, const float* up, size_t count,
                                        Places places) const {
    Machine machine(portable);
    for (size_t first = 0; first < count; first += kStrips) {
      const size_t strips = std::min(kStrips, count - first);
      const auto read = [&](const Instruction& input) __attribute__((always_inline)) {
        const size_t index = input.args[0];
        if (index < 2) return machine.view(input.out, (index ? up : sums) + first * kPanel);
        const Rows x = operands[index - 2];
        if (!x.address) return machine.set(input.out, bits_as<float>(x.stride));
        float* to = machine.room(input.out).floats;
        for (size_t i = 0; i < strips; i++) {
          const Place place = places(first + i);
          const Elements row = x[place.row];
          if (by_row >> (index - 2) & 1) {
            std::fill_n(to + i * kPanel, kPanel, row.read(0, 1)[0]);
            continue;
          }
          UNROLL for (size_t c = 0; c < kPanel; c += kLanes) {
            const size_t at = place.column + c;
            store(to + i * kPanel + c, at < columns ? row.read(at, columns - at) : Floats{});
          }
        }
      };
      const Register y = machine.registers[machine.evaluate(program, strips * kPanel, read).out];
      for (size_t i = 0; i < strips; i++) {
        const Place place = places(first + i);
        write_group(out[place.row], place.column, columns,
                    [&](size_t at) { return y[i * kPanel + (at - place.column)]; });
      }
    }
  }
};

// The positions of evenly spaced strips: down a column, or along a row.
struct Evenly {
  Place first, step;

  INLINE Place operator()(size_t i) const {
    return {first.row + i * step.row, first.column + i * step.column};
  }
};

struct Listed {
  const size_t* rows;
  size_t column;

  INLINE Place operator()(size_t i) const { return {rows[i], column}; }
};

}  // namespace greta
