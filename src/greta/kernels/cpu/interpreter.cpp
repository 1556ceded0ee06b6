// The primitives of expressions/language.py.
#include "interpreter.h"

#include "portable.h"

namespace greta {

namespace {

// exp over the whole float32 range; the one in simd.h saturates at e^88.
INLINE Floats full_exp(Floats x) {
  const Ints large = x > 80.f;
  return exp(large ? x - 16.f : x) * (large ? splat(8886110.5f) : splat(1));
}

template <class Function>
INLINE Floats each_lane(Floats x, Function f) {
  for (int i = 0; i < kLanes; i++) x[i] = f(x[i]);
  return x;
}

INLINE Floats rounded(Floats x, DType type) {
  char narrow[sizeof x];
  Elements{narrow, type}.write(0, x);
  return Elements{narrow, type}.read(0);
}

}  // namespace

// `value` is an expression: of the argument vectors x, y and z in VECTORS, and of the element index
// `at` in SCALARS.
#define VECTORS(arity, value)                                                      \
  {                                                                                \
    const Register a = registers[args[0]], b = arity > 1 ? registers[args[1]] : a; \
    const Register c = arity > 2 ? registers[args[2]] : a;                         \
    float* out = room(next->out).floats;                                           \
    for (size_t at = 0; at < count; at += kLanes) {                                \
      [[maybe_unused]] const Floats x = a[at], y = b[at], z = c[at];               \
      store(out + at, value);                                                      \
    }                                                                              \
    break;                                                                         \
  }
#define SCALARS(member, value)                                    \
  {                                                               \
    Values& out = room(next->out);                                \
    for (size_t at = 0; at < count; at++) out.member[at] = value; \
    break;                                                        \
  }

const Instruction* Machine::execute(const Instruction* next, size_t count) {
  const auto mask = [](bool set) { return bits_as<float>(-uint32_t{set}); };
  for (const Instruction* first = next;; next++) {
    const uint32_t* args = next->args;
    const auto whole = [&](int arg, size_t at) { return ints(args[arg])[at]; };
    const auto word = [&](int arg, size_t at) { return static_cast<uint64_t>(whole(arg, at)); };
    const auto single = [&](size_t at) {
      const Register& x = registers[args[0]];
      return x.first[at & x.mask];
    };
    switch (next->op) {
      case Op::constant: set(next->out, load<float>(args)); break;
      case Op::add: VECTORS(2, x + y)
      case Op::subtract: VECTORS(2, x - y)
      case Op::multiply: VECTORS(2, x * y)
      case Op::divide: VECTORS(2, x / y)
      case Op::less: VECTORS(2, x < y)
      case Op::equal: VECTORS(2, x == y)
      case Op::where: VECTORS(3, bits_as<Ints>(x) != 0 ? y : z)
      case Op::absolute: VECTORS(1, abs(x))
      case Op::to_float16: VECTORS(1, rounded(x, DType::f16))
      case Op::to_bfloat16: VECTORS(1, rounded(x, DType::bf16))
      case Op::exp: VECTORS(1, full_exp(x))
      case Op::log: VECTORS(1, each_lane(x, [](float v) { return std::log(v); }))
      case Op::sqrt: VECTORS(1, each_lane(x, [](float v) { return std::sqrt(v); }))
      case Op::decay: VECTORS(1, portable_ ? portable::exp2(-abs(x)) : exp(abs(x) * -0.693147181f))
      case Op::reciprocal: VECTORS(1, portable_ ? portable::reciprocal(x) : 1.f / x)
      case Op::tidy: VECTORS(1, portable::tidy(x))

      case Op::constant_int: SCALARS(ints, load<int64_t>(args))
      case Op::add_int: SCALARS(ints, word(0, at) + word(1, at))
      case Op::subtract_int: SCALARS(ints, word(0, at) - word(1, at))
      case Op::multiply_int: SCALARS(ints, word(0, at) * word(1, at))
      case Op::quotient: SCALARS(ints, whole(0, at) / whole(1, at))
      case Op::less_int: SCALARS(floats, mask(whole(0, at) < whole(1, at)))
      case Op::equal_int: SCALARS(floats, mask(whole(0, at) == whole(1, at)))
      case Op::where_int: SCALARS(ints, whole(bits_as<uint32_t>(single(at)) ? 1 : 2, at))
      case Op::to_float: SCALARS(floats, whole(0, at))
      case Op::to_int: SCALARS(ints, truncated(single(at)))
      default:
        if (next == first) __builtin_trap();  // An unimplemented op must not be a no-op.
        return next - 1;
    }
  }
}

#undef VECTORS
#undef SCALARS

}  // namespace greta
