"""The module's Python state around a traced step. What the step adds to it is deferred, and the rest is constant."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import textwrap
from typing import Any, Iterator

from torch import Tensor, nn

from ipu_core.config import InputError

from .tape import Deferred, Spread, Tape

# Attributes of the module or of its trainer that change as the run goes on.
_CHANGING = ("current_epoch", "global_step", "optimizers", "lr_schedulers", "lr_scheduler_configs", "callback_metrics")
_ONCE = "but an IPU runs a step's Python only once"


class TracedState:
    def __init__(self, model: nn.Module, source: str) -> None:
        self._model = model
        self._source = source
        self._constants: dict[str, Any] = {}  # The module's plain numbers that a step has read.
        self._totals = _added_to_by_steps(type(model))
        self._trained: dict[str, bool] = {}

    @contextlib.contextmanager
    def watching(self, tape: Tape) -> Iterator[None]:
        attributes = vars(self._model)
        before = dict(attributes)
        try:
            with _deferring_additions(self._model, tape), self._watching_reads(tape):
                yield
        finally:
            for name in [name for name, value in attributes.items() if isinstance(value, Deferred)]:
                value = attributes.pop(name)
                attributes.update({name: before[name]} if name in before else {})
                if name in self._constants:
                    raise InputError(f"{tape.source} reads self.{name} and then sets it, {_ONCE}. Add to it with +=.")
                tape.deferring(functools.partial(setattr, self._model, name), "")(value)

    def check_unchanged(self) -> None:
        for name, value in self._constants.items():
            now = getattr(self._model, name)
            if now is not value and now != value:
                raise InputError(
                    f"{self._source} changed self.{name} from {value} to {now}, {_ONCE}, so it would keep {value}."
                )

    def check_same_are_trained(self) -> None:
        """The first call notes which parameters the compiled step trains."""
        for name, parameter in self._model.named_parameters():
            if self._trained.setdefault(name, parameter.requires_grad) != parameter.requires_grad:
                raise InputError(
                    f"{self._source} changed requires_grad of {name} during the run, but an IPU compiles once which "
                    "parameters it trains. Train each phase as a run of its own, with weights_from."
                )

    @contextlib.contextmanager
    def _watching_reads(self, tape: Tape) -> Iterator[None]:
        attributes, kind = vars(self._model), type(self._model)
        public = [name for name in attributes if not name.startswith("_") and name != "training"]
        numbers = {name: attributes[name] for name in public if isinstance(attributes[name], (int, float))}
        inherited, own = kind.__getattribute__, vars(kind).get("__getattribute__")

        def reading(module: Any, name: str) -> Any:
            if module is self._model:
                is_total = name in self._totals and isinstance(attributes.get(name), (int, float, Tensor))
                if is_total or (name in _CHANGING and hasattr(kind, name)):
                    return tape.deferring(functools.partial(getattr, module, name), f"reads self.{name}")()
                if name == "trainer":
                    return _TrainerInStep(inherited(module, name), tape)
                if name in numbers and attributes[name] is numbers[name]:
                    self._constants[name] = numbers[name]
            return inherited(module, name)

        kind.__getattribute__ = reading  # type: ignore[method-assign]
        try:
            yield
        finally:
            del kind.__getattribute__
            if own:
                kind.__getattribute__ = own  # type: ignore[method-assign]


class _TrainerInStep:
    def __init__(self, trainer: Any, tape: Tape) -> None:
        self._trainer, self._tape = trainer, tape

    def __getattr__(self, name: str) -> Any:
        read = functools.partial(getattr, self._trainer, name)
        return self._tape.deferring(read, f"reads self.trainer.{name}")() if name in _CHANGING else read()


def _added_to_by_steps(kind: type) -> set[str]:
    """The NAME of each `self.NAME += ...` in a method with "step" in its name. A trace would see it too late."""
    names = set()
    for _, method in (each for each in inspect.getmembers(kind, inspect.isfunction) if "step" in each[0]):
        with contextlib.suppress(OSError, SyntaxError):  # Without its source, such a step is refused or warned of.
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                if isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Attribute):
                    names.add(node.target.attr)
    return names


class _List(list):
    """A copy of one of the module's lists, which notes whether the step looks at what earlier steps added."""

    def __init__(self, items: list[Any]) -> None:
        super().__init__(items)
        self.original, self.is_read = items, False

    def __len__(self) -> int:
        self.is_read = True
        return super().__len__()

    def __iter__(self) -> Iterator[Any]:
        self.is_read = True
        return super().__iter__()

    def __getitem__(self, index: Any) -> Any:
        self.is_read |= not isinstance(index, int) or not len(self.original) - super().__len__() <= index < 0
        return super().__getitem__(index)


@contextlib.contextmanager
def _deferring_additions(model: nn.Module, tape: Tape) -> Iterator[None]:
    """For the lists on the module, and those in its dicts."""
    attributes = vars(model)
    tables: dict[str | None, Any] = {name: each for name, each in attributes.items() if isinstance(each, dict)}
    tables[None] = attributes
    known = {name: set(table) for name, table in tables.items()}
    for table in tables.values():
        table.update({key: _List(each) for key, each in table.items() if type(each) is list})
    lists: list[tuple[str | None, Any, list[Any]]] = []
    try:
        yield
    finally:
        for name, table in tables.items():
            for key, each in list(table.items()):
                if isinstance(each, _List):
                    table[key] = each.original
                elif type(each) is list and name is not None and key not in known[name]:
                    del table[key]
                else:
                    continue
                lists.append((name, key, each))
    for name, key, each in lists:
        is_read, items, before = getattr(each, "is_read", False), list.copy(each), len(getattr(each, "original", ()))
        if len(items) < before or (is_read and len(items) > before):
            label = f"self.{key}" if name is None else f"self.{name}[{key!r}]"
            raise InputError(f"{tape.source} changes {label} and looks at it, {_ONCE}. Look at it in a hook.")
        for item in items[before:]:
            added = item.items if isinstance(item, Spread) else [item]
            tape.deferring(functools.partial(_extend, model, name, key), "")(added)


def _extend(model: nn.Module, name: str | None, key: Any, items: Any) -> None:
    """By name, since a hook may have replaced the list."""
    (vars(model) if name is None else vars(model)[name]).setdefault(key, []).extend(items)
