"""Joining our classes to one of Lightning's two packages.

`pytorch_lightning` and `lightning.pytorch` are copies of each other, and each accepts only subclasses of its own
classes. So ours are written as mixins, and are given their bases here.
"""

from __future__ import annotations

import functools
from typing import Any, Callable, NamedTuple

from ._plugins import AcceleratorMixin, PrecisionMixin
from ._strategy import StrategyMixin


class Classes(NamedTuple):
    accelerator: Any
    precision: Any
    strategy: Any


@functools.lru_cache(maxsize=None)
def register(lightning: Any) -> Classes:
    def joined(name: str, mixin: type, base: type) -> Any:
        namespace = {"_lightning": lightning, "__doc__": mixin.__doc__, "__module__": __package__}
        if lightning.__name__ != "pytorch_lightning":
            namespace["__module__"] = f"{__package__}.graphcore"  # Where pickle finds it.
        return type(base)(name, (mixin, base), namespace)

    precision_base = getattr(lightning.plugins, "Precision", None) or lightning.plugins.PrecisionPlugin
    classes = Classes(
        joined("IPUAccelerator", AcceleratorMixin, lightning.accelerators.Accelerator),
        joined("IPUPrecision", PrecisionMixin, precision_base),
        joined("IPUStrategy", StrategyMixin, lightning.strategies.ParallelStrategy),
    )
    lightning.accelerators.AcceleratorRegistry.register("ipu", classes.accelerator, "Emulated IPUs", override=True)
    lightning.strategies.StrategyRegistry.register(StrategyMixin.strategy_name, classes.strategy, override=True)
    _teach_the_trainer(lightning.trainer.connectors)
    return classes


def _teach_the_trainer(connectors: Any) -> None:
    """Lightning has no public way for an accelerator to bring a strategy, a precision and loaders of its own."""
    choosing = connectors.accelerator_connector._AcceleratorConnector

    @_overriding(choosing, "_choose_auto_accelerator")
    def choose_accelerator(connector: Any) -> Any:
        return "ipu" if isinstance(connector._strategy_flag, StrategyMixin) else None

    @_overriding(choosing, "_choose_strategy")
    def choose_strategy(connector: Any) -> Any:
        return StrategyMixin.strategy_name if isinstance(connector.accelerator, AcceleratorMixin) else None

    @_overriding(choosing, "_check_and_init_precision")
    def choose_precision(connector: Any) -> Any:
        if isinstance(connector.accelerator, AcceleratorMixin) and connector._precision_plugin_flag is None:
            return register(connector.accelerator._lightning).precision(connector._precision_flag)
        return None

    @_overriding(connectors.data_connector._DataConnector, "_prepare_dataloader")
    def keep_loader(connector: Any, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
        # To predict, Lightning would rebuild it around its combined batches, which would then be combined again.
        return dataloader if isinstance(connector.trainer.strategy, StrategyMixin) else None


def _overriding(owner: type, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts a function before a method, which still answers wherever the function gives None."""
    original = vars(owner)[name]

    def install(function: Callable[..., Any]) -> None:
        def method(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = function(self, *args, **kwargs)
            return original.__get__(self, owner)(*args, **kwargs) if result is None else result

        setattr(owner, name, method)

    return install
