"""Finding what a step computes for the host: torchmetrics, scikit-learn's metrics, and reads such as `.item()`."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torchmetrics import Metric, MetricCollection

from ipu_core.lightning_objects import replacing

from .tape import Deferred, Tape

_METHODS = ("forward", "update", "compute", "reset")
_FUNCTIONS = ("torchmetrics.functional.", "sklearn.metrics.")
_PARTS_OF_MODELS = "torchmetrics.functional.pairwise"
_NAMESPACES = (
    *("torchmetrics", "torchmetrics.classification", "sklearn.metrics"),
    *("torchmetrics.functional", "torchmetrics.functional.classification"),
)
_READS = (Tensor.item, Tensor.numpy, Tensor.tolist)
_NEEDED_AT_ONCE = {
    Tensor.__float__: "calls float() on a tensor, in place of .item()",
    Tensor.__format__: "formats a tensor",
}


def metrics_in(model: nn.Module) -> dict[str, Any]:
    """Its torchmetrics objects and collections by name, with those in a plain dict or list, and its file's globals."""
    found = dict(model.named_modules())
    for name, held in vars(model).items():
        if isinstance(held, (dict, list)) and name != "_modules":
            for key, each in held.items() if isinstance(held, dict) else enumerate(list.copy(held)):
                if isinstance(each, nn.Module):
                    found.update(each.named_modules(prefix=f"{name}[{key}]"))
    in_file = getattr(sys.modules.get(type(model).__module__), "__dict__", {})
    found.update({f"<{name}>": each for name, each in in_file.items()})
    return {name: each for name, each in found.items() if isinstance(each, (Metric, MetricCollection))}


@contextlib.contextmanager
def deferring_host_calls(model: nn.Module, tape: Tape) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for name, metric in metrics_in(model).items():
            stack.enter_context(
                replacing(metric, **_deferred_methods(metric, f"calls the metric {name.strip('<>')}", tape))
            )
        for module in filter(None, map(sys.modules.get, {*_NAMESPACES, *(x.__module__ for x in type(model).__mro__)})):
            functions = {name: each for name, each in vars(module).items() if _is_metric_function(each)}
            deferred = {name: tape.deferring(each, f"calls {name}", each) for name, each in functions.items()}
            stack.enter_context(replacing(module, **deferred))
        with _DeferredReads(tape):
            yield


def _is_metric_function(value: Any) -> bool:
    """Or a class, for a step that makes its metric anew."""
    if type(value) is type(Metric) and Metric in value.__mro__[1:]:
        return value.__module__.startswith("torchmetrics.")
    home = (value.__module__ or "") if inspect.isfunction(value) else ""
    return home.startswith(_FUNCTIONS) and not home.startswith(_PARTS_OF_MODELS)


def _deferred_methods(metric: Any, origin: str, tape: Tape) -> dict[str, Callable[..., Any]]:
    own = {name: getattr(metric, name) for name in _METHODS}

    def as_a_loss(*args: Any, **kwargs: Any) -> Any:
        with replacing(metric, **{**vars(metric), **own}):  # Its state must not keep traced tensors.
            return own["forward"](*args, **kwargs)

    methods: dict[str, Callable[..., Any]] = {name: tape.deferring(each, origin) for name, each in own.items()}
    if isinstance(metric, Metric):
        methods["forward"] = tape.deferring(own["forward"], origin, as_a_loss)
    elif not any(type(each).__module__.startswith("torchmetrics.wrappers") for each in metric.modules()):
        methods.update({name: functools.partial(_by_key, metric, methods[name]) for name in ("forward", "compute")})
    return methods


def _by_key(collection: MetricCollection, method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
    """A real dict, which a step can add to or loop over."""
    values = method(*args, **kwargs)
    return {key: values[key] for key in collection.keys()}  # noqa: SIM118 - only `keys` adds the prefix


class _DeferredReads(TorchFunctionMode):
    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self._tape = tape

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        is_to_cpu = func is Tensor.to and not kwargs and [isinstance(x, str) and x for x in args[1:]] == ["cpu"]
        if func is Tensor.cpu or is_to_cpu:
            return args[0]  # It reaches the host if a deferred call takes it.
        if func in (torch.tensor, torch.as_tensor) and args and isinstance(args[0], Deferred):
            return args[0]._then(func, *args, **kwargs)
        if func in _NEEDED_AT_ONCE:
            with contextlib.suppress(Exception):
                return func(*args, **kwargs)
            Deferred(self._tape, 0, _NEEDED_AT_ONCE[func])._refuse()
        if func in _READS:
            with contextlib.suppress(Exception):  # Only a constant has its value by now.
                return func(*args, **kwargs)
            return self._tape.deferring(func, f"reads a tensor's value with .{func.__name__}()")(*args, **kwargs)
        return func(*args, **kwargs)
