// The C interface of the CPU driver. native.py binds it.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "queue.h"

#if defined(_WIN32)
#include <malloc.h>
#define EXPORT extern "C" __declspec(dllexport)
#else
#define EXPORT extern "C" __attribute__((visibility("default")))
#endif

using greta::Command, greta::Queue, greta::ThreadPool;

#if defined(__x86_64__)
// The compilers' own builtins need a runtime library that Visual Studio's Clang does not link.
struct Cpuid {
  uint32_t a, b, c, d;

  Cpuid(uint32_t leaf, uint32_t part = 0) {
    __asm__("cpuid" : "=a"(a), "=b"(b), "=c"(c), "=d"(d) : "a"(leaf), "c"(part));
  }
};

static bool has(uint32_t word, uint32_t bits) { return (word & bits) == bits; }

// The kinds of register that the operating system saves.
static uint32_t saved_registers() {
  uint32_t low, high;
  __asm__("xgetbv" : "=a"(low), "=d"(high) : "c"(0));
  return low;
}
#endif

// The instruction sets of the kernels that this processor can run, in the order of choice.
EXPORT const char* greta_instruction_sets() {
#if defined(__x86_64__)
  constexpr uint32_t kFmaXsaveF16c = 1 << 12 | 1 << 27 | 1 << 29, kAvx2 = 1 << 5, kYmm = 0x06;
  if (Cpuid(0).a < 7 || !has(Cpuid(1).c, kFmaXsaveF16c)) return "portable";
  if (!has(Cpuid(7).b, kAvx2) || !has(saved_registers(), kYmm)) return "portable";
#if defined(GRETA_AVX512)
  constexpr uint32_t kAvx512FBw = 1 << 16 | 1 << 30, kVnni = 1 << 11, kBf16 = 1 << 5, kZmm = 0xe0;
  if (has(Cpuid(7).b, kAvx512FBw) && has(Cpuid(7).c, kVnni) && has(saved_registers(), kZmm)) {
    if (Cpuid(7).a < 1 || !has(Cpuid(7, 1).a, kBf16)) return "avx512 avx2 portable";
    // The bfloat16 instruction is known to be faster than float32 only on AMD's processors.
    constexpr uint32_t kAuthenticAmd = 0x68747541;
    return Cpuid(0).b == kAuthenticAmd ? "avx512_bf16 avx512 avx2 portable"
                                       : "avx512 avx512_bf16 avx2 portable";
  }
#endif
  return "avx2 portable";
#elif defined(__aarch64__)
  return "neon portable";
#else
  return "portable";
#endif
}

#if defined(_WIN32)
EXPORT void* greta_allocate(size_t size, size_t alignment) {
  return _aligned_malloc(size, alignment);
}
EXPORT void greta_free(void* memory) { _aligned_free(memory); }
#else
EXPORT void* greta_allocate(size_t size, size_t alignment) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, size) == 0 ? memory : nullptr;
}

EXPORT void greta_free(void* memory) { std::free(memory); }
#endif

EXPORT ThreadPool* greta_pool_create(size_t threads) { return new ThreadPool(threads); }
EXPORT void greta_pool_abandon(ThreadPool* pool) { pool->abandon(); }
EXPORT void greta_pool_destroy(ThreadPool* pool) { delete pool; }

EXPORT Queue* greta_queue_create(ThreadPool* pool) {
  try {
    return new Queue(*pool);
  } catch (const std::system_error&) {
    return nullptr;
  }
}

EXPORT void greta_queue_stop(Queue* queue) { queue->stop(); }
EXPORT void greta_queue_destroy(Queue* queue) { delete queue; }
EXPORT uint64_t greta_queue_completed(Queue* queue) { return queue->completed(); }

EXPORT void greta_queue_follow(Queue* queue, Queue* other, uint64_t ticket) {
  queue->follow(*other, ticket);
}

EXPORT void greta_queue_submit(Queue* queue, const Command* commands, size_t count,
                               uint64_t ticket) {
  queue->submit(commands, count, ticket);
}

EXPORT void greta_queue_run(Queue* queue, const Command* commands, size_t count, uint64_t ticket) {
  queue->run(commands, count, ticket);
}

EXPORT bool greta_queue_replay(const greta::Relocatable* commands, Queue* queue,
                               const uint64_t* addresses, uint64_t ticket) {
  return queue->replay(*commands, addresses, ticket);
}

EXPORT bool greta_queue_wait(Queue* queue, uint64_t ticket, double seconds) {
  return queue->wait(ticket, seconds);
}

// Copies, fills and clocks are kernels like any other.

struct Transfer {
  char* destination;
  union {
    const char* source;
    uint64_t word;
  };
  uint64_t size, piece;
};

EXPORT void greta_copy(const Transfer& a, uint32_t task) {
  const uint64_t at = task * a.piece;
  std::memcpy(a.destination + at, a.source + at, std::min(a.piece, a.size - at));
}

EXPORT void greta_fill(const Transfer& a, uint32_t task) {
  const uint64_t at = task * a.piece;
  std::fill_n(reinterpret_cast<uint32_t*>(a.destination + at), std::min(a.piece, a.size - at) / 4,
              static_cast<uint32_t>(a.word));
}

EXPORT void greta_clock(int64_t& nanoseconds, uint32_t) {
  nanoseconds = std::chrono::steady_clock::now().time_since_epoch() / std::chrono::nanoseconds(1);
}
