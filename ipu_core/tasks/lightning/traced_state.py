"""The module's Python state around a traced step. What the step adds to it is deferred, and the rest is constant."""

from __future__ import annotations

import ast
import contextlib
import functools
import inspect
import logging
import reprlib
import textwrap
from typing import Any, Iterator

from torch import Tensor, nn
from torch.utils._pytree import tree_flatten
from torchmetrics import Metric, MetricCollection

from ipu_core import backend
from ipu_core.config import InputError

from .tape import Deferred, Spread, Tape

# Attributes of the module or of its trainer that change as the run goes on.
_CHANGING = ("current_epoch", "global_step", "optimizers", "lr_schedulers", "lr_scheduler_configs", "callback_metrics")
_ONCE = "but an IPU runs a step's Python only once"
_CONSTANTS = (int, float, str, type(None))
_ADDING = ("update", "append", "appendleft", "extend", "add", "add_", "add_batch")
_JOINING = ("cat", "concat", "concatenate", "append", "hstack", "vstack")

_log = logging.getLogger(__name__)


class TracedState:
    def __init__(self, model: nn.Module, source: str) -> None:
        self._model = model
        self._source = source
        self._totals = _added_to_by_steps(type(model))
        self._trained: dict[str, bool] = {}

    @contextlib.contextmanager
    def watching(self, tape: Tape) -> Iterator[None]:
        attributes = vars(self._model)
        read: set[str] = set()
        before, buffers = dict(attributes), _own_buffers(self._model)
        try:
            with _deferring_additions(self._model, tape), self._watching_reads(tape, read):
                yield
        finally:
            # One that is read and then given a tensor is a cache, which the executor forgets.
            changed = {name: value for name, value in attributes.items() if value is not before.get(name)}
            for name, value in changed.items():
                if _holds(value, Deferred) or (name not in read and _holds(value, Tensor)):
                    del attributes[name]
                    attributes.update({name: before[name]} if name in before else {})
                    if name in read:
                        raise InputError(
                            f"{tape.source} reads self.{name} and then sets it, {_ONCE}. Add to it with +=."
                        )
                    tape.deferring(functools.partial(setattr, self._model, name), "")(value)
        for name, value in ((name, attributes[name]) for name in read if name in attributes):
            if _holds(vars(value) if _is_helper(value) else value, Deferred):
                raise InputError(
                    f"{tape.source} puts a value of the host's in self.{name}, {_ONCE}. Append it to a list."
                )
        if not tape.source.endswith("training_step") and buffers != _own_buffers(self._model):
            backend.strict.warn_once(
                f"Warning: {tape.source} changes a buffer, which an IPU keeps only in training. Use an attribute."
            )
        for name, module in list(self._model.named_modules())[1:]:
            for key, value in vars(module).items() if not isinstance(module, (Metric, MetricCollection)) else ():
                if isinstance(value, (int, float)) and key[0] != "_" and (key != "training" or _has_modes(module)):
                    tape.settings[f"self.{name}.{key}"] = functools.partial(getattr, module, key), value

    def check_unchanged(self, tape: Tape) -> None:
        """Before each call of a compiled step."""
        for name, (read, value) in [*tape.constants.items(), *tape.settings.items()]:
            now = read()
            if now is not value and not (isinstance(now, _CONSTANTS) and now == value):
                change = f"{self._source} changed {name} from {value} to {reprlib.repr(now)}, {_ONCE}"
                if name in tape.constants:
                    raise InputError(
                        f"{change}, so it would keep {value}. Keep it in a buffer, which a hook may write."
                    )
                _log.warning(f"Warning: {change}, so it keeps {value}.")
                tape.settings = {key: each for key, each in tape.settings.items() if each[0]() is each[1]}
                return

    def check_same_are_trained(self) -> None:
        """The first call notes which parameters the compiled step trains."""
        for name, parameter in self._model.named_parameters():
            if self._trained.setdefault(name, parameter.requires_grad) != parameter.requires_grad:
                raise InputError(
                    f"{self._source} changed requires_grad of {name} during the run, but an IPU compiles once which "
                    "parameters it trains. Train each phase as a run of its own, with weights_from."
                )

    @contextlib.contextmanager
    def _watching_reads(self, tape: Tape, read: set[str]) -> Iterator[None]:
        """`read` collects the attributes that the step looks at before it sets them."""
        attributes, kind = vars(self._model), type(self._model)
        inherited, write = kind.__getattribute__, kind.__setattr__
        written: set[str] = set()

        def reading(module: Any, name: str) -> Any:
            if module is self._model:
                value = attributes.get(name)
                is_total = name in self._totals and value is not None and not isinstance(value, (list, str, Deferred))
                if is_total or (name in _CHANGING and hasattr(kind, name)):
                    return tape.deferring(functools.partial(getattr, module, name), f"reads self.{name}")()
                if name == "trainer":
                    return _TrainerInStep(inherited(module, name), tape)
                if name == "hparams" and isinstance(inherited(module, name), dict):
                    return _watched(inherited(module, name), tape)
                if name not in written:
                    read.add(name)
                    if name in attributes and isinstance(value, _CONSTANTS) and name[0] != "_" and name != "training":
                        watched = tape.settings if value is None else tape.constants  # None may be an empty cache.
                        watched[f"self.{name}"] = functools.partial(attributes.get, name), value
            return inherited(module, name)

        def writing(module: Any, name: str, value: Any) -> None:
            written.update([name] if module is self._model else [])
            write(module, name, value)

        with _replacing_method(kind, "__getattribute__", reading), _replacing_method(kind, "__setattr__", writing):
            yield


