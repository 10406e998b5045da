// The C interface of the float16 kernels. ipu_core/numerics/native.py mirrors it.
// Half values are held in float32 throughout. Strides and offsets count elements, not bytes.
#pragma once

#include <stdint.h>

#define IPU_EXPORT __attribute__((visibility("default")))

extern "C" {

// The kernels add to these counters.
struct IpuTally {
  int64_t seen, saturated, flushed, large, nan;
};

// Where each index along one axis of a product leads: in the two operands, in the output, and in the
// output's logical row-major order. An operand that lacks the axis has zeros.
struct IpuAxisEntry {
  int64_t left, right, output, logical;
};

struct IpuTerm {
  int64_t left, right;
};

// Up to 16 consecutive terms that are summed in float32. Passes are listed by rising `number`, which
// selects the random bits and the chain. Passes that would only add zeros may be left out.
struct IpuPass {
  int64_t number, first_term, term_count;
};

// output[batch, row, column] = sum over terms of left[batch, row, term] * right[batch, term, column].
// Tables of offsets let this one form cover matmuls and all three products of a convolution.
struct IpuProduct {
  int64_t batch_count, row_count, column_count, pass_count;
  const IpuAxisEntry *batches, *rows, *columns;
  const IpuTerm* terms;
  const IpuPass* passes;
};

// The name of the index-th instruction set that this CPU supports, fastest first, or null.
IPU_EXPORT const char* ipu_path_name(int index);
IPU_EXPORT void ipu_select_path(int index);

// Lends the kernels the framework's thread pool: pass the address of its GOMP_parallel, which the GNU,
// LLVM and Intel runtimes all export. Until then everything runs on the calling thread.
IPU_EXPORT void ipu_use_openmp(void* gomp_parallel);

// Fills `plan`, a buffer of ipu_plan_bytes(), with the way to walk tensors of one non-empty,
// non-overlapping layout. With `key_per_slice`, each index of dimension 0 has its own key. The kernel is
// fastest with the buffer aligned to 64 bytes.
IPU_EXPORT int64_t ipu_plan_bytes();
IPU_EXPORT void ipu_plan_rounding(void* plan, int rank, const int64_t* shape, const int64_t* strides,
                                  int key_per_slice);

// In both, null `keys` means round to nearest even, and `tally` may be null. An overflow saturates, or with
// `nan_on_overflow` (the chip's `nanoo` bit) gives NaN. Either way it counts as saturated.
IPU_EXPORT void ipu_round_half(float* data, const void* plan, const uint64_t* keys, uint64_t site,
                               int nan_on_overflow, IpuTally* tally, int threads);
IPU_EXPORT void ipu_half_partials(const float* left, const float* right, float* output,
                                  const IpuProduct* product, const uint64_t* keys, uint64_t site,
                                  int nan_on_overflow, IpuTally* tally, int threads);
}
