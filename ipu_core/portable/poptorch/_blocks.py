"""Marks that divide a model into blocks. Outside an executor they do nothing."""

from __future__ import annotations

import functools
from typing import Any, Callable

from torch import nn

from .. import strict
from . import _recording
from .poptorch_core import Error


class Block(nn.Module):
    """Puts the operations in a `with` statement in one block."""

    def __init__(self, user_id: str | None = None, ipu_id: int | None = None) -> None:
        super().__init__()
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


class _BlockHook:
    """A class and not a closure, so that a marked module can be copied and pickled."""

    def __init__(self, user_id: str | None, ipu_id: int | None) -> None:
        self._user_id = user_id
        self._ipu_id = ipu_id

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update({f"_{name.lstrip('_')}": value for name, value in state.items()})  # They were once public.

    def __call__(self, module: nn.Module, inputs: Any) -> None:
        Block.start(self._user_id, self._ipu_id)

    def __repr__(self) -> str:
        return f"BeginBlock(user_id={self._user_id}, ipu_id={self._ipu_id})"


class LegacyBeginBlockFn(nn.Module):
    """What `BeginBlock` makes of a callable that is not a module."""

    def __init__(
        self, layer_to_call: Callable[..., Any], user_id: str | None = None, ipu_id: int | None = None
    ) -> None:
        super().__init__()
        self.function = layer_to_call
        BeginBlock(self, user_id, ipu_id)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.function(*args, **kwargs)


_BeginBlockHook, _Callable = _BlockHook, LegacyBeginBlockFn  # Their names in models that earlier releases pickled.


def _marks(module: nn.Module) -> list[int]:
    return [key for key, hook in module._forward_pre_hooks.items() if isinstance(hook, _BlockHook)]


def BeginBlock(layer_to_call: Callable[..., Any], user_id: str | None = None, ipu_id: int | None = None) -> nn.Module:
    """Mark a module, in place: a new block starts whenever it is called."""
    if not callable(layer_to_call):
        raise Error(f"BeginBlock needs a torch.nn.Module or a function, but got {layer_to_call!r}.")
    if not isinstance(layer_to_call, nn.Module):
        return LegacyBeginBlockFn(layer_to_call, user_id, ipu_id)
    module = layer_to_call
    if _marks(module):
        raise Error(f"This {type(module).__name__} has already been assigned to a block. Call removeBlocks() first.")
    # First, so that what other hooks compute (weight norm, say) falls inside the block.
    module.register_forward_pre_hook(_BlockHook(user_id, ipu_id), prepend=True)
    return module


def removeBlocks(module: nn.Module) -> None:
    """Remove the marks of `BeginBlock` from a module and all its children."""
    if not isinstance(module, nn.Module):
        error = AssertionError(f"removeBlocks takes a torch.nn.Module, not a {type(module).__name__}")
        if not hasattr(module, "modules"):
            raise error
        strict.breach("blocks of an executor", error)
    for child in module.modules():
        for key in _marks(child):
            del child._forward_pre_hooks[key]


def print_module(m: Any) -> None:
    print(module_repr(m) if isinstance(m, nn.Module) else m)


def module_repr(m: nn.Module) -> str:
    """As `repr`, with each mark of `BeginBlock` in front of its module."""
    module = m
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