@contextlib.contextmanager
def _replacing_method(kind: type, name: str, method: Any) -> Iterator[None]:
    own = vars(kind).get(name)
    setattr(kind, name, method)
    try:
        yield
    finally:
        delattr(kind, name)
        if own:
            setattr(kind, name, own)


class _TrainerInStep:
    def __init__(self, trainer: Any, tape: Tape) -> None:
        self._trainer, self._tape = trainer, tape

    def __getattr__(self, name: str) -> Any:
        read = functools.partial(getattr, self._trainer, name)
        return self._tape.deferring(read, f"reads self.trainer.{name}")() if name in _CHANGING else read()


def _watched(hparams: Any, tape: Tape) -> Any:
    def reading(copy: Any, key: Any) -> Any:
        if isinstance(hparams[key], _CONSTANTS):
            tape.constants[f"self.hparams.{key}"] = functools.partial(hparams.get, key), hparams[key]
        return hparams[key]

    return type("hparams", (type(hparams),), {"__getitem__": reading})(hparams)


def _holds(value: Any, kind: type) -> bool:
    return any(isinstance(each, kind) for each in tree_flatten(value)[0])


def _is_helper(value: Any) -> bool:
    return hasattr(value, "__dict__") and not callable(value)


def _has_modes(module: nn.Module) -> bool:
    return isinstance(module, (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase))


def _own_buffers(model: nn.Module) -> list[int]:
    """Differs once one has been written."""
    return [each._version for each in model.buffers(recurse=False) if not each.is_inference()]


def _added_to_by_steps(kind: type) -> set[str]:
    """The attributes that the steps, and the methods that they call, keep totals in. A trace would see it too late."""
    methods = [each for base in kind.__mro__[:-1] if not _is_librarys(base) for each in vars(base).items()]
    names, reached = set(), ["training_step", "validation_step", "test_step"]
    for name in reached:
        for method in (each for key, each in methods if key == name and inspect.isfunction(each)):
            with contextlib.suppress(OSError, SyntaxError):  # Without its source, such a step is refused or warned of.
                for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(method)))):
                    names.add(_total_in(node))
                    if _attribute_in(node) not in ("", "forward", *reached):
                        reached.append(_attribute_in(node))
    return names - {""}


def _is_librarys(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in ("torch", "lightning", "pytorch_lightning", "lightning_fabric")


def _total_in(node: ast.AST) -> str:
    """The NAME of `self.NAME += x`, `self.NAME = cat([self.NAME, x])`, `self.NAME.update(x)` and the like."""
    if isinstance(node, ast.AugAssign):
        return _attribute_in(node.target)
    if not isinstance(node, (ast.Assign, ast.Expr)):
        return ""
    function: Any = getattr(node.value, "func", None)
    if isinstance(node, ast.Assign):
        name = _attribute_in(node.targets[0])
        joins = isinstance(node.value, ast.BinOp) or getattr(function, "attr", "") in _JOINING
        return name if joins and name in map(_attribute_in, ast.walk(node.value)) else ""
    if getattr(function, "attr", "") not in _ADDING:
        return ""
    is_in_dict = isinstance(function.value, ast.Subscript) and isinstance(function.value.value, ast.Attribute)
    return "" if is_in_dict and function.attr in ("append", "extend") else _attribute_in(function.value)


def _attribute_in(node: ast.AST) -> str:
    """The NAME of `self.NAME`, or of an item of that."""
    while isinstance(node, ast.Subscript):
        node = node.value
    return node.attr if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") == "self" else ""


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
