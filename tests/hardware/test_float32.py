"""Losses and weights in float32, where only the order of sums may differ."""

import pytest
import torch
from helpers import WithLoss, assert_close, batch
from sides import both, need_ipus, on, options, released
from torch import nn

from ipu_core.models.leaky_cnn import LeakyRelu

pytestmark = on("ipu")

TOLERANCE = 1e-4
MICRO_BATCH = 2


def assert_trains_alike(device, optimizer, activation=nn.Tanh, stages=1, reduction="Mean", **sizes):
    """Three calls, with the rate halved after each."""
    need_ipus(device, stages * sizes.get("replicas", 1))
    rows = MICRO_BATCH * int(torch.tensor([1, *sizes.values()]).prod())
    batches = [batch(rows) for _ in range(3)]

    def program(poptorch):
        model = WithLoss(
            nn.Sequential(nn.Linear(5, 8), activation(), nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 3))
        )
        first = torch.cat([each.detach().flatten() for each in model.parameters()])
        for ipu in range(1, stages):
            poptorch.BeginBlock(model.net[ipu + 1], ipu_id=ipu)
        chosen = options(poptorch, **sizes)
        chosen.Training.accumulationAndReplicationReductionType(getattr(poptorch.ReductionType, reduction))
        updater, losses = optimizer(poptorch.optim, model.parameters()), []
        with released(poptorch.trainingModel(model, chosen, updater)) as executor:
            for x, y in batches:
                losses.append(executor(x, y)[0])
                updater.param_groups[0]["lr"] /= 2
                executor.setOptimizer(updater)
        change = torch.cat([each.detach().flatten() for each in model.parameters()]) - first
        return {"losses": torch.stack(losses), "change": change}

    found, emulated = both(device, program)
    assert emulated["change"].abs().max() > 100 * TOLERANCE
    assert_close(found, emulated, TOLERANCE)


def sgd(optim, weights):
    return optim.SGD(weights, lr=0.1)


@pytest.mark.parametrize(
    "layout",
    [
        dict(iterations=3),
        dict(accumulation=4),
        dict(accumulation=2, replicas=2, iterations=2),
        dict(accumulation=2, replicas=2, reduction="Sum"),
        dict(stages=2, accumulation=3),
        dict(stages=4, accumulation=7, replicas=2),
    ],
    ids=lambda layout: ",".join(f"{name}={value}" for name, value in layout.items()),
)
def test_batching_replicas_and_pipelines(device, layout):
    assert_trains_alike(device, sgd, **layout)


# A larger eps keeps the last bits of a tiny gradient from deciding a whole step.
OPTIMIZERS = {
    "sgd with momentum": ("SGD", dict(lr=0.1, momentum=0.9, dampening=0.2, weight_decay=0.1, loss_scaling=8.0)),
    "sgd clipping its velocity": ("SGD", dict(lr=0.5, momentum=0.9, max_grad_norm=0.2)),
    "adam": ("Adam", dict(lr=0.02, eps=1e-3, weight_decay=0.1)),
    "adamw with clipping": ("AdamW", dict(lr=0.02, eps=1e-3, weight_decay=0.1, max_grad_norm=0.2, loss_scaling=8.0)),
    "lamb": ("LAMB", dict(lr=0.1, eps=1e-3, weight_decay=0.1, max_weight_norm=1.0)),
    "rmsprop": ("RMSprop", dict(lr=0.01, eps=1e-2, momentum=0.5)),
}


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_optimizers(device, name):
    kind, settings = OPTIMIZERS[name]
    assert_trains_alike(device, lambda optim, weights: getattr(optim, kind)(weights, **settings), accumulation=2)


def test_the_custom_op_and_its_gradient(device):
    """On an IPU this builds ops/leaky_relu_popart.cpp."""
    assert_trains_alike(device, sgd, activation=lambda: LeakyRelu(alpha=0.2))
