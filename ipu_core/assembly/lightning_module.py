"""Setting up a user's LightningModule, and naming all in it that an IPU cannot do."""

from __future__ import annotations

import logging
from typing import Any, Iterable, Iterator, Sequence

from ipu_core import backend, optimizers
from ipu_core.backend import profiling
from ipu_core.config import Config, InputError
from ipu_core.config.schema import CLASSIFICATION, LIGHTNING, OWN_OPTIMIZER
from ipu_core.formats import FLOAT32
from ipu_core.interfaces import Data
from ipu_core.lightning_objects import attach_stand_in, defines, package_of, replacing, set_up, takes_image_sizes
from ipu_core.models import attention
from ipu_core.tasks.base import TaskSettings
from ipu_core.tasks.lightning.steps import LightningSteps

from .components import factory_of
from .input_checks import micro_batch_like, refusal

_CALLBACKS_GRADIENT_HOOKS = ("on_before_backward", "on_after_backward", "on_before_optimizer_step")
_GRADIENT_HOOKS = ("optimizer_step", "configure_gradient_clipping", "on_before_optimizer_step", "on_after_backward")
_CHANGE_THE_PROGRAM = "changes what is trained, which an IPU compiles once. Make each phase a run, with weights_from"
_REFUSED_CALLBACKS = {
    **dict.fromkeys(("StochasticWeightAveraging", "WeightAveraging"), "swaps weights on the host. Use ema.decay"),
    **dict.fromkeys(("BaseFinetuning", "ModelPruning", "GradientAccumulationScheduler"), _CHANGE_THE_PROGRAM),
    **dict.fromkeys(("LearningRateFinder", "BatchSizeFinder"), "makes runs of its own. Use a sweep"),
}

_log = logging.getLogger(__name__)


def own_steps(model: Any, data: Data, config: Config, settings: TaskSettings) -> LightningSteps | None:
    """Raises InputError for steps that cannot run, unless the module is also a plain image classifier."""
    name = config.model.target
    may_fall_back = takes_image_sizes(type(model)) and data.images() and config.optimizer.target != OWN_OPTIMIZER
    attach_stand_in(model, data.datamodule, config, len(data.train))
    problems = [f"{name} is a LightningModule{each}" for each in _problems(model, config)]
    if config.trainer.target == LIGHTNING:
        problems += callback_problems(callback_classes(config).values(), package_of(type(model)))
    if takes_image_sizes(type(model)) and not (may_fall_back and problems):
        set_up(model, data, config)
    # Otherwise the steps are tried later, at the run's precision.
    if model.automatic_optimization and (not problems if may_fall_back else problems):
        attention.make_traceable(model)
        trial = LightningSteps(model, data, settings._replace(compute=FLOAT32, by_layer=False), name)
        problems += step_problems(trial, data, config.ipu.micro_batch)
    if problems and may_fall_back:
        _log.warning(
            f"Warning: only the `forward` of {name} is used, with the run's own task and optimiser. "
            f"The module's own loss is not used, since its steps cannot run: {problems[0]}"
        )
        return None
    if problems:
        raise InputError(*problems)
    for hook in (each for each in ("backward", "on_before_backward") if defines(model, each)):
        backend.strict.warn_once(f"Warning: {name}.{hook} has no effect, since an IPU runs the backward pass itself.")
    return LightningSteps(model, data, settings, name)


def configured_optimizer(model: Any) -> tuple[Any, list[Any]]:
    """What `configure_optimizers` gives, as Lightning reads it: the optimiser, and the schedulers' settings."""
    strategy, configured = model.trainer.strategy, model.configure_optimizers()
    try:
        with replacing(model, configure_optimizers=lambda: configured):
            strategy.setup_optimizers(model.trainer)
    except Exception as error:  # None of the user's code runs here, and Lightning raises several kinds.
        raise InputError(f"Lightning refuses what configure_optimizers returns: {error}") from error
    if len(strategy.optimizers) != 1 or not strategy.optimizers[0].param_groups:
        raise InputError("configure_optimizers must return one optimiser, which is all that an IPU runs.")
    return strategy.optimizers[0], strategy.lr_scheduler_configs


