"""Row programs against torch in float64, and against `round_`, on random shapes and layouts."""

import math
import os
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch
from kernel_fixtures import in_random_layout, threads
from torch.nn import functional as F

from ipu_core.formats import FLOAT16, format_named
from ipu_core.numerics import Keys, Tally, available_paths, round_, use_path
from ipu_core.numerics.layers import tensors
from ipu_core.numerics.rows import (
    LONGEST_WHOLE_ROW,
    Kernel,
    Op,
    Program,
    Rounding,
    bernoulli,
    current_library,
    draws_as_torch,
)

pytestmark = pytest.mark.skipif("avx2" not in available_paths(), reason="row programs need AVX2")
aten = torch.ops.aten
SPECIAL = [0.0, -0.0, 1e-42, -1e-30, 1e-7, 13.5, -13.5, 88.0, -88.0, 1e4, -1e4, math.inf, -math.inf, math.nan]


@pytest.fixture(params=[("avx2", 1), ("avx2", 3), ("avx512", 1), ("avx512", 2)], ids=str)
def library(request, monkeypatch):
    path, count = request.param
    if path not in available_paths():
        pytest.skip(f"needs {path}")
    monkeypatch.setattr(tensors, "_THREADED_WORK", 0)
    with threads(count), use_path(path):
        yield current_library()


def normal(rng, *shape):
    return in_random_layout(rng, rng.standard_normal(shape).astype(np.float32))[0]


def random_shape(rng):
    return (*rng.integers(1, 6, rng.integers(0, 5)).tolist(), int(rng.choice([1, 7, 16, 33, 64, 197, 700, 2500])))


def one_step(library, op, *operands, scalar=0.0):
    shape = torch.broadcast_shapes(*(each.shape for each in operands))
    program = Program(shape)
    program.write(program.step(op, *(program.read(shape) for _ in operands), scalar=scalar), shape)
    return Kernel(library, program)(*operands)[0]


def product(library, left, right):
    shape = (*left.shape[:-1], right.shape[-1])
    program = Program(shape)
    program.write(program.multiply(), shape)
    return Kernel(library, program)(left, right)[0]


def assert_same_bits(actual, expected):
    assert torch.equal(actual.isnan(), expected.isnan())
    assert torch.equal(*(each.nan_to_num(0, math.inf, -math.inf).view(torch.int32) for each in (actual, expected)))


def test_a_matmul_of_small_integers_is_exact(library):
    """Sizes lie on both sides of those of a tile, a band and a section."""
    rng = np.random.default_rng(0)
    small, large = [1, 3, 8, 15, 17, 32, 47, 49, 65, 130], [385, 417, 850, 1057]
    for _ in range(80):
        sizes = [int(rng.choice(large if rng.random() < 0.2 else small)) for _ in range(3)]
        (rows, terms, columns), batch = (
            sizes,
            rng.integers(1, 4, rng.integers(0, 3 if max(sizes) < 200 else 1)).tolist(),
        )
        left, right = (
            in_random_layout(rng, rng.integers(-8, 9, (*batch, *shape)).astype(np.float32))[0]
            for shape in ((rows, terms), (terms, columns))
        )
        flat = len(batch) == 2 and rng.random() < 0.3  # One operand's batch may have a single dimension.
        actual = product(library, left, right.flatten(0, 1) if flat else right)
        assert torch.equal(actual, (left.double() @ right.double()).float()), (batch, sizes)


def test_a_matmul_has_the_same_bits_with_any_threads_and_instruction_set(library):
    left, right = torch.randn(70, 900), torch.randn(900, 450)
    with threads(1), use_path("avx2"):
        expected = product(current_library(), left, right)
    assert torch.equal(product(library, left, right), expected)
    torch.testing.assert_close(expected, (left.double() @ right.double()).float(), rtol=0, atol=1e-4)


def test_a_nan_or_an_infinity_spoils_only_its_own_row_and_column(library):
    left, right = torch.ones(21, 19), torch.ones(19, 35)
    left[20, 18], right[18, 34] = math.nan, math.inf
    assert_same_bits(product(library, left, right), (left.double() @ right.double()).float())


