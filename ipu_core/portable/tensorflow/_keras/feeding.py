"""Cutting an epoch into calls of the device, by the IPU's rules."""

from __future__ import annotations

import collections
import warnings
from typing import Any, Iterator

import tensorflow as tf
from tf_keras.src.engine import data_adapter

from .._system import system
from ..ipu.ipu_infeed_queue import require_static_shapes
from .programs import PREDICT, TEST, TRAIN, StepLoop
from .state import state_of


class Feed:
    """What Keras takes for an epoch's iterator, and hands to the step function."""

    def __init__(self, loop: StepLoop, iterator: Any, steps: int, one_at_a_time: bool) -> None:
        self.loop = loop
        self._iterator = iterator
        self._steps = steps
        self._one_at_a_time = one_at_a_time
        self._waiting: collections.deque[Any] = collections.deque()

    def take(self) -> list[Any]:
        if not self._one_at_a_time:
            return self.loop.run(self._iterator, self._steps)
        if not self._waiting:
            self._waiting += self.loop.run(self._iterator, self._steps)
        return [self._waiting.popleft()] if self._waiting else [{}]


class StepFunction:
    """A model's `train_function`, `test_function` or `predict_function`."""

    def __init__(self, model: Any, mode: str) -> None:
        self._model = model
        self._mode = mode
        self._loops: dict[Any, StepLoop] = {}

    def loop_for(self, element_spec: Any) -> StepLoop:
        key = (repr(element_spec), system.settings)
        if key not in self._loops:
            self._loops[key] = StepLoop(self._model, self._mode, element_spec)
        return self._loops[key]

    def __call__(self, feed: Any) -> Any:
        if not isinstance(feed, Feed):
            loop = self.loop_for(feed.element_spec)
            if loop.replicas * loop.accumulation_count > 1:
                raise ValueError(f"{self._mode}_on_batch() has one batch, too few for replicas or accumulation.")
            feed = Feed(loop, feed, 1, one_at_a_time=False)
        try:
            results = feed.take()
        except tf.errors.OpError:
            self._loops.clear()  # They may hold part of an update, or results that nobody took.
            raise
        if self._mode == PREDICT:
            return tf.nest.map_structure(lambda *steps: tf.concat(steps, axis=0), *results)
        return results[-1]


class DataHandler(data_adapter.DataHandler):
    """A step is a batch for each replica."""

    _initial_step: int

    def __init__(self, *, steps_per_execution: Any, **arguments: Any) -> None:
        model = arguments["model"]
        mode = TRAIN if "shuffle" in arguments else TEST if "y" in arguments else PREDICT  # As Keras's three call this.
        self._function = getattr(model, f"make_{mode}_function")()
        self._per_call = 1 if steps_per_execution is None else int(steps_per_execution.numpy())
        self._one_at_a_time = state_of(model).asynchronous_callbacks
        self._spare_batches = 0
        super().__init__(**arguments)

    def _configure_dataset_and_inferred_steps(
        self, strategy: Any, x: Any, steps_per_epoch: int | None, class_weight: Any, distribute: bool
    ) -> None:
        if self._adapter.has_partial_batch():
            raise ValueError(
                f"An IPU needs static shapes, but the last batch has only {self._adapter.partial_batch_size()} of "
                f"{self._adapter.batch_size()} samples. Make the number of samples a multiple of batch_size."
            )
        dataset = self._adapter.get_dataset()
        if class_weight:
            dataset = dataset.map(data_adapter._make_class_weight_map_fn(class_weight))
        require_static_shapes(dataset.element_spec)
        if any(spec.dtype == tf.float64 for spec in tf.nest.flatten(dataset.element_spec)):
            dataset = dataset.map(_without_doubles)
        self._dataset, self._loop = dataset, self._function.loop_for(dataset.element_spec)
        self._inferred_steps = self._infer_steps(steps_per_epoch, dataset)

    def _infer_steps(self, steps: int | None, dataset: Any) -> int | None:
        batches, replicas, count = (
            super()._infer_steps(steps, dataset),
            self._loop.replicas,
            self._loop.accumulation_count,
        )
        if batches is None:
            if self._per_call * replicas * count > 1:
                raise ValueError("The size of the data is unknown. Give the number of steps, such as steps_per_epoch.")
            return None
        per_replica, self._spare_batches = divmod(batches, replicas)
        if not per_replica:
            raise ValueError(f"The data has {batches} batches, and each of the {replicas} replicas needs one.")
        if self._spare_batches:
            warnings.warn(
                f"{replicas} replicas share {batches} batches, so the last {self._spare_batches} are left out.",
                stacklevel=2,
            )
        self._per_call = min(self._per_call, per_replica)
        if per_replica % self._per_call:
            raise ValueError(
                f"steps_per_execution is {self._per_call}, but must divide the {per_replica} batches for each replica."
            )
        if self._per_call % count:
            raise ValueError(
                f"steps_per_execution is {self._per_call}, but must be a multiple of "
                f"gradient_accumulation_steps_per_replica, which is {count}."
            )
        return per_replica

    def enumerate_epochs(self) -> Iterator[tuple[int, Feed]]:
        for epoch, iterator in super().enumerate_epochs():
            yield epoch, Feed(self._loop, iterator, self._per_call, self._one_at_a_time)
            if self._steps_per_epoch is None:  # Arrays have one iterator for all their epochs.
                for _ in range(self._spare_batches):
                    next(iterator, None)

    def steps(self) -> Iterator[int]:
        self._current_step, self._initial_step = self._initial_step, 0
        self._step_increment = 0 if self._one_at_a_time else self._per_call - 1
        while not self._insufficient_data and (
            self._inferred_steps is None or self._current_step < self._inferred_steps
        ):
            yield self._current_step
            self._current_step += self._step_increment + 1


def _without_doubles(*element: Any) -> Any:
    single = tf.nest.map_structure(lambda x: tf.cast(x, tf.float32) if x.dtype == tf.float64 else x, element)
    return single if len(single) > 1 else single[0]
