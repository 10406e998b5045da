"""Matmuls and convolutions in float16: their operands, their gradients and half partials."""

import copy

import pytest
import torch
from helpers import Forward, WithLoss, batch, infer, precision, two_layer_vit
from torch import nn

from ipu_core.models import CNN, LeakyCNN, ResNet
from ipu_core.portable import poptorch
from ipu_core.portable.poptorch import optim
from ipu_core.portable.poptorch._compiler import graphs
from ipu_core.portable.poptorch._runtime import program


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


@pytest.mark.parametrize(("network", "count"), [(CNN, 10), (LeakyCNN, 10), (ResNet, 21), (two_layer_vit, 53)])
@pytest.mark.lax
def test_with_float32_weights_every_product_of_our_models_has_half_operands(network, count, monkeypatch):
    seen = spy_on_products(monkeypatch)
    x, y = batch(2, (1, 18, 18))
    poptorch.trainingModel(WithLoss(network(1, 18, 3)))(x.half(), y)
    assert seen == [[{torch.half}] * count]


@pytest.mark.lax
def test_so_does_every_product_of_torchs_own_transformer(monkeypatch):
    seen = spy_on_products(monkeypatch)
    net = nn.Sequential(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), nn.Flatten())
    x, y = batch(2, (3, 8))
    poptorch.trainingModel(WithLoss(net))(x.half(), y)
    poptorch.inferenceModel(net.eval())(x.half())
    assert seen == [[{torch.half}] * 17, [{torch.half}] * 6]


@pytest.mark.parametrize("partials", [torch.float, torch.half])
@pytest.mark.parametrize("network", [CNN, LeakyCNN, ResNet, two_layer_vit])
@pytest.mark.lax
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
@pytest.mark.lax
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
