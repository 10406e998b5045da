"""Float16 programs, against NumPy's float16 and the figures published for the IPU."""

import copy

import numpy as np
import pytest
import torch
from helpers import Forward, WithLoss, assert_close, batch, infer, options, precision
from torch import nn
from torch.nn import functional as F

from ipu_core import numerics
from ipu_core.models import CNN, LeakyCNN, ResNet, ViT
from ipu_core.portable import device, poptorch
from ipu_core.portable.poptorch import optim
from ipu_core.portable.poptorch._compiler import fusion, graphs
from ipu_core.portable.poptorch._runtime import program


def halves(*values):
    return torch.tensor(values, dtype=torch.half)


def linear_loss(weight, optimizer, call_options, **settings):
    """A training model whose gradient is its input."""
    model = Forward(lambda self, g: poptorch.identity_loss(self.weight * g, "sum"), weight=nn.Parameter(weight))
    return poptorch.trainingModel(model, call_options, optimizer(model.parameters(), **settings))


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


def test_saturated_optimizer_state_is_counted():
    executor = linear_loss(halves(0), optim.SGD, options(2), lr=1e-6, momentum=0.9, velocity_accum_type=torch.half)
    executor(halves(40000, 40000))
    assert [step["state_saturated"] for step in executor._numerics_stats()] == [0, 0.5]


def test_exceptions_cover_the_update_and_the_partials():
    with pytest.raises(RuntimeError, match="updating weights"):
        linear_loss(halves(1), optim.SGD, precision(exceptions=True), lr=1000)(halves(100))
    cancelling = torch.cat([torch.full((1, 16), 100.0), torch.full((1, 16), -100.0)], dim=1).half()
    assert infer(lambda x: x @ x.abs().T, cancelling, exceptions=True) == 0
    with pytest.raises(RuntimeError, match="half partials"):
        infer(lambda x: x @ x.abs().T, cancelling, exceptions=True, partials=torch.half)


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
        executor = poptorch.inferenceModel(norm)
        executor(x)
        executor.copyWeightsToHost()
        assert_close(norm.running_mean, (0.1 * x.float().mean(0)).to(dtype), 1e-7)


def test_updates_too_small_for_nearest_stall_while_stochastic_rounding_tracks_float32():
    lanes, steps = 1024, 400

    def final_weights(dtype, stochastic):
        call_options = precision(stochastic, iterations=steps)
        executor = linear_loss(torch.ones(lanes, dtype=dtype), optim.SGD, call_options, lr=1e-4)
        executor(torch.ones(steps * lanes, dtype=dtype))
        return executor.model.weight.detach().double()

    exact = final_weights(torch.float, False).mean().item()
    assert exact == pytest.approx(0.96, abs=1e-4)
    assert final_weights(torch.half, False).tolist() == [1] * lanes
    # A step moves a weight by 2**-11 or not at all, so its deviation is at most half that.
    assert final_weights(torch.half, True).mean().item() == pytest.approx(
        exact, abs=5 * 2**-12 * (steps / lanes) ** 0.5
    )


def test_float32_weights_fed_halves_keep_their_small_updates():
    model = Forward(lambda self, x: poptorch.identity_loss(self.layer(x), "sum"), layer=nn.Linear(1, 1, bias=False))
    nn.init.ones_(model.layer.weight)
    poptorch.trainingModel(model, optimizer=optim.SGD(model.parameters(), lr=1e-5))(torch.ones(1, 1).half())
    assert model.layer.weight.item() == pytest.approx(1 - 1e-5, abs=1e-7)


@pytest.mark.parametrize("replicas", [1, 2])
@pytest.mark.parametrize("mean", [True, False])
def test_a_half_accumulator_rounds_after_every_micro_batch(mean, replicas):
    gradients = np.random.default_rng(0).standard_normal((4, replicas, 64)).astype(np.float16)
    total = np.zeros((replicas, 64), np.float16)
    for i, g in enumerate(gradients.astype(np.float32)):
        total = (total * np.array([i / (i + 1)], np.float32) + g / np.float32(i + 1) if mean else total + g).astype(
            "f2"
        )
    expected = (np.mean if mean else np.sum)(total.astype(np.float32), axis=0).astype(np.float16)

    def update(accum_type):
        call_options = precision(accumulation=4, replicas=replicas)
        call_options.Training.accumulationAndReplicationReductionType(poptorch.ReductionType(mean))
        executor = linear_loss(torch.zeros(64), optim.SGD, call_options, lr=1, accum_type=accum_type)
        executor(torch.tensor(gradients).flatten().float())
        return -executor.model.weight.detach().numpy()

    # A tie in float32 may fall either way, by the order of its operations.
    assert np.mean(update(torch.half) == expected) > 0.9
    np.testing.assert_allclose(update(torch.half), expected, atol=1e-3)
    assert np.mean(update(torch.float) == expected) < 0.5