EXACT = {
    Op.ADD: lambda a, b, s: a + b,
    Op.SUBTRACT: lambda a, b, s: a - b,
    Op.MULTIPLY: lambda a, b, s: a * b,
    Op.DIVIDE: lambda a, b, s: a / b,
    Op.ADD_SCALAR: lambda a, b, s: a + s,
    Op.MULTIPLY_SCALAR: lambda a, b, s: a * s,
    Op.DIVIDE_SCALAR: lambda a, b, s: a / s,
    Op.FILL: lambda a, b, s: a.masked_fill(b != 0, s),
    Op.RELU: lambda a, b, s: a.relu(),
    Op.KEEP_ABOVE: lambda a, b, s: aten.threshold_backward(a, b, s),
}


@pytest.mark.parametrize("op", EXACT, ids=lambda op: op.name)
def test_arithmetic_has_torchs_bits(library, op):
    rng = np.random.default_rng(op)
    pairs = [torch.meshgrid(*[torch.tensor([*SPECIAL, 1.0, 2.0])] * 2, indexing="ij")]
    for shape in (random_shape(rng) for _ in range(10)):
        broadcast = [size if rng.random() < 0.6 else 1 for size in shape[:-1]]
        pairs.append((normal(rng, *shape), normal(rng, *broadcast, shape[-1])))
    for a, b in pairs:
        assert_same_bits(one_step(library, op, a, b, scalar=0.9), EXACT[op](a.contiguous(), b.contiguous(), 0.9))


@pytest.mark.parametrize(
    ("op", "function"),
    [(Op.GELU, F.gelu), (Op.TANH_GELU, lambda x: F.gelu(x, approximate="tanh")), (Op.SILU, F.silu)],
    ids=["gelu", "tanh gelu", "silu"],
)
def test_an_activation_and_its_gradient_are_within_a_few_roundings(library, op, function):
    x = torch.cat([torch.linspace(-15, 15, 100_001), torch.logspace(-30, 3, 999), torch.tensor(SPECIAL)])
    exact = x.double().requires_grad_()
    values = function(exact)
    (slopes,) = torch.autograd.grad(values.sum(), exact)
    # The error is measured against the input, as torch's own is far greater than the result where that is nearly 0.
    actual, finite = one_step(library, op, x), x.isfinite()
    assert ((actual - values).abs() <= 3e-7 * x.abs() + 1e-44)[finite].all()
    assert_same_bits(actual[-3:], torch.tensor([math.inf, math.nan, math.nan]))
    actual = one_step(library, Op(op + 1), torch.full_like(x, 2), x)
    torch.testing.assert_close(actual[finite].double(), 2 * slopes[finite], rtol=0, atol=1e-6)
    assert actual[~finite].isnan().all()


@pytest.mark.parametrize(("op", "function"), [(Op.SOFTMAX, F.softmax), (Op.LOG_SOFTMAX, F.log_softmax)])
def test_a_softmax_and_its_gradient(library, op, function):
    rng = np.random.default_rng(0)
    for shape in [*(random_shape(rng) for _ in range(15)), (3, 50257)]:
        x, outer = normal(rng, *shape) * rng.choice([0.1, 3, 60]) + rng.choice([0, -500]), normal(rng, *shape)
        x[..., 1::3] = -math.inf
        exact = x.double().requires_grad_()
        expected = function(exact, -1)
        (gradient,) = torch.autograd.grad(expected, exact, outer.double())
        actual = one_step(library, op, x)
        torch.testing.assert_close(actual, expected.float(), rtol=1e-5, atol=1e-36 if op is Op.SOFTMAX else 1e-6)
        backward = Op.SOFTMAX_GRADIENT if op is Op.SOFTMAX else Op.LOG_SOFTMAX_GRADIENT
        torch.testing.assert_close(one_step(library, backward, outer, actual), gradient.float(), rtol=1e-5, atol=2e-5)


