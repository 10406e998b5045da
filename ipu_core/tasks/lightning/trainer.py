"""The `pl.Trainer` that a module sees, before the run and in it."""

from __future__ import annotations

import logging
import warnings
from pathlib import Path
from typing import Any, Callable, Mapping

from . import defines, package_of

_NO_EXPERIMENT = (
    "Warning: self.logger.experiment.{} is not recorded. A run records numbers, from self.log and "
    "self.logger.log_metrics."
)

_log = logging.getLogger(__name__)


def new_trainer(package: Any, datamodule: Any, folder: Path | None = None, **settings: Any) -> Any:
    """Its `logger.values` collects what is sent to the logger. Lightning's own files go to FOLDER/lightning."""
    # Its banner of devices would contradict our plan, which names the real one.
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    callbacks = settings.get("callbacks", ())
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*GPU available but not used.*")
        trainer = package.Trainer(
            plugins=[package.plugins.environments.LightningEnvironment()],  # PopTorch joins any other processes.
            logger=type("RunLogger", (_RunLogger, package.loggers.Logger), {})(),
            log_every_n_steps=1,
            default_root_dir=folder,
            num_sanity_val_steps=0,
            use_distributed_sampler=False,
            enable_checkpointing=any(isinstance(each, package.callbacks.Checkpoint) for each in callbacks),
            enable_progress_bar=any(isinstance(each, package.callbacks.ProgressBar) for each in callbacks),
            enable_model_summary=False,
            **settings,
        )
    trainer.datamodule = datamodule
    return trainer


def set_up(module: Any, datamodule: Any) -> None:
    """Before any weights are loaded, since these hooks may make layers."""
    attach_stand_in(module, datamodule)
    module.prepare_data()
    module.setup(stage="fit")
    if defines(module, "configure_model"):
        module.configure_model()


def attach_stand_in(module: Any, datamodule: Any, epochs: int = 1, steps: int | None = None) -> None:
    """A trainer that never runs, for `setup`, `configure_optimizers` and the planner."""
    package = package_of(type(module))
    trainer = new_trainer(package, datamodule, accelerator="cpu", max_epochs=epochs)
    if steps is not None:
        trainer.__class__ = type("Trainer", (package.Trainer,), {"estimated_stepping_batches": steps})
    trainer.strategy.connect(module)
    trainer.state.fn = package.trainer.states.TrainerFn.FITTING
    module.trainer = trainer


class _RunLogger:
    name, version = "lightning", ""

    def __init__(self) -> None:
        super().__init__()
        self.values: dict[str, float] = {}
        self.experiment = _Unrecorded()

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.values.update({name: float(value) for name, value in metrics.items()})

    def log_hyperparams(self, *args: Any, **kwargs: Any) -> None:
        """The run's config.yaml has them."""


class _Unrecorded:
    def __init__(self) -> None:
        self._named: set[str] = set()

    def __getattr__(self, name: str) -> Callable[..., None]:
        if name.startswith("_"):
            raise AttributeError(name)
        if name not in self._named:
            self._named.add(name)
            _log.warning(_NO_EXPERIMENT.format(name))
        return lambda *args, **kwargs: None
