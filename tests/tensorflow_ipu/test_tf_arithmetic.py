"""Float16 in a device program, against NumPy and against the PyTorch side's bits."""

import numpy as np
import pytest
import torch
from tf_helpers import compiled, configure, ipu, on_ipu, tf, variable

from ipu_core import numerics
from ipu_core.portable.tensorflow._compiler import kernels, stock_rounding
from ipu_core.portable.tensorflow._compiler.graph import Node
from ipu_core.portable.tensorflow._system import system

KEY, SITE = 2**63 + 12345, 77


def halves(*shape, seed=0):
    return np.random.RandomState(seed).randn(*shape).astype(np.float16)


def add_ten_thousand_times():
    return ipu.loops.repeat(10_000, lambda x: x + np.float16(0.0001), tf.zeros(1024, tf.half))


@pytest.mark.parametrize("version", [1, 2])
def test_adding_a_small_number_stalls_unless_rounding_is_stochastic(version):
    def run():
        if version == 2:
            return on_ipu(add_ten_thousand_times)
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            return session.run(compiled(add_ten_thousand_times))[0]

    assert (run() == 0.25).all()
    configure(esr=True)
    totals = run().astype(np.float64)
    assert totals.mean() == pytest.approx(10_000 * float(np.float16(0.0001)), abs=4 * 0.0153 / 32)
    assert 0.013 < totals.std() < 0.017


@pytest.mark.parametrize("stochastic", [False, True])
@pytest.mark.parametrize("nan_on_overflow", [False, True])
@pytest.mark.parametrize("implementation", [kernels.round_half, lambda x, mode: stock_rounding.round_half(x, *mode)])
def test_rounding_has_the_bits_and_counts_of_the_pytorch_side(implementation, nan_on_overflow, stochastic):
    random = np.random.RandomState(0)
    x = np.concatenate(
        [
            random.randn(5000) * 2.0 ** random.randint(-30, 18, 5000),
            [0.0, -0.0, np.inf, -np.inf, np.nan, 65504, 65519.9, 65520, 2**-25, 8188],
        ]
    ).astype("f")
    tally = numerics.Tally()
    expected = numerics.round_half_(torch.tensor(x), numerics.Keys([KEY]) if stochastic else None, SITE, tally).numpy()
    key = tf.constant(stock_rounding.signed(KEY), tf.int64) if stochastic else None
    found, counts = (each.numpy() for each in implementation(tf.constant(x), kernels.Mode(key, SITE, nan_on_overflow)))
    assert counts.tolist() == [tally.seen, tally.saturated, tally.flushed, tally.large, tally.nan]
    overflowed = np.isnan(found) & ~np.isnan(x)
    assert overflowed.sum() == tally.saturated * nan_on_overflow
    assert (abs(expected[overflowed]) == 65504).all()
    assert (found.view("i") == expected.view("i"))[~overflowed].all()


def test_each_operation_is_rounded_as_numpy_rounds_it_but_saturates():
    a, b = halves(300), halves(300, seed=1)
    found = on_ipu(lambda a, b: [(a * b + a) / b - np.float16(0.1), a * 60000 * 4, tf.cast(1e9, tf.half)], a, b)
    assert (found[0] == (a * b + a) / b - np.float16(0.1)).all()
    assert found[0].dtype == np.float16
    assert abs(found[1]).max() == found[2] == 65504
    configure(nanoo=True)
    assert (np.isnan(on_ipu(lambda a: a * 60000, a)) == (abs(a.astype("f")) * 60000 >= 65520)).all()


def test_a_product_and_its_bias_are_rounded_once():
    x, w, b = (np.round(halves(*shape) * 64) / np.float16(64) for shape in [(50, 4), (4, 20), (20,)])
    expected = (x.astype("f") @ w.astype("f") + b).astype(np.float16)
    assert (on_ipu(lambda x: tf.nn.bias_add(x @ w, b), x) == expected).all()


def test_the_seed_repeats_a_run_and_the_stream_goes_on_between_calls():
    @tf.function
    def program(x):
        with ipu.scopes.stochastic_rounding(False):
            nearest = tf.cast(x, tf.half)
        return tf.cast(x, tf.half), tf.random.uniform([64]), nearest

    def two_calls(seed):
        configure(seed=seed, esr=True)
        return np.array([strategy.run(program, (np.full(64, 0.1, "f"),)) for _ in range(2)], "f")

    strategy = ipu.ipu_strategy.IPUStrategy()
    first, again, other = map(two_calls, (1, 1, 2))
    assert (first == again).all()
    assert (first[0] != first[1]).any(axis=1).tolist() == [True, True, False]
    assert (first[0] != other[0]).any(axis=1).tolist() == [True, True, False]


