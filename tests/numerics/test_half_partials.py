import half_reference as reference
import numpy as np
import pytest
import torch
from half_reference import assert_same_bits, counts_of
from kernel_fixtures import halves, in_random_layout, keys_for, on_every_path, threads

from ipu_core.numerics import (
    Keys,
    Tally,
    available_paths,
    conv_half_partials,
    conv_input_grad_half_partials,
    conv_weight_grad_half_partials,
    matmul_half_partials,
    use_path,
)

SITE = 6

# Input shape, weight shape, stride, padding, dilation, groups.
CONVOLUTIONS = [
    ((2, 1, 8, 7), (32, 1, 3, 3), [1, 1], [0, 0], [1, 1], 1),
    ((3, 3, 14, 14), (16, 3, 3, 3), [1, 1], [1, 1], [1, 1], 1),
    ((1, 50, 6, 5), (52, 50, 3, 3), [2, 2], [1, 1], [1, 1], 1),
    ((2, 36, 7, 9), (10, 18, 2, 3), [3, 2], [3, 0], [2, 2], 2),
    ((2, 5, 6, 6), (5, 1, 3, 3), [1, 1], [1, 1], [1, 1], 5),
    ((2, 4, 2, 5), (6, 4, 1, 1), [3, 2], [0, 0], [1, 1], 1),
    ((1, 2, 9, 9), (4, 2, 7, 7), [2, 2], [3, 3], [1, 1], 1),
    ((2, 17, 20), (6, 17, 4), [2], [1], [3], 1),
    ((1, 4, 4, 5, 6), (6, 2, 2, 3, 2), [1, 2, 3], [1, 0, 2], [2, 1, 1], 2),
    ((0, 2, 4), (3, 2, 2), [1], [0], [1], 1),
]


def assert_matches_on_every_path(function, operands, arguments, key, expected):
    rng = np.random.default_rng(0)

    def call():
        tally = Tally()
        tensors = [in_random_layout(rng, operand)[0] for operand in operands]
        return function(*tensors, *arguments, keys_for(key), SITE, tally), counts_of(tally)

    for result, counts in on_every_path(call):
        assert_same_bits(result, expected[0])
        assert counts == expected[1]


@pytest.mark.parametrize("key", [None, 8])
@pytest.mark.parametrize(
    ("batch", "rows", "length", "columns"),
    [
        ((), 1, 1, 1),
        ((), 9, 16, 32),
        ((), 270, 33, 18),
        ((), 5, 1100, 17),
        ((), 40, 513, 2),
        ((3,), 17, 17, 16),
        ((), 3, 0, 4),
        ((2,), 0, 3, 4),
    ],
)
def test_matmul_matches_the_reference(key, batch, rows, length, columns):
    rng = np.random.default_rng(1)
    a, b = halves(rng, (*batch, rows, length)), halves(rng, (*batch, length, columns))
    assert_matches_on_every_path(matmul_half_partials, (a, b), (), key, reference.matmul(a, b, key, SITE))


@pytest.mark.parametrize("key", [None, 8])
@pytest.mark.parametrize(("scale", "counter"), [(5e-5, 2), (60, 1)])
def test_matmul_flushes_and_saturates_like_the_reference(key, scale, counter):
    rng = np.random.default_rng(2)
    a, b = halves(rng, (11, 600), scale), halves(rng, (600, 21), scale)
    expected = reference.matmul(a, b, key, SITE)
    assert 0 < expected[1][counter] < expected[1][0]
    assert_matches_on_every_path(matmul_half_partials, (a, b), (), key, expected)


def test_a_partial_stalls_within_its_chain_only():
    # After 2048 the halves are 2 apart, so the first chain loses its 31 ones. The second keeps its 32.
    terms = torch.full([1, 1024], 1 / 16)
    terms[0, :16] = 128
    assert matmul_half_partials(terms, torch.ones(1024, 1)).item() == 2048 + 32


def test_saturation_on_the_way_is_tallied():
    tally = Tally()
    terms = torch.tensor([[8192.0] * 16 + [-4094.0] * 16])
    assert matmul_half_partials(terms, torch.ones(32, 1), tally=tally).item() == 0
    assert counts_of(tally) == (1, 1, 0, 0, 0)


