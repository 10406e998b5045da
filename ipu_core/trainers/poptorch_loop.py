"""`trainer=poptorch`: a raw PopTorch loop."""

from __future__ import annotations

from typing import Any

from ipu_core import backend

from .monitor import Monitor
from .scores import mean_scores
from .torch_trainer import TorchTrainer


class PopTorchTrainer(TorchTrainer):
    def loop(self, monitor: Monitor) -> None:
        poptorch = backend.poptorch()
        training = poptorch.trainingModel(self.objective, self.training_options, self.optimizer)
        inference = poptorch.inferenceModel(self.objective, self.inference_options)
        for epoch in range(self.steps.epochs):
            self.objective.train()
            monitor.begin_epoch(epoch)
            for batch in self.training_loader(epoch):
                monitor.data_arrived()
                self.set_rate(monitor.step)
                training.setOptimizer(self.optimizer)
                metrics = training(*self.objective.training_inputs(self.with_mixup(batch, monitor.step)))
                self.record_call(monitor, training, metrics)
            training.detachFromDevice()  # The two models take turns on the same IPUs.

            monitor.record_scores(self._score(inference))
            inference.detachFromDevice()
        training.destroy()
        inference.destroy()

    def evaluate(self) -> dict[str, Any]:
        inference = backend.poptorch().inferenceModel(self.objective, self.inference_options)
        with self.closing_loaders():
            scores = self._score(inference)
        inference.destroy()
        return scores

    def _score(self, inference: Any) -> dict[str, Any]:
        objective = self.objective.eval()
        batches = [
            objective.sample_scores(inference(*objective.evaluation_inputs(batch)), batch)
            for batch in self.evaluation_loader()
        ]
        return mean_scores(batches, len(self.data.val))
