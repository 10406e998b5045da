"""What a step asks of the host, noted while it is traced and played back after each micro batch.

An IPU runs a step's Python only once. So the tensors that the host needs become outputs of the compiled step.
"""

from __future__ import annotations

import dis
import operator
import os
import sys
import traceback
from typing import Any, Callable, Iterator, NamedTuple, NoReturn, Sequence

import torch
from lightning_utilities import apply_to_collection
from torch import Tensor

from ipu_core.config import InputError

_LIBRARIES = (os.path.dirname(os.path.dirname(torch.__file__)), os.path.dirname(os.path.dirname(__file__)))
_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or")
_OTHER_OPERATORS = ("neg", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge", "getitem", "setitem")


class _Output:
    def __init__(self, number: int, dtype: torch.dtype) -> None:
        self.number, self.dtype = number, dtype


class _Call(NamedTuple):
    function: Callable[..., Any]
    arguments: Any  # The positional and the keyword ones, with an `_Output` for each tensor.
    on_device: Callable[..., Any] | None  # The same as traced operations, if there are such.


class Tape:
    def __init__(self, source: str) -> None:
        self.source = source
        self.tensors: list[Tensor] = []  # As traced.
        self.constants: dict[str, tuple[Callable[[], Any], Any]] = {}  # How to read each now, and what was compiled in.
        self.settings: dict[str, tuple[Callable[[], Any], Any]] = {}  # The same, where a change may not matter.
        self._calls: list[_Call] = []

    def deferring(
        self, function: Callable[..., Any], origin: str, on_device: Callable[..., Any] | None = None
    ) -> Callable[..., Deferred]:
        """A stand-in for `function` that notes each call. `origin` says what the step did, for errors."""

        def note(*args: Any, **kwargs: Any) -> Deferred:
            apply_to_collection((args, kwargs), Spread, Spread._refuse)
            self._calls.append(_Call(function, apply_to_collection((args, kwargs), Tensor, self._output), on_device))
            return Deferred(self, len(self._calls) - 1, origin)

        return note

    def traced(self, value: Any) -> Any:
        """Compute a deferred value on the device after all, since the loss needs it."""
        if isinstance(value, _Output):
            return self.tensors[value.number]
        if not isinstance(value, Deferred):
            return value
        call = self._calls[value._number]
        if call.on_device is None:
            raise InputError(f"{self.source} {value._origin}, which only the host has, and uses it in its loss.")
        args, kwargs = apply_to_collection(call.arguments, (_Output, Deferred), self.traced)
        return call.on_device(*args, **kwargs)

    def outputs(self) -> list[Tensor]:
        """End the trace. The executor joins the micro batches along each output's new first dimension."""
        tensors, self.tensors = [each.detach() for each in self.tensors], []
        return [(each.float() if each.is_floating_point() else each)[None] for each in tensors]

    def play(self, outputs: Sequence[Tensor]) -> Any:
        """Make the calls, with one micro batch's outputs. Returns the result of the last."""
        results: list[Any] = []

        def value_of(each: _Output | Deferred) -> Any:
            if isinstance(each, Deferred):
                return results[each._number]
            # The device narrows integers. The copy frees the call's outputs, if a list keeps it.
            return outputs[each.number].to(torch.float32 if each.dtype.is_floating_point else each.dtype, copy=True)

        with torch.no_grad():
            for call in self._calls:
                args, kwargs = apply_to_collection(call.arguments, (_Output, Deferred), value_of)
                results.append(call.function(*args, **kwargs))
        return results[-1]

    def _output(self, tensor: Tensor) -> _Output:
        self.tensors.append(tensor.clone())  # The step may go on to change it in place.
        return _Output(len(self.tensors) - 1, tensor.dtype)


class Deferred:
    """A value that only the host will have. Whatever is computed from it is deferred too."""

    __array_ufunc__ = None  # NumPy's operators then give way to ours.

    def __init__(self, tape: Tape, number: int, origin: str) -> None:
        self._tape, self._number, self._origin = tape, number, origin

    def _then(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Deferred:
        return self._tape.deferring(function, self._origin, function)(*args, **kwargs)

    def __getattr__(self, name: str) -> Deferred:
        if name.startswith("_"):
            raise AttributeError(name)
        return self._then(getattr, self, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Deferred:
        return self._then(lambda function, /, *a, **k: function(*a, **k), self, *args, **kwargs)

    def __iter__(self) -> Iterator[Any]:
        caller = sys._getframe(1)
        instruction, count = caller.f_code.co_code[caller.f_lasti : caller.f_lasti + 2]
        if instruction == dis.opmap["UNPACK_SEQUENCE"]:  # As in `a, b = value`, which says how many there are.
            items: Any = self._then(tuple, self)
            return iter([items[each] for each in range(count)])
        return iter([Spread(self)])

    def __array_function__(self, func: Callable[..., Any], types: Any, args: Any, kwargs: Any) -> Deferred:
        return self._tape.deferring(func, self._origin)(*args, **kwargs)

    @classmethod
    def __torch_function__(cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Deferred:
        found: list[Deferred] = []
        apply_to_collection((args, kwargs), Deferred, found.append)
        return found[0]._then(func, *args, **(kwargs or {}))

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        lines = [each for each in traceback.extract_stack() if not each.filename.startswith(_LIBRARIES)]
        raise InputError(
            f"{self._tape.source} {self._origin}, and needs its value at {lines[-1].filename}:{lines[-1].lineno}. "
            "An IPU runs a step's Python only once, so a step can only log such a value, or keep it for a hook."
        )

    __bool__ = __float__ = __int__ = __index__ = __array__ = __format__ = __contains__ = _refuse


class Spread:
    """Stands for all the items of a deferred value, as `list.extend` takes them."""

    def __init__(self, items: Deferred) -> None:
        self.items = items

    def _refuse(self, *args: Any, **kwargs: Any) -> NoReturn:
        self.items._refuse()

    __bool__ = __float__ = __int__ = __index__ = __add__ = __radd__ = __eq__ = __iter__ = _refuse


def _define_operators() -> None:
    def define(name: str, function: Callable[..., Any]) -> None:
        setattr(Deferred, f"__{name}__", lambda self, *others: self._then(function, self, *others))

    def swapped(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda own, other: function(other, own)

    for name in (*_ARITHMETIC, *_OTHER_OPERATORS):
        define(name, getattr(operator, f"__{name}__"))
    for name in _ARITHMETIC:
        define(f"r{name}", swapped(getattr(operator, f"__{name}__")))
    define("round", round)


_define_operators()
