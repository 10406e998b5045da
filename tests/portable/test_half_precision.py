"""Float16 programs, against NumPy's float16 and the figures published for the IPU."""

import copy

import numpy as np
import pytest
import torch
from helpers import Forward, assert_close, halves, infer, options, precision
from torch import nn
from torch.nn import functional as F

from ipu_core import numerics
from ipu_core.portable import device, poptorch
from ipu_core.portable.poptorch import optim
from ipu_core.portable.poptorch._compiler import fusion


def add_ten_thousand_times(x):
    return poptorch.for_loop(10_000, lambda total: total + 0.0001, [x])[0]


def test_small_additions_stick_at_a_quarter_when_rounded_to_nearest():
    assert infer(add_ten_thousand_times, torch.zeros(4).half()).tolist() == [0.25] * 4


def test_small_additions_add_up_when_rounded_stochastically():
    lanes = 4096
    totals = infer(add_ten_thousand_times, torch.zeros(lanes).half(), stochastic=True).double()
    assert totals.mean().item() == pytest.approx(1, abs=5 * 0.015 / lanes**0.5)
    assert totals.std().item() == pytest.approx(0.015, abs=0.001)


def test_cancellation_leaves_multiples_of_the_spacing_at_a_quarter():
    results = infer(lambda x: (x + 0.25) - 0.25, halves(0.2, 0.02, 0.002, 0.0002, 0.0001))
    assert results.tolist() == pytest.approx([0.1999512, 0.0200195, 0.0019531, 0.0002441, 0], abs=1e-7)


@pytest.mark.parametrize("seed", range(5))
def test_forward_backward_and_update_equal_numpy_float16(seed):
    rng = np.random.default_rng(seed)
    w, x, y = (rng.standard_normal(256).astype(np.float16) * np.float16(10.0**-seed) for _ in range(3))

    def forward(self, x, y):
        error = self.weight * x - y
        return error, poptorch.identity_loss((error * y).float(), "sum")

    model = Forward(forward, weight=nn.Parameter(torch.tensor(w)))
    executor = poptorch.trainingModel(model, optimizer=optim.SGD(model.parameters(), lr=0.5, loss_scaling=8))
    error, _ = executor(torch.tensor(x), torch.tensor(y))
    gradient = (np.float16(8) * y) * x
    np.testing.assert_array_equal(error.numpy(), w * x - y)
    expected = (w.astype(np.float32) - gradient.astype(np.float32) / 16).astype(np.float16)
    np.testing.assert_array_equal(model.weight.detach().numpy(), expected)


def test_overflow_saturates_and_subnormals_survive():
    assert infer(lambda x: x * x * x.sign(), halves(300, -300, 2**-12)).tolist() == [65504, -65504, 2**-24]
    assert infer(lambda x: x.half(), torch.tensor([1e9])).tolist() == [65504]
    summed = poptorch.inferenceModel(nn.Identity(), options(2, mode=poptorch.OutputMode.Sum))
    assert summed(halves(60000, 60000)).tolist() == [65504]


@pytest.mark.parametrize(
    ("function", "x", "cause"),
    [
        (lambda x: (x * x).clamp(max=1), halves(300), "overflow in aten.mul"),
        (lambda x: x.half(), torch.tensor([1e9]), "overflow"),
        (lambda x: 1 / x, halves(0), "division by zero"),
        (lambda x: x.sqrt(), torch.tensor([-1.0]), "invalid operation"),
        (lambda x: x * x, torch.tensor([1e30]), "overflow"),
        (lambda x: x.exp(), torch.tensor([-torch.inf, 200]), "overflow in aten.exp"),
        (lambda x: F.scaled_dot_product_attention(x, x, x), torch.full((1, 2, 4), 300).half(), "overflow in aten.bmm"),
    ],
)
def test_exceptions_trap(function, x, cause):
    with pytest.raises(RuntimeError, match=cause):
        infer(function, x, exceptions=True)
    infer(function, x)


def test_exceptions_let_a_mask_of_infinities_through():
    def masked(x):
        return x.masked_fill(x < 0, -torch.inf).softmax(0)

    assert infer(masked, halves(-1, 2), exceptions=True).tolist() == [0, 1]