def test_broadcast_operands():
    rng = np.random.default_rng(3)
    a, b = halves(rng, (3, 5, 20)), halves(rng, (20, 1))
    expected, _ = reference.matmul(a, np.broadcast_to(b, (3, 20, 16)), 1, 0)
    operands = torch.tensor(a), torch.tensor(b).expand(3, 20, 16)
    for result in on_every_path(lambda: matmul_half_partials(*operands, Keys([1]))):
        assert_same_bits(result, expected)


@pytest.mark.parametrize("key", [None, 8])
@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_convolution_matches_the_reference(key, case):
    rng = np.random.default_rng(4)
    input_shape, weight_shape, *sizes = case
    conv = reference.Convolution(*case)
    x, weight, grad = (halves(rng, shape) for shape in (input_shape, weight_shape, conv.output_shape))
    for function, slow, operands, arguments in [
        (conv_half_partials, conv.forward, (x, weight), sizes),
        (conv_input_grad_half_partials, conv.input_grad, (grad, weight), (input_shape, *sizes)),
        (conv_weight_grad_half_partials, conv.weight_grad, (grad, x), (weight_shape, *sizes)),
    ]:
        assert_matches_on_every_path(function, operands, arguments, key, slow(*operands, key, SITE))


@pytest.mark.parametrize("case", CONVOLUTIONS, ids=str)
def test_convolution_of_small_integers_equals_torch(case):
    torch.manual_seed(5)
    input_shape, weight_shape, *sizes = case
    x, weight = (torch.randint(-2, 3, shape).float().requires_grad_() for shape in (input_shape, weight_shape))
    with threads(1):
        output = getattr(torch, f"conv{x.dim() - 2}d")(x, weight, None, *sizes)
        grad = torch.randint_like(output, -2, 3)
        output.backward(grad)
        assert torch.equal(conv_half_partials(x, weight, *sizes), output)
        assert torch.equal(conv_input_grad_half_partials(grad, weight, input_shape, *sizes), x.grad)
        assert torch.equal(conv_weight_grad_half_partials(grad, x, weight_shape, *sizes), weight.grad)


@pytest.mark.parametrize("count", [2, 3])
def test_threads_change_nothing(count):
    rng = np.random.default_rng(6)
    a, b = halves(rng, (75, 600), 40), halves(rng, (600, 16), 40)
    expected, counts = reference.matmul(a, b, 1, SITE)
    for path in available_paths():
        tally = Tally()
        with use_path(path), threads(count):
            result = matmul_half_partials(torch.tensor(a), torch.tensor(b), Keys([1]), SITE, tally)
        assert_same_bits(result, expected)
        assert counts_of(tally) == counts


@pytest.mark.skipif(torch.__version__ < "2.1", reason="its meta device has no bit shifts")
def test_other_devices_use_torch_operations_without_reading_values():
    x, weight = torch.empty(1, 2, 5, device="meta"), torch.empty(4, 2, 1, device="meta")
    result = conv_half_partials(x, weight, 1, 1, 1, 1, Keys([1]), SITE, Tally())
    assert result.is_meta
    assert result.shape == (1, 4, 7)


def test_bad_input_is_refused():
    matrix, x, weight = torch.ones(2, 3), torch.ones(1, 4, 5, 5), torch.ones(6, 4, 3, 3)
    with pytest.raises(TypeError, match="float32"):
        matmul_half_partials(matrix.half(), matrix.t())
    for message, function, arguments in [
        ("Cannot multiply", matmul_half_partials, (matrix, matrix)),
        ("Cannot multiply", matmul_half_partials, (matrix[None], matrix.t())),
        ("one key", matmul_half_partials, (matrix, matrix.t(), Keys([1, 2]))),
        ("different devices", matmul_half_partials, (matrix, matrix.t().to("meta"))),
        ("resolve_neg", matmul_half_partials, (matrix.cfloat().conj().imag, matrix.t())),
        ("batched", conv_half_partials, (x[0], weight, 1, 0, 1, 1)),
        ("groups=2", conv_half_partials, (x, weight, 1, 0, 1, 2)),
        ("stride", conv_half_partials, (x, weight, [1, 0], 0, 1, 1)),
        ("padding", conv_half_partials, (x, weight, 1, "same", 1, 1)),
        ("larger", conv_half_partials, (x, weight, 1, 0, 3, 1)),
        ("grad_out", conv_input_grad_half_partials, (x, weight, x.shape, 1, 0, 1, 1)),
        ("grad_out", conv_weight_grad_half_partials, (x, x, weight.shape, 1, 0, 1, 1)),
    ]:
        with pytest.raises(ValueError, match=message):
            function(*arguments)
