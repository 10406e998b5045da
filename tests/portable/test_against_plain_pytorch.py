"""The runtime gives what a hand-written loop gives."""

import copy
import itertools

import pytest
import torch
from helpers import Forward, WithLoss, assert_close, assert_same_weights, batch, mlp, options, plain_call, two_layer_vit
from torch import nn
from torch.nn import functional as F

from ipu_core.models import CNN, ResNet
from ipu_core.portable import device, poptorch
from ipu_core.portable.poptorch._compiler import fusion


class PlainLamb(torch.optim.Optimizer):
    """LAMB as You et al. (2020) give it, a tensor at a time."""

    def __init__(self, params, lr, weight_decay, eps):
        super().__init__(params, dict(lr=lr, weight_decay=weight_decay, eps=eps))

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for w in group["params"]:
            state = self.state[w]
            t = state["t"] = state.get("t", 0) + 1
            m = state["m"] = 0.9 * state.get("m", 0) + 0.1 * w.grad
            v = state["v"] = 0.999 * state.get("v", 0) + 0.001 * w.grad**2
            update = m / (1 - 0.9**t) / ((v / (1 - 0.999**t)).sqrt() + group["eps"]) + group["weight_decay"] * w
            w -= group["lr"] * w.norm() / update.norm() * update


ADAPTIVE = dict(lr=0.01, weight_decay=0.1, eps=1e-6)
OPTIMIZERS = {
    "sgd": (poptorch.optim.SGD, torch.optim.SGD, dict(lr=0.1, weight_decay=0.1)),
    "momentum": (poptorch.optim.SGD, torch.optim.SGD, dict(lr=0.1, momentum=0.9, weight_decay=0.1)),
    "nesterov": (torch.optim.SGD, torch.optim.SGD, dict(lr=0.1, momentum=0.9, nesterov=True)),
    "adam": (poptorch.optim.Adam, torch.optim.Adam, ADAPTIVE),
    "adamw": (poptorch.optim.AdamW, torch.optim.AdamW, ADAPTIVE),
    "torch_adamw": (torch.optim.AdamW, torch.optim.AdamW, ADAPTIVE),
    "lamb": (poptorch.optim.LAMB, PlainLamb, ADAPTIVE),
    "rmsprop": (poptorch.optim.RMSprop, torch.optim.RMSprop, dict(lr=0.001, eps=1e-4, momentum=0.5, centered=True)),
}
LAYOUTS = [
    (iterations, accumulation, replicas, stages)
    for iterations, accumulation, replicas, stages in itertools.product((1, 3), (1, 3, 7), (1, 2), (1, 2, 4))
    if accumulation >= 2 * stages - 1
]


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize(("iterations", "accumulation", "replicas", "stages"), LAYOUTS)
def test_losses_and_weights_over_the_grid(name, iterations, accumulation, replicas, stages):
    ours, theirs, settings = OPTIMIZERS[name]
    model = mlp()
    reference = copy.deepcopy(model)
    for ipu in range(1, stages):
        poptorch.BeginBlock(model.net[ipu], ipu_id=ipu)
    executor = poptorch.trainingModel(
        model, options(iterations, accumulation, replicas), ours(model.parameters(), **settings)
    )
    optimizer = theirs(reference.parameters(), **settings)
    for _ in range(3):
        x, y = batch(2 * iterations * accumulation * replicas)
        expected = plain_call(reference, optimizer, x, y, iterations, accumulation * replicas)
        assert_close(executor(x, y)[0].reshape(-1), expected)
    assert_same_weights(model, reference)


def assert_trains_like_plain(net, x, y, accumulation):
    model = WithLoss(net)
    reference = copy.deepcopy(model)
    executor = poptorch.trainingModel(model, options(1, accumulation), torch.optim.SGD(model.parameters(), lr=0.02))
    optimizer = torch.optim.SGD(reference.parameters(), lr=0.02)
    for _ in range(3):
        assert_close(executor(x, y)[0], plain_call(reference, optimizer, x, y, 1, accumulation))
    assert_same_weights(model, reference)
    inference = poptorch.inferenceModel(model.eval(), options(iterations=accumulation))
    assert_close(inference(x, y)[1], reference.eval()(x, y)[1].detach())
    return executor


@pytest.mark.parametrize("channels", [1, 3])
@pytest.mark.parametrize("network", [CNN, ResNet, two_layer_vit])
def test_our_models(network, channels):
    assert_trains_like_plain(network(channels, 18, 3), *batch(8, (channels, 18, 18)), accumulation=2)


def _view_after_convolution(self, x):
    return self.out(self.conv(x).view(len(x), -1))


def _in_place(self, x):
    features = F.relu(self.conv(x).clone(), inplace=True).clone()
    features[:, 0] *= 2
    features.view(len(x), -1)[:, :3] += 1
    return self.out(features.flatten(1))