def test_exceptions_leave_float32_statistics_alone():
    assert infer(lambda x: F.layer_norm(x, (2,), eps=1e-12), halves(0, 0), exceptions=True).tolist() == [0, 0]


def test_numbers_and_integers_join_halves_on_their_grid():
    x, integers = halves(0.1), torch.tensor([4097, 100_000])
    assert infer(lambda x: (x == 0.1, x < 0.1, torch.full_like(x, 0.1) == 0.1), x) == (True, False, True)
    assert infer(lambda x, i: torch.cat([x, i]).float()[1:], x, integers).tolist() == [4096, 65504]
    assert infer(torch.rand_like, torch.zeros(100_000).half()).max() < 1
    assert infer(lambda x: (x * 0).float().view(torch.int32), x) == 0


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(4, 4), (2, 4)),
        (nn.Conv2d(4, 4, 3), (2, 4, 5, 5)),
        (nn.ConvTranspose1d(4, 4, 3), (2, 4, 5)),
        (nn.LayerNorm(4), (2, 4)),
        (nn.GroupNorm(2, 4), (2, 4, 3)),
        (nn.BatchNorm1d(4), (8, 4)),
    ],
    ids=lambda value: type(value).__name__,
)
@pytest.mark.parametrize(("inputs", "weights"), [(torch.half, torch.float), (torch.float, torch.half)])
@pytest.mark.lax
def test_a_layer_follows_its_inputs_dtype(layer, shape, inputs, weights):
    x = torch.randn(shape).to(inputs)
    expected = copy.deepcopy(layer)(x.float()).detach()
    result = poptorch.inferenceModel(copy.deepcopy(layer).to(weights))(x)
    assert result.dtype == inputs
    assert_close(result.float(), expected, 4e-3)


def test_other_mixes_promote_and_a_loss_follows_its_input():
    half, single = torch.ones(2, 2).half(), torch.full((2, 2), 1 + 2**-20)
    total, product, loss = infer(lambda a, b: (a + b, a @ b, F.mse_loss(a, b)), half, single)
    assert (total[0, 0].item(), product[0, 0].item()) == (2 + 2**-20, 2 + 2**-19)
    assert loss.dtype == torch.half


def test_running_statistics_keep_their_dtype():
    x = torch.randn(8, 3).half()
    for dtype in (torch.half, torch.float):
        norm = nn.BatchNorm1d(3).to(dtype)
        model = Forward(lambda self, x: poptorch.identity_loss(self.norm(x), "sum"), norm=norm)
        executor = poptorch.trainingModel(model, optimizer=torch.optim.SGD(model.parameters(), lr=0.0))
        executor(x)
        executor.copyWeightsToHost()
        assert_close(norm.running_mean, (0.1 * x.float().mean(0)).to(dtype), 1e-7)


def test_random_bits_differ_by_call_micro_batch_replica_and_seed_and_by_nothing_else(monkeypatch):
    def rounded(seed):
        model = Forward(lambda self, x: (x.half(), self.weight.half() + 0 * x.half()), weight=nn.Parameter(x[:1] + 0))
        executor = poptorch.inferenceModel(model, precision(True, seed=seed, iterations=2, replicas=2))
        rows = [tuple(row) for _ in range(2) for output in executor(x) for row in output.tolist()]
        return rows, executor._runtime_state()["fused_micro_batches"]

    x = torch.full((4, 256), 1 + 2**-11)
    rows, fused = rounded(1)
    assert (len(set(rows + rounded(2)[0])), fused) == (32, 4)
    monkeypatch.setattr(fusion, "_MEAN_RESULT_ELEMENTS", 0)
    with numerics.use_path("torch"):
        assert rounded(1) == (rows, 1)


@pytest.mark.cuda
def test_a_gpu_rounds_to_the_same_bits():
    x = torch.randn(4, 1000).half()
    on_cpu = infer(lambda x: x * x + x, x, stochastic=True, iterations=4)
    device.set_device("cuda")
    assert torch.equal(infer(lambda x: x * x + x, x, stochastic=True, iterations=4), on_cpu)
