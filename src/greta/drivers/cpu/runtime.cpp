// The C interface of the CPU driver. native.py binds it.
#include <algorithm>
#include <cstdlib>
#include <cstring>

#include "queue.h"

#define EXPORT extern "C" __attribute__((visibility("default")))

using greta::Command, greta::Queue, greta::ThreadPool;

// The instruction sets of the kernels that this processor can run, in the order of choice.
EXPORT const char* greta_instruction_sets() {
#if defined(__x86_64__)
  // Every processor with both also has F16C, which not every compiler can ask about.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return "portable";
#if defined(GRETA_AVX512)
  if (__builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni")) {
    if (!__builtin_cpu_supports("avx512bf16")) return "avx512 avx2 portable";
    // The bfloat16 instruction is known to be faster than float32 only on AMD's processors.
    return __builtin_cpu_is("amd") ? "avx512_bf16 avx512 avx2 portable"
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

EXPORT void* greta_allocate(size_t size, size_t alignment) {
  void* memory = nullptr;
  return posix_memalign(&memory, alignment, size) == 0 ? memory : nullptr;
}

EXPORT void greta_free(void* memory) { std::free(memory); }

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
