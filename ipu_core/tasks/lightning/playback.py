"""Running a LightningModule's compiled steps, and playing each micro batch's part on the host."""

from __future__ import annotations

import collections
import contextlib
import itertools
from typing import TYPE_CHECKING, Any, Generator, Mapping, Sequence

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from ipu_core import backend
from ipu_core.data.sharding import all_rows, own_rows

from .steps import joined
from .tape import Tape

if TYPE_CHECKING:
    from ipu_core.trainers.executor import Executor
    from ipu_core.trainers.lightning import LightningTrainer


class Program:
    """One compiled step. Every process gets the outputs of all, and so their modules stay alike."""

    def __init__(self, executor: Executor, parts: LightningTrainer) -> None:
        self.executor, self._own_replicas = executor, parts.own_replicas
        self._task: Any = parts.task
        self._tape: Tape | None = None

    def run(self, arguments: Sequence[Any], batch: Any, numbers: np.ndarray) -> tuple[Any, list[Sequence[Tensor]]]:
        """Returns the loss, and each micro batch's outputs. `numbers` are the `batch_idx` of all processes' ones.

        `arguments` are the strategy's, which end with a batch and its index.
        """
        if self._tape:
            self._task.traced.check_unchanged(self._tape)
        outputs = dict(self.executor(*arguments[:-2], batch, torch.tensor(own_rows(numbers, self._own_replicas))))
        self._tape, loss = self._tape or self._task.tape, outputs.pop("loss", None)
        columns = [all_rows(outputs[str(x)].numpy(), self._own_replicas) for x in range(len(outputs))]
        return loss, list(zip(*map(torch.from_numpy, columns)))

    def play(self, outputs: Sequence[Tensor]) -> Any:
        assert self._tape
        return self._tape.play(outputs)


class Training:
    """Stands in for the strategy's executor. Lightning's hooks see a whole call as one batch."""

    def __init__(self, executor: Executor, parts: LightningTrainer, loop: Any) -> None:
        self._task: Any = parts.task
        self._program, self._parts, self._loop = Program(executor, parts), parts, loop
        self.metrics: dict[str, Tensor] = {}  # Of the last call.
        self._versions: list[tuple[int, int]] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._program.executor, name)

    def __call__(self, *arguments: Any) -> dict[str, Any]:
        steps, in_step = self._parts.steps, self._parts.ipu.gradient_accumulation * self._parts.ipu.replicas
        numbers = np.arange(steps.per_call * in_step) + self._loop.step % steps.per_epoch * in_step
        self.send_changed_weights()
        loss, outputs = self._program.run(arguments, arguments[-2], numbers)
        self._versions = _versions(self._task.model)
        results: list[Any] = []
        lines, before = [], self._task.logged.take_step()
        for start in range(0, len(outputs), in_step):
            results += map(self._program.play, outputs[start : start + in_step])
            lines.append({**before, **self._task.logged.take_step()})
        logged = {name[len("train_") :]: torch.tensor([line[name] for line in lines]) for name in lines[0]}
        self.metrics = {"loss": loss, **logged}
        self.metrics["loss"] = loss  # What was trained on, whatever was logged under that name.
        named = [each if isinstance(each, Mapping) else {"loss": each} for each in results]
        return {name: _together([each[name] for each in named]) for name in named[0]}

    def send_changed_weights(self) -> None:
        """A hook may have written to the host's copy, as those of BYOL do, which the device would never see."""
        executor, model = self._program.executor, self._task.model
        if self._versions and self._versions != _versions(model) and executor.isAttachedToDevice():
            executor.copyWeightsToHostIfNeeded()
            executor.copyWeightsToDevice()
            self._versions = _versions(model)


def _versions(model: torch.nn.Module) -> list[tuple[int, int]]:
    """They change when a tensor is written, and when any is read, since that fetches the device's values."""
    with torch._C.DisableTorchFunction():  # Or this would count as a read.
        return [(id(each), each._version) for each in (*model.parameters(), *model.buffers())]


def _together(values: list[Any]) -> Any:
    if len(values) == 1:
        return values[0]
    return torch.cat([*map(torch.atleast_1d, values)]) if isinstance(values[0], Tensor) else values


class Evaluation:
    """Stands in for the strategy's executor. Lightning sees one micro batch at a time, and the device runs ahead.

    The last call is filled with copies, whose outputs are dropped. A short last batch has a program of its own.
    """

    _executable = None  # So that the strategy leaves attaching to us.

    def __init__(self, executor: Any, parts: LightningTrainer, loop: Any, split: str) -> None:
        self.options, self._parts, self._split = executor.options, parts, split
        self._task: Any = parts.task
        short = backend.poptorch().inferenceModel(executor.model, parts.inference_options)
        self.whole = Program(parts.for_scoring(executor, loop), parts)
        self.short = Program(parts.for_short_batch(short, loop), parts)
        self._per_call = parts.ipu.evaluation_batch // parts.ipu.micro_batch
        self._call: tuple[Program, list[Any], int] | None = None  # The one that Lightning has reached.
        self._outputs: collections.deque[Sequence[Tensor]] = collections.deque()

    def batches(self) -> Generator[Any, None, None]:
        samples, size, number = len(getattr(self._parts.data, self._split)), self._parts.ipu.micro_batch, 0
        whole = samples - samples % size
        for program, rows in ((self.whole, np.arange(whole)), (self.short, np.arange(whole, samples))):
            with contextlib.closing(self._micro_batches(rows, min(size, len(rows)))) as batches:
                while call := list(itertools.islice(batches, self._per_call)):
                    self._call, number = (program, call, number), number + len(call)
                    self._outputs.clear()
                    for batch in call:
                        self._task.logged.batch_size = self._task.weight_of(batch)
                        yield batch

    def __call__(self, *arguments: Any) -> Any:
        assert self._call
        program, call, first = self._call
        if not self._outputs:
            self.detach(but=program)
            numbers = np.arange(self._per_call)
            batch = joined([call[each % len(call)] for each in own_rows(numbers, self._parts.own_replicas)])
            self._outputs.extend(program.run(arguments, batch, first + numbers)[1])
        return program.play(self._outputs.popleft())

    def isAttachedToDevice(self) -> bool:
        return False

    def detach(self, but: Program | None = None) -> None:
        """The programs take turns on the same IPUs."""
        for program in (self.whole, self.short):
            if program is not but and program.executor.isCompiled() and program.executor.isAttachedToDevice():
                program.executor.detachFromDevice()

    def destroy(self) -> None:
        self.whole.executor.destroy()
        self.short.executor.destroy()

    def _micro_batches(self, rows: np.ndarray, size: int) -> Generator[Any, None, None]:
        if len(rows):
            with contextlib.closing(self._parts.data.batches(self._split, rows, size, None)) as batches:
                for batch in batches:
                    yield self._task.evaluation_batch(tree_map(torch.as_tensor, batch), size)
