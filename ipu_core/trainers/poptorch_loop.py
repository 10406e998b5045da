"""`trainer=poptorch`: a raw PopTorch loop."""

from __future__ import annotations

from ipu_core import backend

from .monitor import Monitor
from .torch_trainer import TorchTrainer


class PopTorchTrainer(TorchTrainer):
    def loop(self, monitor: Monitor) -> None:
        poptorch = backend.poptorch()
        training = poptorch.trainingModel(self.classifier, self.training_options, self.optimizer)
        inference = poptorch.inferenceModel(self.classifier, self.inference_options)
        for epoch in range(self.steps.epochs):
            self.classifier.train()
            monitor.begin_epoch(epoch)
            for images, labels in self.training_loader(epoch):
                self.set_rate(monitor.step)
                training.setOptimizer(self.optimizer)
                losses, accuracies = training(images, labels)
                self.record_call(monitor, training, losses, accuracies)
            training.detachFromDevice()  # The two models take turns on the same IPUs.

            self.classifier.eval()
            monitor.end_epoch([inference(images).numpy() for images, _ in self.evaluation_loader()])
            inference.detachFromDevice()
        training.destroy()
        inference.destroy()
