// Vectors and threads, for the libraries that are built for one instruction set, with IPU_LANES floats to a vector.
#pragma once

#include <stdint.h>
#include <string.h>

#define IPU_ENTRY extern "C" __attribute__((visibility("default")))
#define IPU_INLINE inline __attribute__((always_inline))
#define IPU_UNROLL _Pragma("GCC unroll 16")

constexpr int kLanes = IPU_LANES;

typedef float Floats __attribute__((vector_size(4 * kLanes), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * kLanes), aligned(4)));

IPU_INLINE Floats* as_vector(float* place) { return reinterpret_cast<Floats*>(place); }
IPU_INLINE const Floats* as_vector(const float* place) { return reinterpret_cast<const Floats*>(place); }
// Not a function, since clang takes a returned reference to be aligned to the whole vector.
#define at(place) (*as_vector(place))

IPU_INLINE int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
IPU_INLINE void clear(float* values, int64_t count) { memset(values, 0, count * sizeof(float)); }

// As in numerics.cpp, the threads are the framework's own.
using GompParallel = void (*)(void (*work)(void*), void* context, unsigned threads, unsigned flags);
static GompParallel run_on_team = nullptr;

IPU_ENTRY void ipu_use_openmp(void* gomp_parallel) { run_on_team = reinterpret_cast<GompParallel>(gomp_parallel); }

// Calls work(part, begin, end) for `parts` even shares of [0, count). Some may be empty.
template <class Work>
void share(int parts, int64_t count, const Work& work) {
  struct Queue {
    const Work& work;
    int64_t count;
    int parts, next;
  } queue = {work, count, parts, 0};
  auto drain = [](void* context) {
    Queue& q = *static_cast<Queue*>(context);
    for (int part; (part = __atomic_fetch_add(&q.next, 1, __ATOMIC_RELAXED)) < q.parts;) {
      q.work(part, q.count * part / q.parts, q.count * (part + 1) / q.parts);
    }
  };
  run_on_team && parts > 1 ? run_on_team(drain, &queue, parts, 0) : drain(&queue);
}
