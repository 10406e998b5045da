"""The loss of `task=classification` in TensorFlow."""

from __future__ import annotations

import numpy as np
import tensorflow as tf

from ipu_core.tasks.classification import Classifier


class Loss:
    """Cross entropy with the task's class weights and label smoothing, as `Classifier.losses`."""

    def __init__(self, task: Classifier) -> None:
        self.weights = None if task.class_weights is None else task.class_weights.numpy()
        self._smoothing, self._classes = task.label_smoothing, task.columns

    def step_scales(self, labels: np.ndarray) -> np.ndarray:
        """What turns the equal mean of each step's weighted losses into their weighted mean. 0 if it has no weight.

        `labels` has a row for each step, with those of all processes. The infeed's thread may be the one to ask, and a
        collective there could cross one of the trainer's.
        """
        assert self.weights is not None
        totals = self.weights[labels].sum(axis=1, dtype=np.float64)
        return np.divide(labels.shape[1], totals, out=np.zeros_like(totals), where=totals > 0)

    def with_accuracy(self, logits: tf.Tensor, labels: tf.Tensor, scale: tf.Tensor | None = None) -> list[tf.Tensor]:
        """The means over a micro batch. `scale` is that of its step."""
        correct = tf.equal(tf.argmax(logits, axis=1, output_type=tf.int32), labels)
        if self.weights is None and not self._smoothing:
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
        else:
            rest = self._smoothing / self._classes
            shares = tf.one_hot(labels, self._classes, 1 - self._smoothing + rest, rest, dtype=tf.float32)
            shares = shares if self.weights is None else shares * self.weights * scale
            losses = -tf.reduce_sum(shares * tf.nn.log_softmax(logits), axis=1)
        return [tf.reduce_mean(losses), tf.reduce_mean(tf.cast(correct, tf.float32))]
