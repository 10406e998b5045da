// The interface by which a shared library offers custom ops to ipu-core. It needs no other header of ours.
//
//   #include "custom_op.h"
//
//   static void forward(const IpuCall& call) {
//     ipu::expect_arity(call, 1, 1);
//     ipu::expect_attributes(call, {"factor"});
//     ipu::expect_same_shape(call.inputs[0], call.outputs[0]);
//     const float factor = ipu::float_attribute(call, "factor", 2.0f);
//     const float* x = ipu::data<float>(call.inputs[0]);
//     float* y = ipu::data<float>(call.outputs[0]);
//     for (int64_t i = 0; i < call.inputs[0].size; ++i) y[i] = factor * x[i];
//   }
//
//   IPU_HOST_OP("my.ops", "Scale", 1, forward, nullptr)
//
// Build it with `c++ -O3 -fPIC -shared -I ops scale.cpp -o scale.so`, and load it with
// torch.ops.load_library. To report an error, throw a std::exception.
//
// The first half of this file is the whole ABI, in plain C. The second is C++ that fills it in.
#pragma once

#include <stdint.h>

#define IPU_HOST_OP_ABI 1
#define IPU_ERROR_BYTES 512

#ifdef __cplusplus
extern "C" {
#endif

enum IpuDtype {
  IPU_FLOAT32, IPU_FLOAT16, IPU_FLOAT64, IPU_INT64, IPU_INT32, IPU_INT16, IPU_INT8, IPU_UINT8, IPU_BOOL
};

// Contiguous, row-major and in host memory. `size` is the number of elements.
typedef struct IpuTensor {
  void* data;
  const int64_t* shape;
  int64_t rank, size, dtype;
} IpuTensor;

enum IpuAttributeKind { IPU_FLOATS, IPU_INTS, IPU_STRINGS };

// `values` is an array of float, int64_t or const char*. A scalar has a count of 1.
// An empty list is of kind IPU_INTS.
typedef struct IpuAttribute {
  const char* name;
  const void* values;
  int64_t kind, is_list, count;
} IpuAttribute;

// Forward fills `outputs`, whose shapes and dtypes are those of the caller's example outputs.
// Backward only reads them, and fills `input_grads`, which start as zeros. A gradient has its tensor's shape
// and dtype; that of a tensor that is not floating is empty. Nothing here outlives the call.
typedef struct IpuCall {
  int64_t input_count, output_count, attribute_count;
  const IpuTensor *inputs, *outputs, *output_grads, *input_grads;
  const IpuAttribute* attributes;
  char* error;
} IpuCall;

// Returns 0, or writes a message of up to IPU_ERROR_BYTES to call->error and returns something else.
typedef int (*IpuKernel)(const IpuCall* call);

typedef struct IpuHostOp {
  int64_t abi;  // IPU_HOST_OP_ABI
  const struct IpuHostOp* next;
  const char *domain, *name;
  int64_t version;
  IpuKernel forward, backward;  // backward may be null
} IpuHostOp;

// The one symbol that a library exports: the head of the list of its ops.
__attribute__((visibility("default"))) const IpuHostOp* ipu_host_ops(void);

#ifdef __cplusplus
}

#include <algorithm>
#include <cstdio>
#include <initializer_list>
#include <stdexcept>
#include <string>
#include <vector>

