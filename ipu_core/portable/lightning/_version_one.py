"""What Graphcore's examples use of Lightning 1, and Lightning 2 dropped. It applies only to a Trainer on IPUs."""

from __future__ import annotations

import functools
import inspect
from collections import defaultdict
from typing import Any

import torch

from ._strategy import StrategyMixin

_STEPS = ("training", "validation", "test")
_HOOKS_OF_A_LOADER = [
    *(f"on_{stage}_batch_{end}" for stage in ("train", "validation", "test", "predict") for end in ("start", "end")),
    *(f"{stage}_step" for stage in ("validation", "test", "predict")),
]


@functools.lru_cache(maxsize=None)
def extend(lightning: Any, strategy: type) -> None:
    lightning.plugins.IPUPlugin = strategy
    _take_old_arguments(lightning)
    _call_old_hooks(lightning)
    _log_means(lightning)


def _take_old_arguments(lightning: Any) -> None:
    construct = lightning.Trainer.__init__

    @functools.wraps(construct)
    def __init__(self: Any, *args: Any, ipus: int | None = None, **kwargs: Any) -> None:
        if ipus:
            accelerator, devices = kwargs.get("accelerator", "auto"), kwargs.get("devices", "auto")
            if accelerator not in ("auto", "ipu") or devices not in ("auto", ipus):
                raise lightning.utilities.exceptions.MisconfigurationException(
                    f'ipus={ipus} means accelerator="ipu" and devices={ipus}, but other values were given too.'
                )
            kwargs.update(accelerator="ipu", devices=ipus)
        plugins = _as_list(kwargs.get("plugins"))
        strategies = [each for each in plugins if isinstance(each, StrategyMixin)]
        if len(strategies) == 1 and "strategy" not in kwargs:
            kwargs.update(strategy=strategies[0], plugins=[each for each in plugins if each is not strategies[0]])
        if kwargs.get("accelerator") == "ipu" or isinstance(kwargs.get("strategy"), StrategyMixin):
            rate = kwargs.pop("progress_bar_refresh_rate", None)
            if rate == 0:
                kwargs["enable_progress_bar"] = False
            elif rate:
                kwargs["callbacks"] = [*_as_list(kwargs.get("callbacks")), lightning.callbacks.TQDMProgressBar(rate)]
        construct(self, *args, **kwargs)

    lightning.Trainer.__init__ = __init__


def _as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, (list, tuple)) else [value]


def _log_means(lightning: Any) -> None:
    """A step's scalar comes back with a value for each replica. Lightning 1 logged their mean, and 2 refuses them."""
    log = lightning.LightningModule.log

    @functools.wraps(log)
    def log_mean(self: Any, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        is_on_ipus = isinstance(getattr(self._trainer, "strategy", None), StrategyMixin)
        if is_on_ipus and isinstance(value, torch.Tensor) and value.dim() == 1 and len(value) > 1:
            value = value.float().mean()
        log(self, name, value, *args, **kwargs)

    lightning.LightningModule.log = log_mean


def _default_to_the_first_loader(owner: Any) -> None:
    """Lightning 2 passes `dataloader_idx` only if there are several loaders. A default leaves nothing to undo."""
    for name in _HOOKS_OF_A_LOADER:
        hook = inspect.unwrap(getattr(type(owner), name, len))
        has_no_defaults = inspect.isfunction(hook) and not hook.__defaults__
        if has_no_defaults and inspect.getfullargspec(hook).args[-1:] == ["dataloader_idx"]:
            hook.__defaults__ = (0,)


def _call_old_hooks(lightning: Any) -> None:
    """A step cannot log on an IPU, so these hooks are where the examples do."""
    owner = lightning.trainer.trainer
    verify = owner._verify_loop_configurations
    callback = type("OldHooks", (_OldHooks, lightning.Callback), {})

    def verify_without_old_hooks(trainer: Any) -> None:
        module = trainer.lightning_module
        if isinstance(trainer.strategy, StrategyMixin):
            for each in (module, *trainer.callbacks):
                _default_to_the_first_loader(each)
        names = (f"{step}_{unit}_end" for step in _STEPS for unit in ("step", "epoch"))
        hooks = [name for name in names if hasattr(module, name)]
        if not hooks or not isinstance(trainer.strategy, StrategyMixin):
            return verify(trainer)
        # First, so that the other callbacks see what the hooks log.
        trainer.callbacks = [callback(), *(each for each in trainer.callbacks if not isinstance(each, _OldHooks))]
        own = {name: vars(module)[name] for name in hooks if name in vars(module)}
        vars(module).update(dict.fromkeys(hooks))  # Lightning refuses only a hook that can be called.
        try:
            return verify(trainer)
        finally:
            for name in hooks:
                del vars(module)[name]
            vars(module).update(own)

    owner._verify_loop_configurations = verify_without_old_hooks


class _OldHooks:
    """Calls `validation_step_end(output)`, `validation_epoch_end(outputs)` and their like."""

    def __init__(self) -> None:
        self._outputs: dict[str, dict[int, list[Any]]] = defaultdict(dict)  # By step, and then by loader.

    def on_train_batch_end(self, trainer: Any, module: Any, output: Any, *_: Any) -> None:
        if hasattr(module, "training_step_end") and list(output) == ["loss"]:
            output = output["loss"]  # Lightning 2 has put a bare loss in a dict.
        output = _after_step(module, "training", output)
        self._keep(module, "training", output if isinstance(output, dict) else {"loss": output}, 0)

    def on_validation_batch_end(
        self, trainer: Any, module: Any, output: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._keep(module, "validation", _after_step(module, "validation", output), dataloader_idx)

    def on_test_batch_end(
        self, trainer: Any, module: Any, output: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        self._keep(module, "test", _after_step(module, "test", output), dataloader_idx)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        self._end_epoch(module, "training")

    def on_validation_epoch_end(self, trainer: Any, module: Any) -> None:
        self._end_epoch(module, "validation")

    def on_test_epoch_end(self, trainer: Any, module: Any) -> None:
        self._end_epoch(module, "test")

    def _keep(self, module: Any, step: str, output: Any, loader: int) -> None:
        if hasattr(module, f"{step}_epoch_end"):
            self._outputs[step].setdefault(loader, []).extend([] if output is None else [output])

    def _end_epoch(self, module: Any, step: str) -> None:
        outputs = list(self._outputs.pop(step, {}).values())
        if outputs:
            getattr(module, f"{step}_epoch_end")(outputs[0] if len(outputs) == 1 else outputs)


def _after_step(module: Any, step: str, output: Any) -> Any:
    hook = getattr(module, f"{step}_step_end", None)
    result = hook(output) if hook else None
    return output if result is None else result
