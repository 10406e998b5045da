"""For a launch of four: small models whose stages are spread over processes, against one process and plain PyTorch.

Every process runs the references for itself. The names of the cases are the arguments.
"""

import copy
import sys

import pytest
import threads_at_exit  # noqa: F401
import torch
from helpers import assert_close, plain_call
from torch import nn
from torch.nn import functional as F

from ipu_core import backend, processes
from ipu_core.formats import FORMATS, Emulation, LayerFormats, Operands
from ipu_core.models.absent import give_up
from ipu_core.portable import poptorch
from ipu_core.portable.poptorch._runtime import updater

ACCUMULATION, REPLICAS, ITERATIONS, ROWS, WIDTH, TOKENS = 9, 2, 2, 3, 8, 11


class Tangled(nn.Module):
    """Four stages and a tied head. Integers, a mask, a skip connection and a view of a weight all cross stages."""

    def __init__(self, extra=lambda x: x):
        super().__init__()
        self.embedding = nn.Embedding(TOKENS, WIDTH)
        self.offsets = nn.Parameter(torch.randn(2, WIDTH))
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.extra = extra

    def forward(self, tokens, labels):
        skip = x = self.embedding(tokens)
        is_even, order, offset = tokens % 2 == 0, tokens.argsort(dim=1), self.offsets[1]
        for number, layer in enumerate(self.layers):
            poptorch.Block.start(str(number), number)
            x = self.extra(layer(x).tanh_().transpose(1, 2)).transpose(1, 2)
            if number < 2:
                early = x.mean()
            if number == 2:
                x = x.masked_fill(is_even[..., None], 0.25) + skip + offset
        x = x.gather(1, order[..., None].expand_as(x)) * skip
        poptorch.Block.start("head", 0)
        return F.cross_entropy(F.linear(x.mean(1), self.embedding.weight).float(), labels), early


class Normalised(Tangled):
    """With buffers that change in two stages, one of which the backward pass reads as it was."""

    def __init__(self):
        super().__init__()
        self.layers[0] = nn.Sequential(self.layers[0], nn.BatchNorm1d(5))
        self.layers[2] = nn.Sequential(self.layers[2], Drifting())


class Drifting(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.ones(()))

    def forward(self, x):
        result = x * self.scale.clone()
        self.scale.mul_(0.9)
        return result


def noisy(x):
    return F.dropout(x, 0.3) + 0.1 * torch.randn_like(x) * torch.rand(x.shape[1], 1).to(x.dtype)


def options(spread, training, change):
    made = backend.replicated_options(REPLICAS) if spread else poptorch.Options().replicationFactor(REPLICAS)
    made.deviceIterations(ITERATIONS if training else 5).outputMode(poptorch.OutputMode.All).randomSeed(3)
    made.Training.gradientAccumulation(ACCUMULATION if training else 1)
    made.setExecutionStrategy(poptorch.PipelinedExecution(poptorch.AutoStage.AutoIncrement)).broadcastBuffers(False)
    change(made, training)
    if spread:
        backend.spread_stages(made, 4, is_timed=False)
    else:
        made.Distributed.disable()
    return made


def batch(micro_batches):
    generator = torch.Generator().manual_seed(micro_batches)
    tokens = torch.randint(TOKENS, (micro_batches * ROWS, 5), generator=generator)
    return tokens, torch.randint(TOKENS, (len(tokens),), generator=generator)


