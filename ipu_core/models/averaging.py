"""The exponential moving average of a model's weights. It is kept on the host, and so takes no memory on an IPU."""

from __future__ import annotations

import contextlib
from typing import Iterator, Mapping

import torch
from torch import Tensor, nn

from ipu_core import backend, numerics
from ipu_core.formats import FLOAT32

_AVERAGE, _RAW = "ema/average/", "ema/raw/"


class WeightAverage:
    """Of the trained parameters and the saved floating-point buffers. Until its first update, it does nothing."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._average: dict[str, Tensor] = {}
        self._raw: dict[str, Tensor] = {}  # Training's own values, while the model holds the average.

    def __bool__(self) -> bool:
        return bool(self._average)

    @torch.no_grad()
    def update(self, decay: float) -> None:
        tensors = self._tensors()
        if not self._average:
            saved = self._model.state_dict()
            for name, each in tensors.items():
                is_averaged = each.requires_grad if isinstance(each, nn.Parameter) else name in saved
                if is_averaged and each.is_floating_point():
                    self._average[name] = _copy(each, torch.promote_types(each.dtype, torch.float32))
            return
        for name, average in self._held().items():
            new = tensors[name].to(average.dtype)
            average.lerp_(new, 1 - decay)
            if not isinstance(tensors[name], nn.Parameter):  # A mask may hold infinities, whose average is NaN.
                average.copy_(torch.where(average.isfinite(), average, new))

    @torch.no_grad()
    def apply(self) -> None:
        """Give the model the average, rounded to the format of its weights."""
        if self._raw:
            return
        tensors = self._tensors()
        self._raw = {name: _copy(tensors[name], tensors[name].dtype) for name in self._average}
        for name, average in self._held().items():
            format = backend.weight_format(tensors[name])
            is_emulated = format != FLOAT32 and tensors[name].dtype == torch.float32
            tensors[name].copy_(numerics.quantize(average, format) if is_emulated else average)

    def restore(self) -> None:
        """Give the model training's own values back."""
        raw, self._raw = self._raw, {}
        self._write(raw)

    def clear(self) -> None:
        self._average, self._raw = {}, {}

    @contextlib.contextmanager
    def holding(self, average: bool) -> Iterator[None]:
        """For a while, the model holds the average, or else the raw values, whichever it held before."""
        undo = self.apply if self._raw else self.restore
        (self.apply if average else self.restore)()
        try:
            yield
        finally:
            undo()

    def weights(self) -> Mapping[str, Tensor]:
        """The model's `state_dict`, with the average in it."""
        if not self._average:
            return self._model.state_dict()
        with self.holding(average=True):
            return {name: _copy(each, each.dtype) for name, each in self._model.state_dict().items()}

    def state_dict(self) -> dict[str, Tensor]:
        raw = self._raw or self._tensors()
        return {
            **{_AVERAGE + name: each for name, each in self._average.items()},
            **{_RAW + name: raw[name].detach() for name in self._average},
        }

    def take_state(self, state: dict[str, Tensor]) -> None:
        """Remove our entries from a trainer's state, and give the model the raw values to go on from."""
        names, tensors = [key[len(_AVERAGE) :] for key in state if key.startswith(_AVERAGE)], self._tensors()
        saved = {name: state.pop(_AVERAGE + name) for name in names}
        self._average = {x: tensors[x] if backend.is_absent(tensors[x]) else saved[x].clone() for x in names}
        self._write({name: state.pop(_RAW + name) for name in names})

    @torch.no_grad()
    def _write(self, values: Mapping[str, Tensor]) -> None:
        tensors = self._tensors()
        for name, value in values.items():
            tensors[name].copy_(value)

    def _held(self) -> dict[str, Tensor]:
        """Without the weights that other processes hold, and average."""
        return {name: each for name, each in self._average.items() if not backend.is_absent(each)}

    def _tensors(self) -> dict[str, Tensor]:
        return {**dict(self._model.named_parameters()), **dict(self._model.named_buffers())}


def _copy(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A plain tensor. The SDK gives a model's a subclass of its own, which `clone` would keep."""
    if backend.is_absent(tensor):
        return tensor
    copy = torch.empty(tensor.shape, dtype=dtype)
    copy.copy_(tensor.detach())
    return copy
