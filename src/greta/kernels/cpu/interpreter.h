// The interpreter of expressions. expressions.py writes its bytecode.
//
// Each instruction runs over a whole block of elements, which amortises the cost of dispatch.
#pragma once

#include "tensors.h"

namespace greta {

constexpr size_t kBlock = 128;  // elements

// A mask is held like floats, with all bits set or none.
union alignas(64) Values {
  float floats[kBlock];
  int64_t ints[kBlock];
};

// A view of a register's floats, in its own storage (its room) or in the caller's memory. A mask of
// 0 broadcasts one vector to every position.
struct Register {
  const float* first;
  size_t mask;

  INLINE Floats operator[](size_t at) const { return load(first + (at & mask)); }
};

class Machine {
 public:
  explicit Machine(bool portable = false) : portable_(portable) {}

  Register registers[kRegisters];

  INLINE void view(uint32_t r, const float* values) { registers[r] = {values, ~size_t{0}}; }

  // Points register r at its own storage, and returns that for the caller to fill.
  INLINE Values& room(uint32_t r) {
    view(r, rooms_[r].floats);
    return rooms_[r];
  }

  INLINE void set(uint32_t r, float value) {
    store(rooms_[r].floats, splat(value));
    registers[r] = {rooms_[r].floats, 0};
  }

  INLINE const int64_t* ints(uint32_t r) const { return rooms_[r].ints; }

  // Runs one sweep over `count` elements; float ops round that up to whole vectors. Returns the
  // instruction that ends the sweep. `read(instruction)` loads an input into its register.
  template <class Read>
  INLINE const Instruction& evaluate(const Instruction* next, size_t count, Read read) {
    for (;; next++) {
      switch (next->op) {
        case Op::result:
        case Op::row_sum:
        case Op::row_max:
        case Op::row_sum_int:
        case Op::row_max_int: return *next;
        case Op::input:
        case Op::input_int:
        case Op::column:
        case Op::reduced:
        case Op::reduced_int: read(*next); break;
        case Op::constant: set(next->out, load<float>(next->args)); break;
        default: next = execute(next, count);
      }
    }
  }

 private:
  // Runs consecutive primitives and constants, and returns the last instruction that it ran.
  const Instruction* execute(const Instruction* next, size_t count);

  Values rooms_[kRegisters];
  bool portable_;
};

// Rounds towards zero. NaN, and values outside [-2^63, 2^64), give 0.
INLINE int64_t truncated(float x) {
  if (x >= 0x1p63f && x < 0x1p64f) return static_cast<uint64_t>(x);
  return std::fabs(x) <= 0x1p63f ? static_cast<int64_t>(x) : 0;
}

}  // namespace greta