def share(values, rows=1):
    """This process's part of what one process would take or give, with so many rows for each micro batch."""
    group = processes.across_replicas()
    turns = values.unflatten(0, (-1, group.size, rows * REPLICAS // group.size))
    return turns[:, group.rank].flatten(0, 1)


def names_of_others(model):
    stages = processes.across_stages()
    own = [f"layers.{number}." for number in range(4) if number * stages.size // 4 == stages.rank]
    own += ["embedding."] * (stages.rank in (0, stages.size - 1)) + ["offsets"] * (stages.rank == 0)
    return [name for name, _ in model.named_parameters() if not name.startswith(tuple(own))]


def train(model, spread, optimizer, change):
    """Returns the outputs of training and then of inference, the weights, the device's state and the tallies."""
    model = copy.deepcopy(model)
    give_up(model, names_of_others(model) if spread else ())
    rows = (lambda values: share(values, ROWS)) if spread else (lambda values: values)
    made = optimizer([each for each in model.parameters() if each.requires_grad])
    training = poptorch.trainingModel(model, options(spread, True, change), made)
    outputs = [*training(*map(rows, batch(ITERATIONS * ACCUMULATION * REPLICAS)))]
    state, tallies, runtime = training._device_state(), training._numerics_stats(), training._runtime_state()
    training.destroy()
    if processes.across_replicas().size == 1 or not list(model.buffers()):  # Or each pipeline has buffers of its own.
        outputs += poptorch.inferenceModel(model.eval(), options(spread, False, change))(
            *map(rows, batch(5 * REPLICAS))
        )
    weights = {name: each for name, each in model.state_dict().items() if not backend.is_absent(each)}
    return (outputs if spread else list(map(share, outputs))), weights, state, tallies, runtime


def sgd(parameters, **settings):
    return poptorch.optim.SGD(parameters, **{"lr": 0.2, "momentum": 0.5, "use_combined_accum": False, **settings})


def compare(model, optimizer=sgd, change=lambda options, training: None, tolerance=1e-5):
    """Returns the weights that this process holds, and how many micro batches' draws were made at once."""
    outputs, weights, state, tallies, runtime = train(model, True, optimizer, change)
    expected = train(model, False, optimizer, change)
    assert_close(outputs, expected[0], tolerance)
    compared = [
        name for name in weights if processes.across_replicas().rank == 0 or name in dict(model.named_parameters())
    ]
    assert_close({name: weights[name] for name in compared}, {name: expected[1][name] for name in compared}, tolerance)
    assert_close(state, {key: expected[2][key] for key in state}, tolerance)
    assert {key for keys in processes.current().gather_json(list(state)) for key in keys} == set(expected[2])
    assert not any(key.endswith(tuple(names_of_others(model))) for key in state)
    assert processes.across_replicas().size > 1 or tallies == expected[3]
    assert [each["loss_scale"] for each in tallies] == [each["loss_scale"] for each in expected[3]]
    return weights, runtime["fused_micro_batches"]


def plain():
    model = Tangled()
    weights, _ = compare(model, lambda parameters: sgd(parameters, momentum=0, max_grad_norm=0.05))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    norms = []
    optimizer.register_step_pre_hook(lambda *_: norms.append(nn.utils.clip_grad_norm_(model.parameters(), 0.05)))
    plain_call(model, optimizer, *batch(ITERATIONS * ACCUMULATION * REPLICAS), ITERATIONS, ACCUMULATION * REPLICAS)
    assert min(norms) > 0.1
    assert_close(weights, {name: model.state_dict()[name] for name in weights})


def draws():
    assert compare(Tangled(noisy))[1] == ACCUMULATION


def draws_that_vmap_refuses():
    def clipped(x):
        return noisy(x).index_put((x > 0.5,), torch.tensor(0.5))

    assert compare(Tangled(clipped))[1] == 1


def buffers():
    compare(Normalised())


def half():
    """Traps keep one process from fusing, and so from summing in another order. Then every bit is the same."""

    def change(options, training):
        options.Precision.enableStochasticRounding(training).enableFloatingPointExceptions(True)
        options.Training.setAutomaticLossScaling(training)

    def optimizer(parameters):
        return sgd(parameters, loss_scaling=2.0**14, accum_type=torch.half, velocity_accum_type=torch.half)

    compare(Tangled(noisy).half(), optimizer, change, tolerance=0)


def saturating():
    """Only the last stages have large gradients, but all must lower the scale."""

    def change(options, training):
        options.Precision.enableStochasticRounding(training).setPartialsType(torch.half)
        options.Training.setAutomaticLossScaling(training)

    def optimizer(parameters):
        return sgd(parameters, loss_scaling=2.0**19, accum_type=torch.half, velocity_accum_type=torch.half)

    compare(Tangled().half(), optimizer, change, tolerance=0)


def delayed_scaling():
    def change(options, training):
        eight = FORMATS["float8_e4m3fnuz"]
        formats = LayerFormats(FORMATS["float32"], FORMATS["float32"], Operands(eight, eight, eight))
        emulation = Emulation(formats, scaling="power_of_two", history=4 * training, stochastic=("gradients",))
        options.Precision.enableStochasticRounding(training)._emulate(emulation)

    compare(Normalised(), change=change)


def idle_stages():
    model = Tangled()
    model.layers = nn.ModuleList(model.layers[:1])  # The head then runs in the first process too.
    compare(model)


def lamb_with_frozen_stages():
    model = Tangled()
    for frozen in (model.embedding, model.offsets, *model.layers[:2]):
        frozen.requires_grad_(False)
    compare(model, lambda parameters: poptorch.optim.LAMB(parameters, lr=0.01, eps=1e-3))


def refusals():
    class ChangesInput(Tangled):
        def forward(self, tokens, labels):
            return super().forward(tokens.clamp_(max=5), labels)

    refused = {
        "aten.bernoulli.default, a random draw": Tangled(lambda x: x * torch.bernoulli(x.sigmoid())),
        "changes its inputs": ChangesInput(),
        "trace different operations": Tangled(lambda x: x.relu() if processes.across_stages().rank else x),
    }
    for cause, model in refused.items():
        with pytest.raises(poptorch.Error, match=f"ipu.stage_processes=. cannot run .*{cause}"):
            train(model, True, sgd, lambda options, training: None)


def run(names):
    backend.join_processes("torch")
    updater._BUCKET_ELEMENTS = 180  # So that processes share some buckets, and have no part in others.
    for name in names:
        case, count = name.split("@")
        backend.arrange_processes(int(count))
        torch.manual_seed(0)
        globals()[case]()
        print(f"{name} passed", flush=True)


if __name__ == "__main__":
    run(sys.argv[1:])
