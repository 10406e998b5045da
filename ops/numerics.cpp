// The float16 kernels' entry points: they choose an instruction set and share the work between threads.
#include "numerics.h"

#include <float.h>

#if defined(__x86_64__)
#include <immintrin.h>
#endif

#if defined(__FAST_MATH__) || FLT_EVAL_METHOD == 2
#error "Rounding needs IEEE float32 arithmetic: build without -ffast-math and without x87 maths."
#endif

#include "rounding_plan.h"

#define IPU_INLINE inline __attribute__((always_inline))
#define IPU_PRAGMA(text) _Pragma(#text)
#define IPU_UNROLL IPU_PRAGMA(GCC unroll 8)

// Only the code between these may use the named instructions, so the library loads on any CPU.
#if defined(__clang__)
#define IPU_BEGIN_TARGET(features) \
  IPU_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define IPU_END_TARGET IPU_PRAGMA(clang attribute pop)
#else
#define IPU_BEGIN_TARGET(features) IPU_PRAGMA(GCC push_options) IPU_PRAGMA(GCC target(features))
#define IPU_END_TARGET IPU_PRAGMA(GCC pop_options)
#endif

#define IPU_VECTOR_TYPES(lanes)                                  \
  constexpr int kLanes = lanes;                                  \
  typedef float Floats __attribute__((vector_size(4 * lanes)));  \
  typedef int32_t Ints __attribute__((vector_size(4 * lanes)));  \
  typedef uint32_t Bits __attribute__((vector_size(4 * lanes)));

namespace {

// These two are part of the model of half partials; ipu_core/numerics/product.py has the same.
constexpr int kPassTerms = 16;
constexpr int kChainPasses = 32;

constexpr int kPanelColumns = 16;
constexpr int kBlockRows = 256;
constexpr int64_t kMaxTilesPerTask = 1 << 16;  // keeps the 32-bit counts in each lane from overflowing

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct RoundingJob {
  float* data;
  const RoundingPlan* plan;
  const uint64_t* keys;
  uint64_t site;
  bool counted, nan_on_overflow;
  int64_t tiles_per_task;
};

struct PartialsJob {
  const float *left, *right;
  float* output;
  const IpuProduct* product;
  const uint64_t* keys;
  uint64_t site;
  bool counted, nan_on_overflow;
  int64_t block_rows, block_count, panel_count;
};

// The compiler turns these vectors into whatever every CPU of the architecture has, or into plain loops.
namespace plain {
IPU_VECTOR_TYPES(4)
IPU_INLINE bool any(Ints mask) {
  uint64_t halves[2];
  __builtin_memcpy(halves, &mask, sizeof halves);
  return halves[0] | halves[1];
}
#include "round_vectors.h"
#include "rounding_kernel.h"
#include "partials_kernel.h"
}  // namespace plain

#if defined(__x86_64__)
IPU_BEGIN_TARGET("avx2,fma")
namespace avx2 {
IPU_VECTOR_TYPES(8)
IPU_INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
#include "round_vectors.h"
#include "rounding_kernel.h"
#include "partials_kernel.h"
}  // namespace avx2
IPU_END_TARGET

IPU_BEGIN_TARGET("avx512f,avx512dq,avx2,fma")
namespace avx512 {
IPU_VECTOR_TYPES(16)
IPU_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
#include "round_vectors.h"
#include "rounding_kernel.h"
#include "partials_kernel.h"
}  // namespace avx512
IPU_END_TARGET
#endif

using Task = void (*)(const void* job, int64_t task, IpuTally& tally);

struct Path {
  const char* name;
  Task rounding, partials;
};

Path supported_path(int index) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  if (has_avx512 && index-- == 0) return {"avx512", avx512::rounding_task, avx512::partials_task};
  if (has_avx2 && index-- == 0) return {"avx2", avx2::rounding_task, avx2::partials_task};
#endif
  return index == 0 ? Path{"plain", plain::rounding_task, plain::partials_task} : Path{};
}

Path path = supported_path(0);

