"""Custom ops on the host, in C++, C and Python, called without an executor."""

import ctypes
import gc
import os
import shlex
import subprocess

import numpy as np
import pytest
import torch

from ipu_core.numerics import library_path
from ipu_core.numerics.build import source_dir
from ipu_core.portable import host_ops

BLEND = """
#include "custom_op.h"

// Output 0 is weights[0] * a + weights[1] * b, or their difference. Output 1 repeats the attribute `tags`.
static std::vector<float> weights(const IpuCall& call) {
  std::vector<float> values = ipu::floats_attribute(call, "weights", {1, 1});
  if (values.size() != 2) throw std::runtime_error("two weights, please");
  if (ipu::string_attribute(call, "mode", "add") == "subtract") values[1] *= -1;
  return values;
}

static void forward(const IpuCall& call) {
  ipu::expect_arity(call, 2, 2);
  const auto w = weights(call);
  const double *a = ipu::data<double>(call.inputs[0]), *b = ipu::data<double>(call.inputs[1]);
  double* blended = ipu::data<double>(call.outputs[0]);
  for (int64_t i = 0; i < call.inputs[0].size; ++i) blended[i] = w[0] * a[i] + w[1] * b[i];
  int64_t* tags = ipu::data<int64_t>(call.outputs[1]);
  *tags++ = ipu::int_attribute(call, "first", 0);
  for (int64_t tag : ipu::ints_attribute(call, "tags")) *tags++ = tag;
  for (const std::string& word : ipu::strings_attribute(call, "words")) *tags++ = word.size();
}

static void backward(const IpuCall& call) {
  const auto w = weights(call);
  for (int input = 0; input < 2; ++input) {
    if (!call.input_grads[input].size) continue;
    for (int64_t i = 0; i < call.inputs[0].size; ++i) {
      ipu::data<double>(call.input_grads[input])[i] += w[input] * ipu::data<double>(call.output_grads[0])[i];
    }
  }
}

IPU_HOST_OP("test.ops", "Blend", 1, forward, backward)
IPU_HOST_OP("test.ops", "Blend", 2, forward, nullptr)
"""

PLAIN_C = """
#include "custom_op.h"
static int forward(const IpuCall* call) {
  *(int64_t*)call->outputs[0].data = call->inputs[0].shape[1];
  return 0;
}
static const IpuHostOp op = {ABI, 0, "test.ops", NAME, 1, forward, 0};
const IpuHostOp* ipu_host_ops(void) { return &op; }
"""


def compile_library(folder, sources, *flags):
    paths = [folder / f"source{index}.cpp" for index in range(len(sources))]
    for path, source in zip(paths, sources):
        path.write_text(source)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    library = folder / "my ops.so"
    subprocess.run([*compiler, "-fPIC", "-shared", "-I", source_dir(), *flags, *paths, "-o", library], check=True)
    return str(library)


def load_plain_c(folder, name, abi="IPU_HOST_OP_ABI"):
    ctypes.cdll.LoadLibrary(compile_library(folder, [PLAIN_C], f'-DNAME="{name}"', f"-DABI={abi}", "-xc"))


@pytest.fixture(scope="module")
def leaky_relu():
    torch.ops.load_library(str(library_path("custom_ops")))
    return host_ops.find("custom.ops", "LeakyRelu", 1)


@pytest.fixture(scope="module")
def blend(tmp_path_factory):
    comment = (source_dir() / "custom_op.h").read_text().split("#pragma once")[0]
    header_example = "\n".join(line[2:] for line in comment.splitlines() if line.startswith("//   "))
    torch.ops.load_library(compile_library(tmp_path_factory.mktemp("blend"), [BLEND, header_example]))
    return host_ops.find("test.ops", "Blend", 1)


def like(*tensors):
    return [(x.shape, x.dtype) for x in tensors]


def passes_gradient_check(op, inputs, outputs_like, attributes):
    class Function(torch.autograd.Function):
        @staticmethod
        def forward(context, *tensors):
            outputs = op.forward(tensors, outputs_like, attributes)
            context.save_for_backward(*tensors, *outputs)
            return tuple(outputs)

        @staticmethod
        def backward(context, *grads):
            saved = context.saved_tensors
            return tuple(op.backward(saved[: len(inputs)], saved[len(inputs) :], grads, attributes))

    return torch.autograd.gradcheck(Function.apply, [x.requires_grad_() for x in inputs])


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64])
@pytest.mark.parametrize("attributes", [{}, {"alpha": 0.3}, {"alpha": 2}])
def test_leaky_relu_matches_torch(leaky_relu, dtype, attributes):
    torch.manual_seed(0)
    x, grad = torch.randn(2, 37, 5).to(dtype).transpose(1, 2)
    wide = (x.float() if dtype is torch.float16 else x.clone()).requires_grad_()
    expected = torch.nn.functional.leaky_relu(wide, float(np.float32(attributes.get("alpha", 0.01))))
    expected.backward(grad.to(wide.dtype))
    outputs = leaky_relu.forward([x], like(x), attributes)
    assert torch.equal(outputs[0], expected.to(dtype))
    assert torch.equal(leaky_relu.backward([x], outputs, [grad], attributes)[0], wide.grad.to(dtype))


@pytest.mark.parametrize("alpha", [0.01, 0.5, 3.0])
def test_leaky_relu_rounds_and_saturates_every_half(leaky_relu, alpha):
    x = torch.from_numpy(np.arange(2**16, dtype=np.uint16).view(np.float16))
    expected = torch.nn.functional.leaky_relu(x.float(), alpha).clamp(-65504, 65504).half()
    (result,) = leaky_relu.forward([x], like(x), {"alpha": alpha})
    torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_leaky_relu_has_slope_one_at_zero(leaky_relu):
    x = torch.tensor([0.0, -0.0])
    assert leaky_relu.backward([x], [x], [torch.ones(2)], {})[0].tolist() == [1, 1]


