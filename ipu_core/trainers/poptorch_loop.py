"""`trainer=poptorch`: a raw PopTorch loop."""

from __future__ import annotations

from typing import Any

from ipu_core import backend
from ipu_core.assembly.input_checks import as_input_errors
from ipu_core.training.loop import Monitor

from .torch_trainer import TorchTrainer


class PopTorchTrainer(TorchTrainer):
    def loop(self, monitor: Monitor) -> None:
        poptorch = backend.poptorch()
        training = self.for_training(
            poptorch.trainingModel(self.objective, self.training_options, self.optimizer), monitor
        )
        inference = self.for_scoring(poptorch.inferenceModel(self.objective, self.inference_options), monitor)
        for epoch in monitor.epochs_left:
            self.objective.train()
            monitor.begin_epoch()
            for batch in self.training_loader(epoch, monitor.calls_done_in_epoch):
                monitor.data_arrived()
                self.set_rate(monitor.step)
                training.setOptimizer(self.optimizer)
                metrics = training(*self.objective.training_inputs(self.with_mixup(batch, monitor.step)))
                self.record_call(monitor, metrics)
            training.detachFromDevice()  # The two models take turns on the same IPUs.

            monitor.record_scores(self._score(inference, monitor))
            inference.detachFromDevice()
        training.destroy()
        inference.destroy()

    def evaluate(self) -> dict[str, Any]:
        inference = self.for_scoring(backend.poptorch().inferenceModel(self.objective, self.inference_options), None)
        with self.closing_loaders(), as_input_errors():
            scores = self._score(inference)
        inference.destroy()
        return scores

    def _score(self, inference: Any, monitor: Monitor | None = None) -> dict[str, Any]:
        objective = self.objective.eval()
        batches = []
        self.before_scoring()
        for batch in self.evaluation_loader():
            if monitor:
                monitor.stop_if_signalled()
            batches.append(objective.sample_scores(inference(*objective.evaluation_inputs(batch)), batch))
        self.after_scoring(inference)
        return self.scores_from(batches)
