// Row programs: a few float32 operations in a row, run on a block of rows at a time so that their intermediate values
// never leave the cache. The first may be a matmul. ipu_core/numerics/rows/ writes the programs, and mirrors these types.
#include <math.h>
#include <stdlib.h>
#include <sys/mman.h>

#include "numerics.h"
#include "random_stream.h"
#include "vectors.h"
// After vectors.h.
#include "lanes.h"
#include "activations.h"
#include "round_vectors.h"
#include "bernoulli_kernel.h"

constexpr int kMostSlots = 160, kMostSteps = 160;
constexpr int kBlockRows = 24;  // At most.
constexpr int kBlockFloats = 2048;  // Of each slot, unless one row is longer.

IPU_INLINE int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

enum Op : int32_t {
  kCopy, kAdd, kSubtract, kMultiply, kDivide, kAddScalar, kMultiplyScalar, kDivideScalar, kFill, kRelu, kKeepAbove,
  kRestoreBelow, kGelu, kGeluGradient, kTanhGelu, kTanhGeluGradient, kSilu, kSiluGradient, kSpread, kOneHot, kNormalise,
  kCopyByColumns, kRound, kRoundStochastically, kSumColumns, kSoftmax, kSafeSoftmax, kSoftmaxGradient, kLogSoftmax, kLogSoftmaxGradient,
  kMoments, kNormaliseGradient,
};

// `to`, `a`, `b` and `c` are slots. `to` may be `a` or `b`.
struct Step {
  Op op;
  int32_t to, a, b, c;
  float scalar;
  // Of a rounding. The program's tensor may be a run of rows from a larger one, and start at `first_element` of that.
  const IpuGrid* grid;
  IpuTally* tally;
  uint64_t site;
  int64_t first_element;
};

enum Kind : int64_t {
  kScratch,
  kResultOfProduct,
  kRows,        // A tensor whose rows are dense.
  kRowNumbers,  // A tensor with one number for each row.
  kColumnSums,  // A dense vector, written at the end.
};

// A row's number has three digits, of which the last two have these sizes.
struct Slot {
  Kind kind;
  int64_t sizes[2], strides[3];
  int64_t column_stride;  // 1, but for the destination of kCopyByColumns.
};

// A batch with two dimensions. `stride` is between the left operand's rows, or the right one's columns.
struct Matrices {
  int64_t outer_stride, inner_stride, stride, term_stride;
};

struct Product {
  int64_t terms;  // 0 if the program has no matmul.
  int64_t rows, inner_batch;
  Matrices left, right;
};

struct Program {
  int64_t rows, columns, needs_whole_rows;
  int64_t first_tensor, slot_count, step_count;  // The slots that are tensors come last.
  Product product;
  const Slot* slots;
  const Step* steps;
};

struct Range {
  int64_t begin, end;
  int64_t size() const { return end - begin; }
};

#include "row_steps.h"

// Runs a program's steps on one thread's blocks.
class Runner {
 public:
  // Each scratch slot gets `scratch_floats` of `scratch`. `sums` has a padded row for each slot of column sums.
  Runner(const Program& program, float* const* tensors, const uint64_t* key, float* scratch, int64_t scratch_floats,
         double* sums)
      : program_(program) {
    for (int i = 0; i < program.slot_count; ++i) {
      const Kind kind = program.slots[i].kind;
      starts_[i] = i < program.first_tensor ? scratch : tensors[i - program.first_tensor];
      sums_[i] = sums;
      if (kind == kScratch) scratch += scratch_floats;
      if (kind == kColumnSums) sums += padded(program.columns);
    }
    for (int i = 0; i < program.step_count; ++i) {
      const Step& step = program.steps[i];
      if (!step.grid) continue;
      const bool is_half = !memcmp(step.grid, &kHalf, sizeof kHalf);
      roundings_[i] = is_half ? round_rows<true, true> : round_rows<true, false>;
      if (step.op != kRoundStochastically || !key) roundings_[i] = round_rows<false, false>;
      counts_[i] = LaneTally{true, false, Ints{}, Ints{}, Ints{}, Ints{}};
      counters_[i] = first_counters(key ? *key : 0, step.site) + advance_by(step.first_element);
    }
  }

  static int64_t padded(int64_t columns) { return divide_up(columns, 16) * 16; }

