"""`IPUStrategy` and the "ipu" accelerator for the real `pl.Trainer`, on the portable PopTorch.

Importing this module registers the accelerator. A Lightning batch is one call of a PopTorch executor, which
runs the whole of `training_step` with its backward pass and update.
"""

from __future__ import annotations

import os
from typing import Any, Callable

import pytorch_lightning as pl
import torch
from pytorch_lightning.accelerators import Accelerator, AcceleratorRegistry
from pytorch_lightning.strategies import SingleDeviceStrategy
from pytorch_lightning.trainer.states import RunningStage, TrainerFn
from pytorch_lightning.utilities.exceptions import MisconfigurationException
from pytorch_lightning.utilities.model_helpers import is_overridden
from pytorch_lightning.utilities.rank_zero import rank_zero_warn
from torch import nn
from torch.utils import data

from . import poptorch

__all__ = ["IPUAccelerator", "IPUStrategy"]

_STAGES = {
    TrainerFn.FITTING: (RunningStage.TRAINING, RunningStage.VALIDATING),
    TrainerFn.VALIDATING: (RunningStage.VALIDATING,),
    TrainerFn.TESTING: (RunningStage.TESTING,),
    TrainerFn.PREDICTING: (RunningStage.PREDICTING,),
}


class IPUAccelerator(Accelerator):
    """Emulated IPUs. `devices` counts replicas, not pipeline stages."""

    def setup(self, trainer: pl.Trainer) -> None:
        if not isinstance(trainer.strategy, IPUStrategy):
            raise MisconfigurationException('The emulated accelerator="ipu" needs strategy=IPUStrategy(...).')

    def setup_device(self, device: torch.device) -> None:
        """Executors set up their own device."""

    def teardown(self) -> None:
        """Executors release their own device."""

    def get_device_stats(self, device: Any) -> dict[str, Any]:
        return {}

    @staticmethod
    def parse_devices(devices: Any) -> int:
        return int(devices)

    @staticmethod
    def get_parallel_devices(devices: int) -> list[int]:
        return list(range(devices))

    @staticmethod
    def auto_device_count() -> int:
        return 4

    @staticmethod
    def is_available() -> bool:
        return True

    @staticmethod
    def name() -> str:
        return "ipu"


AcceleratorRegistry.register("ipu", IPUAccelerator, description="Emulated IPUs", override=True)


class _Steps(nn.Module):
    """Makes a step of a LightningModule the `forward` that PopTorch compiles."""

    def __init__(self, module: pl.LightningModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, step: str, *args: Any) -> Any:
        vars(self.module)["log"] = _refuse_logging
        try:
            result = getattr(self.module, step)(*args)
        finally:
            del vars(self.module)["log"]
        if result is None and step == "training_step":
            raise MisconfigurationException("training_step must return its loss on an IPU: it cannot skip a batch.")
        return result


def _refuse_logging(*args: Any, **kwargs: Any) -> None:
    raise MisconfigurationException(
        "self.log cannot be used inside a step, which an IPU runs only once. Return the value, and log it "
        "from a hook such as on_train_batch_end."
    )


