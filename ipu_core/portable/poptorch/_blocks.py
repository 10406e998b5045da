"""Marks that divide a model into blocks. Outside an executor they do nothing."""

from __future__ import annotations

import functools
from typing import Any, Callable

from torch import nn

from . import _recording
from .poptorch_core import Error


class Block:
    """Puts the operations in a `with` statement in one block."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        self._user_id = user_id
        self._ipu_id = ipu_id

    @staticmethod
    def start(user_id: str | None = None, ipu_id: int | None = None) -> None:
        """Open a block that lasts until the next one."""
        recording = _recording.current()
        if recording:
            recording.begin_block(user_id, ipu_id)

    @staticmethod
    def useAutoId() -> None:
        """Number unnamed blocks from "0" again."""
        recording = _recording.current()
        if recording:
            recording.restart_block_ids()

    def __enter__(self) -> None:
        Block.start(self._user_id, self._ipu_id)

    def __exit__(self, *exception: object) -> None:
        recording = _recording.current()
        if recording:
            recording.end_block()


class _BeginBlockHook:
    """A class and not a closure, so that a marked module can be copied and pickled."""

    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self.user_id = user_id
        self.ipu_id = ipu_id

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        Block.start(self.user_id, self.ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self.user_id}, ipu_id={self.ipu_id})"


class _Callable(nn.Module):
    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__()
        self.function = function

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


def _marks(module: nn.Module) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _BeginBlockHook)]


def BeginBlock(layer_to_call: Callable[..., Any], user_id: str | None = None, ipu_id: int | None = None) -> nn.Module:
    """Mark a module, in place: a new block starts whenever it is called."""
    if not callable(layer_to_call):
        raise Error(f"BeginBlock needs a module or another callable, but got {layer_to_call!r}.")
    module = layer_to_call if isinstance(layer_to_call, nn.Module) else _Callable(layer_to_call)
    if _marks(module):
        raise Error(f"This {type(module).__name__} already begins a block. Call removeBlocks() first.")
    # First, so that what other hooks compute (weight norm, say) falls inside the block.
    module.register_forward_pre_hook(_BeginBlockHook(user_id, ipu_id), prepend=True)
    return module


def removeBlocks(module: nn.Module) -> None:
    """Remove the marks of `BeginBlock` from a module and all its children."""
    for child in module.modules():
        for key in _marks(child):
            del child._forward_pre_hooks[key]


def module_repr(module: nn.Module) -> str:
    """As `repr`, with each mark of `BeginBlock` in front of its module."""
    shown = object.__new__(type(module))
    children = {name: None if child is None else _Shown(child) for name, child in module._modules.items()}
    vars(shown).update(vars(module), _modules=children)
    marks = "".join(f"{module._forward_pre_hooks[key]!r} " for key in _marks(module))
    return marks + nn.Module.__repr__(shown)


class _Shown:
    def __init__(self, module: nn.Module) -> None:
        self._module = module

    def __repr__(self) -> str:
        return module_repr(self._module)


def BlockFunction(user_id: str | None = None, ipu_id: int | None = None) -> Callable[..., Any]:
    """A decorator that puts a function's operations in one block."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def in_block(*args: Any, **kwargs: Any) -> Any:
            with Block(user_id, ipu_id):
                return function(*args, **kwargs)

        return in_block

    return decorate
