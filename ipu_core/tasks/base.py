"""What a trainer compiles: the model, with its loss and metrics."""

from __future__ import annotations

import abc
import contextlib
from typing import Any, ContextManager, Mapping

import numpy as np
import torch
from torch import Tensor, nn

from ipu_core import backend
from ipu_core.assembly.components import Data
from ipu_core.assembly.precision import WeightsFollowInputs
from ipu_core.config import Config, InputError
from ipu_core.data import ImageData

_DEPEND_ON_MODE = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._NormBase)


class Objective(nn.Module, abc.ABC):
    """In training, `forward` gives the micro batch's mean of each metric by name, and trains on "loss"."""

    def __init__(self, model: nn.Module, data: Data, config: Config) -> None:
        super().__init__()
        self.model = model
        self.pixels = Pixels(data) if isinstance(data, ImageData) else None
        self._needs_accuracy = config.require.min_val_accuracy is not None
        self._is_half = config.precision.compute == "float16"
        self._in_evaluation_mode = [module for module in model.modules() if not module.training]
        self.train()  # A model's own `train` may keep more modules in evaluation mode.

    def train(self, mode: bool = True) -> Objective:
        """A module that the model's constructor left in evaluation mode stays in it."""
        super().train(mode)
        for module in self._in_evaluation_mode:
            module.training = False
        return self

    def __call__(self, *inputs: Any) -> Any:
        with self.casting_weights():
            return super().__call__(*inputs)

    def casting_weights(self) -> ContextManager[Any]:
        return WeightsFollowInputs() if self._is_half else contextlib.nullcontext()

    def modes_note(self) -> str:
        """Name the layers that training leaves as they are in evaluation, where that changes what they do."""
        names = [
            name
            for name, module in self.model.named_modules()
            if module in self._in_evaluation_mode and isinstance(module, _DEPEND_ON_MODE)
        ]
        more = f" and {len(names) - 3} more" if len(names) > 3 else ""
        if not names:
            return ""
        return (
            f"Kept in evaluation mode, as the constructor left them: {', '.join(names[:3])}{more}. They have no "
            "dropout, and fixed statistics. To train them as usual, call .train() there"
        )

    @abc.abstractmethod
    def training_inputs(self, batch: Any) -> tuple[Any, ...]:
        """The arguments of `forward`."""

    @abc.abstractmethod
    def evaluation_inputs(self, batch: Any) -> tuple[Any, ...]:
        """The arguments of `forward`."""

    def sample_scores(self, outputs: Any, batch: Any) -> dict[str, np.ndarray]:
        """On the host: each metric for each sample of an evaluation batch."""
        return {name: values.numpy() for name, values in outputs.items()}

    def prepared(self, batch: Any) -> Any:
        """The batch as a user's code sees it."""
        return batch if self.pixels is None else (self.pixels(batch[0]), batch[1])

    def check_names(self, metrics: Mapping[str, Any], source: str, scoring: bool) -> None:
        if "loss" not in metrics:
            raise InputError(f'{source} must give a value named "loss", but gave {list(metrics)}.')
        for name in metrics:
            if not isinstance(name, str) or name in ("samples", "seconds"):
                raise InputError(f"{source} cannot name a metric {name!r}: the run's summary would be ambiguous.")
        if scoring and self._needs_accuracy and "accuracy" not in metrics:
            raise InputError(f'require.min_val_accuracy needs a metric "accuracy", but {source} gave {list(metrics)}.')


class Pixels(nn.Module):
    """From bytes to (pixel / 255 - mean) / std, in float32."""

    def __init__(self, data: ImageData) -> None:
        super().__init__()
        mean, std = (np.asarray(each, dtype=np.float64).reshape(-1, 1, 1) for each in (data.mean, data.std))
        self.scale: Any
        self.shift: Any
        for name, values in (("scale", 1 / (255 * std)), ("shift", mean / std)):
            if values.size == 1:
                setattr(self, name, values.item())
            else:
                self.register_buffer(name, torch.tensor(values, dtype=torch.float32))

    def forward(self, images: Tensor) -> Tensor:
        # Only the wrapped model moves to the IPU, and a user's LightningModule does not hold this one.
        scale, shift = (
            each.to(images.device) if isinstance(each, Tensor) else each for each in (self.scale, self.shift)
        )
        return images.to(torch.float32) * scale - shift


def training_on_loss(means: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """PopTorch takes any loss function's result for the loss, a mere metric's too, unless it feeds a later one."""
    others = {name: value.detach() for name, value in means.items() if name != "loss"}
    loss = torch.stack([means["loss"], *others.values()])[0]
    return {"loss": backend.poptorch().identity_loss(loss, "none"), **others}
