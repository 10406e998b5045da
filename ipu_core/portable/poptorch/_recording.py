"""What annotations note down while an executor traces `forward`."""

from __future__ import annotations

import contextlib
import contextvars
import itertools
from typing import Any, Callable, ContextManager, Iterator, NamedTuple

from torch import Tensor, fx

from ._scopes import Scopes


class BlockMark(NamedTuple):
    position: int  # How many nodes the graph had when the mark was passed.
    block_id: str | None  # None closes the block.
    ipu_id: int | None


class LossMark(NamedTuple):
    node: fx.Node
    value: Tensor


class Recording:
    def __init__(self, graph: fx.Graph, training: bool, real_weights: Callable[[], ContextManager[None]]) -> None:
        self.graph = graph
        self.training = training
        self.real_weights = real_weights  # Gives the model back its own tensors for a while.
        self.in_multi_conv = False
        self.strided_groups = False  # Whether group norm puts channel c in group c % groups.
        self.calls: list[object] = []  # What the graph's opaque operators stand for.
        self.blocks: list[BlockMark] = []
        self.losses: list[LossMark] = []
        self.scopes = Scopes()
        self.on_block: Callable[[], None] = lambda: None  # Called as each block begins.
        self.restart_block_ids()

    def restart_block_ids(self) -> None:
        self._automatic_ids = map(str, itertools.count())

    def begin_block(self, user_id: str | None, ipu_id: int | None) -> None:
        block_id = next(self._automatic_ids) if user_id is None else user_id
        self.blocks.append(BlockMark(len(self.graph.nodes), block_id, ipu_id))
        self.on_block()

    def end_block(self) -> None:
        self.blocks.append(BlockMark(len(self.graph.nodes), None, None))

    def position(self) -> int:
        return len(self.graph.nodes)

    def operations_since(self, position: int) -> list[Any]:
        """The ATen operations that were traced after `position()` gave that."""
        latest = itertools.islice(reversed(self.graph.nodes), self.position() - position)
        return [node.target for node in latest if hasattr(node.target, "_schema")]

    def mark_checkpoint(self) -> None:
        """It changes only an IPU's memory, so a trace that is to run ignores it."""

    def mark_serialized(self, whole: Tensor, pieces: int) -> None:
        """The last matmul runs in pieces of all its matrices but `whole`. This too changes only an IPU's memory."""

    def mark_loss(self, value: Tensor) -> Tensor:
        """Mark `value`, and hand back a copy, so that `loss *= 5` cannot change what is trained on."""
        copy = value.clone()
        self.losses.append(LossMark(next(iter(reversed(self.graph.nodes))), value))
        return copy


_current: contextvars.ContextVar[Recording | None] = contextvars.ContextVar("recording", default=None)


def current() -> Recording | None:
    """The trace in progress, or None outside an executor."""
    return _current.get()


@contextlib.contextmanager
def into(recording: Recording) -> Iterator[None]:
    token = _current.set(recording)
    try:
        yield
    finally:
        _current.reset(token)