@pytest.mark.parametrize(
    ("cls", "setting", "state", "exact"),
    [
        (optim.SGD, "velocity_accum_type", "Accl", 1 / 3),
        (optim.Adam, "first_order_momentum_accum_type", "Accl1", 0.1 / 3),
        (optim.LAMB, "second_order_momentum_accum_type", "Accl2", 0.001 / 9),
        (optim.RMSprop, "first_order_momentum_accum_type", "Accl1", 0.01 / 9),
    ],
)
def test_optimizer_state_has_the_type_asked_for(cls, setting, state, exact):
    extra = {"momentum": 0.9} if cls is optim.SGD else {}
    for dtype, expected in ((torch.float, exact), (torch.half, float(np.float16(exact)))):
        executor = linear_loss(torch.ones(1), cls, options(), lr=0.1, **extra, **{setting: dtype})
        executor(torch.tensor([1 / 3]))
        (part,) = executor._compiled.program.updater._parts
        assert part.bucket.states[state].item() == pytest.approx(expected, rel=1e-6)


def test_loss_scaling_rescues_gradients_that_would_flush():
    def train(scale):
        model = Forward(
            lambda self, x: poptorch.identity_loss((self.weight.half() * x).float() * 2**-14, "sum"),
            weight=nn.Parameter(torch.zeros(1)),
        )
        executor = poptorch.trainingModel(model, optimizer=optim.SGD(model.parameters(), lr=1, loss_scaling=scale))
        executor(halves(2**-14))
        (statistics,) = executor._numerics_stats()
        return -model.weight.item(), statistics["gradients_flushed"], statistics["gradients_saturated"]

    assert train(1) == (0, 0.5, 0)
    assert train(1024) == (2**-28, 0, 0)
    assert train(2**40) == (65504 * 2**-54, 0, 0.5)


@pytest.mark.parametrize("momentum", [0, 0.5])
def test_the_automatic_scale_doubles_until_gradients_are_large_and_changes_no_update(momentum):
    def train(automatic, gradient):
        call_options = options(iterations=7)
        call_options.Training.setAutomaticLossScaling(automatic)
        executor = linear_loss(halves(0), optim.SGD, call_options, lr=2**-10, momentum=momentum, loss_scaling=256)
        executor(torch.full((7,), gradient).half())
        return [step["loss_scale"] for step in executor._numerics_stats()], executor.model.weight.item()

    scales, weight = train(True, 4.0)
    assert scales == [256, 512, 1024, 2048, 1024, 2048, 1024]  # 4 x 2048 is above 8188.
    assert train(False, 4.0) == ([256] * 7, weight)


def test_the_automatic_scale_needs_half_gradients():
    call_options = options()
    call_options.Training.setAutomaticLossScaling(True)
    with pytest.raises(poptorch.Error, match="float16 gradients"):
        linear_loss(torch.ones(1), optim.SGD, call_options, lr=1)(torch.ones(1))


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


def test_fusion_keeps_each_micro_batchs_rounding_of_its_gradient(monkeypatch):
    def trained():
        call_options = precision(True, iterations=2, accumulation=4, replicas=2)
        executor = linear_loss(
            torch.ones(64).half(), optim.SGD, call_options, lr=1, loss_scaling=3, accum_type=torch.half
        )
        executor(torch.linspace(0, 1, 16 * 64).half())
        return executor.model.weight.tolist(), executor._runtime_state()["fused_micro_batches"]

    weights, fused = trained()
    monkeypatch.setattr(fusion, "_MEAN_RESULT_ELEMENTS", 0)
    assert (trained(), fused) == ((weights, 1), 8)


def spy_on_products(monkeypatch):
    """For each compilation, the operand dtypes of each matmul and convolution."""
    seen = []
    lower = program.lower
    monkeypatch.setattr(
        program, "lower", lambda trace, *rest: seen.append(products(trace.graph)) or lower(trace, *rest)
    )
    return seen


def products(graph):
    kinds = ("mm", "addmm", "bmm", "convolution", "convolution_backward")
    return [
        {each.dtype for source in node.all_input_nodes for each in graphs.results(source)}
        for node in graphs.operations(graph)
        if graphs.kind_of(node) in [getattr(torch.ops.aten, kind) for kind in kinds]
    ]


