// Reading and writing tensors of any element type.
#pragma once

#include "generated.h"  // by header.py
#include "simd.h"

// KERNEL defines a function that runs one task of a launch with arguments `a`. It also exports the
// signature of the argument struct, which launch.py checks.
#if defined(_WIN32)
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif
#define KERNEL(name, Arguments, task)                                          \
  EXPORT uint32_t greta_##name##_signature() { return kSignature<Arguments>; } \
  EXPORT void greta_##name(const Arguments& a, uint32_t task)

namespace greta {

INLINE bool is_float(DType type) { return type <= DType::bf16; }

template <class T>
INLINE T value_at(const T* from) {
  return load<T>(from);
}

template <class T>
INLINE void set_at(T* to, uint64_t value) {
  store(to, static_cast<T>(value));
}

// Where a tensor's elements start. A null address is an operand that was left out.
struct Elements {
  char* address;
  DType type;

  // The constant holds each DType's size as one hex digit, with the first type in the lowest.
  INLINE size_t size() const { return 0x8421'8421'224 >> 4 * static_cast<int>(type) & 15; }

  INLINE Elements operator+(size_t count) const { return {address + count * size(), type}; }

  // The float types, a vector at a time. Lanes from `count` on read as zero and are not written.
  INLINE Floats read(size_t at, size_t count = kLanes) const {
    const char* from = (*this + at).address;
    char padded[sizeof(Floats)];
    if (count < kLanes) {
      store(padded, Floats{});
      from = static_cast<char*>(std::memcpy(padded, from, count * size()));
    }
    return type == DType::f32 ? load(from) : type == DType::f16 ? load_f16(from) : load_bf16(from);
  }

  INLINE void write(size_t at, Floats value, size_t count = kLanes) const {
    char padded[sizeof(Floats)];
    char* to = count < kLanes ? padded : (*this + at).address;
    if (type == DType::f32) {
      store(to, value);
    } else {
      store(to, type == DType::f16 ? to_f16(value) : to_bf16(value));
    }
    if (count < kLanes) std::memcpy((*this + at).address, padded, count * size());
  }

  // The same for elements that lie `stride` apart.
  INLINE Floats gather(size_t at, size_t stride, size_t count) const {
    if (stride == 1) return read(at, count);
    Words words{};
    uint16_t shorts[kLanes] = {};
    for (size_t i = 0; i < std::min<size_t>(count, kLanes); i++) {
      if (type == DType::f32) {
        words[i] = load<uint32_t>(address + 4 * (at + i * stride));
      } else {
        shorts[i] = load<uint16_t>(address + 2 * (at + i * stride));
      }
    }
    if (type == DType::f32) return bits_as<Floats>(words);
    return type == DType::f16 ? load_f16(shorts) : load_bf16(shorts);
  }

  INLINE void scatter(size_t at, size_t stride, Floats value, size_t count) const {
    if (stride == 1) return write(at, value, count);
    char packed[sizeof(Floats)];
    Elements{packed, type}.write(0, value);
    for (size_t i = 0; i < std::min<size_t>(count, kLanes); i++) {
      if (type == DType::f32) {
        store(address + 4 * (at + i * stride), load<uint32_t>(packed + 4 * i));
      } else {
        store(address + 2 * (at + i * stride), load<uint16_t>(packed + 2 * i));
      }
    }
  }

  // Calls `use` with the address as a pointer to its integer type. The pointer may be unaligned.
  template <class Use>
  INLINE auto as_integers(Use use) const {
    switch (type) {
      case DType::i8: return use(reinterpret_cast<int8_t*>(address));
      case DType::i16: return use(reinterpret_cast<int16_t*>(address));
      case DType::i32: return use(reinterpret_cast<int32_t*>(address));
      case DType::i64: return use(reinterpret_cast<int64_t*>(address));
      case DType::u8: return use(reinterpret_cast<uint8_t*>(address));
      case DType::u16: return use(reinterpret_cast<uint16_t*>(address));
      case DType::u32: return use(reinterpret_cast<uint32_t*>(address));
      default: return use(reinterpret_cast<uint64_t*>(address));
    }
  }

  INLINE int64_t integer(size_t at) const {
    return as_integers([&](auto* x) { return static_cast<int64_t>(value_at(x + at)); });
  }
};

INLINE Elements floats(const float* address) {
  return {reinterpret_cast<char*>(const_cast<float*>(address)), DType::f32};
}

INLINE Elements Rows::operator[](size_t row) const {
  return Elements{address, type} + row * stride;
}

INLINE Elements Matrices::operator[](size_t batch) const {
  return Elements{address, type} + batch * batch_stride;
}

INLINE Elements Operand::operator[](size_t at) const { return Elements{address, type} + at; }

}  // namespace greta
