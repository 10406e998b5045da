"""All that the two PyTorch trainers share, which is everything but the loop."""

from __future__ import annotations

import abc
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ipu_core import backend
from ipu_core.config import Config, InputError
from ipu_core.config.steps import Steps
from ipu_core.data import ImageData
from ipu_core.data.loading import loader
from ipu_core.data.order import evaluation_rows, training_rows
from ipu_core.planner import split_layers

from . import precision
from .classifier import Classifier, place
from .components import build
from .monitor import Diverged, Monitor


class TorchTrainer(abc.ABC):
    def __init__(self, config: Config, data: ImageData, steps: Steps) -> None:
        self.config = config
        self.data = data
        self.steps = steps
        ipu = config.ipu
        self.training_options = _options(config, ipu.device_iterations, ipu.gradient_accumulation, training=True)
        self.inference_options = _options(config, ipu.evaluation_iterations, accumulation=1, training=False)

        torch.manual_seed(config.seed)
        self.model = build(config.model, channels=data.channels, image_size=data.image_size, classes=len(data.classes))
        self.layers_per_ipu = split_layers(ipu, _count_layers(self.model, config))
        precision.cast_weights(self.model, config.precision)
        self.classifier = Classifier(self.model, data, getattr(torch, config.precision.compute))
        place(self.classifier, self.layers_per_ipu)
        self.optimizer = build(config.optimizer, self.model.parameters(), **precision.optimizer_settings(config))
        self._peak_rate = self.optimizer.defaults["lr"]

    @property
    def parameter_count(self) -> int:
        return sum(parameter.numel() for parameter in self.model.parameters())

    def fit(self, monitor: Monitor) -> None:
        poptorch = backend.poptorch()
        hooks = [
            poptorch.registerPreCompileHook(monitor.begin_compile),
            poptorch.registerPostCompileHook(monitor.end_compile),
        ]
        try:
            self.loop(monitor)
        except poptorch.Error as error:
            if self.config.precision.exceptions and "floating-point exception" in str(error).lower():
                raise Diverged(f"{error} It came in the call after step {monitor.step}.") from error
            raise
        finally:
            for hook in hooks:
                hook.remove()

    @abc.abstractmethod
    def loop(self, monitor: Monitor) -> None:
        """Train and evaluate for `steps.epochs`."""

    def serialized_weights(self) -> bytes:
        weights = {name: value.contiguous().clone() for name, value in self.model.state_dict().items()}
        return safetensors.torch.save(weights)

    def set_rate(self, steps_done: int) -> None:
        rate = self._peak_rate * self.steps.rate_factor(steps_done)
        for group in self.optimizer.param_groups:
            group["lr"] = rate

    def record_call(self, monitor: Monitor, executor: Any, losses: Tensor, accuracies: Tensor) -> None:
        rate = self.optimizer.param_groups[0]["lr"]
        monitor.record_call(rate, losses.numpy(), accuracies.numpy(), backend.numerics_stats(executor))
        monitor.record_runtime(backend.runtime_state(executor))

    def training_loader(self, epoch: int) -> Any:
        ipu = self.config.ipu
        rows = training_rows(len(self.data.train), self.config.seed, epoch)
        rows = rows[: self.steps.calls_in(epoch) * ipu.combined_batch]
        return loader(self.data.train, rows, self.training_options, ipu.micro_batch, ipu.async_loading)

    def evaluation_loader(self) -> Any:
        ipu = self.config.ipu
        rows = evaluation_rows(len(self.data.val), ipu.micro_batch * ipu.replicas * ipu.evaluation_iterations)
        return loader(self.data.val, rows, self.inference_options, ipu.micro_batch, asynchronous=False)


def _options(config: Config, device_iterations: int, accumulation: int, training: bool) -> Any:
    poptorch = backend.poptorch()
    options = poptorch.Options()
    options.deviceIterations(device_iterations).replicationFactor(config.ipu.replicas)
    options.outputMode(poptorch.OutputMode.All).autoRoundNumIPUs(True).randomSeed(config.seed)
    options.Training.gradientAccumulation(accumulation)
    precision.set_options(options, config.precision, training)
    return options


def _count_layers(model: nn.Module, config: Config) -> int:
    layers = getattr(model, "layers", None)
    if isinstance(layers, (nn.Sequential, nn.ModuleList)):
        return len(layers)
    if config.ipu.stages > 1:
        raise InputError(
            f"ipu.stages={config.ipu.stages} needs a model whose `layers` is an nn.Sequential or nn.ModuleList, "
            f"which {config.model.target} lacks. Use ipu=single."
        )
    return 0
