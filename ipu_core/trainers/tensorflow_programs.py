"""What the TensorFlow trainer runs on the IPUs: a loop or a pipeline from an infeed to an outfeed."""

from __future__ import annotations

import contextlib
import itertools
from typing import Any, Callable, ContextManager, Iterable, Iterator, Sequence

import numpy as np
import tensorflow as tf

from ipu_core import backend, processes
from ipu_core.config import Config, InputError
from ipu_core.data import ImageData
from ipu_core.data.images.loading import Batches
from ipu_core.models.keras import Staged
from ipu_core.pipeline import can_group

from .tensorflow_feed import Feed, Rows
from .tensorflow_loss import Loss
from .tensorflow_optimizer import Optimizer

_DEVICE = "/device:IPU:0"


def configure_ipus(config: Config) -> None:
    ipu, precision = backend.tensorflow_ipu(), config.precision
    replicas = config.ipu.replicas // processes.current().size
    _check_layout(config, replicas)
    options = {"partialsType": precision.partials}
    if config.ipu.memory_proportion is not None:
        options["availableMemoryProportion"] = str(config.ipu.memory_proportion)
    system = ipu.config.IPUConfig()
    # A replica takes a power of two of IPUs. Only the emulation gets here with another number of replicas.
    stages = config.ipu.stages
    system.auto_select_ipus = ipus = replicas * (
        _power_of_two(stages) if replicas == _power_of_two(replicas) else stages
    )
    system.matmuls.poplar_options = system.convolutions.poplar_options = options
    system.allow_recompute = config.ipu.stages > 1
    system.floating_point_behaviour.esr = ipu.config.StochasticRoundingBehaviour.from_bool(
        precision.stochastic_rounding
    )
    for name in ("inv", "div0", "oflo", "nanoo"):
        setattr(system.floating_point_behaviour, name, precision.exceptions)
    system.experimental.enable_prng_stability = True  # Replicas round their updates alike, but draw their own dropout.
    try:
        system.configure_ipu_system()
    except tf.errors.OpError as error:
        raise InputError(
            f"This run needs {ipus} IPUs, which TensorFlow could not attach to. {error.message}"
        ) from error
    # The SDK's seed is a signed 32-bit number.
    ipu.utils.reset_ipu_seed(config.seed if backend.tensorflow_system() else config.seed % 2**31)


def placing_variables() -> ContextManager[Any]:
    """Variables that are made outside this are on the CPU, where the IPU's programs cannot use them."""
    strategies = backend.tensorflow_ipu().ipu_strategy
    return strategies.IPUStrategy(_DEVICE, enable_dataset_iterators=False, enable_keras_extensions=False).scope()


def _check_layout(config: Config, replicas: int) -> None:
    """Refuse what only the emulation can run. The kinds are its own, so that it does not warn a second time."""
    problems = {}
    if replicas != _power_of_two(replicas):
        problems["tensorflow IPU count"] = (
            f"On IPUs, trainer=tensorflow needs a power of two of replicas in a process, not {replicas}: TensorFlow "
            f"would fill the spare IPUs with more. Use {_power_of_two(replicas) // 2} or {_power_of_two(replicas)}."
        )
    if config.ipu.optimizer_sharding and config.ipu.optimizer_state != "off_chip":
        problems["tensorflow sharding on the chip"] = (
            "On IPUs, trainer=tensorflow shards only an optimiser's state that is off the chip. "
            "Use ipu.optimizer_state=off_chip, or ipu.optimizer_sharding=false."
        )
    for kind, problem in problems.items():
        if not backend.tensorflow_system():
            raise InputError(problem)
        backend.strict.breach(kind, InputError(problem))


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


