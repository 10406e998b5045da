"""Float16: the same bits where rounding is to nearest, and the same statistics where it is random or modelled."""

import math
import operator

import pytest
import torch
from sides import both, computed, on, options, released

COUNT = 1 << 14
GAP = 2.0**-10  # Between float16 values from 1 to 2.
OPERATIONS = {"add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv}


def filled(value, dtype=torch.half):
    return torch.full((COUNT,), value, dtype=dtype)


def assert_share(chosen, expected):
    """Within five standard errors."""
    assert abs(chosen.double().mean().item() - expected) < 5 * math.sqrt(expected * (1 - expected) / chosen.numel())


@on("ipu", "cuda")
@pytest.mark.parametrize("name", OPERATIONS)
def test_rounding_to_nearest(device, name):
    x, y = torch.randn(COUNT).half(), (torch.rand(COUNT) + 0.5).half()
    x[:1000] *= 2.0**-16  # Subnormals.
    found, emulated = computed(device, OPERATIONS[name], x, y)
    assert torch.equal(emulated, OPERATIONS[name](x.double(), y.double()).half())
    assert torch.equal(found, emulated)


@on("ipu", "cuda")
def test_an_overflow_saturates(device):
    found, emulated = computed(device, operator.mul, torch.tensor([300.0, -300, 2]).half(), filled(300.0)[:3])
    assert found.tolist() == emulated.tolist() == [65504, -65504, 600]


# Each result lies the given share of the way from the first number to the next float16.
BETWEEN = {
    "add": (operator.add, filled(1.0), filled(GAP / 4), 1.0, 1 / 4),
    "subtract": (operator.sub, filled(1 + GAP), filled(GAP / 4), 1.0, 3 / 4),
    "multiply": (operator.mul, filled(1.25), filled(1 + GAP), 1.25 + GAP, 1 / 4),
    "cast": (lambda x, y: (x + y).half(), filled(1.0, torch.float), filled(GAP / 8, torch.float), 1.0, 1 / 8),
}


@on("ipu")
@pytest.mark.parametrize("name", BETWEEN)
def test_stochastic_rounding_is_unbiased(device, name):
    function, x, y, below, share = BETWEEN[name]
    for result in computed(device, function, x, y, stochastic=True):
        assert set(result.tolist()) == {below, below + GAP}
        assert_share(result > below, share)


class Weights(torch.nn.Module):
    """Its gradient is its input."""

    def __init__(self, poptorch):
        super().__init__()
        self.weights = torch.nn.Parameter(filled(1.5))
        self.as_loss = poptorch.identity_loss

    def forward(self, x):
        return self.as_loss((self.weights * x).float(), "sum")


def updated(device, stochastic):
    """By a quarter of the gap."""

    def program(poptorch):
        model = Weights(poptorch)
        optimizer = poptorch.optim.SGD(model.parameters(), lr=GAP / 4)
        with released(poptorch.trainingModel(model, options(poptorch, stochastic=stochastic), optimizer)) as executor:
            executor(filled(1.0))
        return model.weights.detach().clone()

    return both(device, program)


@on("ipu", "cuda")
def test_a_small_update_is_lost_unless_rounding_is_stochastic(device):
    assert all(torch.equal(weights, filled(1.5)) for weights in updated(device, stochastic=False))
    for weights in updated(device, stochastic=True):
        assert set(weights.tolist()) == {1.5 - GAP, 1.5}
        assert_share(weights < 1.5, 1 / 4)


@on("cuda")
def test_a_gpu_draws_the_cpus_random_bits(device):
    x, y = torch.randn(2, COUNT).half()
    assert torch.equal(*computed(device, lambda x, y: x * y + x, x, y, stochastic=True, iterations=2, replicas=2))
    assert torch.equal(*updated(device, stochastic=True))


@on("ipu", "cuda")
@pytest.mark.parametrize(
    ("function", "shapes"),
    [(torch.matmul, [(32, 2048), (2048, 32)]), (torch.nn.functional.conv2d, [(2, 64, 8, 8), (16, 64, 3, 3)])],
    ids=["matmul", "convolution"],
)
def test_half_partials_give_an_error_of_the_same_size(device, function, shapes):
    x, y = (torch.randn(shape).half() for shape in shapes)
    exact = function(x.double(), y.double())
    errors = {
        partials: [
            (each.double() - exact).norm().item() for each in computed(device, function, x, y, partials=partials)
        ]
        for partials in (torch.float, torch.half)
    }
    assert errors[torch.float][0] == pytest.approx(errors[torch.float][1], rel=0.1)
    assert errors[torch.half][1] > 2 * errors[torch.float][1]
    assert 1 / 2 < errors[torch.half][0] / errors[torch.half][1] < 2
