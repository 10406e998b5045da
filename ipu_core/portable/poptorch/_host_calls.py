"""Python that runs on real tensors in the middle of a compiled model."""

from __future__ import annotations

import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor

from . import _recording
from ._compiler.custom_ops import record_host_call
from ._compiler.graphs import traced_dtype
from ._nested import fill, tensors_in
from .poptorch_core import Error


class CPU:
    """Runs a function on the host, in an inference model. Compiling calls it once on zeros, for its shapes."""

    def __init__(self, layer_to_call: Callable[..., Any], ID: str) -> None:
        self._function = layer_to_call
        self._id = ID

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        recording = _recording.current()
        if not recording:
            return self._function(*args, **kwargs)
        if recording.training:
            raise Error(f"The CPU op {self._id!r} has no gradient, so it can be used only in an inference model.")
        inputs = tensors_in((args, kwargs))
        kinds = [(each.shape, each.dtype) for each in inputs]

        def call(tensors: list[Tensor]) -> Any:
            given_args, given_kwargs = fill((args, kwargs), tensors)
            return self._function(*given_args, **given_kwargs)

        def rehearse() -> tuple[Any, list[Tensor]]:
            with torch.no_grad():
                returned = call([torch.zeros(shape, dtype=dtype) for shape, dtype in kinds])
            return returned, [each.to(traced_dtype(each.dtype)) for each in tensors_in(returned)]

        # Tracing is a state of the thread, so another thread sees none of it.
        with recording.real_weights(), ThreadPoolExecutor(1) as untraced:
            structure, like = untraced.submit(rehearse).result()
        if not like:
            raise Error(f"The CPU op {self._id!r} must return at least one tensor.")

        def run(tensors: list[Tensor]) -> list[Tensor]:
            results = tensors_in(call([each.to("cpu", copy=True) for each in tensors]))
            shapes, expected = ([tuple(each.shape) for each in group] for group in (results, like))
            if shapes != expected:
                raise Error(f"The CPU op {self._id!r} gave shapes {expected} when compiled, but now gives {shapes}.")
            device = tensors[0].device if tensors else "cpu"
            return [result.to(device, each.dtype, copy=True) for result, each in zip(results, like)]

        return fill(structure, record_host_call(recording, run, inputs, like))


def ipu_print_tensor(
    tensor: Tensor,
    title: str = "",
    print_gradient: bool = True,
    summarise_threshold: int = 1000,
    edge_items: int = 3,
    max_line_width: int = 80,
    digits: int = 4,
    float_format: str = "auto",
    separator: str = ", ",
    open_bracket: str = "(",
    close_bracket: str = ")",
) -> Tensor:
    """An identity that prints each micro batch's value to standard error, unless its result goes unused."""
    styles = {"auto": "g", "fixed": "f", "scientific": "e", "none": "g"}
    if float_format not in styles:
        raise ValueError(f"float_format must be one of {list(styles)}, not {float_format!r}")
    recording = _recording.current()
    if not recording:
        return tensor

    def printed(label: str, value: Tensor) -> Tensor:
        def run(tensors: list[Tensor]) -> list[Tensor]:
            text = np.array2string(
                tensors[0].cpu().numpy(),
                max_line_width=max_line_width or sys.maxsize,
                separator=separator,
                threshold=summarise_threshold or sys.maxsize,
                edgeitems=edge_items,
                formatter={"float_kind": lambda number: format(number, f".{digits}{styles[float_format]}")},
            )
            text = text.translate({ord("["): open_bracket, ord("]"): close_bracket})
            print(f"{label}: {text}" if label else text, file=sys.stderr)
            return [tensors[0].clone()]

        return record_host_call(recording, run, [value], [value])[0]

    class Print(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, value: Tensor) -> Tensor:
            return printed(title, value)

        @staticmethod
        def backward(ctx: Any, gradient: Tensor) -> Tensor:
            return printed(f"{title}_gradient", gradient) if print_gradient else gradient

    return Print.apply(tensor)
