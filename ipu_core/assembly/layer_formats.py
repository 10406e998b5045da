"""`precision.layers`: casting tensors where they pass between modules that compute in different formats."""

from __future__ import annotations

import difflib
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ipu_core import backend
from ipu_core.backend import Scope
from ipu_core.config import InputError
from ipu_core.config.schema import Precision
from ipu_core.formats import FLOAT32, layer_formats, layer_patterns, matches

_CAST = "_cast_from"


class _Cast(NamedTuple):
    source: Tensor
    scope: Scope
    versions: tuple[int, int]  # Of the source and of its copy, to notice a change in place.


def check_patterns(model: nn.Module, precision: Precision) -> None:
    names = [name for name, _ in model.named_modules()]
    problems = []
    for pattern in layer_patterns(precision.layers):
        if not any(matches(pattern, name) for name in names):
            ending = [name for name in names if matches(f"*.{pattern}", name)]
            close = (ending or difflib.get_close_matches(pattern, filter(None, names), cutoff=0))[:3]
            hint = f" The nearest names are {', '.join(close)}." if close else " It has no submodules."
            problems.append(f"precision.layers has the pattern {pattern}, which matches no module of the model.{hint}")
    if problems:
        raise InputError(*problems)


class Boundaries:
    """Hooks on every module, which mark its scope and hand tensors over in the format of whoever takes them.

    A tensor that goes straight from one wide module to another is not narrowed on the way, though their parent is
    narrow. With `precision.layers`, the task works in float32, and `casts_inputs` says whether the model's inputs
    are cast as they enter it.
    """

    def __init__(self, model: nn.Module, precision: Precision, casts_inputs: bool) -> None:
        outside = layer_formats(precision)
        self._outside = Scope(None, outside._replace(compute=FLOAT32) if precision.layers else outside)
        self._casts_inputs = casts_inputs
        self._callers: list[Scope] = [self._outside]
        for name, module in model.named_modules():
            scope = Scope(name, layer_formats(precision, name))
            module.register_forward_pre_hook(functools.partial(self._enter, scope), prepend=True, with_kwargs=True)
            module.register_forward_hook(self._leave)

    def _enter(self, scope: Scope, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if not scope.module:
            self._callers = [self._outside]  # An error may have broken off an earlier call.
        caller = self._callers[-1]
        self._callers.append(scope)
        return _hand_over((args, kwargs), caller, scope, casts=self._casts_inputs or len(self._callers) > 2)

    def _leave(self, module: nn.Module, args: Any, output: Any) -> Any:
        return _hand_over(output, self._callers.pop(), self._callers[-1], casts=True)


def _hand_over(value: Any, giver: Scope, taker: Scope, casts: bool) -> Any:
    if casts and giver.formats.compute != taker.formats.compute:
        value = backend.map_tensors(functools.partial(_cast, giver, taker), value)
    backend.enter_scope(taker, value)
    return value


def _cast(giver: Scope, taker: Scope, tensor: Tensor) -> Tensor:
    if not tensor.is_floating_point():
        return tensor
    earlier = vars(tensor).get(_CAST)
    if earlier and earlier.versions == (earlier.source._version, tensor._version):
        tensor, giver = earlier.source, earlier.scope
    dtype = taker.formats.compute.dtype(torch)
    if tensor.dtype == dtype and giver.formats.narrow == taker.formats.narrow:
        return tensor
    # By way of float32, so that the value is rounded in the taker's scope and its gradient in the giver's.
    backend.enter_scope(giver, ())
    wide = tensor.float()
    backend.enter_scope(taker, wide)
    cast = wide.to(dtype)
    if cast is not tensor:
        setattr(cast, _CAST, _Cast(tensor, giver, (tensor._version, cast._version)))
    return cast
