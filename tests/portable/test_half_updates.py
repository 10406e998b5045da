"""Training in float16: accumulators, optimiser state, weights and the loss scale."""

import numpy as np
import pytest
import torch
from helpers import Forward, halves, infer, options, precision
from torch import nn

from ipu_core.portable import poptorch
from ipu_core.portable.poptorch import optim
from ipu_core.portable.poptorch._compiler import fusion


def linear_loss(weight, optimizer, call_options, **settings):
    """A training model whose gradient is its input."""
    model = Forward(lambda self, g: poptorch.identity_loss(self.weight * g, "sum"), weight=nn.Parameter(weight))
    return poptorch.trainingModel(model, call_options, optimizer(model.parameters(), **settings))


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
