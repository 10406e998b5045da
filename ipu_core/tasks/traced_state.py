"""A step's Python runs only once, when it is compiled. This refuses the usual ways of relying on more."""

from __future__ import annotations

import contextlib
from typing import Any, Iterator

from torch import nn

from ipu_core.config import InputError

_COUNTERS = ("current_epoch", "global_step")
_ONCE = "but an IPU runs a step's Python only once"


class TracedState:
    def __init__(self, model: nn.Module, source: str) -> None:
        self._model = model
        self._source = source
        self._constants: dict[str, Any] = {}  # The module's plain numbers that a step has read.

    @contextlib.contextmanager
    def watching(self, step: str) -> Iterator[None]:
        attributes, kind = vars(self._model), type(self._model)
        public = [name for name in attributes if not name.startswith("_") and name != "training"]
        numbers = {name: attributes[name] for name in public if isinstance(attributes[name], (int, float))}
        lengths = {name: len(attributes[name]) for name in public if isinstance(attributes[name], list)}
        inherited, own = kind.__getattribute__, vars(kind).get("__getattribute__")

        def reading(module: Any, name: str) -> Any:
            if name in _COUNTERS:
                raise InputError(f"{self._source}.{step} reads self.{name}, {_ONCE}, so it would never change.")
            if module is self._model and name in numbers:
                self._constants[name] = numbers[name]
            return inherited(module, name)

        kind.__getattribute__ = reading  # type: ignore[method-assign]
        try:
            yield
        finally:
            del kind.__getattribute__
            if own:
                kind.__getattribute__ = own  # type: ignore[method-assign]
        for name, length in lengths.items():
            if len(attributes[name]) > length:
                raise InputError(
                    f"{self._source}.{step} adds to self.{name}, {_ONCE}. Log the value with self.log, or return it "
                    "and collect it in on_train_batch_end or on_validation_batch_end."
                )

    def check_unchanged(self) -> None:
        for name, value in self._constants.items():
            now = getattr(self._model, name)
            if now is not value and now != value:
                raise InputError(
                    f"{self._source} changed self.{name} from {value} to {now}, {_ONCE}, so it would keep {value}."
                )
