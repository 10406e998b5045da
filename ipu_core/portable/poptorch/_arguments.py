"""The arguments that a model was compiled for, and the check of later calls against them."""

from __future__ import annotations

import inspect
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import strict
from ._logging import logger, sdk_warning
from ._nested import Path, fill, parsers, refuse_hidden_tensors, skeleton, tensors_in, walk
from .poptorch_core import BadArguments, Error


class _TensorSpec(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    def __repr__(self) -> str:
        return f"a tensor of shape {self.shape} and dtype {self.dtype}"


def _describe(value: Any) -> Any:
    if isinstance(value, Tensor):
        return _TensorSpec(tuple(value.shape), value.dtype)
    if parsers and type(value) in parsers:
        return f"a {type(value).__name__} of {len(tensors_in(value))} tensors"
    if isinstance(value, dict):
        return f"a dict with the keys {sorted(value, key=str)}"
    if isinstance(value, (list, tuple)):
        return f"a sequence of length {len(value)}"
    return value


def _same(first: Any, second: Any) -> bool:
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(first, second)
    return first is second or bool(first == second)


def _contents(value: Any) -> Any:
    """Enough of a constant to notice that it was edited in place, after which it still equals itself."""
    if isinstance(value, np.ndarray):
        return value.tobytes()
    if isinstance(value, set):
        return frozenset(value)
    attributes = {} if isinstance(value, Tensor) else getattr(value, "__dict__", {})
    return {name: repr(each) for name, each in attributes.items() if isinstance(each, (int, float, str))}


def _name(path: Path) -> str:
    return str(path[0]) + "".join(f"[{key!r}]" for key in path[1:])


def _mismatch(expected: Any, found: Any) -> str:
    """The SDK's word for the difference between two descriptions."""
    if type(expected) is not type(found):
        return "Type"
    if isinstance(expected, _TensorSpec):
        return "Shape" if expected.dtype == found.dtype else "Data type"
    kinds = {"a dict with": "Keys", "a sequence of": "Length"}
    both = [each if isinstance(each, str) else "" for each in (expected, found)]
    return next((word for start, word in kinds.items() if all(each.startswith(start) for each in both)), "Value")


class CompiledInputs(NamedTuple):
    """`PoplarExecutor._executable_inputs`: a whole call's arguments, whose tensors have only shapes and dtypes."""

    args: list[Any]  # With the defaults, in the order of the signature.
    kwargs: dict[str, Any]


class Arguments:
    """Tensors are split into `micro_batches` along their first dimension. All else is a constant."""

    def __init__(
        self, signature: inspect.Signature, args: Any, kwargs: Any, micro_batches: int, arithmetic: str
    ) -> None:
        self._signature = signature
        bound = self._bind(args, kwargs)
        refuse_hidden_tensors(bound, "The input")
        self._expected = {path: _describe(value) for path, value in walk(bound) if path}
        self._contents = {path: _contents(value) for path, value in walk(bound) if _contents(value)}
        tensors = {path: value for path, value in walk(bound) if isinstance(value, Tensor)}
        self._tensor_paths = list(tensors)
        self._structure = skeleton(bound)
        shapes = inspect.BoundArguments(signature, self._structure)
        self.as_compiled = CompiledInputs(list(shapes.args), shapes.kwargs)
        self._sequences = {path: type(value) for path, value in walk(bound) if isinstance(value, (list, tuple))}
        if not all(tensor.is_contiguous() for tensor in tensors.values()):
            sdk_warning("An input tensor is not contiguous, so each call copies it.")
        self.micro_batch: list[Tensor] = []  # Shapes and dtypes only.
        for path, tensor in tensors.items():
            rows = len(tensor) if tensor.dim() else 1
            if tensor.numel() == 0:
                raise Error(f"Input {_name(path)} is empty, and the IPU has no zero-sized tensors.")
            if rows % micro_batches:
                raise AssertionError(
                    f"Invalid batch dimension: input {_name(path)} has {rows} rows, which is not a multiple of "
                    f"{arithmetic}."
                )
            if tensor.requires_grad:
                logger.warning(f"Input {_name(path)} requires grad (requires_grad=True), and is detached.")
            shape = (rows // micro_batches, *tensor.shape[1:]) if tensor.dim() else ()
            self.micro_batch.append(torch.empty(shape, dtype=tensor.dtype, device="meta"))

    def tensors_of(self, args: Any, kwargs: Any) -> list[Tensor]:
        """The tensors of a call, once it is known to match the compiled one."""
        given = dict(walk(self._bind(args, kwargs)))
        # Parents come first, so a path is looked up only when its container has matched.
        for path, expected in self._expected.items():
            found = _describe(given[path])
            if not _same(expected, found):
                raise Error(
                    f"{_mismatch(expected, found)} mismatch for {_name(path)}. Input {_name(path)} was {expected!r} "
                    f"when the model was compiled, but now it is {found!r}. A compiled model is not recompiled: keep "
                    "its inputs alike, or destroy() it."
                )
        for path, kind in self._sequences.items():
            if type(given[path]) is not kind:
                change = f"it was a {kind.__name__}, and now is a {type(given[path]).__name__}"
                strict.breach("input type", Error(f"Type mismatch for {_name(path)}: {change}."))
        for path in [path for path, contents in self._contents.items() if _contents(given[path]) != contents]:
            logger.warning(f"Input {_name(path)} was edited, but the compiled model keeps its first value.")
            del self._contents[path]
        return [given[path] for path in self._tensor_paths]

    def with_tensors(self, tensors: list[Tensor]) -> inspect.BoundArguments:
        return inspect.BoundArguments(self._signature, fill(self._structure, tensors))

    def _bind(self, args: Any, kwargs: Any) -> dict[str, Any]:
        try:
            bound = self._signature.bind(*args, **kwargs)
        except TypeError as error:
            raise BadArguments(f"forward takes the parameters {list(self._signature.parameters)}: {error}") from None
        bound.apply_defaults()
        return dict(bound.arguments)