// Hidden, so that each library keeps a list of its own.
#pragma GCC visibility push(hidden)
namespace ipu {

// The bits of a float16. half.h converts them.
struct Half {
  uint16_t bits;
};

namespace detail {

constexpr IpuDtype dtype_of(float*) { return IPU_FLOAT32; }
constexpr IpuDtype dtype_of(Half*) { return IPU_FLOAT16; }
constexpr IpuDtype dtype_of(double*) { return IPU_FLOAT64; }
constexpr IpuDtype dtype_of(int64_t*) { return IPU_INT64; }
constexpr IpuDtype dtype_of(int32_t*) { return IPU_INT32; }
constexpr IpuDtype dtype_of(int16_t*) { return IPU_INT16; }
constexpr IpuDtype dtype_of(int8_t*) { return IPU_INT8; }
constexpr IpuDtype dtype_of(uint8_t*) { return IPU_UINT8; }
constexpr IpuDtype dtype_of(bool*) { return IPU_BOOL; }

inline std::string dtype_name(int64_t dtype) {
  const char* names[] = {"float32", "float16", "float64", "int64", "int32", "int16", "int8", "uint8", "bool"};
  return names[dtype];
}

inline const IpuAttribute* find(const IpuCall& call, const std::string& name, int kind, bool is_list) {
  for (int64_t i = 0; i < call.attribute_count; ++i) {
    const IpuAttribute& found = call.attributes[i];
    if (name != found.name) continue;
    const bool converts = found.count == 0 || (kind == IPU_FLOATS && found.kind == IPU_INTS);
    if ((found.kind == kind || converts) && bool(found.is_list) == is_list) return &found;
    const char* scalars[] = {"a float", "an int", "a string"};
    const char* lists[] = {"a list of floats", "a list of ints", "a list of strings"};
    throw std::invalid_argument("attribute '" + name + "' must be " + (is_list ? lists : scalars)[kind]);
  }
  return nullptr;
}

template <class T, class Stored>
std::vector<T> values(const IpuAttribute& attribute) {
  const Stored* first = static_cast<const Stored*>(attribute.values);
  return std::vector<T>(first, first + attribute.count);
}

inline std::vector<float> floats(const IpuAttribute& attribute) {
  return attribute.kind == IPU_INTS ? values<float, int64_t>(attribute) : values<float, float>(attribute);
}

inline const IpuHostOp*& first_op() {
  static const IpuHostOp* head = nullptr;
  return head;
}

// Exceptions must not cross the C interface.
inline int run_guarded(void (*function)(const IpuCall&), const IpuCall* call) {
  try {
    function(*call);
    return 0;
  } catch (const std::exception& error) {
    std::snprintf(call->error, IPU_ERROR_BYTES, "%s", error.what());
  } catch (...) {
    std::snprintf(call->error, IPU_ERROR_BYTES, "it threw something other than a std::exception");
  }
  return 1;
}

struct Registration {
  IpuHostOp op;
  Registration(const char* domain, const char* name, int64_t version, IpuKernel forward, IpuKernel backward,
               void (*gradient)(const IpuCall&))
      : op{IPU_HOST_OP_ABI, first_op(), domain, name, version, forward, gradient ? backward : nullptr} {
    first_op() = &op;
  }
};

}  // namespace detail

// A tensor's elements. Throws unless they are of type T.
template <class T>
T* data(const IpuTensor& tensor) {
  const IpuDtype wanted = detail::dtype_of(static_cast<T*>(nullptr));
  if (tensor.dtype == wanted) return static_cast<T*>(tensor.data);
  throw std::invalid_argument("expected a tensor of " + detail::dtype_name(wanted) + ", not of " +
                              detail::dtype_name(tensor.dtype));
}

inline void expect_arity(const IpuCall& call, int64_t inputs, int64_t outputs) {
  if (call.input_count == inputs && call.output_count == outputs) return;
  throw std::invalid_argument("expected " + std::to_string(inputs) + " input(s) and " +
                              std::to_string(outputs) + " output(s), not " +
                              std::to_string(call.input_count) + " and " + std::to_string(call.output_count));
}

inline void expect_same_shape(const IpuTensor& a, const IpuTensor& b) {
  if (a.rank == b.rank && std::equal(a.shape, a.shape + a.rank, b.shape)) return;
  throw std::invalid_argument("expected tensors of the same shape; check the inputs and example_outputs");
}

// Refuses any other attribute, so that a misspelt one is not silently a default.
inline void expect_attributes(const IpuCall& call, std::initializer_list<std::string> known) {
  for (int64_t i = 0; i < call.attribute_count; ++i) {
    const std::string name = call.attributes[i].name;
    if (std::find(known.begin(), known.end(), name) != known.end()) continue;
    std::string message = "unknown attribute '" + name + "'; the known ones are:";
    for (const std::string& each : known) message += " " + each;
    throw std::invalid_argument(known.size() ? message : message + " none");
  }
}

// Each returns `fallback` if the attribute is absent, and throws on another type. Ints serve as floats.
inline float float_attribute(const IpuCall& call, const char* name, float fallback) {
  const IpuAttribute* found = detail::find(call, name, IPU_FLOATS, false);
  return found ? detail::floats(*found)[0] : fallback;
}

inline int64_t int_attribute(const IpuCall& call, const char* name, int64_t fallback) {
  const IpuAttribute* found = detail::find(call, name, IPU_INTS, false);
  return found ? *static_cast<const int64_t*>(found->values) : fallback;
}

inline std::string string_attribute(const IpuCall& call, const char* name, const char* fallback) {
  const IpuAttribute* found = detail::find(call, name, IPU_STRINGS, false);
  return found ? *static_cast<const char* const*>(found->values) : fallback;
}

inline std::vector<float> floats_attribute(const IpuCall& call, const char* name,
                                           std::vector<float> fallback = {}) {
  const IpuAttribute* found = detail::find(call, name, IPU_FLOATS, true);
  return found ? detail::floats(*found) : fallback;
}

inline std::vector<int64_t> ints_attribute(const IpuCall& call, const char* name,
                                           std::vector<int64_t> fallback = {}) {
  const IpuAttribute* found = detail::find(call, name, IPU_INTS, true);
  return found ? detail::values<int64_t, int64_t>(*found) : fallback;
}

inline std::vector<std::string> strings_attribute(const IpuCall& call, const char* name,
                                                  std::vector<std::string> fallback = {}) {
  const IpuAttribute* found = detail::find(call, name, IPU_STRINGS, true);
  return found ? detail::values<std::string, const char*>(*found) : fallback;
}

}  // namespace ipu
#pragma GCC visibility pop

// Weak, so that any number of source files in one library may include this header.
extern "C" __attribute__((weak)) const IpuHostOp* ipu_host_ops(void) { return ipu::detail::first_op(); }

#define IPU_JOIN_(a, b) a##b
#define IPU_JOIN(a, b) IPU_JOIN_(a, b)

// Registers two `void(const IpuCall&)` functions as an op. `backward` may be nullptr.
#define IPU_HOST_OP(domain, name, version, forward, backward)                                          \
  static ipu::detail::Registration IPU_JOIN(ipu_registration_, __COUNTER__)(                           \
      domain, name, version, [](const IpuCall* call) { return ipu::detail::run_guarded(forward, call); }, \
      [](const IpuCall* call) { return ipu::detail::run_guarded(backward, call); }, backward);

#endif  // __cplusplus
