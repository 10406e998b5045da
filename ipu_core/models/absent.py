"""Leaving some of a model's weights to other processes."""

from __future__ import annotations

from typing import Collection

from torch import nn

from ipu_core import backend


def give_up(model: nn.Module, names: Collection[str]) -> dict[int, nn.Parameter]:
    """Put stand-ins with no memory in the place of these parameters. Returns them by the `id` of what they replace."""
    parameters, stand_ins = dict(model.named_parameters(remove_duplicate=False)), {}
    given_up = [(name, parameters[name]) for name in names if not backend.is_absent(parameters[name])]
    for name, parameter in given_up:
        stand_in = nn.Parameter(backend.Absent(name, parameter.shape, parameter.dtype), parameter.requires_grad)
        vars(stand_in).update(vars(parameter))  # Such as its format.
        stand_ins[id(parameter)] = stand_in
        backend.redirect(parameter, stand_in)
    for module in model.modules():
        for key, each in list(module._parameters.items()):
            if id(each) in stand_ins:
                setattr(module, key, stand_ins[id(each)])
    return stand_ins


def leave_file(model: nn.Module) -> None:
    """Copy the rest, if they are mapped from a file. That would keep in memory all of it that has been read."""
    for tensor in (*model.parameters(), *model.buffers()):
        if not backend.is_absent(tensor):
            tensor.data = tensor.data.clone()