def hand_over(scheduler: Any, optimizer: Any) -> None:
    """Have the scheduler, and those that it chains, set the rates of PopTorch's optimiser."""
    scheduler.optimizer = optimizer
    for each in getattr(scheduler, "_schedulers", ()):
        hand_over(each, optimizer)


def step_problems(task: Any, data: Data, rows: int) -> list[str]:
    """Trace each step now, so that what it refuses is not found only after hours of training."""
    problems = []
    for split in filter(task.step_for, ("train", "val", "test")):
        with backend.emulating():
            try:
                rehearse(task, data, split, rows)
            except backend.poptorch().Error as error:
                problems.append(str(refusal(error)))
            except InputError as error:
                problems.append(str(error))
            except Exception:  # It may need what a hook sets up. If not, the same error comes when it is compiled.
                continue
    return list(dict.fromkeys(problems))


def rehearse(task: Any, data: Data, split: str, rows: int) -> None:
    like = micro_batch_like(data, split, rows)
    with backend.emulating():
        batch = task.training_batch(like, range(1, 2), 1) if split == "train" else task.evaluation_batch(like, 0)
        profiling.rehearse_inference(task, lambda batch: task(task.step_for(split), batch), [batch])


def callback_classes(config: Config) -> dict[str, Any]:
    """Those of Lightning's own kind among the config's callbacks, by their keys."""
    targets = {each.group: factory_of(each).func for each in config.callbacks}
    return {key: each for key, each in targets.items() if package_of(each, "Callback")}


def callback_problems(kinds: Iterable[type], package: Any) -> Iterator[str]:
    for kind in kinds:
        own = package_of(kind, "Callback")
        reasons = [
            text for name, text in _REFUSED_CALLBACKS.items() if issubclass(kind, getattr(own.callbacks, name, ()))
        ]
        hooks = [each for each in _CALLBACKS_GRADIENT_HOOKS if getattr(kind, each) is not getattr(own.Callback, each)]
        if reasons:
            yield f"The callback {kind.__name__} {reasons[0]}."
        elif hooks:
            yield f"The callback {kind.__name__} has {hooks[0]}, but gradients never leave an IPU."
        elif own is not package:
            yield f"The callback {kind.__name__} is from {own.__name__}. Import it from {package.__name__}."


def own_callbacks(model: Any) -> list[Any]:
    made = type(model).configure_callbacks(model) or []
    return list(made) if isinstance(made, Sequence) else [made]


def _problems(model: Any, config: Config) -> Iterator[str]:
    if config.trainer.target != LIGHTNING:
        yield ", which needs trainer=lightning."
    if config.task.target != CLASSIFICATION or any(config.task.arguments.values()) or config.mixup_alpha:
        yield ", whose steps decide the loss. Leave task and mixup_alpha at their defaults."
    if not model.automatic_optimization:
        yield " with manual optimisation, but an IPU runs the backward pass and the update itself."
    for hook in (each for each in _GRADIENT_HOOKS if defines(model, each)):
        yield f" with {hook}, which cannot take effect, as gradients never leave an IPU."
    if defines(model, "transfer_batch_to_device"):
        yield " with transfer_batch_to_device, but PopTorch moves each batch itself."
    for hook in (f"{each}_epoch_end" for each in ("training", "validation", "test")):
        if hasattr(model, hook):
            yield f" with {hook}, which Lightning 2 has removed. Use on_{hook.replace('training', 'train')}."
    for problem in callback_problems([type(each) for each in own_callbacks(model)], package_of(type(model))):
        yield f" with configure_callbacks. {problem}"
    if defines(model, "configure_optimizers"):
        yield from _optimizer_problems(model, config)


def _optimizer_problems(model: Any, config: Config) -> Iterator[str]:
    if config.optimizer.target != OWN_OPTIMIZER:
        yield (
            " with configure_optimizers. Choose that with optimizer=own schedule=own, or remove it to use the "
            "optimizer group."
        )
        return
    try:
        optimizer, schedulers = configured_optimizer(model)
        if schedulers and config.schedule.decay != "own":
            yield " whose configure_optimizers returns a scheduler. Add schedule=own."
        optimizers.check_own(optimizer)
    except InputError as error:
        yield f". {error}"
