"""A model's training, test or prediction step, in a loop on the IPU."""

from __future__ import annotations

import contextlib
import functools
import types
import warnings
from typing import Any, Iterator

import numpy as np
import tensorflow as tf

from .._compiler.graph import Reader
from .._compiler.program import run_on_ipu
from .._compiler.target import target_for
from .._marks import current_scope, scope
from .._summing import all_reduce_sums
from .._system import system
from ..ipu import loops, pipelining_ops
from ..ipu.cross_replica_ops import cross_replica_sum
from ..ipu.ipu_outfeed_queue import IPUOutfeedMode, IPUOutfeedQueue
from ..ipu.optimizers import GradientAccumulationOptimizerV2
from . import stages
from .state import Accumulation, state_of, strategy_of

TRAIN, TEST, PREDICT = "train", "test", "predict"


class StepLoop:
    """For batches of one shape, and one configuration of the IPUs."""

    def __init__(self, model: Any, mode: str, element_spec: Any) -> None:
        if model.run_eagerly:
            raise ValueError("An IPU cannot run eagerly. Compile the model without run_eagerly or dynamic layers.")
        self._model = model
        self._mode = mode
        self._state = state_of(model)
        self._strategy = strategy_of(model)
        self.accumulation_count = 1
        self._steps_per_result = 1
        self._accumulators: dict[tuple[int, ...], GradientAccumulationOptimizerV2] = {}
        with self._strategy.scope(), all_reduce_sums(True), stages.recording_calls() as self._calls:
            with self._accumulating() if mode == TRAIN else contextlib.nullcontext():
                self._step = tf.function(getattr(model, f"{mode}_step")).get_concrete_function(element_spec)
            self._ipus = self._check_pipeline()
            scopes = Reader(self._step.graph, current_scope()).scopes
        last = current_scope()._replace(shard=max(self._ipus))
        self.replicas = target_for([*scopes, last], system.settings).replicas
        keeps_all = mode == PREDICT or self._state.asynchronous_callbacks
        self._outfeed = IPUOutfeedQueue(IPUOutfeedMode.ALL if keeps_all else IPUOutfeedMode.LAST)
        self._program = tf.function(lambda *args: run_on_ipu(lambda: self._build_loop(*args)), autograph=False)

    def run(self, iterator: Any, steps: int) -> list[Any]:
        """One call of the device. Returns each step's logs or predictions, or just the last step's logs."""
        with self._strategy.scope():
            self._program(iterator, tf.constant(steps))
        getattr(self._model, f"_{self._mode}_counter").assign_add(steps)
        results = [tf.nest.map_structure(self._join_replicas, each) for each in self._outfeed] or [{}]
        if self._mode != PREDICT and self.replicas > 1:
            totals = self._model.get_metrics_result()
            results[-1] = {name: totals.get(name, value) for name, value in results[-1].items()}
        # An outfeed that accumulates has a result only for each whole run of the pipeline.
        group = self._steps_per_result
        return [results[min(index // group * group + group, len(results)) - 1] for index in range(len(results))]

    def _join_replicas(self, values: tf.Tensor) -> Any:
        if self.replicas == 1:
            return values
        if self._mode == PREDICT:
            return tf.reshape(values, [-1, *values.shape[2:]])
        return np.mean(values, axis=0)

    def _build_loop(self, iterator: Any, steps: tf.Tensor) -> None:
        def step() -> None:
            outputs = self._step(iterator.get_next())
            if tf.nest.flatten(outputs):
                self._outfeed.enqueue(outputs)

        with scope(shard=max(self._ipus)):
            tf.no_op()  # The stages take their IPUs.
        shares_metrics = self.replicas > 1 and self._mode != PREDICT
        totals = {id(v): v for metric in self._model.metrics for v in metric.variables} if shares_metrics else {}
        before = [each.read_value() for each in totals.values()]
        loops.repeat(steps, step)
        for total, start in zip(totals.values(), before):  # As for Keras's other strategies, a metric's state is a sum.
            total.assign(start + cross_replica_sum(total - start))

    def _accumulation(self) -> Accumulation:
        is_pipelined = stages.staged_calls(self._model, self._calls)
        used, unused = (self._state.pipelining, self._state.accumulation)[:: 1 if is_pipelined else -1]
        if is_pipelined and used.count is None:
            raise ValueError(
                "To train a pipelined model, call set_pipelining_options(gradient_accumulation_steps_per_replica=...)."
            )
        if unused.count is not None:
            method = "set_gradient_accumulation_options" if is_pipelined else "set_pipelining_options"
            warnings.warn(
                f"{method}() has no effect on a model {'with' if is_pipelined else 'without'} stages.", stacklevel=2
            )
        return used

    @contextlib.contextmanager
    def _accumulating(self) -> Iterator[None]:
        """Steps in between the model's optimisers and whatever `train_step` gives them."""
        accumulators = self._accumulators

        def apply_gradients(stock: Any, grads_and_vars: Any, *args: Any, **kwargs: Any) -> Any:
            wanted = self._accumulation()
            self.accumulation_count = wanted.count or 1
            if self.accumulation_count == 1:
                return stock(grads_and_vars, *args, **kwargs)
            pairs = list(grads_and_vars)
            key = tuple(id(variable) for _, variable in pairs)
            if key not in accumulators:
                inner = types.SimpleNamespace(apply_gradients=lambda pairs: stock(pairs, *args, **kwargs))
                accumulators[key] = GradientAccumulationOptimizerV2(
                    inner, self.accumulation_count, dtype=wanted.dtype, reduction_method=wanted.reduction
                )
            return accumulators[key].accumulate(pairs)

        # A custom `train_step` may keep several, as attributes.
        held = tf.nest.flatten([self._model.optimizer, *(v for k, v in vars(self._model).items() if k[0] != "_")])
        optimizers = {id(each): each for each in held if hasattr(each, "apply_gradients")}.values()
        for each in optimizers:
            vars(each)["apply_gradients"] = functools.partial(apply_gradients, each.apply_gradients)
        try:
            yield
        finally:
            for each in optimizers:
                del vars(each)["apply_gradients"]
        if (self._accumulation().count or 1) != self.accumulation_count:
            raise ValueError("To accumulate gradients, train_step must use an optimiser that is the model's attribute.")

    def _check_pipeline(self) -> Any:
        """Returns the IPU of each stage."""
        calls, state = stages.staged_calls(self._model, self._calls), self._state
        if not calls:
            return [0]
        count, is_training = len({each.stage for each in calls}), self._mode == TRAIN
        ipus = pipelining_ops.check_layout(
            count, self.accumulation_count, state.device_mapping, state.schedule, is_training
        )
        stages.check_shared_weights(calls, ipus)
        if state.accumulate_outfeed and is_training:
            self._steps_per_result = self.accumulation_count
        return ipus
