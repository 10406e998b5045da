// The float16 kernels as two TensorFlow ops, for ipu_core/portable/tensorflow. It uses TensorFlow's C API, which
// compiles in a fraction of the C++ one's time.
#include <string.h>

#include <initializer_list>
#include <memory>
#include <vector>

#include "numerics.cpp"
#include "tensorflow/c/kernels.h"
#include "tensorflow/c/ops.h"

namespace {

using Tensor = std::unique_ptr<TF_Tensor, decltype(&TF_DeleteTensor)>;

struct Status {
  TF_Status* raw = TF_NewStatus();
  ~Status() { TF_DeleteStatus(raw); }
  bool ok() const { return TF_GetCode(raw) == TF_OK; }
};

struct Mode {
  int64_t site;
  TF_Bool stochastic, nan_on_overflow;
};

void* read_mode(TF_OpKernelConstruction* construction) {
  Status status;
  auto* mode = new Mode{};
  TF_OpKernelConstruction_GetAttrInt64(construction, "site", &mode->site, status.raw);
  TF_OpKernelConstruction_GetAttrBool(construction, "stochastic", &mode->stochastic, status.raw);
  TF_OpKernelConstruction_GetAttrBool(construction, "nan_on_overflow", &mode->nan_on_overflow, status.raw);
  return mode;
}

void delete_mode(void* mode) { delete static_cast<Mode*>(mode); }

template <class T>
T* elements(const Tensor& tensor) {
  return static_cast<T*>(TF_TensorData(tensor.get()));
}

int64_t count_of(const Tensor& tensor) { return TF_TensorElementCount(tensor.get()); }

// One run of an op. Both ops take the key as input 0, and give the tally as output 1.
struct Call {
  TF_OpKernelContext* context;
  const Mode& mode;
  Status status;
  IpuTally tally = {};
  uint64_t key = 0;

  Call(void* mode, TF_OpKernelContext* context) : context(context), mode(*static_cast<Mode*>(mode)) {
    const Tensor given = input(0);
    if (require(count_of(given) == 1, "The key must be one number.")) key = *elements<uint64_t>(given);
  }

  ~Call() {
    const int64_t length = sizeof tally / sizeof(int64_t);
    if (status.ok()) {
      const Tensor counts = own(TF_AllocateOutput(context, 1, TF_INT64, &length, 1, sizeof tally, status.raw));
      if (status.ok()) memcpy(elements<void>(counts), &tally, sizeof tally);
    }
    if (!status.ok()) TF_OpKernelContext_Failure(context, status.raw);
  }

  static Tensor own(TF_Tensor* tensor) { return {tensor, TF_DeleteTensor}; }

  Tensor input(int index) {
    Status own_status;  // a success must not clear an earlier failure
    TF_Tensor* tensor = nullptr;
    TF_GetInput(context, index, &tensor, own_status.raw);
    return own(tensor);
  }

  bool require(bool condition, const char* message) {
    if (!condition) TF_SetStatus(status.raw, TF_INVALID_ARGUMENT, message);
    return status.ok();
  }

  const uint64_t* keys() const { return mode.stochastic ? &key : nullptr; }
};

void round_half(void* mode, TF_OpKernelContext* context) {
  Call call(mode, context);
  if (!call.status.ok()) return;
  std::vector<int64_t> shape;
  {
    // Released before forwarding, which needs the only reference.
    const Tensor x = call.input(1);
    for (int d = 0; d < TF_NumDims(x.get()); ++d) shape.push_back(TF_Dim(x.get(), d));
  }
  int candidate = 1, forwarded = -1;
  const Tensor y = Call::own(TF_ForwardInputOrAllocateOutput(context, &candidate, 1, 0, shape.data(),
                                                             int(shape.size()), &forwarded, call.status.raw));
  if (!call.status.ok() || !count_of(y)) return;
  const int64_t count = count_of(y), stride = 1;
  if (forwarded < 0) memcpy(elements<void>(y), elements<void>(call.input(1)), count * sizeof(float));
  alignas(64) RoundingPlan plan;
  ipu_plan_rounding(&plan, 1, &count, &stride, false);
  ipu_round(elements<float>(y), elements<float>(y), &plan, &kHalf, call.keys(), call.mode.site,
            call.mode.nan_on_overflow, &call.tally, 1);
}

// `tables` holds the sizes of the left operand, the right one and the output. For each product there follow:
// whether its operands are swapped; the counts of batches, rows, columns, terms and passes; and those five tables.
void half_partials(void* mode, TF_OpKernelContext* context) {
  Call call(mode, context);
  const Tensor left = call.input(1), right = call.input(2), tables = call.input(3);
  const int64_t *next = elements<int64_t>(tables), *end = next + count_of(tables);
  if (!call.require(count_of(tables) >= 3 && next[0] == count_of(left) && next[1] == count_of(right),
                    "The operands are not those that the product was planned for.")) {
    return;
  }
  const Tensor output =
      Call::own(TF_AllocateOutput(context, 0, TF_FLOAT, next + 2, 1, next[2] * sizeof(float), call.status.raw));
  if (!call.status.ok()) return;
  for (next += 3; next < end;) {
    const int64_t swapped = next[0], term_count = next[4];
    IpuProduct product = {next[1], next[2], next[3], next[5]};
    product.batches = reinterpret_cast<const IpuAxisEntry*>(next + 6);
    product.rows = product.batches + product.batch_count;
    product.columns = product.rows + product.row_count;
    product.terms = reinterpret_cast<const IpuTerm*>(product.columns + product.column_count);
    product.passes = reinterpret_cast<const IpuPass*>(product.terms + term_count);
    next = reinterpret_cast<const int64_t*>(product.passes + product.pass_count);
    ipu_half_partials(elements<float>(swapped ? right : left), elements<float>(swapped ? left : right), elements<float>(output),
                      &product, call.keys(), call.mode.site, call.mode.nan_on_overflow, &call.tally, 1);
  }
}

// The caller sets the shapes.
void unknown_shapes(TF_ShapeInferenceContext* context, TF_Status* status) {
  TF_ShapeInferenceContextSetUnknownShape(context, status);
}

bool register_op(const char* name, std::initializer_list<const char*> inputs,
                 void (*compute)(void*, TF_OpKernelContext*)) {
  Status status;
  TF_OpDefinitionBuilder* op = TF_NewOpDefinitionBuilder(name);
  TF_OpDefinitionBuilderAddInput(op, "key: int64");
  for (const char* input : inputs) TF_OpDefinitionBuilderAddInput(op, input);
  for (const char* output : {"y: float", "tally: int64"}) TF_OpDefinitionBuilderAddOutput(op, output);
  for (const char* attr : {"site: int", "stochastic: bool", "nan_on_overflow: bool"}) {
    TF_OpDefinitionBuilderAddAttr(op, attr);
  }
  TF_OpDefinitionBuilderSetShapeInferenceFunction(op, unknown_shapes);
  TF_RegisterOpDefinition(op, status.raw);
  TF_RegisterKernelBuilder(name, TF_NewKernelBuilder(name, "CPU", read_mode, compute, delete_mode), status.raw);
  return status.ok();
}

[[maybe_unused]] const bool registered =
    register_op("IpuRoundHalf", {"x: float"}, round_half) &&
    register_op("IpuHalfPartials", {"left: float", "right: float", "tables: int64"}, half_partials);

}  // namespace
