"""`trainer=poptorch`: a raw PopTorch loop."""

from __future__ import annotations

import contextlib
from typing import TYPE_CHECKING, Any

from ipu_core import backend
from ipu_core.interfaces import CallResult

from .executor import Executor
from .torch_trainer import TorchTrainer

if TYPE_CHECKING:
    from ipu_core.training.loop import Loop


class PopTorchTrainer(TorchTrainer):
    def _fit(self, loop: Loop) -> None:
        poptorch, task = backend.poptorch(), self.task
        training = self.for_training(poptorch.trainingModel(task, self.training_options, self.optimizer), loop)
        inference = self.for_scoring(poptorch.inferenceModel(task, self.inference_options), loop)

        def step(batch: Any) -> CallResult:
            self.set_rate(loop.step)
            training.setOptimizer(self.optimizer)
            return self.call_result(training(*task.training_inputs(batch)))

        def evaluate() -> dict[str, Any]:
            training.detachFromDevice()  # The two models take turns on the same IPUs.
            scores = self._score(inference, "val", loop)
            if inference.isCompiled():
                inference.detachFromDevice()
            return scores

        loop.run(self.training_batches, step, evaluate)
        training.destroy()
        inference.destroy()

    def _evaluate(self, split: str) -> dict[str, Any]:
        inference = self.for_scoring(backend.poptorch().inferenceModel(self.task, self.inference_options), None)
        scores = self._score(inference, split, None)
        inference.destroy()
        return scores

    def _score(self, inference: Executor, split: str, loop: Loop | None) -> dict[str, Any]:
        if not len(getattr(self.data, split)):
            return {f"{split}_samples": 0}
        task, scorer = self.task.eval(), self.begin_scoring(split)
        with contextlib.closing(self.evaluation_batches(split)) as batches:
            for batch in batches:
                if loop:
                    loop.notify("on_evaluation_batch")
                scorer.add(task.sample_scores(inference(*task.evaluation_inputs(batch)), batch))
        task.train()
        return self.end_scoring(scorer, split, inference)