// Calling the framework's own OpenMP runtime, rather than linking one, rules out a second pool of spinning
// threads whichever compiler builds this file.
using GompParallel = void (*)(void (*work)(void*), void* context, unsigned threads, unsigned flags);
GompParallel run_on_team = nullptr;

struct Queue {
  Task run;
  const void* job;
  int64_t task_count, next_task;
  IpuTally* tally;
};

void drain(void* context) {
  Queue& queue = *static_cast<Queue*>(context);
  IpuTally own = {};
  for (int64_t task; (task = __atomic_fetch_add(&queue.next_task, 1, __ATOMIC_RELAXED)) < queue.task_count;) {
    queue.run(queue.job, task, own);
  }
  if (!queue.tally) return;
  if (own.saturated) __atomic_fetch_add(&queue.tally->saturated, own.saturated, __ATOMIC_RELAXED);
  if (own.flushed) __atomic_fetch_add(&queue.tally->flushed, own.flushed, __ATOMIC_RELAXED);
  if (own.large) __atomic_fetch_add(&queue.tally->large, own.large, __ATOMIC_RELAXED);
  if (own.nan) __atomic_fetch_add(&queue.tally->nan, own.nan, __ATOMIC_RELAXED);
}

void run_tasks(Task run, const void* job, int64_t task_count, int64_t outputs, IpuTally* tally, int threads) {
  Queue queue = {run, job, task_count, 0, tally};
  if (run_on_team && threads > 1 && task_count > 1) {
    run_on_team(drain, &queue, threads, 0);
  } else {
    drain(&queue);
  }
  if (tally) __atomic_fetch_add(&tally->seen, outputs, __ATOMIC_RELAXED);
}

}  // namespace

const char* ipu_path_name(int index) { return supported_path(index).name; }

void ipu_select_path(int index) {
  if (ipu_path_name(index)) path = supported_path(index);
}

void ipu_use_openmp(void* gomp_parallel) { run_on_team = reinterpret_cast<GompParallel>(gomp_parallel); }

int64_t ipu_plan_bytes() { return sizeof(RoundingPlan); }

void ipu_plan_rounding(void* plan, int rank, const int64_t* shape, const int64_t* strides,
                       int key_per_slice) {
  plan_rounding(*static_cast<RoundingPlan*>(plan), rank, shape, strides, key_per_slice);
}

void ipu_round_half(float* data, const void* opaque_plan, const uint64_t* keys, uint64_t site,
                    int nan_on_overflow, IpuTally* tally, int threads) {
  const auto* plan = static_cast<const RoundingPlan*>(opaque_plan);
  const int64_t tiles_per_task = least(divide_up(plan->tile_count, threads), kMaxTilesPerTask);
  const RoundingJob job = {data, plan, keys, site, tally != nullptr, nan_on_overflow != 0, tiles_per_task};
  const int64_t task_count = divide_up(plan->tile_count, tiles_per_task);
  run_tasks(path.rounding, &job, task_count, plan->element_count, tally, threads);
}

void ipu_half_partials(const float* left, const float* right, float* output, const IpuProduct* product,
                       const uint64_t* keys, uint64_t site, int nan_on_overflow, IpuTally* tally, int threads) {
  const int64_t outputs = product->batch_count * product->row_count * product->column_count;
  if (!outputs) return;
  const int64_t panel_count = divide_up(product->column_count, kPanelColumns);
  // Tall blocks repay the packing of a panel, but a small output must still be cut up for every thread.
  const int64_t blocks_wanted = divide_up(threads, product->batch_count * panel_count);
  const int64_t block_rows = least(divide_up(product->row_count, blocks_wanted * 8) * 8, kBlockRows);
  const int64_t block_count = divide_up(product->row_count, block_rows);
  const PartialsJob job = {left, right, output, product, keys, site, tally != nullptr, nan_on_overflow != 0,
                           block_rows, block_count, panel_count};
  run_tasks(path.partials, &job, product->batch_count * block_count * panel_count, outputs, tally, threads);
}
