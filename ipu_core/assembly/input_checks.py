"""Short messages for the mistakes in a user's PyTorch model or data that show only once it runs."""

from __future__ import annotations

import functools
import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map

from ipu_core.config import InputError
from ipu_core.interfaces import Data

_FLOAT_LAYERS = (
    *(nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d),
    *(nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.GroupNorm, nn.LayerNorm, nn.RNN, nn.GRU, nn.LSTM),
)
# PopTorch's advice is for those who write their own options.
_OWN_BUFFERS = re.compile(r"Options\.broadcastBuffers\(False\).*")


def refusal(error: Any) -> InputError:
    """For a `poptorch.Error` from compiling."""
    problem = _OWN_BUFFERS.sub("Use ipu.replicas=1, or leave the buffer unchanged.", error.message)
    return InputError(f"The model cannot be compiled: {problem}")


def micro_batch_like(data: Data, split: str, rows: int) -> Any:
    """Shapes and types alone, as the split's loader would give them."""
    example = tree_map(torch.as_tensor, data.example(split))
    return tree_map(lambda each: torch.empty(rows, *each.shape[1:], dtype=each.dtype, device="meta"), example)


def refuse_integers_in_float_layers(model: nn.Module) -> None:
    """Torch's own error names neither the layer nor the cure. A subclass may convert its input, so it is skipped."""
    for name, module in model.named_modules():
        if type(module) in _FLOAT_LAYERS:
            module.register_forward_pre_hook(functools.partial(_check_input, name))


def _check_input(name: str, module: nn.Module, inputs: tuple[Any, ...]) -> None:
    if inputs and isinstance(inputs[0], Tensor) and not inputs[0].is_floating_point():
        raise InputError(
            f"The model's {name or 'layer'} ({type(module).__name__}) takes floats, but was given {inputs[0].dtype}. "
            "A Dataset's samples reach the model as they are, so convert them there or in forward, as with .float()."
        )
