// Copies, casts, sums and products over four axes with any strides.
#include "activations.h"
#include "tensors.h"

namespace greta {

constexpr size_t kElements = 16384;  // of a task

enum class Operation : uint32_t { copy, add, mul };

struct ElementwiseArguments {
  char* tensors[3];   // out, a, b
  uint64_t constant;  // stands in for a null b: an integer, or a float's bits
  uint32_t shape[4], strides[3][4];
  DType types[3];
  uint32_t count;
  Operation operation;
  Activation activation;
};

// Elements along the last axis.
struct Run {
  Elements first;
  size_t stride;

  INLINE Floats floats(size_t at, size_t count) const {
    if (is_float(first.type)) return first.gather(at * stride, stride, count);
    Floats values{};
    for (size_t i = 0; i < std::min<size_t>(count, kLanes); i++) {
      const int64_t value = first.integer((at + i) * stride);
      values[i] = first.type == DType::u64 ? static_cast<float>(static_cast<uint64_t>(value))
                                           : static_cast<float>(value);
    }
    return values;
  }

  INLINE uint64_t integer(size_t at) const {
    if (!is_float(first.type)) return first.integer(at * stride);
    const float value = first.read(at * stride, 1)[0];
    return std::fabs(value) < 0x1p63f ? static_cast<int64_t>(value) : 0;
  }
};

template <class T>
INLINE T apply(Operation operation, T a, T b) {
  return operation == Operation::copy ? a : operation == Operation::add ? a + b : a * b;
}

static void run_floats(const ElementwiseArguments& a, Run out, Run x, Run y, size_t length) {
  const Floats constant = splat(load<float>(&a.constant));
  for (size_t at = 0; at < length; at += kLanes) {
    const size_t count = std::min<size_t>(kLanes, length - at);
    const Floats other = a.tensors[2] ? y.floats(at, count) : constant;
    const Floats value = activate(a.activation, apply(a.operation, x.floats(at, count), other));
    if (out.stride == 1) {
      out.first.write(at, value, count);
    } else {
      for (size_t i = 0; i < count; i++) out.first.write((at + i) * out.stride, splat(value[i]), 1);
    }
  }
}

static void run_integers(const ElementwiseArguments& a, Run out, Run x, Run y, size_t length) {
  for (size_t at = 0; at < length; at++) {
    const uint64_t value = a.tensors[1] ? x.integer(at) : 0,
                   other = a.tensors[2] ? y.integer(at) : a.constant;
    out.first.set_integer(at * out.stride, apply(a.operation, value, other));
  }
}

KERNEL greta_elementwise(const ElementwiseArguments& a, uint32_t task) {
  const size_t end = std::min<size_t>((task + size_t{1}) * kElements, a.count);
  for (size_t at = task * kElements; at < end;) {
    Run runs[3];
    for (int t = 0; t < 3; t++) {
      size_t offset = 0, rest = at;
      for (int axis = 3; axis >= 0; rest /= a.shape[axis--])
        offset += rest % a.shape[axis] * a.strides[t][axis];
      runs[t] = {Elements{a.tensors[t], a.types[t]} + offset, a.strides[t][3]};
    }
    const size_t length = std::min<size_t>(end - at, a.shape[3] - at % a.shape[3]);
    (is_float(a.types[0]) ? run_floats : run_integers)(a, runs[0], runs[1], runs[2], length);
    at += length;
  }
}

}  // namespace greta
