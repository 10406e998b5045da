"""One split's evaluation in Lightning's loop: by a task of ours, or by a LightningModule's own steps."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any, Callable, Generator, Iterator

from ipu_core.tasks.lightning.logged import publish
from ipu_core.tasks.lightning.playback import Evaluation

from .executor import Executor

if TYPE_CHECKING:
    from .lightning import LightningTrainer


class Passes:
    """A loader for Lightning, which needs its length, would rebuild a `DataLoader`, and leaves passes unfinished."""

    def __init__(self, batches: Callable[[], Generator[Any, None, None]], length: int, split: Any) -> None:
        self._batches, self._length = batches, length
        is_stream = getattr(split, "stream", None) is not None  # Lightning would warn that it has a length.
        self.dataset = split if is_stream else getattr(split, "dataset", split)  # Hooks divide totals by its length.
        self._running: Generator[Any, None, None] | None = None

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Any]:
        self.close()
        self._running = self._batches()
        return self._running

    def close(self) -> None:
        """End the pass, with any processes that it has."""
        if self._running:
            self._running.close()


class Scoring(abc.ABC):
    step: str | None  # The module's method that scores the split. None if it is not scored.
    loader: Passes

    def __init__(self, parts: LightningTrainer, loop: Any, split: str) -> None:
        self._parts, self._loop, self._split = parts, loop, split
        self._task: Any = parts.task
        self._rows = getattr(parts.data, split)
        self._samples = len(self._rows)
        self._scores: dict[str, Any] = {}

    def hooks(self) -> dict[str, Callable[..., None]]:
        stage = "test" if self.step == "test_step" else "validation"
        events = {"start": self._start, "batch_start": self._batch_start, "batch_end": self._batch_end}
        return {f"on_{stage}_{name}": hook for name, hook in {**events, "epoch_end": self._epoch_end}.items()}

    def finish(self) -> dict[str, Any]:
        """The scores, once all of Lightning's hooks have run."""
        return self._scores

    def close(self) -> None:
        self.loader.close()

    @abc.abstractmethod
    def _start(self, trainer: Any, module: Any) -> None: ...

    def _batch_start(self, *arguments: Any) -> None:
        if self._loop:
            self._loop.notify("on_evaluation_batch")

    def _batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *places: int) -> None:  # noqa: B027
        pass

    @abc.abstractmethod
    def _epoch_end(self, trainer: Any, module: Any) -> None: ...


class TaskScoring(Scoring):
    step = "validation_step"

    def __init__(self, parts: LightningTrainer, loop: Any, split: str) -> None:
        super().__init__(parts, loop, split)
        calls = -(-self._samples // parts.ipu.evaluation_batch)
        self.loader = Passes(lambda: parts.evaluation_batches(split), calls, self._rows)

    def _start(self, trainer: Any, module: Any) -> None:
        self._scorer = self._parts.begin_scoring(self._split)
        executors, stage = trainer.strategy.poptorch_models, trainer.state.stage
        if not isinstance(executors[stage], Executor):
            executors[stage] = self._parts.for_scoring(executors[stage], self._loop)

    def _batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, *places: int) -> None:
        self._scorer.add(self._task.sample_scores(outputs, batch))

    def _epoch_end(self, trainer: Any, module: Any) -> None:
        executor = trainer.strategy.poptorch_models[trainer.state.stage]
        self._scores = self._parts.end_scoring(self._scorer, self._split, executor)
        publish(trainer, {name: value for name, value in self._scores.items() if isinstance(value, float)})


class StepScoring(Scoring):
    def __init__(self, parts: LightningTrainer, loop: Any, split: str) -> None:
        super().__init__(parts, loop, split)
        self.step = self._task.step_for(split)
        self.loader = Passes(self._batches, -(-self._samples // parts.ipu.micro_batch), self._rows)
        self._evaluation: Any = None

    def hooks(self) -> dict[str, Callable[..., None]]:
        return {**super().hooks(), "on_test_end" if self.step == "test_step" else "on_validation_end": self._end}

    def scores(self, split: str) -> dict[str, Any]:
        """As a `Scorer`'s."""
        return {**self._task.logged.scores(split), f"{split}_samples": self._samples}

    def finish(self) -> dict[str, Any]:
        self._task.logged.reset("evaluation")
        return self._scores

    def _batches(self) -> Generator[Any, None, None]:
        yield from self._evaluation.batches()  # Lightning opens a pass before there is an executor.

    def _start(self, trainer: Any, module: Any) -> None:
        self._parts.begin_scoring(self._split)
        if not self._evaluation:
            executors, stage = trainer.strategy.poptorch_models, trainer.state.stage
            executors[stage] = self._evaluation = Evaluation(executors[stage], self._parts, self._loop, self._split)

    def _epoch_end(self, trainer: Any, module: Any) -> None:
        self._task.logged.end("evaluation")

    def _end(self, trainer: Any, module: Any) -> None:
        self._parts.keep_short_batch_state(self._evaluation.short.executor)
        self._scores = self._parts.end_scoring(self, self._split, self._evaluation.whole.executor)  # type: ignore[arg-type]
        self._evaluation.detach()
        if self._split == "val":
            self._task.check_scores([name[len("val_") :] for name in self._scores], f"{self._task.source}.{self.step}")
