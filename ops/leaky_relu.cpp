// LeakyRelu on the host: alpha * x where x < 0, and otherwise x. Its slope at 0 is 1, where torch's is alpha.
#include "custom_op.h"
#include "half.h"

namespace {

template <class T>
T leak(T x, T value, float alpha) {
  return value * (x < 0 ? T(alpha) : T(1));
}

ipu::Half leak(ipu::Half x, ipu::Half value, float alpha) {
  return ipu::to_half(leak(ipu::to_float(x), ipu::to_float(value), alpha));
}

template <class T>
void leak_all(const IpuTensor& input, const IpuTensor& source, const IpuTensor& target, float alpha) {
  const T *x = ipu::data<T>(input), *values = ipu::data<T>(source);
  T* results = ipu::data<T>(target);
  for (int64_t i = 0, size = input.size; i < size; ++i) results[i] = leak(x[i], values[i], alpha);
}

// Both directions scale a tensor wherever the op's input is negative.
void scale_where_negative(const IpuCall& call, const IpuTensor* source, const IpuTensor* target) {
  ipu::expect_arity(call, 1, 1);
  ipu::expect_attributes(call, {"alpha"});
  const IpuTensor& input = call.inputs[0];
  ipu::expect_same_shape(input, call.outputs[0]);
  const float alpha = ipu::float_attribute(call, "alpha", 0.01f);
  switch (input.dtype) {
    case IPU_FLOAT32: return leak_all<float>(input, *source, *target, alpha);
    case IPU_FLOAT16: return leak_all<ipu::Half>(input, *source, *target, alpha);
    case IPU_FLOAT64: return leak_all<double>(input, *source, *target, alpha);
    default: throw std::invalid_argument("the input must be float16, float32 or float64");
  }
}

void forward(const IpuCall& call) { scale_where_negative(call, call.inputs, call.outputs); }

void backward(const IpuCall& call) { scale_where_negative(call, call.output_grads, call.input_grads); }

}  // namespace

IPU_HOST_OP("custom.ops", "LeakyRelu", 1, forward, backward)
