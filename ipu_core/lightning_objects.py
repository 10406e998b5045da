"""Telling a user's Lightning objects apart, and the `Trainer` that they see. This module imports no ML framework."""

from __future__ import annotations

import contextlib
import importlib
import inspect
import logging
import sys
import warnings
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from ipu_core.config import Config
from ipu_core.config.steps import Steps

_PACKAGES = ("pytorch_lightning", "lightning.pytorch")  # Copies of each other, whose classes do not mix.
_NO_EXPERIMENT = (
    "Warning: self.logger.experiment.{} is not recorded. A run records numbers, from self.log and "
    "self.logger.log_metrics."
)

_log = logging.getLogger(__name__)


def package_of(kind: Any, base: str = "LightningModule") -> Any:
    """The Lightning package from whose `base` the class derives, or None."""
    loaded = (sys.modules[name] for name in _PACKAGES if name in sys.modules)
    return next((each for each in loaded if isinstance(kind, type) and issubclass(kind, getattr(each, base))), None)


def package_of_owner(kind: Any) -> Any:
    """For a class that can have loaders."""
    return package_of(kind) or package_of(kind, "LightningDataModule")


def defines(owner: Any, hook: str, base: str = "LightningModule") -> bool:
    """Whether `owner`, an object or its class, derives from Lightning's `base` and has its own version of the hook."""
    kind = owner if isinstance(owner, type) else type(owner)
    package = package_of(kind, base)
    return bool(package) and getattr(kind, hook, None) is not getattr(getattr(package, base), hook, None)


def takes_image_sizes(kind: Any) -> bool:
    """Whether a module of this class could also serve as a plain image classifier."""
    return {"channels", "image_size", "classes"} <= set(inspect.signature(kind).parameters) and defines(kind, "forward")


@contextlib.contextmanager
def replacing(owner: Any, **replacements: Any) -> Iterator[None]:
    """Set attributes for the block, without any `__setattr__`."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in replacements if name in attributes}
    attributes.update(replacements)
    try:
        yield
    finally:
        for name in replacements:
            attributes.pop(name, None)
        attributes.update(before)


def new_trainer(package: Any, datamodule: Any, folder: Path | None = None, **settings: Any) -> Any:
    """Its `logger.values` collects what is sent to the logger. Lightning's own files go to FOLDER/lightning."""
    # Its banner of devices would contradict our plan, which names the real one.
    for name in ("pytorch_lightning", "lightning_fabric", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.WARNING)
    callbacks = settings.get("callbacks", ())
    environments = importlib.import_module(".plugins.environments", package.__name__)  # The package does not.
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*GPU available but not used.*")
        trainer = package.Trainer(
            plugins=[environments.LightningEnvironment()],  # PopTorch joins any other processes.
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
    if datamodule is not None:
        datamodule.trainer = trainer  # Its hooks ask `self.trainer.training`.
    return trainer


def set_up(module: Any, data: Any, config: Config | None) -> None:
    """Before any weights are loaded, since these hooks may make layers."""
    attach_stand_in(module, data.datamodule, config, len(data.train))
    module.prepare_data()
    module.setup(stage="fit")
    if defines(module, "configure_model"):
        module.configure_model()


def attach_stand_in(owner: Any, datamodule: Any, config: Config | None, samples: int | None = None) -> None:
    """A trainer that never runs, for the hooks that come before a run. Its world is one process."""
    package = package_of_owner(type(owner))
    limits: dict[str, Any] = {}
    if config:
        accumulation = config.ipu.gradient_accumulation * config.ipu.replicas
        limits.update(max_epochs=config.epochs, max_steps=config.max_steps or -1, accumulate_grad_batches=accumulation)
    trainer = new_trainer(package, datamodule, accelerator="cpu", devices=1, **limits)
    if config and samples is not None:
        steps = Steps(config, samples).in_schedule if samples >= config.ipu.combined_batch else 1  # A plan has few.
        trainer.__class__ = type("Trainer", (package.Trainer,), {"estimated_stepping_batches": steps})
    if owner is not datamodule:
        trainer.strategy.connect(owner)
    trainer.state.fn = package.trainer.states.TrainerFn.FITTING
    owner.trainer = trainer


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
