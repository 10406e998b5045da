"""Replaying the same batches and weights in a precision, and measuring each module against float32."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections import defaultdict
from typing import Any, Dict, Mapping, NamedTuple, Sequence

import torch
from torch import Tensor, nn

from ipu_core import backend, numerics
from ipu_core.assembly import precision as assembling
from ipu_core.assembly.assemble import assemble
from ipu_core.assembly.input_checks import refusal
from ipu_core.assembly.network import build_network
from ipu_core.backend import Replay, Rounding
from ipu_core.config import Config
from ipu_core.config.schema import Precision, Products
from ipu_core.formats import FLOAT32
from ipu_core.interfaces import Data
from ipu_core.tasks.base import Task

_PLAIN = Precision(
    **dict.fromkeys(("compute", "weights", "accumulators", "momentum"), "float32"),
    stochastic_rounding=False,
    partials="float",
    loss_scale=1,
    exceptions=False,
    layers=None,
    products=Products(None, None, None, scaling="none", history=0, stochastic="all"),
)
# Errors are taken over at most so many evenly spaced values of a tensor.
_OUTPUT_VALUES, _GRADIENT_VALUES = 1 << 13, 1 << 15
_MOST_STAGES = 1024

Weights = Mapping[str, Tensor]
Samples = Dict[str, Tensor]  # By module, the values of all the batches.


class Measured(NamedTuple):
    """One set of weights in one precision. The errors are relative to float32's norms, by module."""

    roundings: list[Rounding]  # The weights', and then in the order of execution.
    output_errors: dict[str, float]
    gradient_errors: dict[str, float]  # Of the module's own parameters.


class _Pass(NamedTuple):
    roundings: list[Rounding]
    outputs: Samples
    gradients: Samples


class Bench:
    """The weights and the batches that every replay shares, and what float32 makes of them."""

    def __init__(self, config: Config, data: Data, batches: Sequence[Any], step: int, weights: Weights) -> None:
        self.config, self.data, self.batches, self.step, self.first_weights = config, data, batches, step, weights
        self._float32 = Compiled(self, _PLAIN)
        self.modules = [name for name, _ in self._float32.model.named_modules()]
        self.references: list[tuple[Weights, _Pass]] = []

    def add(self, weights: Weights) -> bool:
        """Replay these weights too. Returns whether float32's gradients are finite, and if not leaves them out."""
        reference = self._float32.run(weights, 1.0)
        is_finite = all(each.isfinite().all() for each in reference.gradients.values())
        if is_finite:
            self.references.append((weights, reference))
        return is_finite


class Compiled:
    """The run's task in one precision. The loss scale and the weights can change without compiling again."""

    def __init__(self, bench: Bench, precision: Precision) -> None:
        precision = dataclasses.replace(precision, exceptions=False)
        config = dataclasses.replace(bench.config, precision=precision)
        self._bench = bench
        self.model = build_network(config.model, config.seed, bench.data, bench.first_weights, config=config).model
        watched = _Watched(self.model)  # Before any cast of the outputs.
        task = watched.task = assemble(self.model, bench.data, config, marked=True)[0]
        steps = range(bench.step + 1, bench.step + 2)
        self._inputs = [task.training_inputs(task.training_batch(batch, steps, 1)) for batch in bench.batches]
        options = backend.portable_poptorch.Options().autoRoundNumIPUs(True)
        options.Training.gradientAccumulation(_MOST_STAGES)  # A model may mark stages of its own.
        assembling.set_options(options, precision, training=True)
        options.Precision._emulate(assembling.emulation(precision)._replace(history=0))
        try:
            self._replay = Replay(watched, self._inputs[0], options)
        except backend.portable_poptorch.Error as error:
            raise refusal(error) from error
        self._output_names = watched.names

    def measure(self, loss_scale: float, exponents: bool = False) -> list[Measured]:
        """For each of the bench's sets of weights."""
        found = []
        for weights, exact in self._bench.references:
            ours = self.run(weights, loss_scale, exponents)
            errors = _errors(ours.outputs, exact.outputs), _errors(ours.gradients, exact.gradients)
            found.append(Measured(ours.roundings, *errors))
        return found

    def run(self, weights: Weights, loss_scale: float, exponents: bool = False) -> _Pass:
        values, stored = self._stored(weights, exponents)
        owners: dict[Tensor, str] = {each: name.rpartition(".")[0] for name, each in self.model.named_parameters()}
        sites, outputs, gradients = self._replay.watch(exponents), defaultdict(list), defaultdict(list)
        for number, inputs in enumerate(self._inputs):
            results, scaled = self._replay.run(values, inputs, loss_scale, seed=number)
            for name, result in zip(self._output_names, results):
                outputs[name].append(result)
            for parameter, gradient in scaled.items():
                gradients[owners[parameter]].append(_sample(gradient, _GRADIENT_VALUES) / loss_scale)
        joined = ({name: torch.cat(parts) for name, parts in each.items()} for each in (outputs, gradients))
        return _Pass([*stored, *sites.values()], *joined)

    def _stored(self, weights: Weights, exponents: bool) -> tuple[dict[Tensor, Tensor], list[Rounding]]:
        """The weights as this precision holds them, and what that does to them."""
        values = {each: weights[name] for name, each in self.model.named_buffers() if name in weights}
        roundings = []
        for name, parameter in self.model.named_parameters():
            format, exact = backend.weight_format(parameter), weights[name]
            values[parameter] = exact
            if format != FLOAT32:
                record = Rounding(name.rpartition(".")[0], "weights", format)
                values[parameter] = numerics.round_scaled(exact.float(), format, tally=record.tally)
                record.note(exact, values[parameter])
                if exponents:
                    record.count_exponents(exact.float())
                roundings.append(record)
        return values, roundings


class _Watched(nn.Module):
    """Runs the task, and gives a sample of the output of each call of each of the model's modules."""

    task: Task

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.names: list[str] = []
        self._samples: list[Tensor] = []
        for name, module in model.named_modules():
            module.register_forward_hook(functools.partial(self._keep, name))

    def forward(self, *inputs: Any) -> list[Tensor]:
        del self.names[:], self._samples[:]  # A task's constructor may have tried the model.
        self.task(*inputs)
        return list(self._samples)

    def _keep(self, name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        for tensor in [each for each in backend.tensors_in(output) if each.is_floating_point()][:1]:
            self.names.append(name)
            self._samples.append(_sample(tensor.detach(), _OUTPUT_VALUES).float().clone())


def _sample(tensor: Tensor, most: int) -> Tensor:
    step = max(1, -(-tensor.numel() // most))
    while math.gcd(step, tensor.numel()) > 1:  # Or it would meet only some of the columns.
        step += 1
    return tensor.reshape(-1)[::step]


def _errors(ours: Samples, exact: Samples) -> dict[str, float]:
    """Infinite where ours is not finite. A mask that both have is no error."""
    errors = {}
    for name in (name for name in exact if name in ours and ours[name].shape == exact[name].shape):
        kept = exact[name].isfinite()
        expected, actual = exact[name][kept].double(), ours[name][kept].double()
        error, size = (actual - expected).norm().item(), expected.norm().item()
        errors[name] = math.inf if not math.isfinite(error) else error / size if size else float(error > 0)
    return errors
