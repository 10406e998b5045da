"""The graph with our own layers and rewrites, against plain PyTorch and against the graph without them."""

import copy

import pytest
import torch
from helpers import Forward, options
from torch import nn
from torch.nn import functional as F

from ipu_core import numerics
from ipu_core.models import CNN, ResNet
from ipu_core.portable import poptorch
from ipu_core.portable.poptorch._compiler import early_sums, fusion, tune

pytestmark = pytest.mark.skipif("avx2" not in numerics.available_paths(), reason="the C++ layers need AVX2")


def pooled(x, *settings, **named):
    return F.max_pool2d(x, *settings, **named)


def twice_used(function, second):
    return lambda m, x: (lambda y: function(m, y).mean() + second(y))(m.first(x))


def through_indices(m, x):
    values, indices = pooled(m.first(x).relu(), 2, return_indices=True)
    return F.max_unpool2d(values, indices, 2)


# Each has something that a rewrite must take in, or must leave alone.
BODIES = {
    "relu then pool": lambda m, x: pooled(m.norm(m.first(x)).relu(), 2),
    "overlapping windows": lambda m, x: pooled(m.first(x).relu(), (3, 2), 1),
    "padded pool": lambda m, x: pooled(m.first(x).relu(), 3, 2, 1),
    "ceil mode": lambda m, x: pooled(m.first(x).relu(), 3, ceil_mode=True),
    "indices are used": through_indices,
    "the relu is used twice": lambda m, x: (lambda y: pooled(y, 2).mean() + y.square().mean())(m.first(x).relu()),
    "the convolution is used twice": twice_used(lambda m, y: y.relu(), lambda y: y.sin().mean()),
    "residual": lambda m, x: (lambda y: (m.norm(m.second(y)) + y).relu())(m.first(x).relu()),
    "added to itself": lambda m, x: (lambda y: y + y)(m.first(x)),
    "scaled, broadcast and whole addends": lambda m, x: (
        torch.add(m.first(x), m.first(x * 2), alpha=3) + (m.first(x) + x[:, :1]) + (m.first(x) + 1)
    ),
    "integer addend": lambda m, x: m.first(x) + (x[:, :1] > 0).long().expand(-1, 16, -1, -1),
    "another threshold": lambda m, x: m.second(F.threshold(m.first(x), 0.3, 0.0)),
    "uneven zeros": lambda m, x: m.second(F.pad(m.first(x), (0, 1, 2, 0))),
    "padding with ones": lambda m, x: m.second(F.pad(m.first(x), (0, 1, 2, 0), value=1.0)),
    "cropping": lambda m, x: m.second(F.pad(m.first(x), (-1, 1, 0, -2))),
    "the padding is used twice": lambda m, x: (lambda y: m.second(y) * y)(F.pad(m.first(x), (1, 0, 0, 1))),
    "huge padding": lambda m, x: F.conv2d(m.first(x), m.second.weight, padding=30000, dilation=30000),
    "groups": lambda m, x: F.conv2d(m.first(x), m.second.weight[:, :8], groups=2),
    "transposed": lambda m, x: F.conv_transpose2d(m.first(x), m.second.weight),
    "three channels in the middle": lambda m, x: m.first(m.first(x)[:, :3]),
    "frozen norm": lambda m, x: F.batch_norm(m.first(x), m.norm.running_mean, m.norm.running_var, m.norm.weight),
    "norm without weights": lambda m, x: F.batch_norm(m.first(x), None, None, training=True),
    "a view of the result": lambda m, x: m.norm(m.first(x)).view(4, -1).cumsum(1) / 100,
}


@pytest.mark.parametrize(  # PopTorch cannot unpool.
    "name", [pytest.param(name, marks=[pytest.mark.lax] * (body is through_indices)) for name, body in BODIES.items()]
)
def test_losses_gradients_and_buffers_are_plain_pytorchs(name):
    def forward(self, x):
        result = BODIES[name](self, x)
        return poptorch.identity_loss((result * result.detach().cos()).mean(), "none")

    layers = dict(first=nn.Conv2d(3, 16, 3, padding=1), second=nn.Conv2d(16, 16, 3, padding=1), norm=nn.BatchNorm2d(16))
    model, x = Forward(forward, **layers), torch.randn(4, 3, 8, 10)
    plain = copy.deepcopy(model)
    expected = plain(x)
    expected.backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()
    loss = poptorch.trainingModel(model, options(), torch.optim.SGD(model.parameters(), lr=1))(x)
    torch.testing.assert_close(loss, expected, rtol=1e-4, atol=1e-4)
    for key, value in plain.state_dict().items():
        torch.testing.assert_close(model.state_dict()[key], value, rtol=1e-4, atol=1e-4 * max(1, value.abs().max()))


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, integers: F.conv2d(x, integers.expand(16, 16, 1, 16)),
        lambda x, integers: F.batch_norm(x, torch.zeros(16), torch.ones(16), integers, integers, training=True),
    ],
    ids=["convolution", "batch norm"],
)
def test_integer_weights_are_refused_as_torch_refuses_them(layer):
    model = Forward(lambda self, x, integers: layer(x, integers))
    with pytest.raises(RuntimeError, match="type"):
        poptorch.inferenceModel(model)(torch.randn(2, 16, 16, 16), torch.ones(16, dtype=torch.long))


