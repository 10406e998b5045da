"""The C++ layers against torch's in float64, on random shapes."""

import numpy as np
import pytest
import torch
from kernel_fixtures import in_random_layout, threads
from torch.nn import functional as F

from ipu_core.numerics import available_paths, use_path
from ipu_core.numerics.layers import BatchNorm, Convolution, MaxPool, adam_step, current_library, tensors
from ipu_core.numerics.layers import library as loading

pytestmark = pytest.mark.skipif("avx2" not in available_paths(), reason="the C++ layers need AVX2")


@pytest.fixture(params=[("avx2", 1), ("avx2", 3), ("sixteen lanes", 2)], ids=str)
def library(request, monkeypatch):
    name, count = request.param
    monkeypatch.setattr(tensors, "_THREADED_WORK", 0)
    with threads(count), use_path("avx2"):
        if name == "avx2":
            yield current_library()
        elif "avx512" in available_paths():
            yield loading.load(loading.VECTOR_FLAGS["avx512"])
        else:  # The same code, with each vector in two registers.
            yield loading.load(("-mavx2", "-mfma", "-DIPU_LANES=16", "-O1"))


def normal(rng, *shape):
    return in_random_layout(rng, rng.standard_normal(shape).astype(np.float32))[0]


def exact(*values):
    return [each.double().requires_grad_() for each in values]


def assert_near(actual, expected, tolerance=3e-6):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() <= tolerance * max(1, expected.abs().max())


def test_convolutions_and_their_gradients(library):
    rng = np.random.default_rng(0)
    for _ in range(25):
        kernel, stride, dilation = (rng.integers(1, high, 2).tolist() for high in (5, 4, 3))
        padding = (rng.integers(0, 3, (2, 2)) * rng.integers(2)).tolist()
        sides = [(k - 1) * d + rng.integers(1, 19) for k, d in zip(kernel, dilation)]
        inputs, outputs = int(rng.choice([1, 3, 16, 16, 48])), int(rng.choice([16, 32, 48]))
        x, weight = normal(rng, rng.integers(1, 8), inputs, *sides), normal(rng, outputs, inputs, *kernel)
        bias = normal(rng, outputs)
        layer = Convolution(library, x.shape, weight.shape, stride, padding, dilation)

        leaves = exact(x, weight, bias)
        expected = F.conv2d(F.pad(leaves[0], [*padding[1], *padding[0]]), *leaves[1:], stride, 0, dilation)
        gradient, addend = normal(rng, *expected.shape), normal(rng, *expected.shape)
        of_x, of_weight, of_bias = torch.autograd.grad(expected, leaves, gradient.double())
        assert_near(layer.convolve(x, weight, None), expected - bias.view(-1, 1, 1))
        assert_near(layer.convolve(x, weight, bias, addend=addend, relu=True), (expected + addend).relu(), 1e-5)
        for actual, wanted in zip(layer.weight_gradients(gradient, x), (of_weight, of_bias)):
            assert_near(actual, wanted)
        if layer.has_input_gradient:
            assert_near(layer.input_gradient(gradient, weight), of_x)
            assert_near(layer.input_gradient(gradient, weight, addend=x, gate=x), (of_x + x) * (x > 0), 1e-5)


def test_batch_norm_and_its_gradients(library):
    rng = np.random.default_rng(1)
    for shape in [(3, 16, 1, 1), (1, 32, 5, 7), (5, 48, 17, 9), (2, 256, 3, 3), (9, 16, 32, 32)]:
        x, gradient = normal(rng, *shape), normal(rng, *shape)
        weight, bias, *running = (normal(rng, shape[1]) for _ in range(4))
        layer = BatchNorm(library, shape)
        mean, inverse, *updated = layer.statistics(x, *running, 0.3, 1e-2)
        gradients = layer.weight_gradients(gradient, x, mean, inverse)

        leaves, running = exact(x, weight, bias), [each.double() for each in running]
        expected = F.batch_norm(leaves[0], *running, *leaves[1:], True, 0.3, 1e-2)
        actual = [
            layer.normalise(x, weight, bias, mean, inverse),
            layer.input_gradient(gradient, x, weight, gradients, mean, inverse),
            *gradients,
            *updated,
        ]
        for pair in zip(actual, [expected, *torch.autograd.grad(expected, leaves, gradient.double()), *running]):
            assert_near(*pair, 1e-5)


def test_a_large_mean_does_not_drown_the_variance(library):
    x = 1e4 + 0.01 * torch.randn(8, 16, 20, 20)
    inverse = BatchNorm(library, x.shape).statistics(x, torch.zeros(16), torch.ones(16), 0.1, 0)[1]
    assert_near(inverse, 1 / x.double().std((0, 2, 3), unbiased=False), 1e-5)


def test_pooling_chooses_as_torch_does_among_ties_infinities_and_nans(library):
    rng = np.random.default_rng(2)
    for _ in range(25):
        window, stride = (rng.integers(1, 4, 2).tolist() for _ in range(2))
        shape = (int(rng.integers(1, 5)), int(rng.choice([16, 48])), *(rng.integers(0, 8, 2) + window).tolist())
        values = rng.choice([-np.inf, -1, 0, 1, np.inf, np.nan], shape, p=[0.3, 0.2, 0.2, 0.2, 0.05, 0.05])
        x = torch.tensor(values, dtype=torch.float32, requires_grad=True)
        expected = F.max_pool2d(x, window, stride)
        gradient = torch.randint(-9, 9, expected.shape).float()
        layer = MaxPool(library, shape, window, stride)
        maxima, choices = layer.pool(x.detach())
        torch.testing.assert_close(maxima, expected, rtol=0, atol=0, equal_nan=True)
        assert torch.equal(layer.input_gradient(gradient, choices), torch.autograd.grad(expected, x, gradient)[0])


def test_a_nan_passes_through_the_relu(library):
    layer = Convolution(library, (1, 1, 1, 1), (16, 1, 1, 1), [1, 1], [[0, 0]] * 2, [1, 1])
    assert layer.convolve(torch.full((1, 1, 1, 1), torch.nan), torch.ones(16, 1, 1, 1), None, relu=True).isnan().all()


@pytest.mark.parametrize("stock", [torch.optim.Adam, torch.optim.AdamW])
def test_adam(library, stock):
    weights, mean, square = torch.randn(1003), torch.zeros(1003), torch.zeros(1003)
    (expected,) = exact(weights)
    optimizer = stock([expected], lr=0.01, betas=(0.8, 0.95), eps=1e-3, weight_decay=0.1)
    for step in range(1, 6):
        gradient = torch.randn(1003)
        expected.grad = gradient.double()
        optimizer.step()
        buffers = (weights, gradient, mean, square)
        adam_step(library, buffers, 0.01, (0.8, 0.95), 1e-3, step, 0.1, decoupled=stock is torch.optim.AdamW)
    assert_near(weights, expected)


def test_other_instruction_sets_leave_the_layers_to_torch():
    for path in ("plain", "torch"):
        with use_path(path):
            assert current_library() is None
