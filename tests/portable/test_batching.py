"""How a call's rows are split, and its outputs joined."""

import collections
import random

import pytest
import torch
from helpers import Forward, batch, mlp, options
from torch import nn

from ipu_core.portable import poptorch

Mode = poptorch.OutputMode


def echo(call_options):
    """A training model that returns its micro batch, and that micro batch's sum."""

    def forward(self, x):
        return x, x.sum(), poptorch.identity_loss(self.weight * x, "sum")

    return poptorch.trainingModel(Forward(forward, weight=nn.Parameter(torch.ones(1))), call_options)


@pytest.mark.parametrize("seed", range(12))
def test_output_modes_follow_the_row_order(seed):
    draw = random.Random(seed)
    d, g, r, b = draw.choice([2, 4, 6]), draw.randint(1, 3), draw.choice([1, 2, 4]), draw.randint(1, 3)
    rows = torch.arange(float(d * g * r * b))
    grid = rows.view(d, g, r, b)
    expectations = {
        Mode.All: grid,
        Mode.Default: grid[-1, -1],
        Mode.Final: grid[-1, -1],
        Mode.Sum: grid.sum(dim=(0, 1)),
        Mode.EveryN: grid[1::2],
    }
    for mode, expected in expectations.items():
        values, sums, _ = echo(options(d, g, r).outputMode(mode, 2 if mode is Mode.EveryN else None))(rows)
        assert values.tolist() == expected.flatten().tolist()
        assert sums.tolist() == expected.sum(dim=-1).flatten().squeeze().tolist()


def test_inference_returns_everything_by_default():
    model = poptorch.inferenceModel(nn.Identity(), poptorch.Options().deviceIterations(3).replicationFactor(2))
    assert model(torch.arange(12.0)).tolist() == list(range(12))


def test_a_period_must_divide_the_iterations():
    with pytest.raises(poptorch.Error, match="2 does not divide 3"):
        echo(options(iterations=3).outputMode(Mode.EveryN, 2))(torch.ones(3))


def test_each_input_is_split_on_its_own():
    model = poptorch.inferenceModel(Forward(lambda _, x, scale: x * scale), options(iterations=2))
    assert model(torch.ones(4), torch.tensor([2.0, 3.0])).tolist() == [2, 2, 3, 3]


def test_a_remainder_and_a_scalar_are_refused():
    model = poptorch.inferenceModel(nn.Identity(), options(iterations=2, replicas=2))
    with pytest.raises(AssertionError, match=r"input has 6 rows.* = 4"):
        model(torch.ones(6))
    with pytest.raises(AssertionError, match="1 rows"):
        model(torch.tensor(1.0))
    assert poptorch.inferenceModel(nn.Identity())(torch.tensor(1.0)).shape == ()


def test_inference_cannot_accumulate():
    with pytest.raises(poptorch.Error, match="gradientAccumulation"):
        poptorch.inferenceModel(nn.Identity(), options(accumulation=2))


Pair = collections.namedtuple("Pair", "left right")


class Nested(nn.Module):
    def forward(self, pair, extras, scale=2):
        return {"sum": [pair.left + pair.right], "pair": Pair(extras["a"] * scale, extras["b"]), "note": None}


def nested_arguments():
    return Pair(torch.ones(2), torch.ones(2)), {"a": torch.ones(2), "b": torch.zeros(2)}


def test_nested_arguments_by_position_or_name():
    model = poptorch.inferenceModel(Nested(), options(iterations=2))
    pair, extras = nested_arguments()
    model(pair, extras)
    result = model(scale=2, extras={"b": torch.full((2,), 7.0), "a": torch.full((2,), 5.0)}, pair=pair)
    assert result["sum"][0].tolist() == [2, 2]
    assert (result["pair"].left.tolist(), result["pair"].right.tolist(), result["note"]) == ([10, 10], [7, 7], None)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (dict(scale=3), "scale"),
        (dict(extras={"a": torch.ones(4), "b": torch.ones(2)}), r"extras\['a'\]"),
        (dict(extras={"a": torch.ones(2), "b": torch.ones(2, dtype=torch.int32)}), r"extras\['b'\]"),
        (dict(extras={"a": torch.ones(2)}), "extras"),
        (dict(pair=torch.ones(2)), "pair"),
    ],
)
def test_a_changed_argument_is_named(change, named):
    model = poptorch.inferenceModel(Nested())
    pair, extras = nested_arguments()
    model(pair, extras)
    with pytest.raises(poptorch.Error, match=f"Input {named} was"):
        model(**{"pair": pair, "extras": extras, **change})


def test_64_bit_values_come_back_in_32():
    model = poptorch.inferenceModel(Forward(lambda _, i, f: (i + 1, f, (f.double() + 1e-10) - 1)))
    integers, floats, lost = model(torch.tensor([2**32 + 5]), torch.ones(1, dtype=torch.float64))
    assert (integers.dtype, floats.dtype) == (torch.int32, torch.float32)
    assert (integers.item(), lost.item()) == (6, 0)


def test_int32_labels_train():
    x, y = batch(4)
    model = mlp()
    expected = model(x, y)[0].item()
    assert poptorch.trainingModel(model)(x, y.int())[0].item() == pytest.approx(expected)


def test_an_edited_input_is_copied_back_and_outputs_are_new():
    x = torch.arange(4.0)
    result = poptorch.inferenceModel(Forward(lambda _, x: x.add_(1)), options(iterations=2))(x)
    assert x.tolist() == result.tolist() == [1, 2, 3, 4]
    assert result.data_ptr() != x.data_ptr()
