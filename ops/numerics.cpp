// The rounding kernels' entry points: they choose an instruction set and share the work between threads.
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

constexpr int kStrip = 256;
constexpr int kPanelColumns = 16;
constexpr int kBlockRows = 256;
constexpr int64_t kMaxTilesPerTask = 1 << 16;  // keeps the 32-bit counts in each lane from overflowing

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct RoundingJob {
  const float* from;
  float* to;
  const RoundingPlan* plan;
  const IpuGrid* grid;
  const uint64_t* keys;
  uint64_t site;
  bool counted, nan_on_overflow;
  int64_t tiles_per_task;
};

struct ScaledJob {
  alignas(64) CounterTable<kStrip> counters;  // of values that are neighbours in memory
  const float* from;
  float* to;
  IpuBlocks shape;
  IpuGrid grid;
  int rule;
  const int32_t* highest;
  const uint64_t* keys;
  uint64_t site;
  bool counted;
  int64_t block, row_blocks, unit_blocks, slice_size, slice_units, units_per_task;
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
IPU_INLINE int32_t highest_lane(Ints v) {
  const int32_t low = v[0] > v[1] ? v[0] : v[1], high = v[2] > v[3] ? v[2] : v[3];
  return low > high ? low : high;
}
IPU_INLINE Bits load_first(const float* from, int count) {
  Floats value = {};
  for (int lane = 0; lane < count; ++lane) value[lane] = from[lane];
  return Bits(value);
}
IPU_INLINE void store_first(float* to, Bits value, int count) {
  for (int lane = 0; lane < count; ++lane) to[lane] = Floats(value)[lane];
}
#include "round_vectors.h"
#include "rounding_kernel.h"
#include "scaled_kernel.h"
#include "partials_kernel.h"
}  // namespace plain

#if defined(__x86_64__)
IPU_BEGIN_TARGET("avx2,fma")
namespace avx2 {
IPU_VECTOR_TYPES(8)
IPU_INLINE bool any(Ints mask) { return _mm256_movemask_ps(__m256(mask)); }
IPU_INLINE int32_t highest_lane(Ints v) {
  __m128i most = _mm_max_epi32(_mm256_castsi256_si128(__m256i(v)), _mm256_extracti128_si256(__m256i(v), 1));
  most = _mm_max_epi32(most, _mm_shuffle_epi32(most, 0x4E));
  return _mm_cvtsi128_si32(_mm_max_epi32(most, _mm_shuffle_epi32(most, 0xB1)));
}
IPU_INLINE __m256i first(int count) { return __m256i(Ints{0, 1, 2, 3, 4, 5, 6, 7} < count); }
IPU_INLINE Bits load_first(const float* from, int count) { return Bits(_mm256_maskload_ps(from, first(count))); }
IPU_INLINE void store_first(float* to, Bits value, int count) { _mm256_maskstore_ps(to, first(count), __m256(value)); }
#include "round_vectors.h"
#include "rounding_kernel.h"
#include "scaled_kernel.h"
#include "partials_kernel.h"
}  // namespace avx2
IPU_END_TARGET

IPU_BEGIN_TARGET("avx512f,avx512dq,avx2,fma")
namespace avx512 {
IPU_VECTOR_TYPES(16)
IPU_INLINE bool any(Ints mask) { return _mm512_test_epi32_mask(__m512i(mask), __m512i(mask)); }
IPU_INLINE int32_t highest_lane(Ints v) { return _mm512_reduce_max_epi32(__m512i(v)); }
IPU_INLINE __mmask16 first(int count) { return __mmask16((1u << count) - 1); }
IPU_INLINE Bits load_first(const float* from, int count) { return Bits(_mm512_maskz_loadu_ps(first(count), from)); }
IPU_INLINE void store_first(float* to, Bits value, int count) { _mm512_mask_storeu_ps(to, first(count), __m512(value)); }
#include "round_vectors.h"
#include "rounding_kernel.h"
#include "scaled_kernel.h"
#include "partials_kernel.h"
}  // namespace avx512
IPU_END_TARGET
#endif

using Task = void (*)(const void* job, int64_t task, IpuTally& tally);

struct Path {
  const char* name;
  Task rounding, scaled, partials;
  int32_t (*highest)(const float* from, int64_t count);
};

#define IPU_PATH(name) Path{#name, name::rounding_task, name::scaled_task, name::partials_task, name::highest_magnitude}

Path supported_path(int index) {
#if defined(__x86_64__)
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512dq");
  if (has_avx512 && index-- == 0) return IPU_PATH(avx512);
  if (has_avx2 && index-- == 0) return IPU_PATH(avx2);
#endif
  return index == 0 ? IPU_PATH(plain) : Path{};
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

void ipu_round(const float* from, float* to, const void* opaque_plan, const IpuGrid* grid, const uint64_t* keys,
               uint64_t site, int nan_on_overflow, IpuTally* tally, int threads) {
  const auto* plan = static_cast<const RoundingPlan*>(opaque_plan);
  const int64_t tiles_per_task = least(divide_up(plan->tile_count, threads), kMaxTilesPerTask);
  const RoundingJob job = {from, to, plan, grid, keys, site, tally != nullptr, nan_on_overflow != 0, tiles_per_task};
  const int64_t task_count = divide_up(plan->tile_count, tiles_per_task);
  run_tasks(path.rounding, &job, task_count, plan->element_count, tally, threads);
}

void ipu_round_scaled(const float* from, float* to, const IpuBlocks* shape, const IpuGrid* grid, int rule, int block,
                      int32_t* highest, int measure, const uint64_t* keys, uint64_t site, IpuTally* tally,
                      int threads) {
  const bool along = shape->inner == 1;
  ScaledJob job = {{}, from, to, *shape, *grid, rule, highest, keys, site, tally != nullptr};
  job.block = block ? block : kStrip;
  job.row_blocks = divide_up(shape->length, job.block);
  job.unit_blocks = along ? 2048 / job.block : 1;
  job.slice_size = shape->outer * shape->length * shape->inner;
  job.slice_units = divide_up(shape->outer * job.row_blocks, job.unit_blocks);
  job.units_per_task = divide_up(shape->slices * job.slice_units, threads);
  for (int i = 0; keys && i < kStrip; ++i) job.counters.set(i, advance_by(along ? i : i * shape->length));
  for (int64_t slice = 0; measure && slice < shape->slices; ++slice) {
    highest[slice] = path.highest(from + slice * job.slice_size, job.slice_size);
  }
  const int64_t task_count = divide_up(shape->slices * job.slice_units, job.units_per_task);
  run_tasks(path.scaled, &job, task_count, shape->slices * job.slice_size, tally, threads);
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