@pytest.mark.parametrize("micro_batches", [1, 2])
@pytest.mark.parametrize("dimensions", [2, 3])
@pytest.mark.parametrize("norm", [F.instance_norm, lambda x: F.batch_norm(x, None, None, training=True)])
def test_a_norm_of_one_image_whose_gradient_is_channels_last(norm, dimensions, micro_batches):
    def forward(self, x, normalise=norm):
        pixels = normalise(x * self.scale).flatten(2).transpose(1, 2)
        return poptorch.identity_loss((pixels @ self.mixing).sin(), "sum")

    def by_formula(x):  # Torch's own kernel gets this gradient wrong.
        variance, mean = torch.var_mean(x, list(range(2, x.dim())), unbiased=False, keepdim=True)
        return (x - mean) / (variance + 1e-5).sqrt()

    x, mixing = torch.randn(micro_batches, 4, *[3] * dimensions), nn.Parameter(torch.randn(4, 4), requires_grad=False)
    model = Forward(forward, scale=nn.Parameter(torch.randn(x.shape[1:])), mixing=mixing)
    expected = model.scale - torch.autograd.grad(forward(model, x, by_formula) / micro_batches, model.scale)[0]
    poptorch.trainingModel(model, options(1, micro_batches), torch.optim.SGD(model.parameters(), lr=1))(x)
    torch.testing.assert_close(model.state_dict()["scale"], expected, rtol=1e-4, atol=1e-4)


def test_a_copy_goes_on_exactly_where_micro_batches_could_not_be_fused():
    def forward(self, x):
        features = self.first(x).clone(memory_format=torch.channels_last)  # Which vmap refuses.
        return poptorch.identity_loss(self.second(features).square(), "mean")

    model, x = Forward(forward, first=nn.Conv2d(3, 16, 3), second=nn.Conv2d(16, 16, 3)), torch.randn(4, 3, 8, 8)
    executor = poptorch.trainingModel(model, options(1, 2), poptorch.optim.SGD(model.parameters(), lr=0.5))
    executor(x)
    assert executor._runtime_state() == {"fused_micro_batches": 1}
    twin = copy.deepcopy(executor)
    assert torch.equal(twin(x), executor(x))
    torch.testing.assert_close(twin.state_dict(), executor.state_dict(), rtol=0, atol=0)


@pytest.mark.lax
def test_an_operator_without_a_batching_rule_is_fused_quietly(capfd):
    executor = poptorch.inferenceModel(Forward(lambda _, x: x.renorm(2, 0, 1)), options(2))
    x = torch.randn(4, 3)
    torch.testing.assert_close(executor(x), x.renorm(2, 0, 1))
    assert executor._runtime_state() == {"fused_micro_batches": 2}
    assert "batching rule" not in capfd.readouterr().err


def tuned_step(monkeypatch, net, x):
    """The names of the operations that run, and the roundings among them."""
    graphs = []
    as_function = tune.as_function
    model = Forward(lambda self, x: poptorch.identity_loss(self.net(x).float().square(), "mean"), net=net)
    with monkeypatch.context() as patch:
        patch.setattr(tune, "as_function", lambda graph: graphs.append(graph) or as_function(graph))
        poptorch.trainingModel(model, options(), torch.optim.SGD(model.parameters(), lr=0.01))(x)
    named = [(getattr(node.target, "__name__", node.target), node) for node in graphs[0].nodes]
    return {name for name, _ in named}, sorted(
        (*n.args[1:], n.meta["val"].shape) for name, n in named if name == "round_result"
    )


@pytest.mark.parametrize("build", [CNN, ResNet])
def test_our_models_run_on_our_layers_and_keep_every_rounding(monkeypatch, build):
    net, x = build(3, 20, 10).half(), torch.randn(4, 3, 20, 20).half()
    simple_net = copy.deepcopy(net)
    names, roundings = tuned_step(monkeypatch, net, x)
    monkeypatch.setattr(tune, "pool_before_relu", lambda graph: None)
    with numerics.use_path("plain"):
        simple_names, simple_roundings = tuned_step(monkeypatch, simple_net, x)
    heavy = {"convolution.default", "convolution_backward.default", "native_batch_norm_backward.default"}
    assert heavy <= simple_names
    assert not heavy & names
    assert roundings == simple_roundings != []
    torch.testing.assert_close(net.state_dict(), simple_net.state_dict(), rtol=2e-3, atol=2e-4)


@pytest.mark.parametrize("dtype", [torch.float, torch.half])
def test_gradients_that_are_summed_early_give_the_same_weights(monkeypatch, dtype):
    def forward(self, x):
        features = self.tied(self.tied(self.once(x)).relu()) + (self.first + self.second)  # Two share one gradient.
        return poptorch.identity_loss(features.float().square(), "mean")

    def trained(least):
        monkeypatch.setattr(early_sums, "_LARGE_ELEMENTS", least)
        model = copy.deepcopy(start)
        optimizer = poptorch.optim.SGD(model.parameters(), lr=0.5, accum_type=torch.float)
        poptorch.trainingModel(model, options(2, 3, 2), optimizer)(x)
        return model.state_dict()

    monkeypatch.setattr(fusion, "_MEAN_RESULT_ELEMENTS", 0)
    monkeypatch.setenv("IPU_CORE_MATMUL", "torch")
    added, adder = [], early_sums._adder
    monkeypatch.setattr(early_sums, "_adder", lambda total: added.append(total) or adder(total))
    shifts = {name: nn.Parameter(torch.randn(8)) for name in ("first", "second")}
    start, x = (
        Forward(forward, once=nn.Linear(5, 8), tied=nn.Linear(8, 8), **shifts).to(dtype),
        torch.randn(24, 5).to(dtype),
    )
    early, late = trained(0), trained(1000)
    assert len(added) == 6
    assert not torch.equal(early["once.weight"], start.once.weight)
    torch.testing.assert_close(early, late, rtol=0, atol=1e-6)
