"""Running one program on the device under test and on the CPU's emulation. It uses only the real PopTorch's API."""

import contextlib

import pytest
import torch

from ipu_core import backend


def on(*devices):
    cases = [pytest.param(name, marks=getattr(pytest.mark, name)) for name in devices]
    return pytest.mark.parametrize("device", [*cases, "rehearsal"], indirect=True)


def both(device, program):
    """What `program(poptorch)` gives on the device, and then under emulation, from the same seed."""
    results = []
    for name in (device, "cpu"):
        backend.select(name)
        torch.manual_seed(0)
        results.append(program(backend.poptorch()))
    return results


def need_ipus(device, count):
    if device == "ipu" and not backend.poptorch().ipuHardwareIsAvailable(count):
        pytest.skip(f"needs {count} IPUs")


def options(poptorch, iterations=1, accumulation=1, replicas=1, stochastic=False, partials=torch.float):
    made = poptorch.Options().deviceIterations(iterations).replicationFactor(replicas)
    made.outputMode(poptorch.OutputMode.All).randomSeed(0)
    made.Training.gradientAccumulation(accumulation)
    made.Precision.enableStochasticRounding(stochastic)
    made.Precision.setPartialsType(partials)
    return made


@contextlib.contextmanager
def released(executor):
    """An executor holds its IPUs until it is destroyed."""
    try:
        yield executor
    finally:
        executor.destroy()


class _Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x, y):
        return self.function(x, y)


def computed(device, function, x, y, **settings):
    """`function(x, y)` on both sides."""

    def program(poptorch):
        with released(poptorch.inferenceModel(_Function(function), options(poptorch, **settings))) as executor:
            return executor(x, y)

    return both(device, program)
