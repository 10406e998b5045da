"""A run's model with the shapes of its weights, and none of their memory."""

from __future__ import annotations

import contextlib
from typing import Iterator

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from ipu_core.config import Config
from ipu_core.interfaces import Data

from .network import build_network


def without_weights(config: Config, data: Data) -> nn.Module:
    with contextlib.suppress(Exception), torch.device("meta"):
        model = build_network(config.model, config.seed, data, shapes_only=True, config=config).model
        if not any(isinstance(value, Tensor) for module in model.modules() for value in vars(module).values()):
            return model
    # Its constructor needs real values, or keeps some outside its parameters and buffers.
    with _dropping_parameters():
        return build_network(config.model, config.seed, data, shapes_only=True, config=config).model


@contextlib.contextmanager
def _dropping_parameters() -> Iterator[None]:
    """Each parameter's memory is let go as soon as a module takes it."""
    dropped = WeakIdKeyDictionary()  # So that tied ones stay tied.

    def drop(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if not parameter.is_meta and parameter not in dropped:
            dropped[parameter] = nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)
        return dropped.get(parameter, parameter)

    with nn.modules.module.register_module_parameter_registration_hook(drop):  # type: ignore[arg-type]
        yield
