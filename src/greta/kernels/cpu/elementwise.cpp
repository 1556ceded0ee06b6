// An expression, or a gather, over four axes with any strides.
#include <numeric>

#include "interpreter.h"

namespace greta {

constexpr size_t kElements = 16384;  // per task

// Up to kBlock consecutive elements along the last axis.
struct Run {
  size_t index[4], count;

  Run(const uint32_t* shape, size_t row, size_t column, size_t end)
      : index{row / shape[2] / shape[1], row / shape[2] % shape[1], row % shape[2], column},
        count(std::min(kBlock, end - column)) {}

  Elements first(const Operand& x) const {
    size_t offset = 0;
    for (int axis = 0; axis < 4; axis++) offset += index[axis] * x.strides[axis];
    return x[offset];
  }

  // A separate loop for stride 1 lets the compiler vectorise it.
  template <class Each>
  INLINE void each(size_t stride, Each each) const {
    if (stride == 1) {
      for (size_t at = 0; at < count; at++) each(at, at);
    } else {
      for (size_t at = 0; at < count; at++) each(at, at * stride);
    }
  }

  void read_floats(const Operand& operand, Values& to) const {
    const Elements x = first(operand);
    const size_t stride = operand.strides[3];
    if (is_float(x.type)) {
      for (size_t at = 0; at < count; at += kLanes) {
        store(to.floats + at, x.gather(at * stride, stride, count - at));
      }
      return;
    }
    x.as_integers([&](auto* from) {
      each(stride, [&](size_t at, size_t offset) { to.floats[at] = value_at(from + offset); });
    });
  }

  void read_ints(const Operand& operand, Values& to) const {
    if (operand.is_number)
      return void(std::fill_n(to.ints, count, load<int64_t>(&operand.address)));
    const Elements x = first(operand);
    const size_t stride = operand.strides[3];
    if (is_float(x.type)) {
      for (size_t at = 0; at < count; at++) to.ints[at] = truncated(x.read(at * stride, 1)[0]);
      return;
    }
    x.as_integers([&](auto* from) {
      each(stride, [&](size_t at, size_t offset) { to.ints[at] = value_at(from + offset); });
    });
  }

  // Runs one sweep (a pass over the elements), and returns the register that holds its value.
  // `reduced` holds the bits of earlier reductions' results.
  uint32_t evaluate(const Instruction* sweep, const Operand* operands, Machine& machine,
                    const int64_t* reduced = nullptr) const {
    const auto read = [&](const Instruction& input) {
      const uint32_t which = input.args[0];
      if (input.op == Op::reduced) return machine.set(input.out, load<float>(reduced + which));
      if (input.op == Op::input && operands[which].is_number) {
        return machine.set(input.out, load<float>(&operands[which].address));
      }
      Values& to = machine.room(input.out);
      if (input.op == Op::input) return read_floats(operands[which], to);
      if (input.op == Op::input_int) return read_ints(operands[which], to);
      if (input.op == Op::column) return std::iota(to.ints, to.ints + count, index[3]);
      std::fill_n(to.ints, count, reduced[which]);
    };
    return machine.evaluate(sweep, count, read).out;
  }

  void write(const Operand& operand, const Machine& machine, uint32_t result) const {
    const Elements out = first(operand);
    const size_t stride = operand.strides[3];
    if (is_float(out.type)) {
      for (size_t at = 0; at < count; at += kLanes) {
        out.scatter(at * stride, stride, machine.registers[result][at], count - at);
      }
      return;
    }
    out.as_integers([&, from = machine.ints(result)](auto* to) {
      each(stride, [&](size_t at, size_t offset) { set_at(to + offset, from[at]); });
    });
  }
};

template <class Visit>
INLINE void for_each_run(const uint32_t* shape, uint32_t task, Visit visit) {
  const size_t width = shape[3], count = width * shape[0] * shape[1] * shape[2];
  const size_t end = std::min((task + size_t{1}) * kElements, count);
  for (size_t at = task * kElements; at < end;) {
    const Run run(shape, at / width, at % width, std::min(width, at % width + end - at));
    visit(run);
    at += run.count;
  }
}

KERNEL(elementwise, ElementwiseArguments, task) {
  Machine machine;
  for_each_run(a.shape, task, [&](const Run& run) {
    run.write(a.out, machine, run.evaluate(a.program, a.operands, machine));
  });
}

KERNEL(gather, GatherArguments, task) {
  const Operand &source = a.operands[0], &offsets = a.operands[1];
  for_each_run(a.shape, task, [&](const Run& run) {
    const auto* further = reinterpret_cast<const int64_t*>(run.first(offsets).address);
    run.first(a.out).as_integers([&](auto* to) {
      const auto* from = reinterpret_cast<decltype(to)>(run.first(source).address);
      for (size_t at = 0; at < run.count; at++) {
        const int64_t skip = further[at * offsets.strides[3]];
        const uint64_t bits = skip < 0 ? a.missing : value_at(from + skip + at * source.strides[3]);
        set_at(to + at * a.out.strides[3], bits);
      }
    });
  });
}

// The accumulator of a row's reduction. For floats, element i goes to lane i mod kLanes.
struct Fold {
  const Op op;
  Floats floats = splat(op == Op::row_sum ? 0 : -INFINITY);
  int64_t whole = op == Op::row_sum_int ? 0 : INT64_MIN;

  void take(const Machine& machine, uint32_t terms, size_t count) {
    const int64_t* ints = machine.ints(terms);
    if (op == Op::row_sum_int) {
      whole = std::accumulate(ints, ints + count, static_cast<uint64_t>(whole));
    } else if (op == Op::row_max_int) {
      whole = std::max(whole, *std::max_element(ints, ints + count));
    } else {
      for (size_t at = 0; at < count; at += kLanes) {
        const Floats term = machine.registers[terms][at];
        const Floats next = op == Op::row_sum ? floats + term : larger(term, floats);
        floats = lane_indices() < static_cast<int32_t>(count - at) ? next : floats;
      }
    }
  }

  int64_t bits() const {
    if (op != Op::row_sum && op != Op::row_max) return whole;
    return bits_as<uint32_t>(op == Op::row_sum ? sum_of(floats) : reduce(floats, larger));
  }

  static Floats larger(Floats x, Floats y) { return ((x > y) | (x != x)) ? x : y; }
};

// An expression with reductions. Each reduction takes one pass over the row, and a last pass writes
// the result.
KERNEL(rowwise, ElementwiseArguments, row) {
  Machine machine;
  int64_t reduced[kRegisters];
  const Instruction* sweep = a.program;
  for (size_t done = 0;; done++) {
    const Instruction* end = sweep;
    while (end->op > Op::row_max_int) end++;  // Ops that end a sweep come first in the enum.
    if (end->op == Op::result) break;

    Fold fold{end->op};
    for (size_t column = 0; column < a.shape[3]; column += kBlock) {
      const Run run(a.shape, row, column, a.shape[3]);
      fold.take(machine, run.evaluate(sweep, a.operands, machine, reduced), run.count);
    }
    reduced[done] = fold.bits();
    sweep = end + 1;
  }

  const size_t width = a.out.strides[3] ? a.shape[3] : 1;
  for (size_t column = 0; column < width; column += kBlock) {
    const Run run(a.shape, row, column, width);
    run.write(a.out, machine, run.evaluate(sweep, a.operands, machine, reduced));
  }
}

}  // namespace greta