def _strided(self, x):
    return self.out(self.conv(x).as_strided((len(x), 64), (64, 1)))


def _group_norm(self, x):
    return self.out(F.group_norm(self.conv(x), 2).flatten(1) * torch.linspace(0, 1, 64))


def _resampled(self, x):
    features = F.interpolate(F.adaptive_avg_pool2d(self.conv(x), 2), scale_factor=2.0)
    return self.out(F.pad(features[:, :, 1:], (0, 0, 1, 0), mode="reflect").reshape(len(x), 64))


def _no_grad(self, x):
    with torch.no_grad():
        fixed = self.conv(x).flatten(1)
    return self.out(fixed + self.conv(x).flatten(1) + torch.tensor([0.5]))


@pytest.mark.parametrize("fused", [True, False])
@pytest.mark.parametrize("forward", [_view_after_convolution, _in_place, _strided, _group_norm, _resampled, _no_grad])
def test_channels_last_and_fusion_change_no_result(forward, fused, monkeypatch):
    if not fused:
        monkeypatch.setattr(fusion, "_MEAN_RESULT_ELEMENTS", 0)
    net = Forward(forward, conv=nn.Conv2d(3, 4, 3), out=nn.Linear(64, 3))
    assert_trains_like_plain(net, *batch(8, (3, 6, 6)), accumulation=4)


def test_small_independent_micro_batches_are_fused():
    executor = assert_trains_like_plain(mlp().net, *batch(12), accumulation=6)
    assert executor._runtime_state()["fused_micro_batches"] == 6


def test_attention_embeddings_and_tied_weights():
    def forward(self, tokens):
        return self.out(self.encoder(self.embedding(tokens)).mean(dim=1))

    encoder = nn.TransformerEncoderLayer(8, 2, 8, dropout=0.0, batch_first=True)
    net = Forward(forward, embedding=nn.Embedding(3, 8), encoder=encoder, out=nn.Linear(8, 3))
    net.out.weight = net.embedding.weight
    assert_trains_like_plain(net, torch.randint(3, (4, 6)), torch.randint(3, (4,)), accumulation=2)


def _clamped_weight(self, x):
    with torch.no_grad():
        self.out.weight.clamp_(-0.2, 0.2)
    return self.out(x)


def _weight_from_a_plain_list(self, x):
    return self.out(x) + x @ self.weights[0].T


def _cached_table(self, x):
    if self.table is None:
        self.table = torch.arange(3.0)
    return self.out(x) * self.table


@pytest.mark.parametrize("forward", [_clamped_weight, _weight_from_a_plain_list, _cached_table])
def test_state_that_a_forward_reaches_in_unusual_ways(forward):
    out = nn.Linear(5, 3)
    assert_trains_like_plain(Forward(forward, out=out, weights=[out.weight], table=None), *batch(4), accumulation=2)


def test_sum_reduction_does_not_divide():
    model = mlp()
    reference = copy.deepcopy(model)
    summing = options(accumulation=3, replicas=2)
    summing.Training.accumulationAndReplicationReductionType(poptorch.ReductionType.Sum)
    x, y = batch(12)
    poptorch.trainingModel(model, summing)(x, y)
    plain_call(reference, torch.optim.SGD(reference.parameters(), lr=0.01), x, y, micro_batches=6, mean=False)
    assert_same_weights(model, reference)


def test_batch_norm_statistics_are_those_of_replica_zero():
    model = WithLoss(nn.Sequential(nn.BatchNorm1d(5), nn.Linear(5, 3)))
    expected = nn.BatchNorm1d(5)
    x, y = batch(24)
    poptorch.trainingModel(model, options(accumulation=3, replicas=2))(x, y)
    for micro_batch in x.chunk(6)[0::2]:
        expected(micro_batch)
    assert_close(model.net[0].running_mean, expected.running_mean)
    assert_close(model.net[0].running_var, expected.running_var)


@pytest.mark.skipif(torch.__version__ < "2.1", reason="the meta device lacks the fused updates")
@pytest.mark.parametrize("network", [CNN, two_layer_vit])
def test_no_part_of_a_step_is_tied_to_the_cpu(network):
    # The meta device has no data, but refuses to mix with the CPU just as a GPU does.
    device.set_device("meta")
    model = WithLoss(network(1, 18, 3))
    executor = poptorch.trainingModel(model, options(accumulation=2), poptorch.optim.LAMB(model.parameters()))
    with pytest.raises(NotImplementedError, match="Cannot copy out of meta tensor") as caught:
        executor(*batch(4, (1, 18, 18)))
    assert any(entry.name == "on_host" for entry in caught.traceback)


@pytest.mark.cuda
@pytest.mark.parametrize("network", [CNN, ResNet, two_layer_vit])
def test_our_models_on_a_gpu(network, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    device.set_device("cuda")
    assert_trains_like_plain(network(3, 18, 3), *batch(8, (3, 18, 18)), accumulation=2)