class Program:
    """`build(rate, infeed, outfeed)` makes the loop. An element of the infeed is images, labels, and so many
    `scalars` of their step: the mixup share, and with class weights the loss's scale.
    """

    def __init__(self, build: Callable[..., Any], micro_batch: int, data: ImageData, scalars: int = 1) -> None:
        ipu = backend.tensorflow_ipu()
        self._micro_batch = micro_batch
        images = tf.TensorSpec((micro_batch, *data.preprocessing.shape), tf.uint8)
        self._feed = Feed([images, tf.TensorSpec((micro_batch,), tf.int32), *[tf.TensorSpec((), tf.float32)] * scalars])
        self._outfeed = ipu.ipu_outfeed_queue.IPUOutfeedQueue()

        def on_ipu(rate: tf.Tensor) -> None:
            with ipu.scopes.ipu_scope(_DEVICE):
                ipu.ipu_compiler.compile(lambda rate: build(rate, self._feed.queue, self._outfeed), [rate])

        program = tf.function(lambda wanted, rate: tf.cond(wanted, lambda: on_ipu(rate), lambda: None), autograph=False)
        self._function = program.get_concrete_function(tf.TensorSpec((), tf.bool), tf.TensorSpec((), tf.float32))
        self._wanted = tf.constant(True)
        # TensorFlow optimises a graph on its first run, which is not to count as training.
        self._function(tf.constant(False), tf.constant(0.0))

    @contextlib.contextmanager
    def reading(
        self, calls: Batches, scalars: Iterable[Sequence[Any]] = itertools.repeat([1.0])
    ) -> Iterator[Iterator[None]]:
        """Gives an iterator that yields as each call's samples arrive. `scalars` has each call's, each by step."""
        rows = (self._rows(*samples, own) for samples, own in zip(calls, scalars))
        with contextlib.closing(calls), contextlib.closing(self._feed.serve(rows)) as arrivals:
            yield arrivals

    def __call__(self, rate: float = 0.0) -> list[np.ndarray]:
        """What the next call's micro batches put out, with the replica varying fastest."""
        self._function(self._wanted, tf.constant(rate, tf.float32))
        return [each.numpy() for each in self._outfeed.dequeue()]

    def close(self) -> None:
        # The SDK refuses if a call is still running or none has run, and that must not hide why the run stopped.
        with contextlib.suppress(tf.errors.OpError):
            self._feed.close()
            _ = self._outfeed.deleter

    def _rows(self, images: np.ndarray, labels: np.ndarray, scalars: Sequence[Any]) -> Rows:
        labels = labels.astype(np.int32).reshape(-1, self._micro_batch)
        spread = [np.repeat(np.float32(each), len(labels) // np.size(each)) for each in scalars]
        return images.reshape(*labels.shape, *images.shape[1:]), labels, *spread


class Loops:
    """Builds the training loop and the evaluation loop, each from the same stages."""

    def __init__(
        self,
        config: Config,
        data: ImageData,
        model: Staged,
        loss: Loss,
        trained: Sequence[str],
        layers_per_ipu: list[int],
    ) -> None:
        self._config = config
        self._data = data
        self._model = model
        self._loss = loss
        self._ipu = backend.tensorflow_ipu()
        ends = [1 + layers for layers in itertools.accumulate(layers_per_ipu[:-1])]
        self._bounds = list(zip([0, *ends], [*ends, len(model.parts)]))

        # A half accumulator keeps a running mean, and replicas are averaged. The optimiser makes up the rest.
        ipu = config.ipu
        self._keeps_mean = ipu.reduction == "mean" and config.precision.accumulators == "float16"
        factor = ipu.replicas if ipu.reduction == "sum" else 1 if self._keeps_mean else 1 / ipu.gradient_accumulation
        variables = model.named_variables()
        self.optimizer = Optimizer(config, {name: variables[name] for name in trained}, factor)

    def training(self, rate: tf.Tensor, infeed: Any, outfeed: Any) -> Any:
        """Puts out each micro batch's rate, loss, accuracy and loss scale."""
        ipu, layout = self._ipu, self._config.ipu
        stages, count = self._stages(training=True), layout.gradient_accumulation
        methods = ipu.gradient_accumulation.GradientAccumulationReductionMethod
        accumulation = dict(
            offload_weight_update_variables=layout.optimizer_state == "off_chip",
            replicated_optimizer_state_sharding=layout.optimizer_sharding,
            reduction_method=methods.RUNNING_MEAN if self._keeps_mean else methods.SUM,
        )

        def optimizer_at(rate: tf.Tensor) -> Any:
            self.optimizer.rate = rate
            return ipu.optimizers.CrossReplicaOptimizer(self.optimizer) if layout.replicas > 1 else self.optimizer

        if layout.stages > 1:
            pipelining = ipu.pipelining_ops
            schedules = pipelining.PipelineSchedule
            return pipelining.pipeline(
                computational_stages=stages,
                gradient_accumulation_count=count,
                gradient_accumulation_dtype=self.optimizer.accumulator_dtype,
                repeat_count=layout.device_iterations,
                inputs=[rate],
                infeed_queue=infeed,
                outfeed_queue=outfeed,
                optimizer_function=lambda rate, loss, *_: pipelining.OptimizerFunctionOutput(optimizer_at(rate), loss),
                pipeline_schedule=schedules.Grouped if can_group(layout.stages, count) else schedules.Interleaved,
                **accumulation,
            )

        def micro_batch(*element: tf.Tensor) -> tuple[Any, Any]:
            outputs, optimizer = stages[0](rate, *element), optimizer_at(rate)
            if count > 1 or layout.optimizer_state == "off_chip" or layout.optimizer_sharding:
                optimizer = ipu.optimizers.GradientAccumulationOptimizerV2(
                    optimizer, count, dtype=self.optimizer.accumulator_dtype, **accumulation
                )
            return outfeed.enqueue(outputs), optimizer.apply_gradients(optimizer.compute_gradients(outputs[1]))

        return ipu.loops.repeat(layout.device_iterations * count, micro_batch, infeed_queue=infeed)

    def evaluation(self, rate: tf.Tensor, infeed: Any, outfeed: Any) -> Any:
        """Puts out each micro batch's logits. It rounds to nearest, so that the same weights get the same score."""
        ipu, layout, stages = self._ipu, self._config.ipu, self._stages(training=False)

        def to_nearest(*inputs: tf.Tensor) -> Any:
            with ipu.scopes.stochastic_rounding(False):  # Again, since a loop's body does not inherit the scope.
                return outfeed.enqueue(stages[0](rate, *inputs))

        with ipu.scopes.stochastic_rounding(False):
            if layout.stages > 1:
                return ipu.pipelining_ops.pipeline(
                    computational_stages=stages,
                    gradient_accumulation_count=layout.evaluation_iterations,
                    inputs=[rate],
                    infeed_queue=infeed,
                    outfeed_queue=outfeed,
                    pipeline_schedule=ipu.pipelining_ops.PipelineSchedule.Interleaved,
                )
            return ipu.loops.repeat(layout.evaluation_iterations, to_nearest, infeed_queue=infeed)

    def _stages(self, training: bool) -> list[Callable[..., Any]]:
        mixes = training and bool(self._config.mixup_alpha)

        def stage(start: int, end: int) -> Callable[..., Any]:
            def run(rate: tf.Tensor, x: tf.Tensor, labels: tf.Tensor, mixup: tf.Tensor, *scale: tf.Tensor) -> Any:
                if start == 0:
                    x = self._pixels(x)
                    x = tf.cast(_mix(mixup, x, _previous(x)) if mixes else x, self._config.precision.compute)
                for part in self._model.parts[start:end]:
                    x = part(x, training=training)
                if end < len(self._model.parts):
                    return (rate, x, labels, mixup, *scale)
                logits = tf.cast(x, tf.float32)
                if not training:
                    return (logits,)
                scores = self._loss.with_accuracy(logits, labels, *scale)
                if mixes:
                    others = self._loss.with_accuracy(logits, _previous(labels), *scale)
                    scores = [_mix(mixup, *pair) for pair in zip(scores, others)]
                return (rate, *scores, self.optimizer.loss_scale())

            return run

        return [stage(*bounds) for bounds in self._bounds]

    def _pixels(self, images: tf.Tensor) -> tf.Tensor:
        mean, std = (np.reshape(each, (-1, 1, 1)) for each in (self._data.mean, self._data.std))
        pixels = tf.cast(images, tf.float32) * np.float32(1 / (255 * std)) - np.float32(mean / std)
        return tf.transpose(pixels, (0, 2, 3, 1))  # Last, since transposing bytes is several times slower.


def _previous(x: tf.Tensor) -> tf.Tensor:
    return tf.concat([x[-1:], x[:-1]], axis=0)


def _mix(share: tf.Tensor, own: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return share * own + (1 - share) * other
