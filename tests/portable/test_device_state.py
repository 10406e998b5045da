"""A fresh model and executor go on, bit for bit, from a `state_dict` and the device's state."""

import pytest
import safetensors.torch
import torch
from helpers import Forward, WithLoss, assert_same_weights, batch, mlp, options, precision
from torch import nn

from ipu_core.portable import poptorch


class Drift(nn.Module):
    """Its output depends on a buffer that differs between replicas, and that `state_dict` leaves out."""

    def __init__(self):
        super().__init__()
        self.register_buffer("level", torch.zeros(8), persistent=False)

    def forward(self, x):
        self.level.add_(x.detach().mean(0)).mul_(0.5)
        return x - self.level


def start(stateful, seed):
    torch.manual_seed(seed)
    middle = [nn.BatchNorm1d(8), Drift()] if stateful else []
    model = WithLoss(nn.Sequential(nn.Linear(5, 8), *middle, nn.Dropout(0.3), nn.Linear(8, 3))).half()
    made = precision(stochastic=True, seed=seed, accumulation=2, replicas=2).broadcastBuffers(False)
    made.Training.setAutomaticLossScaling(True)
    optimizer = poptorch.optim.AdamW(model.parameters(), lr=0.01, first_order_momentum_accum_type=torch.half)
    return model, poptorch.trainingModel(model, made, optimizer)


@pytest.mark.parametrize("stateful, detach", [(True, False), (True, True), (False, False)])
def test_a_restored_executor_continues_bit_for_bit(stateful, detach):
    batches = [(x.half(), y) for x, y in (batch(16) for _ in range(6))]

    def first_half():
        model, executor = start(stateful, seed=1)
        for each in batches[:3]:
            executor(*each)
        if detach:
            executor.detachFromDevice()
        return model, executor

    unbroken_model, unbroken = first_half()
    expected = [unbroken(*each)[0] for each in batches[3:]]

    read_model, read = first_half()
    weights, state = (safetensors.torch.save(each) for each in (read_model.state_dict(), read._device_state()))
    restored_model, restored = start(stateful, seed=2)
    restored_model.load_state_dict(safetensors.torch.load(weights))
    restored._restore_device_state(safetensors.torch.load(state), read._runtime_state()["fused_micro_batches"])

    for model, executor in ((read_model, read), (restored_model, restored)):
        torch.testing.assert_close([executor(*each)[0] for each in batches[3:]], expected, atol=0, rtol=0)
        torch.testing.assert_close(executor._device_state(), unbroken._device_state(), atol=0, rtol=0)
        assert_same_weights(model, unbroken_model, tolerance=0)


@pytest.mark.parametrize("mode", [poptorch.OutputMode.All, poptorch.OutputMode.Sum])
def test_a_replica_draws_and_rounds_alike_in_whichever_process_it_is(mode):
    def outputs(x, replicas, process=0, processes=1):
        made = precision(stochastic=True, iterations=3, replicas=replicas, mode=mode)
        made.Distributed.configureProcessId(process, processes)
        executor = poptorch.inferenceModel(Forward(lambda _, x: torch.dropout(x * 1.1, 0.5, True)), made)
        calls = torch.stack([executor(x.flatten(0, 1)).view(-1, replicas, 64) for _ in range(2)])
        assert executor._runtime_state() == {"fused_micro_batches": 3}
        return calls

    x = torch.randn(3, 1, 64).half().repeat(1, 4, 1)
    whole = outputs(x, 4)
    assert len(whole.transpose(0, 2).flatten(1).float().unique(dim=0)) == 4
    assert torch.equal(torch.cat([outputs(x[:, :2], 2, process, 2) for process in (0, 1)], dim=2), whole)


def test_a_state_in_which_replicas_shared_a_stream_goes_on_with_it():
    def executor(**sizes):
        model = Forward(lambda _, x: torch.dropout(x, 0.5, True))
        return poptorch.inferenceModel(model, precision(**sizes))

    x, single, replicated = torch.ones(4, 64), executor(iterations=4), executor(iterations=2, replicas=2)
    single(x)
    replicated._restore_device_state(single._device_state(), 4)
    assert torch.equal(replicated(x), single(x))


@pytest.mark.lax
def test_a_run_that_was_fused_with_an_unlisted_operation_goes_on_unfused(monkeypatch):
    warnings = []
    monkeypatch.setattr(poptorch._logging.logger, "warning", warnings.append)
    executor, x = poptorch.inferenceModel(Forward(lambda _, x: x.lgamma()), options(4)), torch.rand(4)
    executor._restore_device_state({}, 4)
    torch.testing.assert_close(executor(x), x.lgamma())
    assert executor._runtime_state() == {"fused_micro_batches": 1}
    assert "fused 4 micro batches" in warnings[0]


def test_restoring_pins_the_fusion_and_refuses_another_programs_state():
    def restored(state, fused):
        executor = poptorch.trainingModel(mlp(), options(accumulation=4))
        executor._restore_device_state(state, fused)
        executor.compile(*batch(8))
        return executor

    first = restored({}, None)
    state = first._device_state()
    assert first._runtime_state() == {"fused_micro_batches": 4}
    assert restored(state, 2)._runtime_state() == {"fused_micro_batches": 2}
    with pytest.raises(poptorch.Error, match="fused 3"):
        restored(state, 3)
    with pytest.raises(poptorch.Error, match="differ in generator"):
        restored({**state, "generator": torch.get_rng_state()}, 4)
    with pytest.raises(poptorch.Error, match="before the model is compiled"):
        first._restore_device_state(state, 4)