@pytest.mark.parametrize(("network", "count"), [(CNN, 10), (LeakyCNN, 10), (ResNet, 21), (ViT, 101)])
def test_with_float32_weights_every_product_of_our_models_has_half_operands(network, count, monkeypatch):
    seen = spy_on_products(monkeypatch)
    x, y = batch(2, (1, 18, 18))
    poptorch.trainingModel(WithLoss(network(1, 18, 3)))(x.half(), y)
    assert seen == [[{torch.half}] * count]


def test_so_does_every_product_of_torchs_own_transformer(monkeypatch):
    seen = spy_on_products(monkeypatch)
    net = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.Flatten())
    x, y = batch(2, (3, 8))
    poptorch.trainingModel(WithLoss(net))(x.half(), y)
    poptorch.inferenceModel(net.eval())(x.half())
    assert seen == [[{torch.half}] * 17, [{torch.half}] * 6]


@pytest.mark.parametrize("partials", [torch.float, torch.half])
@pytest.mark.parametrize("network", [CNN, LeakyCNN, ResNet, ViT])
def test_our_models_half_gradients_are_near_plain_float32(network, partials):
    model, (x, y) = WithLoss(network(3, 18, 3)), batch(8, (3, 18, 18))
    reference = copy.deepcopy(model)
    for micro_x, micro_y in zip(x.chunk(2), y.chunk(2)):
        (reference(micro_x, micro_y)[0] / 2).backward()
    optimizer = optim.SGD(model.parameters(), lr=1, loss_scaling=256)
    poptorch.trainingModel(model, precision(True, partials, accumulation=2), optimizer)(x.half(), y)
    vector = nn.utils.parameters_to_vector
    expected = vector(each.grad.flatten() for each in reference.parameters())
    error = vector(reference.parameters()) - vector(model.parameters()) - expected
    # Most of the error comes from the few ReLUs and maxima that rounding flips.
    assert 1e-4 < error.norm() / expected.norm() < 0.1


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (nn.Linear(80, 80), (80, 80)),
        (nn.Conv1d(32, 32, 3, groups=2, dilation=2), (4, 32, 20)),
        (nn.Conv2d(32, 32, 3, stride=2, padding=1), (2, 32, 9, 9)),
        (nn.ConvTranspose2d(32, 32, 3, stride=2, output_padding=1), (2, 32, 5, 5)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_half_partials_reach_all_three_products(layer, shape):
    x = torch.randn(shape).half()
    exact_layer, exact_x = copy.deepcopy(layer).half().double(), x.double().requires_grad_()
    exact = exact_layer(exact_x)
    upstream = torch.randn(exact.shape).half()
    exact.backward(upstream.double())

    def forward(self, upstream):
        result = self.layer(self.x.half())
        return result.view(-1), poptorch.identity_loss((result * upstream).float(), "sum")

    def errors(partials):
        model = Forward(forward, layer=copy.deepcopy(layer).half().float(), x=nn.Parameter(x.float()))
        before = [model.x.detach().clone(), model.layer.weight.detach().clone()]
        result, _ = poptorch.trainingModel(model, precision(partials=partials), optim.SGD(model.parameters(), 1))(
            upstream
        )
        found = [result, before[0] - model.x, before[1] - model.layer.weight]
        expected = [exact.flatten(), exact_x.grad, exact_layer.weight.grad]
        return [((a - b).norm() / b.norm()).item() for a, b in zip(found, expected)]

    for with_float, with_half in zip(errors(torch.float), errors(torch.half)):
        assert 1.1 * with_float < with_half < 1e-3


def test_half_partials_round_after_each_sixteen_products_and_leave_float32_alone():
    ones, terms = torch.ones(48), torch.cat([torch.full((16,), 128.0), torch.full((32,), 1 / 16)])
    assert infer(torch.dot, ones.half(), terms.half()) == 2050
    assert infer(torch.dot, ones.half(), terms.half(), partials=torch.half) == 2048  # Twice, 2048 + 1 ties down.
    assert infer(torch.dot, ones, terms, partials=torch.half) == 2050


@pytest.mark.cuda
def test_a_gpu_rounds_to_the_same_bits():
    x = torch.randn(4, 1000).half()
    on_cpu = infer(lambda x: x * x + x, x, stochastic=True, iterations=4)
    device.set_device("cuda")
    assert torch.equal(infer(lambda x: x * x + x, x, stochastic=True, iterations=4), on_cpu)
