"""The training loop, the same for every trainer. It counts steps and time, and leaves the rest to callbacks."""

from __future__ import annotations

import contextlib
import dataclasses
import json
import time
from pathlib import Path
from typing import Any, Callable, Generator, Iterator, Mapping

from ipu_core import processes
from ipu_core.config.steps import Steps
from ipu_core.interfaces import Callback, CallResult, FloatingPointTrap
from ipu_core.processes.signals import signals
from ipu_core.runs.scores import numbers_among
from ipu_core.runs.storage import StorageError

from .monitor import Monitor
from .totals import Totals, over_all_processes


class Loop:
    """Every process has one. They see the same metrics and signals, and so save and stop at the same step."""

    def __init__(
        self,
        steps: Steps,
        callbacks: Mapping[str, Callback],
        progress: Mapping[str, Any] | None = None,
        folder: Path | None = None,
        monitor: Monitor | None = None,
        evaluate_every: int | None = None,
    ) -> None:
        """`progress` is that of the checkpoint to go on from. Only the first process has the run's `folder`."""
        self.steps, self.folder, self._monitor = steps, folder, monitor
        self._evaluate_every = evaluate_every
        self.totals = Totals.restored(progress) if progress else Totals()
        self.stops_early = bool(progress and progress.get("stops_early"))
        self.is_signalled = False  # Whether any process had a signal by the end of the last call.
        self.has_stopped_all = False  # Whether every process's loop has raised the same error.
        self.callbacks = callbacks
        self._error: BaseException | None = None
        self._wants_save = False
        self._can_save = True  # False during a call, and once the weights are spoilt.
        self._saved_at = self._position()
        self._unwritten: list[dict[str, Any]] = []
        self._call_started = self._wait_started = self._waited = 0.0
        for name, state in (progress or {}).get("callbacks", {}).items():
            if name in callbacks:
                callbacks[name].load_state_dict(json.loads(state))

    def run(
        self,
        batches: Callable[[int, int], Generator[Any, None, None]],
        step: Callable[[Any], CallResult],
        evaluate: Callable[[], Mapping[str, Any]],
    ) -> None:
        """`batches(epoch, first call)` gives what `step` takes. Lightning's own loop calls the same methods."""
        while not self.is_finished:
            self.begin_epoch()
            with contextlib.closing(batches(self.epoch, self.calls_done_in_epoch)) as calls:
                for batch in calls:
                    self.data_arrived()
                    self.end_call(step(batch))
                    if self.awaits_scores and not self._ends_epoch:
                        self._evaluate(evaluate)
                    if self.stops_early:
                        break
            if self.awaits_scores:
                self._evaluate(evaluate)

    def _evaluate(self, evaluate: Callable[[], Mapping[str, Any]]) -> None:
        self.notify("on_evaluation_start")
        self.end_evaluation(evaluate())

    def end_call(self, result: CallResult) -> None:
        call = over_all_processes(result, self.steps.per_call, self._waited)
        lines = self.totals.add_call(call, time.perf_counter() - self._call_started, self.steps)
        self.is_signalled, self._can_save = call.is_signalled, True
        self._unwritten += lines
        self.notify("on_call_end", lines)
        self._call_started = self._wait_started = time.perf_counter()

    def end_evaluation(self, scores: Mapping[str, Any]) -> None:
        metrics, group = numbers_among(scores, self.totals.line_keys), processes.current()
        if group.size > 1:  # What a module logs on the host may differ, and all must stop at the same step.
            metrics = group.gather_json(metrics)[0]
        # Before the step counts as scored, so that a resume can put a misspelt `monitor` right.
        known = {**metrics, "train_loss": self.totals.recent_loss}
        monitored = self._monitor.read(known, self._ends_epoch) if self._monitor else None
        self.totals.add_scores(metrics, scores["val_samples"], monitored)
        for line in self._unwritten:
            line.update(metrics)
        self.notify("on_evaluation_end", metrics)
        self._call_started = self._wait_started = time.perf_counter()

    def notify(self, event: str, *arguments: Any) -> None:
        """Tell the callbacks, then save if one asked, then stop if one asked."""
        self.tell(event, *arguments)
        if self._error or not self.awaits_scores:  # Otherwise wait for the scores, which join the step's line.
            if self._wants_save:
                self.save()
            self.flush_metrics()
        elif event == "on_call_end":
            self.flush_metrics(keep=1)
        if self._error:
            self.has_stopped_all = True
            raise self._error

    def request_save(self) -> None:
        """Write a checkpoint of this step. If the step is to be evaluated, that comes first."""
        self._wants_save = True

    def request_stop(self, error: BaseException | None = None, save: bool = True) -> None:
        """Evaluate this step and finish the run. Or, given an error, raise that at once."""
        self.stops_early = self.stops_early or (error is None and self.step < self.steps.total)
        self._error = self._error or error
        self._wants_save, self._can_save = True, self._can_save and save

    @property
    def step(self) -> int:
        return self.totals.step

    @property
    def epoch(self) -> int:
        """That of the next step, counted from 0."""
        return self.step // self.steps.per_epoch

    @property
    def calls_done_in_epoch(self) -> int:
        return self.step % self.steps.per_epoch // self.steps.per_call

    @property
    def is_finished(self) -> bool:
        return self.step >= self.steps.total or (self.stops_early and self.step > 0)

    @property
    def awaits_scores(self) -> bool:
        return (self._ends_epoch or self.has_reached(self._evaluate_every)) and self.totals.scored_step != self.step

    @property
    def _ends_epoch(self) -> bool:
        return self.is_finished or not self.calls_done_in_epoch

    def has_reached(self, every: int | None) -> bool:
        """Whether the last call made a step that is a multiple of `every`."""
        return every is not None and self.step % every < self.steps.per_call

    def results(self) -> dict[str, Any]:
        return {**self.totals.results(self.steps), **({"stopped_early": True} if self.stops_early else {})}

    def begin_epoch(self) -> None:
        self._call_started = self._wait_started = time.perf_counter()

    def data_arrived(self) -> None:
        self._can_save = False
        self._waited = time.perf_counter() - self._wait_started

    @contextlib.contextmanager
    def compiling(self) -> Iterator[None]:
        """Time the block apart from training. A signal breaks it off, if no work would be lost."""
        started = time.perf_counter()
        with signals.stopping_at_once() if self._saved_at == self._position() else contextlib.nullcontext():
            yield
            processes.current().barrier()  # Wait for all processes, so that a slow compile is not timed as training.
        seconds = time.perf_counter() - started
        self.totals.compile_seconds += seconds
        self._call_started += seconds

    def tell(self, event: str, *arguments: Any) -> None:
        for callback in self.callbacks.values():
            getattr(callback, event)(self, *arguments)

    def save(self) -> None:
        self._wants_save = False
        if self._can_save and self._saved_at != self._position():
            self.flush_metrics()
            # As text, since checkpoint.json would turn an infinity into null.
            states = {name: json.dumps(state) for name, each in self.callbacks.items() if (state := each.state_dict())}
            progress = {**dataclasses.asdict(self.totals), "unscored": self.awaits_scores, "callbacks": states}
            self.tell("on_save", {**progress, "stops_early": self.stops_early})
            processes.current().barrier()
            self._saved_at = self._position()

    def save_despite(self, error: BaseException) -> None:
        """Save after an error in loading or scoring, which leaves the model whole."""
        # With several processes a checkpoint takes them all, and the others have moved on.
        is_alone = processes.current().size == 1
        if is_alone and isinstance(error, Exception) and not isinstance(error, (FloatingPointTrap, StorageError)):
            self.save()

    def flush_metrics(self, keep: int = 0) -> None:
        count = len(self._unwritten) - keep
        lines, self._unwritten = self._unwritten[:count], self._unwritten[count:]
        if lines:
            self.tell("on_metrics", lines)

    def _position(self) -> tuple[int, int]:
        return self.totals.step, self.totals.scored_step
