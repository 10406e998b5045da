"""`IPUStrategy`: each stage of a Trainer's run is a PopTorch executor of the same module."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING, Any, Callable, ClassVar

import torch
from torch.utils import data

from .. import poptorch
from ..profiling.autoreport import write_report
from . import _steps
from ._plugins import AcceleratorMixin, PrecisionMixin

if TYPE_CHECKING:
    from pytorch_lightning.strategies import ParallelStrategy as _Base
else:
    _Base = object

# The values of Lightning's `TrainerFn` and `RunningStage`.
_STAGES = {"fit": ("train", "validate"), "validate": ("validate",), "test": ("test",), "predict": ("predict",)}
# They concern gradients, which never reach the host.
_SKIPPED_HOOKS = (
    "backward",
    "configure_gradient_clipping",
    "on_after_backward",
    "on_before_backward",
    "on_before_optimizer_step",
    "optimizer_zero_grad",
)


class StrategyMixin(_Base):
    """Options that are passed in are used as they are. Others follow from the Trainer's arguments."""

    strategy_name = "ipu_strategy"
    _lightning: ClassVar[Any]
    # Replicas are inside the executors, so there is one process even in a cluster's job.
    global_rank = local_rank = node_rank = 0
    world_size = 1
    root_device = torch.device("cpu")

    def __init__(
        self,
        accelerator: Any = None,
        device_iterations: int = 1,
        autoreport: bool = False,
        autoreport_dir: str | None = None,
        parallel_devices: list[Any] | None = None,
        cluster_environment: Any = None,
        checkpoint_io: Any = None,
        precision_plugin: Any = None,
        training_opts: poptorch.Options | None = None,
        inference_opts: poptorch.Options | None = None,
    ) -> None:
        super().__init__(accelerator, parallel_devices, cluster_environment, checkpoint_io, precision_plugin)
        self.device_iterations = device_iterations
        self.autoreport = autoreport
        self.autoreport_dir = autoreport_dir
        self.poptorch_models: dict[Any, poptorch.PoplarExecutor] = {}
        self._training_opts = training_opts
        self._inference_opts = inference_opts
        self._builds_training_opts = training_opts is None
        self._accumulation = 1
        self._owes_report = autoreport
        if autoreport:
            _ask_poplar_for_a_report(autoreport_dir)

    @property
    def replication_factor(self) -> int:
        given = self._training_opts or self._inference_opts
        return given.replication_factor if given else len(self.parallel_devices or [None])

    @property
    def training_opts(self) -> poptorch.Options:
        self._training_opts = self._training_opts or self._new_options(self._accumulation)
        self._take_accumulation()  # A module's `setup` hook may ask before ours has run.
        return self._training_opts

    @property
    def inference_opts(self) -> poptorch.Options:
        self._inference_opts = self._inference_opts or self._new_options(1)
        return self._inference_opts

    def setup(self, trainer: Any) -> None:
        module = trainer.lightning_module
        self._check_supported(trainer, module)
        self._take_accumulation()
        if self.precision_plugin.precision == "16-true":
            module.half()
        super().setup(trainer)
        steps = _steps.Steps(module, self._refusal)
        self.poptorch_models = {}
        for stage in map(self._lightning.trainer.states.RunningStage, _STAGES[trainer.state.fn.value]):
            if stage.value != "train":
                self.poptorch_models[stage] = poptorch.inferenceModel(steps, self.inference_opts)
            elif len(self.optimizers) != 1 or isinstance(self.optimizers[0], torch.optim.LBFGS):
                raise self._refusal("An IPU trains with exactly one optimiser, and not with LBFGS.")
            else:
                self.poptorch_models[stage] = poptorch.trainingModel(steps, self.training_opts, self.optimizers[0])
        vars(module)["optimizer_zero_grad"] = None  # Lightning skips a hook that cannot be called.

    def teardown(self) -> None:
        for model in self.poptorch_models.values():
            model.destroy()
        if self.lightning_module is not None:
            vars(self.lightning_module).pop("optimizer_zero_grad", None)
        super().teardown()

    def process_dataloader(self, dataloader: object) -> object:
        """A torch loader is rebuilt, so that its `batch_size` becomes the micro batch."""
        if isinstance(dataloader, poptorch.DataLoader) or not isinstance(dataloader, data.DataLoader):
            return dataloader
        training = self.lightning_module is not None and self.lightning_module.trainer.training
        options = self.training_opts if training else self.inference_opts
        if _steps.has_own_batch_sampler(dataloader) and options.replication_factor > 1:
            raise self._refusal("With several replicas, a loader with a batch sampler must be a poptorch.DataLoader.")
        return _steps.rebuilt(dataloader, options)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        self.poptorch_models["train"].setOptimizer(self.optimizers[0])

    def training_step(self, *args: Any) -> Any:
        return self._run("train", "training_step", args)

    def validation_step(self, *args: Any) -> Any:
        return self._run("validate", "validation_step", args)

    def test_step(self, *args: Any) -> Any:
        return self._run("test", "test_step", args)

    def predict_step(self, *args: Any) -> Any:
        return self._run("predict", "predict_step", args)

    def backward(self, closure_loss: torch.Tensor, *args: Any, **kwargs: Any) -> torch.Tensor:
        return closure_loss  # The executor has done it.

    def optimizer_step(self, optimizer: Any, closure: Callable[[], Any], *args: Any, **kwargs: Any) -> Any:
        return closure()

    def model_to_device(self) -> None:
        """Executors copy the weights for themselves."""

    def barrier(self, name: str | None = None) -> None:
        """There is no other process to wait for."""

    def reduce(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def all_gather(self, tensor: Any, *args: Any, **kwargs: Any) -> Any:
        return tensor

    def broadcast(self, obj: Any, src: int = 0) -> Any:
        return obj

    @property
    def _refusal(self) -> type[Exception]:
        return self._lightning.utilities.exceptions.MisconfigurationException

    def _run(self, stage: str, step: str, args: Any) -> Any:
        model = self.poptorch_models[stage]
        for other in self.poptorch_models.values():
            if other is not model and other.isAttachedToDevice():  # They take turns on the same IPUs.
                other.detachFromDevice()
        half = self.precision_plugin.precision == "16-mixed"
        inputs = (step, *_steps.as_device_input(args, model.options._input_micro_batches(), half))
        if stage == "train" and self._owes_report:
            self._owes_report = False
            title = type(self.lightning_module).__name__
            write_report(model.model, inputs, model.options, self.optimizers[0], title, self.autoreport_dir)
        return model(*inputs)

    def _take_accumulation(self) -> None:
        """The device accumulates, so Lightning must not."""
        trainer = getattr(self.lightning_module, "_trainer", None)
        if trainer is None or trainer.accumulate_grad_batches == 1:
            return
        self._accumulation, trainer.accumulate_grad_batches = trainer.accumulate_grad_batches, 1
        options = self._training_opts  # Not built here, since building them seeds torch.
        if options and self._builds_training_opts:
            options.Training.gradientAccumulation(self._accumulation)
        elif options and options.Training.gradient_accumulation != self._accumulation:
            self._lightning.utilities.rank_zero_warn("training_opts overrides accumulate_grad_batches.")

    def _new_options(self, accumulation: int) -> poptorch.Options:
        options = poptorch.Options().deviceIterations(self.device_iterations)
        options.replicationFactor(self.replication_factor).Training.gradientAccumulation(accumulation)
        if os.environ.get("PL_GLOBAL_SEED"):
            options.randomSeed(int(os.environ["PL_GLOBAL_SEED"]))
        return options

    def _check_supported(self, trainer: Any, module: Any) -> None:
        is_overridden = self._lightning.utilities.model_helpers.is_overridden
        if not isinstance(trainer.accelerator, AcceleratorMixin):
            raise self._refusal('IPUStrategy needs accelerator="ipu".')
        if not isinstance(self.precision_plugin, PrecisionMixin) and self.precision_plugin.precision != "32-true":
            raise self._refusal(f"An IPU cannot use a {type(self.precision_plugin).__name__}. Set precision= instead.")
        if trainer.gradient_clip_val:
            raise self._refusal("An IPU cannot use gradient_clip_val. Set the optimiser's max_grad_norm.")
        if not module.automatic_optimization:
            raise self._refusal("An IPU runs the backward pass and the update: optimisation is automatic.")
        for callback in trainer.callbacks:
            if isinstance(callback, self._lightning.callbacks.GradientAccumulationScheduler):
                raise self._refusal("An IPU compiles its accumulation in, so that cannot vary by epoch.")
        for hook in ("transfer_batch_to_device", "on_after_batch_transfer"):
            if is_overridden(hook, module) or is_overridden(hook, trainer.datamodule):
                raise self._refusal(f"Overriding {hook} is not supported on an IPU.")
        for hook in _SKIPPED_HOOKS:
            if is_overridden(hook, module):
                self._lightning.utilities.rank_zero_warn(f"Overriding {hook} has no effect on an IPU.")


def _ask_poplar_for_a_report(directory: str | None) -> None:
    settings: dict[str, Any] = {"autoReport.all": True}
    if directory:
        os.makedirs(directory, exist_ok=True)
        settings["autoReport.directory"] = os.fspath(directory)
    os.environ["POPLAR_ENGINE_OPTIONS"] = json.dumps(settings)