  __attribute__((noinline)) void place(int64_t first_row, int rows, int64_t first_column, int64_t columns, float* product = nullptr,
             int64_t product_stride = 0) {
    block_.first_row = first_row, block_.rows = rows, block_.first_column = first_column, block_.columns = columns;
    for (int i = 0; i < program_.slot_count; ++i) {
      const Slot& slot = program_.slots[i];
      float** places = block_.slots[i];
      if (slot.kind == kScratch || slot.kind == kResultOfProduct) {
        float* start = slot.kind == kScratch ? starts_[i] : product;
        const int64_t stride = slot.kind == kScratch ? padded(columns) : product_stride;
        for (int r = 0; r < rows; ++r) places[r] = start + r * stride;
      } else if (slot.kind != kColumnSums) {
        float* start = starts_[i] + (slot.kind == kRows ? first_column * slot.column_stride : 0);
        for (int r = 0; r < rows;) {
          const int64_t row = first_row + r;
          int64_t inner = row, offset = 0;
          if (row >= slot.sizes[1]) {
            const int64_t outer = row / slot.sizes[1];
            inner = row % slot.sizes[1];
            offset = outer / slot.sizes[0] * slot.strides[0] + outer % slot.sizes[0] * slot.strides[1];
          }
          for (; r < rows && inner < slot.sizes[1]; ++r, ++inner) places[r] = start + offset + inner * slot.strides[2];
        }
      }
    }
  }

  // The block's rows that are unlikely to be in a cache yet.
  template <class Visit>
  IPU_INLINE void each_cold_row(const Visit& visit) const {
    for (int i = 0; i < program_.slot_count; ++i) {
      const Slot& slot = program_.slots[i];
      if (slot.kind != kRows || !slot.strides[2] || slot.column_stride != 1) continue;
      for (int r = 0; r < block_.rows; ++r) visit(block_.slots[i][r]);
    }
  }

  __attribute__((noinline)) void run() {
    for (int i = 0; i < program_.step_count; ++i) {
      const Step& step = program_.steps[i];
      if (step.grid) {
        roundings_[i](step, block_, counters_[i], program_.columns, counts_[i]);
      } else if (step.op == kCopyByColumns) {
        copy_by_columns(step, block_, program_.slots[step.to].column_stride);
      } else if (step.op == kSumColumns) {
        sum_columns(step, block_, sums_[step.to]);
      } else {
        run_step(step, block_);
      }
    }
  }

  void add_to_tallies() const {
    for (int i = 0; i < program_.step_count; ++i) {
      if (!program_.steps[i].grid) continue;
      IpuTally own = {}, &shared = *program_.steps[i].tally;
      counts_[i].add_to(own);
      __atomic_fetch_add(&shared.saturated, own.saturated, __ATOMIC_RELAXED);
      __atomic_fetch_add(&shared.flushed, own.flushed, __ATOMIC_RELAXED);
      __atomic_fetch_add(&shared.large, own.large, __ATOMIC_RELAXED);
      __atomic_fetch_add(&shared.nan, own.nan, __ATOMIC_RELAXED);
    }
  }

 private:
  const Program& program_;
  Block block_;
  float* starts_[kMostSlots];
  double* sums_[kMostSlots];
  decltype(&round_rows<false, false>) roundings_[kMostSteps];
  Counters counters_[kMostSteps];
  LaneTally counts_[kMostSteps];
};

#include "matmul_kernel.h"

// A thread's own memory. On huge pages, the packed panels fall evenly over the cache's sets, and need few TLB entries.
class Workspace {
 public:
  ~Workspace() { free(data_); }

  float* at_least(int64_t floats) {
    constexpr int64_t kHugePage = 1 << 21;
    if (floats > floats_) {
      const int64_t bytes = divide_up(floats * sizeof(float), kHugePage) * kHugePage;
      free(data_);
      data_ = static_cast<float*>(aligned_alloc(kHugePage, bytes));
      floats_ = data_ ? bytes / sizeof(float) : 0;
#ifdef MADV_HUGEPAGE
      if (data_) madvise(data_, bytes, MADV_HUGEPAGE);
#endif
    }
    return data_;
  }

 private:
  float* data_ = nullptr;
  int64_t floats_ = 0;
};

static thread_local Workspace workspace;

// The `part` of `parts` even shares of [0, count), cut at multiples of `unit`.
static Range share_of(int64_t count, int64_t unit, int part, int parts) {
  const int64_t units = divide_up(count, unit);
  return {least(count, units * part / parts * unit), least(count, units * (part + 1) / parts * unit)};
}

