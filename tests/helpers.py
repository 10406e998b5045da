"""What several test files share."""

import contextlib
import itertools
import json
import signal
import subprocess
import sys
from unittest import mock

import torch
from hydra import compose, initialize_config_dir
from omegaconf import OmegaConf
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F

from ipu_core.cli import main
from ipu_core.config import groups, load_config
from ipu_core.models import ViT
from ipu_core.portable import poptorch
from ipu_core.portable.poptorch._compiler import early_sums, fusion, row_ops

TINY_DATA = ["data=synthetic", "data.train_samples=300", "data.val_samples=37", "data.image_size=20", "device=cpu"]
TINY_VIT = ["model=vit", "model.layers=2", "model.width=16", "model.mlp_width=16"]
# The source of a module that stands in for the SDK's `poptorch`.
STAND_IN = """
from ipu_core.portable.poptorch import *


def ipuHardwareIsAvailable(num_ipus=1):
    return {available}
"""


def config_of(*overrides):
    with initialize_config_dir(str(groups.CONF), version_base="1.3"):
        return load_config(OmegaConf.to_container(compose("config", list(overrides)), resolve=True))


def options(iterations=1, accumulation=1, replicas=1, mode=poptorch.OutputMode.All):
    made = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas).outputMode(mode)
    made.Training.gradientAccumulation(accumulation)
    return made


class Forward(nn.Module):
    """A module from a function of (self, *inputs), and the children it uses."""

    def __init__(self, function, **children):
        super().__init__()
        self.function = function
        for name, child in children.items():
            setattr(self, name, child)

    def forward(self, *inputs):
        return self.function(self, *inputs)


def precision(stochastic=False, partials=torch.float, exceptions=False, seed=0, **sizes):
    made = options(**sizes).randomSeed(seed)
    made.Precision.enableStochasticRounding(stochastic).setPartialsType(partials)
    made.Precision.enableFloatingPointExceptions(exceptions)
    return made


def halves(*values):
    return torch.tensor(values, dtype=torch.half)


def infer(function, *inputs, **settings):
    return poptorch.inferenceModel(Forward(lambda _, *x: function(*x)), precision(**settings))(*inputs)


class WithLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, y):
        logits = self.net(x)
        return F.cross_entropy(logits, y), logits


def mlp():
    return WithLoss(nn.Sequential(nn.Linear(5, 8), nn.Tanh(), nn.Linear(8, 8), nn.Linear(8, 3)))


def two_layer_vit(channels, image_size, classes):
    return ViT(channels, image_size, classes, layers=2)


def batch(rows, shape=(5,), classes=3):
    return torch.randn(rows, *shape), torch.randint(classes, (rows,))


def plain_call(model, optimizer, x, y, iterations=1, micro_batches=1, mean=True):
    """One call of an executor, as a plain PyTorch loop. Returns each micro batch's loss."""
    losses = []
    for step_x, step_y in zip(x.chunk(iterations), y.chunk(iterations)):
        optimizer.zero_grad()
        for micro_x, micro_y in zip(step_x.chunk(micro_batches), step_y.chunk(micro_batches)):
            loss, _ = model(micro_x, micro_y)
            (loss / (micro_batches if mean else 1)).backward()
            losses.append(loss.detach())
        optimizer.step()
    return torch.stack(losses)


def assert_close(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=0)


def assert_same_weights(model, reference, tolerance=1e-5):
    assert_close(dict(model.state_dict()), dict(reference.state_dict()), tolerance)


class Run:
    """`ipu-core train` in this process, and the folder it wrote."""

    def __init__(self, folder, *overrides):
        self.folder = folder
        try:
            self.code = main(["train", *overrides, f'hydra.run.dir="{folder}"'])
        except SystemExit as stop:
            self.code = stop.code

    @classmethod
    def at(cls, folder, code=None):
        run = cls.__new__(cls)
        run.folder, run.code = folder, code
        return run

    @property
    def summary(self):
        return strict_json((self.folder / "summary.json").read_text())

    @property
    def metrics(self):
        return [strict_json(line) for line in (self.folder / "metrics.jsonl").read_text().splitlines()]

    def column(self, name):
        return [line[name] for line in self.metrics if name in line]

    @property
    def weights(self):
        return load_file(self.folder / "model.safetensors")


def resume(folder, *arguments):
    return Run.at(folder, main(["resume", str(folder), *arguments]))


@contextlib.contextmanager
def signal_at(owner, name, call, number=signal.SIGTERM):
    """A real signal, just before the function's nth call."""
    function, calls = getattr(owner, name), itertools.count(1)

    def signalling(*args, **kwargs):
        if next(calls) == call:
            signal.raise_signal(number)
        return function(*args, **kwargs)

    with mock.patch.object(owner, name, signalling):
        yield


@contextlib.contextmanager
def row_programs_everywhere():
    """As if every tensor were large: micro batches run one at a time, with a row program wherever one can be."""
    least = dict.fromkeys((name for name in vars(row_ops) if name.startswith("LEAST_")), 1)
    sums = mock.patch.object(early_sums, "_LARGE_ELEMENTS_IN_PARTS", 0)
    with mock.patch.multiple(row_ops, **least), sums, mock.patch.object(fusion, "_MEAN_RESULT_ELEMENTS", 0):
        yield


def strict_json(text):
    def refuse(constant):
        raise ValueError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def python(*arguments, cwd, **kwargs):
    return subprocess.run([sys.executable, *arguments], cwd=cwd, capture_output=True, text=True, timeout=600, **kwargs)