def test_a_softmax_of_masked_or_broken_rows_is_torchs(library):
    x = torch.zeros(5, 19)
    x[0], x[1], x[1, 18], x[2, 3], x[3, 18] = -math.inf, -math.inf, math.nan, math.inf, math.nan
    expected = x.softmax(-1)
    torch.testing.assert_close(one_step(library, Op.SOFTMAX, x), expected, equal_nan=True)
    torch.testing.assert_close(one_step(library, Op.LOG_SOFTMAX, x), x.log_softmax(-1), equal_nan=True)
    expected[0] = 0
    torch.testing.assert_close(one_step(library, Op.SAFE_SOFTMAX, x), expected, equal_nan=True)


def test_a_norm_and_its_gradient_after_a_matmul(library):
    rng = np.random.default_rng(0)
    for rows, terms, columns in [(1, 5, 2), (50, 40, 33), (131, 500, 400), (9, 17, LONGEST_WHOLE_ROW)]:
        left, right, outer = normal(rng, rows, terms), normal(rng, terms, columns), normal(rng, rows, columns)
        program, shape = Program((rows, columns)), (rows, columns)
        values = program.step(Op.ADD_SCALAR, program.multiply(), scalar=100)
        mean, inverse = program.write_moments(values, shape, 0.1)
        values = program.write(program.step(Op.NORMALISE, values, mean, inverse), shape)
        program.write(program.step(Op.NORMALISE_GRADIENT, program.read(shape), values, inverse), shape)
        program.write_column_sums(values, [columns])
        exact = (left.double() @ right.double() + 100).requires_grad_()
        normalised, *moments = aten.native_layer_norm(exact, [columns], None, None, 0.1)
        expected = [*moments, normalised, *torch.autograd.grad(normalised, exact, outer.double()), normalised.sum(0)]
        actual = [each.double() for each in Kernel(library, program)(outer, left, right)]
        torch.testing.assert_close(actual, expected, rtol=1e-4, atol=1e-4)


def test_a_constant_row_is_normalised_to_zeros(library):
    x, program = torch.tensor([[0.1], [12345.678], [-3e20]]).expand(3, 100), Program((3, 100))
    values = program.read(x.shape)
    program.write(program.step(Op.NORMALISE, values, *program.write_moments(values, x.shape, 1e-12)), x.shape)
    assert not Kernel(library, program)(x)[2].any()


def test_a_long_column_is_summed_without_loss(library):
    program = Program((1_000_000, 3))
    program.write_column_sums(program.read((1_000_000, 3)), [3])
    torch.testing.assert_close(Kernel(library, program)(torch.full((3,), 0.1))[0], torch.full((3,), 1e5))


@pytest.mark.parametrize("name", ["float16", "bfloat16", "float8_e4m3fnuz", "e2m1"])
@pytest.mark.parametrize("keys", [None, Keys([2**63 + 5])], ids=["nearest", "stochastic"])
def test_rounding_has_the_bits_and_counts_of_round(library, name, keys):
    rng, format = np.random.default_rng(0), format_named(name)
    for shape in [*(random_shape(rng) for _ in range(10)), (3, 1100, 40)]:
        x = normal(rng, *shape) * 10.0 ** float(rng.choice([-40, -6, -4, 0, 4]))
        x[torch.rand(shape) < 0.002] = float(rng.choice(SPECIAL))
        multiplies = len(shape) == 3 and shape[-1] < 1000 and x.isfinite().all()
        ours, theirs, program = Tally(), Tally(), Program(shape)
        values = program.multiply() if multiplies else program.read(shape)
        program.write(program.round(values, Rounding(format, 7, ours, lambda: keys)), shape)
        identity = [torch.eye(shape[-1]).expand(shape[0], -1, -1)] if multiplies else []
        expected = round_(x + 0 if multiplies else x.clone(), format, keys, 7, theirs)
        assert_same_bits(Kernel(library, program)(x, *identity)[0], expected)
        assert repr(ours) == repr(theirs)


