// The C interface of the rounding kernels. ipu_core/numerics/native.py mirrors it.
// Narrow values are held in float32 throughout. Strides and offsets count elements, not bytes.
#pragma once

#include <stdint.h>

#define IPU_EXPORT __attribute__((visibility("default")))

extern "C" {

// The kernels add to these counters.
struct IpuTally {
  int64_t seen, saturated, flushed, large, nan;
};

// The values of a format. Magnitudes are float32 bit patterns. ipu_core/numerics/grids.py fills it in.
struct IpuGrid {
  int32_t dropped_bits;  // of float32's mantissa
  int32_t least_normal;  // 1 where the format's subnormals are float32's own, and need no care
  int32_t small;         // no less than that, and nothing from here up can become zero
  int32_t large, largest, negative_zero;
  float anchor;       // the least value, times 2^23
  float error_scale;  // 2^24 over the least value
};

constexpr IpuGrid kHalf = {13, 0x38800000, 0x38800000, 0x45FFE000, 0x477FE000, 1, 0.5f, 0x1p48f};

// How a scale is chosen. The first two are for a whole slice, and the rest for each block.
enum IpuScaleRule { kIpuPowerOfTwo, kIpuExact, kIpuFloor, kIpuCeiling, kIpuNvfp4 };

// Dense memory as [slices][outer][length][inner], with blocks along `length`. Each slice has its own key, and
// its logical order is [outer][inner][length].
struct IpuBlocks {
  int64_t slices, outer, length, inner;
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

// In all of these, null `keys` means round to nearest even, and `tally` may be null. An overflow saturates, or with
// `nan_on_overflow` (the chip's `nanoo` bit) gives NaN. Either way it counts as saturated.
IPU_EXPORT void ipu_round(const float* from, float* to, const void* plan, const IpuGrid* grid, const uint64_t* keys,
                          uint64_t site, int nan_on_overflow, IpuTally* tally, int threads);
// `highest` has the magnitude that each slice's own scale follows, or with `measure` is filled with the largest.
IPU_EXPORT void ipu_round_scaled(const float* from, float* to, const IpuBlocks* shape, const IpuGrid* grid, int rule,
                                 int block, int32_t* highest, int measure, const uint64_t* keys, uint64_t site,
                                 IpuTally* tally, int threads);
IPU_EXPORT void ipu_half_partials(const float* left, const float* right, float* output,
                                  const IpuProduct* product, const uint64_t* keys, uint64_t site,
                                  int nan_on_overflow, IpuTally* tally, int threads);
}