class IPUStrategy(SingleDeviceStrategy):
    """Options that are passed in are used as they are. Others follow from the Trainer's arguments."""

    strategy_name = "ipu_strategy"

    def __init__(
        self,
        accelerator: Accelerator | None = None,
        device_iterations: int = 1,
        *,
        training_opts: poptorch.Options | None = None,
        inference_opts: poptorch.Options | None = None,
    ) -> None:
        super().__init__("cpu", accelerator=accelerator)
        self.device_iterations = device_iterations
        self.parallel_devices: list[Any] = []  # Lightning fills this in from `devices`.
        self.poptorch_models: dict[RunningStage, poptorch.PoplarExecutor] = {}
        self._training_opts = training_opts
        self._inference_opts = inference_opts
        self._accumulation = 1

    @property
    def replication_factor(self) -> int:
        given = self._training_opts or self._inference_opts
        return given.replication_factor if given else len(self.parallel_devices)

    @property
    def training_opts(self) -> poptorch.Options:
        self._training_opts = self._training_opts or self._new_options(self._accumulation)
        return self._training_opts

    @property
    def inference_opts(self) -> poptorch.Options:
        self._inference_opts = self._inference_opts or self._new_options(1)
        return self._inference_opts

    def setup(self, trainer: pl.Trainer) -> None:
        module = trainer.lightning_module
        _check_supported(trainer, module)
        if trainer.accumulate_grad_batches != 1:  # The device accumulates, so Lightning must not.
            self._accumulation, trainer.accumulate_grad_batches = trainer.accumulate_grad_batches, 1
        super().setup(trainer)
        steps = _Steps(module)
        for stage in _STAGES[trainer.state.fn]:  # type: ignore[index]
            if stage is not RunningStage.TRAINING:
                self.poptorch_models[stage] = poptorch.inferenceModel(steps, self.inference_opts)
            elif len(self.optimizers) != 1 or isinstance(self.optimizers[0], torch.optim.LBFGS):
                raise MisconfigurationException("An IPU trains with exactly one optimiser, and not with LBFGS.")
            else:
                self.poptorch_models[stage] = poptorch.trainingModel(steps, self.training_opts, self.optimizers[0])

    def teardown(self) -> None:
        for model in self.poptorch_models.values():
            model.destroy()
        super().teardown()

    def process_dataloader(self, dataloader: object) -> object:
        """A torch loader is rebuilt, so that its `batch_size` becomes the micro batch."""
        if isinstance(dataloader, poptorch.DataLoader) or not isinstance(dataloader, data.DataLoader):
            return dataloader
        # For prediction, Lightning has already wrapped the batch sampler in one of its own.
        batches = getattr(dataloader.batch_sampler, "_batch_sampler", dataloader.batch_sampler)
        if type(batches) is not data.BatchSampler:
            raise MisconfigurationException("A loader that does its own batching must be a poptorch.DataLoader.")
        training = self.lightning_module is not None and self.lightning_module.trainer.training
        kept = ("num_workers", "collate_fn", "worker_init_fn", "generator", "timeout")
        arguments = {"batch_size": batches.batch_size, **{name: getattr(dataloader, name) for name in kept}}
        if not isinstance(dataloader.dataset, data.IterableDataset):
            arguments["sampler"] = batches.sampler
        return poptorch.DataLoader(
            self.training_opts if training else self.inference_opts, dataloader.dataset, **arguments
        )

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.poptorch_models[RunningStage.TRAINING].setOptimizer(self.optimizers[0])

    def training_step(self, *args: Any) -> Any:
        return self._run(RunningStage.TRAINING, "training_step", args)

    def validation_step(self, *args: Any) -> Any:
        return self._run(RunningStage.VALIDATING, "validation_step", args)

    def test_step(self, *args: Any) -> Any:
        return self._run(RunningStage.TESTING, "test_step", args)

    def predict_step(self, *args: Any) -> Any:
        return self._run(RunningStage.PREDICTING, "predict_step", args)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return closure_loss  # The executor has done it.

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        # Else torch's schedulers, new and old, warn that they stepped before the optimiser.
        optimizer._opt_called, optimizer._step_count = True, 1
        return closure()

    def _run(self, stage: RunningStage, step: str, args: Any) -> Any:
        model = self.poptorch_models[stage]
        options = model.options
        count = options.device_iterations * options.Training.gradient_accumulation * options.replication_factor
        return model(step, *_as_device_input(args, count))

    def _new_options(self, accumulation: int) -> poptorch.Options:
        options = poptorch.Options().deviceIterations(self.device_iterations)
        options.replicationFactor(self.replication_factor).Training.gradientAccumulation(accumulation)
        if os.environ.get("PL_GLOBAL_SEED"):
            options.randomSeed(int(os.environ["PL_GLOBAL_SEED"]))
        return options


def _as_device_input(value: Any, micro_batches: int) -> Any:
    """Lists become tuples, and a number, such as `batch_idx`, one copy for each micro batch."""
    if isinstance(value, (int, float)):
        return torch.full((micro_batches,), value)
    if isinstance(value, dict):
        return {key: _as_device_input(child, micro_batches) for key, child in value.items()}
    if isinstance(value, (list, tuple)):
        children = [_as_device_input(child, micro_batches) for child in value]
        return type(value)(*children) if hasattr(value, "_fields") else tuple(children)
    return value


def _check_supported(trainer: pl.Trainer, module: pl.LightningModule) -> None:
    if not isinstance(trainer.accelerator, IPUAccelerator):
        raise MisconfigurationException('IPUStrategy needs accelerator="ipu".')
    if str(trainer.precision) != "32-true":
        raise MisconfigurationException(
            f"The portable IPUStrategy takes only precision=32, not {trainer.precision}. Cast the model yourself."
        )
    if trainer.gradient_clip_val:
        raise MisconfigurationException("An IPU cannot use gradient_clip_val. Set the optimiser's max_grad_norm.")
    if not module.automatic_optimization:
        raise MisconfigurationException("An IPU runs the backward pass and the update: optimisation is automatic.")
    if any(isinstance(each, pl.callbacks.GradientAccumulationScheduler) for each in trainer.callbacks):  # type: ignore[attr-defined]
        raise MisconfigurationException("An IPU compiles its accumulation in, so that cannot vary by epoch.")
    for hook in ("transfer_batch_to_device", "on_after_batch_transfer"):
        if is_overridden(hook, module):
            raise MisconfigurationException(f"Overriding {hook} is not supported on an IPU.")
    for hook in ("backward", "optimizer_zero_grad"):
        if is_overridden(hook, module):
            rank_zero_warn(f"Overriding {hook} has no effect on an IPU.")