def test_some_rows_are_rounded_as_they_would_be_in_the_whole(library):
    x, keys, numbers = torch.randn(40, 70), Keys([3]), torch.tensor([31, 2, 3, 39])
    expected, rounding = round_(x.clone(), FLOAT16, keys, 1), Rounding(FLOAT16, 1, Tally(), lambda: keys)
    program, shape = Program((4, 70)), (4, 70)
    program.write(program.round(program.read(shape), rounding._replace(first_element=9 * 70)), shape)
    program.write(program.round(program.read(shape), rounding, program.read_row_numbers(shape)), shape)
    run, chosen = Kernel(library, program)(x[9:13], x[numbers], numbers.float()[:, None])
    assert torch.equal(run, expected[9:13])
    assert torch.equal(chosen, expected[numbers])


def test_a_result_is_copied_to_any_layout_and_touches_nothing_else(library):
    rng = np.random.default_rng(0)
    for _ in range(30):
        *batch, rows, columns = shape = (*rng.integers(1, 4, 2).tolist(), *rng.choice([1, 5, 16, 40, 400], 2).tolist())
        left, right = normal(rng, *batch, rows, 6), normal(rng, *batch, 6, columns)
        destination, whole = in_random_layout(rng, np.zeros(shape, np.float32))
        program = Program(shape)
        program.copy_to(program.read(shape), program.multiply(), by_columns=destination.stride(-1) != 1)
        Kernel(library, program)(destination, left, right)
        torch.testing.assert_close(destination, left @ right)
        assert (whole == 0.1).sum() == whole.numel() - destination.numel()


def test_views_follow_the_strides_of_each_call(library):
    program = Program((6, 20))
    program.write(program.read((6, 20)), (6, 20))
    kernel = Kernel(library, program, [lambda x: x[1:].reshape(6, 20)])
    for x in (torch.randn(4, 40), torch.randn(40, 4).t(), torch.randn(4, 40), torch.randn(40, 4).t()):
        assert torch.equal(kernel(x)[0], x[1:].reshape(6, 20))


def test_masks_and_the_generator_after_them_are_torchs(library):
    before = torch.get_rng_state()
    if not draws_as_torch(library):
        assert torch.__version__ < "2.13"
        pytest.skip("this torch draws with MKL")
    assert torch.equal(torch.get_rng_state(), before)
    rng = np.random.default_rng(0)
    for count in [1, 311, 312, 313, 100_000, *rng.integers(1, 700, 300).tolist()]:
        torch.rand(int(rng.integers(3)))  # Each takes one word, so pairs also lie across a twist.
        probability, start = float(rng.choice([0, 1, 0.9, rng.random()])), torch.get_rng_state()
        expected, after = torch.empty(count).bernoulli_(probability), torch.get_rng_state()
        torch.set_rng_state(start)
        assert torch.equal(bernoulli(library, [count], probability), expected)
        assert torch.equal(torch.get_rng_state(), after)


def test_arguments_that_the_cpp_would_misread_are_refused(library):
    with pytest.raises(TypeError, match="float32"):
        one_step(library, Op.COPY, torch.ones(3, 4, dtype=torch.long))
    with pytest.raises(ValueError, match="cannot multiply"):
        product(library, torch.ones(3, 4), torch.ones(5, 6))
    program = Program((3, 4))
    program.add_to(program.read((3, 4)), program.read((3, 4)))
    with pytest.raises(ValueError, match="cannot write"):
        Kernel(library, program)(torch.ones(4, 3).t(), torch.ones(3, 4))


UNALIGNED_ROWS = """
import torch
from ipu_core.numerics.build import VECTOR_FLAGS
from ipu_core.numerics.rows import Kernel, Op, Program, native

left, right, program = torch.randn(9, 5), torch.randn(5, 33), Program((9, 33))
program.write(program.step(Op.SOFTMAX, program.multiply()), (9, 33))
(result,) = Kernel(native.load(VECTOR_FLAGS["avx2"]), program)(left, right)
torch.testing.assert_close(result, (left @ right).softmax(-1))
"""


@pytest.mark.skipif(not shutil.which("clang++"), reason="needs clang")
def test_clangs_build_writes_rows_that_are_not_aligned():
    """In another process, since an aligned store would crash it."""
    subprocess.run([sys.executable, "-c", UNALIGNED_ROWS], env={**os.environ, "CXX": "clang++"}, check=True)
