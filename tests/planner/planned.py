"""Models for the planner's tests, and the `plan` command in this process."""

import contextlib
import io
import random

import numpy as np
import torch
from helpers import strict_json
from torch import nn

from ipu_core.cli import main

MIB = 2**20


def plan(*arguments, code=0):
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["plan", "--json", *arguments]) == code
    return strict_json(output.getvalue())


def column(planned, name):
    return [each[name] for each in planned["ipus"]]


def own(name, **arguments):
    spelt = (f"+model.{key}={str(value).replace(' ', '')}" for key, value in arguments.items())
    return [f"model._target_={__name__}.{name}", *spelt]


class Chain(nn.Module):
    """Linear layers of the given widths. `tie` names two that share a weight."""

    def __init__(self, channels, image_size, classes, widths, tie=()):
        super().__init__()
        self.stem = nn.Linear(channels * image_size**2, widths[0], bias=False)
        self.layers = nn.Sequential(*(nn.Linear(*pair, bias=False) for pair in zip(widths, widths[1:])))
        self.head = nn.Linear(widths[-1], classes, bias=False)
        if tie:
            parts = [self.stem, *self.layers, self.head]
            parts[tie[1]].weight = parts[tie[0]].weight

    def forward(self, images):
        return self.head(self.layers(self.stem(images.flatten(1))))


class Restless(Chain):
    """Its constructor needs real values, and its forward draws from every generator and keeps what it sees."""

    def __init__(self, channels, image_size, classes):
        super().__init__(channels, image_size, classes, [8, 8, 8])
        print("Building")
        self.rate = torch.linspace(0, 0.5, 3)[1].item()
        self.gains = torch.ones(8)
        self.offset = nn.Parameter(torch.zeros(2, 8))
        self.generator = np.random.default_rng(0)
        self.calls, self.scales = 0, []

    def forward(self, images):
        self.calls += 1
        self.scales.append(random.random() + np.random.rand() + self.generator.random())
        features, offset = self.stem(images.flatten(1)) * self.gains.to(self.offset), self.offset[0]
        for layer in self.layers:
            features = nn.functional.dropout(layer(features + offset), self.rate, self.training)
        return self.head(features) * sum(self.scales) / self.calls


class Branching(Chain):
    def forward(self, images):
        return super().forward(images if images.sum() > 0 else -images)
