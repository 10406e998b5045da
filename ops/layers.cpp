// Float32 layers on channels-last images, and Adam's update. ipu_core/numerics/layers/ calls them.
//
// Sums are split by the number of threads alone, so a result never depends on which thread ran first.
#include "vectors.h"

constexpr int kPanel = 16;  // Channels come in multiples of this.
constexpr int kVectors = kPanel / kLanes;

// Writes a result, and on the way does the element-wise work that follows it in the graph.
struct Output {
  float* values;
  const float* addend;  // or null
  const float* gate;    // or null; a ReLU's output, which stops the gradient where it is not positive
  int relu;

  IPU_INLINE void write(int64_t offset, Floats value) const {
    if (addend) value += at(addend + offset);
    if (gate) value = at(gate + offset) <= 0.0f ? Floats{} : value;
    if (relu) value = value <= 0.0f ? Floats{} : value;  // keeps NaN
    at(values + offset) = value;
  }
};
#define IPU_OUTPUT_ARGUMENTS float *values, const float *addend, const float *gate, int relu
#define IPU_OUTPUT {values, addend, gate, relu}

#include "adam_kernel.h"
#include "batch_norm_kernel.h"
#include "convolution_kernel.h"
#include "pooling_kernel.h"