// How many ways the threads split the batch, the rows and the columns. A share costs its elements, and what it packs.
struct Grid {
  int matrices = 1, rows = 1, columns = 1;

  Grid(const Program& program, int threads) {
    const int64_t batch = program.rows / program.product.rows;
    int64_t best = INT64_MAX;
    for (int m = threads; m > 0; --m) {
      for (int c = program.needs_whole_rows ? 1 : threads / m; c > 0; --c) {
        const int r = threads / m / c;
        const int64_t height = divide_up(divide_up(program.product.rows, 8), r) * 8;
        const int64_t width = divide_up(divide_up(program.columns, 16), c) * 16;
        const int64_t cost = divide_up(batch, m) * (height * width + 16 * width + 8 * height);
        if (cost < best) best = cost, matrices = m, rows = r, columns = c;
      }
    }
  }
};

// `tensors` has an address for each slot that is one, and then the matmul's two operands. Without a key, all rounding is to
// nearest. Returns whether there was memory enough.
IPU_ENTRY bool ipu_run_rows(const Program* given, float* const* tensors, const uint64_t* key, int threads) {
  const Program& program = *given;
  int64_t scratch_slots = 0, sum_slots = 0;
  for (int i = 0; i < program.slot_count; ++i) {
    scratch_slots += program.slots[i].kind == kScratch;
    sum_slots += program.slots[i].kind == kColumnSums;
  }
  const bool multiplies = program.product.terms;
  const int64_t width = Runner::padded(program.columns), own_sums = sum_slots * width;
  const int64_t block_rows = width > kBlockFloats ? 1 : least(kBlockFloats / width, kBlockRows);
  const int64_t scratch_floats = multiplies ? 8 * Multiplier::kWidest : block_rows * width;
  double* sums = static_cast<double*>(calloc(threads * own_sums + 1, sizeof(double)));
  if (!sums) return false;

  bool had_memory = true;
  share(threads, threads, [&](int part, int64_t, int64_t) {
    const int64_t scratch_size = scratch_slots * scratch_floats;
    float* space = workspace.at_least(scratch_size + Multiplier::kFloats);
    if (!space) return __atomic_store_n(&had_memory, false, __ATOMIC_RELAXED);
    Runner runner(program, tensors, key, space, scratch_floats, sums + part * own_sums);
    if (multiplies) {
      float* const* operands = tensors + program.slot_count - program.first_tensor;
      const Grid grid(program, threads);
      const int64_t rows = program.product.rows;
      if (part >= grid.matrices * grid.rows * grid.columns) return;
      Multiplier(program, runner, space + scratch_size)
          .multiply(operands[0], operands[1],
                    share_of(program.rows / rows, 1, part / grid.columns / grid.rows, grid.matrices),
                    share_of(rows, 8, part / grid.columns % grid.rows, grid.rows),
                    share_of(program.columns, 16, part % grid.columns, grid.columns));
    } else {
      const Range rows = share_of(program.rows, block_rows, part, threads);
      for (int64_t row = rows.begin; row < rows.end; row += block_rows) {
        runner.place(row, least(block_rows, rows.end - row), 0, program.columns);
        runner.run();
      }
    }
    runner.add_to_tallies();
  });

  const double* next_sums = sums;
  for (int i = 0; i < program.slot_count; ++i) {
    if (program.slots[i].kind != kColumnSums) continue;
    for (int64_t column = 0; column < program.columns; ++column) {
      double sum = 0;
      for (int part = 0; part < threads; ++part) sum += next_sums[part * own_sums + column];
      tensors[i - program.first_tensor][column] = sum;
    }
    next_sums += width;
  }
  for (int i = 0; i < program.step_count; ++i) {
    if (program.steps[i].grid) program.steps[i].tally->seen += program.rows * program.columns;
  }
  free(sums);
  return had_memory;
}

// One program after another. `tensors` has the addresses for all of them, and `threads` a count for each.
IPU_ENTRY bool ipu_run_chain(int count, const Program* const* programs, float* const* tensors, const uint64_t* key,
                             const int* threads) {
  for (int i = 0; i < count; ++i) {
    const Program& program = *programs[i];
    if (!ipu_run_rows(&program, tensors, key, threads[i])) return false;
    tensors += program.slot_count - program.first_tensor + (program.product.terms ? 2 : 0);
  }
  return true;
}