def test_leaky_relu_passes_a_gradient_check(leaky_relu):
    torch.manual_seed(1)
    x = torch.randn(4, 5, dtype=torch.float64)
    assert passes_gradient_check(leaky_relu, [x], like(x), {"alpha": 0.2})


def test_leaky_relu_takes_scalars_and_empty_tensors(leaky_relu):
    for x in (torch.tensor(-2.0), torch.zeros(0, 3)):
        assert torch.equal(leaky_relu.forward([x], like(x), {"alpha": 0.5})[0], x / 2)


def test_leaky_relu_refuses_bad_calls(leaky_relu):
    x = torch.ones(2, 3)
    for message, inputs, outputs, attributes in [
        ("unknown attribute 'alhpa'.*alpha", [x], [x], {"alhpa": 0.1}),
        ("'alpha' must be a float", [x], [x], {"alpha": "small"}),
        ("'alpha' must be a float", [x], [x], {"alpha": []}),
        ("1 input", [x, x], [x], {}),
        ("1 input", [], [], {}),
        ("same shape", [x], [x.t()], {}),
        ("float32, not of float16", [x], [x.half()], {}),
        ("must be float16, float32 or float64", [x.int()], [x.int()], {}),
    ]:
        with pytest.raises(RuntimeError, match=f"LeakyRelu.*{message}"):
            leaky_relu.forward(inputs, like(*outputs), attributes)
    for value in (None, [1, "a"], [[1]], 2**63, "a\0b"):
        with pytest.raises(ValueError, match="attribute 'alpha'"):
            leaky_relu.forward([x], like(x), {"alpha": value})
    with pytest.raises(TypeError, match="bfloat16"):
        leaky_relu.forward([x.bfloat16()], like(x), {})
    for grads in ([x[0]], []):
        with pytest.raises(ValueError, match="gradient"):
            leaky_relu.backward([x], [x], grads, {})


def test_an_op_with_several_tensors_and_every_kind_of_attribute(blend):
    torch.manual_seed(2)
    a, b = torch.randn(2, 3, 4, dtype=torch.float64)
    attributes = {
        "weights": (0.5, 2.0),
        "mode": "subtract",
        "first": -1,
        "tags": [2**40],
        "words": ["ab", ""],
    }
    outputs_like = [*like(a), ([4], torch.int64)]
    blended, tags = blend.forward([a, b], outputs_like, attributes)
    assert torch.equal(blended, 0.5 * a - 2 * b)
    assert tags.tolist() == [-1, 2**40, 2, 0]
    gc.collect()  # the packed attributes are cached, and must keep their values alive
    assert passes_gradient_check(blend, [a.clone(), b.clone()], outputs_like, attributes)
    with pytest.raises(RuntimeError, match="two weights, please"):
        blend.forward([a, b], outputs_like, {"weights": []})


def test_integer_inputs_have_no_gradient_and_a_missing_one_is_zero(blend):
    a = torch.ones(3, dtype=torch.float64)
    grad, absent = blend.backward([a, a.long()], [a, a.long()], [None, None], {})
    assert grad.tolist() == [0, 0, 0]
    assert absent is None


def test_versions_are_separate_ops(blend):
    without_gradient = host_ops.find("test.ops", "Blend", 2)
    assert blend.has_gradient and blend.function is None
    assert not without_gradient.has_gradient
    with pytest.raises(RuntimeError, match="no gradient"):
        without_gradient.backward([], [], [], {})


def test_the_example_in_the_header_works(blend):
    x = torch.arange(3.0)
    assert host_ops.find("my.ops", "Scale", 1).forward([x], like(x), {"factor": 3.0})[0].tolist() == [0, 3, 6]


def test_an_op_in_plain_c_loaded_by_ctypes(tmp_path):
    load_plain_c(tmp_path, "Width")
    assert host_ops.find("test.ops", "Width", 1).forward([torch.ones(2, 7)], [((), torch.int64)], {})[0] == 7


def test_a_second_definition_is_reported(blend, tmp_path, caplog):
    load_plain_c(tmp_path, "Blend")
    assert host_ops.find("test.ops", "Blend", 1) is blend
    assert "defined twice" in caplog.text


def test_a_library_of_another_abi_is_not_called(tmp_path, caplog):
    load_plain_c(tmp_path, "Future", abi=99)
    with pytest.raises(LookupError):
        host_ops.find("test.ops", "Future", 1)
    assert "Rebuild it" in caplog.text


def test_a_python_op():
    host_ops.register("Sine", "test.ops", 1, torch.sin)
    op = host_ops.find("test.ops", "Sine", 1)
    assert op.function is torch.sin and op.has_gradient
    with pytest.raises(TypeError, match="Python op"):
        op.forward([], [], {})
    with pytest.raises(TypeError, match="callable"):
        host_ops.register("Sine", "test.ops", 1, None)
    with pytest.raises(TypeError, match="version"):
        host_ops.register("Sine", "test.ops", "1", torch.sin)


def test_an_unknown_op_says_how_to_supply_one(leaky_relu):
    with pytest.raises(LookupError) as error:
        host_ops.find("custom.ops", "LeakyRelu", 2)
    for part in (
        "LeakyRelu (version 2)",
        "LeakyRelu (version 1)",
        "load_library",
        "register",
        "custom-ops.md",
    ):
        assert part in str(error.value)