@pytest.mark.parametrize("update", ["assign_sub", "apply", "scatter"])
def test_updates_to_half_variables_are_rounded_too(update):
    def final_mean():
        weights, velocity = variable(tf.ones(512, tf.half)), variable(tf.zeros(512, tf.half))
        small = tf.fill([512], np.float16(2**-14))

        def body():
            if update == "assign_sub":
                weights.assign_sub(small)
            elif update == "scatter":
                weights.scatter_sub(tf.IndexedSlices(small, tf.range(512)))
            else:
                one, none = np.float16(1), np.float16(0)
                tf.raw_ops.ResourceApplyMomentum(
                    var=weights.handle, accum=velocity.handle, lr=one, grad=small, momentum=none
                )

        ipu.loops.repeat(256, body)
        return weights.numpy().astype("f").mean()

    assert final_mean() == 1
    configure(esr=True)
    assert final_mean() == pytest.approx(1 - 2**-6, abs=5e-4)


@pytest.mark.parametrize(("transpose_a", "transpose_b"), [(False, False), (True, True)])
def test_matmuls_with_half_partials_equal_the_pytorch_side(transpose_a, transpose_b, monkeypatch):
    a, b = halves(2, 5, 600), halves(600, 3, seed=1)
    monkeypatch.setattr(Node, "site", SITE)
    configure(partials="half", esr=True, seed=9)
    given = [each.swapaxes(-1, -2) if flag else each for each, flag in ((a, transpose_a), (b, transpose_b))]
    found = on_ipu(lambda a, b: tf.matmul(a, b, transpose_a, transpose_b), *given)
    left, right = torch.tensor(a).float(), torch.tensor(b).float().expand(2, -1, -1)
    expected = numerics.matmul_half_partials(left, right, numerics.Keys([numerics.fold(9, 0)]), SITE)
    assert (found == expected.numpy()).all()


@pytest.mark.parametrize(
    ("stride", "padding", "sides"), [(1, "SAME", (1, 1)), (2, "SAME", (0, 1)), (2, "VALID", (0, 0))]
)
def test_a_convolutions_three_products_equal_the_pytorch_side(stride, padding, sides):
    x, w = halves(2, 8, 8, 20), halves(3, 3, 20, 18, seed=1)
    configure(partials="half")

    def products(x, w):
        y = tf.nn.conv2d(x, w, stride, padding)
        return [y, *tf.gradients(y, [x, w], y)]

    y, x_grad, w_grad = on_ipu(products, x, w)
    padded = torch.nn.functional.pad(torch.tensor(x).float().permute(0, 3, 1, 2), sides * 2)
    kernel, sizes = torch.tensor(w).float().permute(3, 2, 0, 1), (stride, 0, 1, 1)
    output = numerics.conv_half_partials(padded, kernel, *sizes)
    inputs = numerics.conv_input_grad_half_partials(output, kernel, padded.shape, *sizes)
    weights = numerics.conv_weight_grad_half_partials(output, padded, kernel.shape, *sizes)
    inside = slice(sides[0], sides[0] + 8)
    assert (y == output.permute(0, 2, 3, 1).numpy()).all()
    assert (x_grad == inputs.permute(0, 2, 3, 1).numpy()[:, inside, inside]).all()
    assert (w_grad == weights.permute(2, 3, 1, 0).numpy()).all()


def test_half_partials_follow_their_scope_and_overflow_on_the_way():
    a, b = np.full((1, 32), 100, np.float16), np.repeat(np.float16([100, -100]), 16)[:, None]

    def both(a):
        with ipu.scopes.partials_type(np.float16):
            half = a @ b
        return half[0, 0], (a @ b)[0, 0]

    assert on_ipu(both, a) == (-65504, 0)
    configure(nanoo=True, partials="half")
    assert np.isnan(on_ipu(both, a)).all()
    with pytest.raises(NotImplementedError, match="Einsum"):
        on_ipu(lambda a: tf.einsum("ij,jk->ik", a, b), a)


@pytest.mark.parametrize(
    ("function", "dtype", "traps"),
    [
        (lambda x: x * 60000, np.float16, {"oflo"}),
        (lambda x: x * 3e38, np.float32, {"oflo"}),
        (lambda x: x / (x - x), np.float16, {"div0"}),
        (lambda x: tf.sqrt(-x), np.float32, {"inv"}),
        (lambda x: x - np.inf, np.float32, set()),
    ],
)
def test_each_trap_halts_on_its_own_exception(function, dtype, traps):
    halted = set()
    for name in ("inv", "div0", "oflo"):
        configure(**{name: True})
        try:
            on_ipu(function, np.full(3, 2, dtype))
        except tf.errors.InvalidArgumentError as error:
            assert "Floating-point exception" in error.message
            halted.add(name)
    assert halted == traps


def test_counts_are_kept_apart_by_role_and_iteration():
    weights = tf.Variable(np.float16([1, 1, 1, 1e-3]))

    def body(scale):
        (gradient,) = tf.gradients(weights * weights, weights, tf.fill([4], scale))
        weights.assign_add(gradient * 0)
        return tf.constant(40000, tf.half)

    with system.counting_rounding():
        ipu.loops.repeat(2, body, np.float16(1e-6))
    first, second = system.take_shares(2)
    assert first["gradients_flushed"] > 0 == first["gradients_saturated"]
    assert second["gradients_saturated"] > 0 == second["gradients_flushed"]
    assert second["activations_saturated"] == second["state_saturated"] == 0
