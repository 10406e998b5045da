"""Adjusting the torch calls of a `transformers` model as they are made, so that no architecture needs a wrapper."""

from __future__ import annotations

import functools
import math
from typing import Any, Callable, Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from .structure import is_transformers

# Graphcore's value for float16. Its exponential is 0, and a score can be added to it without overflow.
MASKED = -10_000.0
_LEAST_HALF = torch.finfo(torch.float16).min
_CLAMPS = {torch.clamp, torch.clamp_min, Tensor.clamp, Tensor.clamp_, Tensor.clamp_min}
_SOFTMAXES = {F.softmax, torch.softmax, Tensor.softmax}
_PRODUCTS = {torch.addmm, torch.baddbmm, torch.bmm, torch.matmul, Tensor.baddbmm, Tensor.matmul, Tensor.__matmul__}
_NOTHING = torch.empty(0, device="cpu")
_SPELT_OUT_GELUS = ("NewGELUActivation", "AccurateGELUActivation", "FastGELUActivation")


def keep_masks_in_range(model: nn.Module) -> None:
    """For float16. The library masks with the format's least number, which overflows when a score is added to it."""
    for each in _outermost(model):
        _adjust(each, _SafeMasks)


def compute_in_half(model: nn.Module) -> None:
    """For float16, on a model that we built. A user's own keeps the arithmetic that it was written with."""
    _adjust(model, _HalfProducts)
    for module in model.modules():
        if type(module).__name__ in _SPELT_OUT_GELUS:  # Their cube overflows from 41 on, which GPT-2 reaches.
            module.forward = functools.partial(F.gelu, approximate="tanh")


def make_traceable(model: nn.Module) -> None:
    """An IPU has no empty tensors, and cannot branch on a random draw, as LayerDrop does even at a rate of 0."""
    for each in _outermost(model):
        _adjust(each, _NoEmptySlices)
        rates = [value for name, value in vars(each.config).items() if name.endswith("layerdrop")]
        if rates and not any(rates):
            _adjust(each, _NoLayerDrop)


class TextsApart(TorchFunctionMode):
    """Keeps each token's attention within its own text. `segments`, of shape (rows, length), numbers the texts."""

    def __init__(self, segments: Tensor) -> None:
        super().__init__()
        self.attentions = 0  # How many it has masked.
        self._hidden = segments[:, None, :, None] != segments[:, None, None, :]

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _SOFTMAXES and args[0].shape[2:] == self._hidden.shape[2:]:
            self.attentions += 1
            least = torch.finfo(torch.float32).min if args[0].dtype == torch.float32 else MASKED
            args = (args[0].masked_fill(self._hidden, least), *args[1:])
        return func(*args, **(kwargs or {}))


class _SafeMasks(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def safe(value: Any) -> Any:
            is_mask = type(value) is float and -math.inf < value <= _LEAST_HALF and func not in _CLAMPS
            return MASKED if is_mask else value

        return func(*map(safe, args), **{name: safe(value) for name, value in (kwargs or {}).items()})


class _HalfProducts(TorchFunctionMode):
    """With float32 weights, PopTorch would promote a bare product, such as GPT-2's projections."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in _PRODUCTS and {each.dtype for each in args if isinstance(each, Tensor)} == {torch.half, torch.float}:
            args = [each.half() if isinstance(each, Tensor) else each for each in args]
        return func(*args, **(kwargs or {}))


class _NoLayerDrop(TorchFunctionMode):
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return 1.0 if func is torch.rand and args == ([],) else func(*args, **(kwargs or {}))


class _NoEmptySlices(TorchFunctionMode):
    """Rotary embeddings cut off the features that they leave alone, which may be none, and then join them on again."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and _selects_nothing(*args):
            return _NOTHING
        if func is torch.cat and args:
            args = ([each for each in args[0] if each is not _NOTHING], *args[1:])
        return func(*args, **(kwargs or {}))


def _selects_nothing(tensor: Tensor, index: Any) -> bool:
    """Whether `index` is slices alone, of which the last starts at the end of the last dimension."""
    if not isinstance(index, tuple) or not all(each is ... or isinstance(each, slice) for each in index):
        return False
    reaches_last = tensor.dim() > 0 and (... in index or len(index) == tensor.dim())
    return reaches_last and isinstance(index[-1], slice) and index[-1] == slice(tensor.shape[-1], None)


def _outermost(module: nn.Module) -> Iterator[Any]:
    if is_transformers(module):
        yield module
    else:
        for child in module.children():
            yield from _outermost(child)


def _adjust(model: nn.Module, mode: type[TorchFunctionMode]) -> None:
    """A pair of hooks would not do, since the second is skipped after an error."""
    model.forward = functools.update_wrapper(functools.partial(_run, mode, model.forward), model.forward)


def _run(mode: type[TorchFunctionMode], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with mode():
        return forward(*args, **kwargs)
