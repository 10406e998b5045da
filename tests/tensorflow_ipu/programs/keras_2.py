"""Keras 2 under `IPUStrategy`, against stock Keras. `test_tf_programs.py` runs these through `ipu-core run`."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import ipu

v1 = tf.compat.v1
X = np.random.RandomState(0).randn(64, 3).astype("f")
Y = (X.sum(1) > 0).astype("i")
LOSS = "sparse_categorical_crossentropy"
QUIET = dict(batch_size=4, verbose=0)


def on(ipus, **floating_point):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    for name, value in floating_point.items():
        setattr(config.floating_point_behaviour, name, value)
    config.configure_ipu_system()
    ipu.utils.reset_ipu_seed(0)
    return ipu.ipu_strategy.IPUStrategy()


def dense(number):
    start = keras.initializers.GlorotUniform(seed=number)
    return keras.layers.Dense(*[(4, "tanh"), (2, "softmax")][number], kernel_initializer=start)


def sequential():
    return keras.Sequential([dense(0), dense(1)])


def functional(stages=(0, 1)):
    x = inputs = keras.Input(3)
    for number, stage in enumerate(stages):
        with keras.ipu.PipelineStage(stage):
            x = dense(number)(x)
    return keras.Model(inputs, x)


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.first = dense(0)
        with ipu.keras.PipelineStage(1):
            self.second = dense(1)

    def call(self, x):
        with tf.keras.ipu.PipelineStage(0):
            x = self.first(x)
        return self.second(x)


def stock(batch, rate):
    model = sequential()
    model.compile(keras.optimizers.SGD(rate, momentum=0.5), LOSS, ["accuracy"])
    return model, model.fit(X, Y, batch, epochs=2, shuffle=False, verbose=0).history


def assert_same_weights(model, expected):
    for found, wanted in zip(model.get_weights(), expected.get_weights()):
        np.testing.assert_allclose(found, wanted, atol=1e-5)


def accumulating(*options):
    model = sequential()
    model.set_gradient_accumulation_options(*options)
    return model


def pipelined(model, count=4, **options):
    if isinstance(model, keras.Sequential):
        model.set_pipeline_stage_assignment([0, 1])
    model.set_pipelining_options(count, **options)
    return model


@pytest.mark.parametrize(
    ("ipus", "build", "batches", "summed"),
    [
        (1, sequential, 1, 1),
        (2, lambda: accumulating(2), 4, 4),
        (1, lambda: accumulating(4, "mean"), 4, 1),
        (4, lambda: pipelined(functional()), 8, 8),
        (
            2,
            lambda: pipelined(sequential(), 2, pipeline_schedule=ipu.pipelining_ops.PipelineSchedule.Interleaved),
            2,
            2,
        ),
        (2, lambda: pipelined(Subclassed(), gradient_accumulation_reduction_method="running_mean"), 4, 1),
    ],
)
def test_fit_evaluate_and_predict_match_stock_keras(ipus, build, batches, summed):
    expected, history = stock(4 * batches, 0.1 * summed)
    with on(ipus).scope():
        model = build()
        model.compile(keras.optimizers.SGD(lr=0.1, momentum=0.5), LOSS, ["accuracy"], steps_per_execution=4)
    found = model.fit(X, Y, epochs=2, shuffle=False, **QUIET).history
    assert_same_weights(model, expected)
    assert found == {name: pytest.approx(values, abs=1e-5) for name, values in history.items()}
    if ipus == 4:
        assert model.evaluate(X, Y, **QUIET) == pytest.approx(expected.evaluate(X, Y, **QUIET), abs=1e-5)
        np.testing.assert_allclose(model.predict(X, **QUIET), expected(X), atol=1e-5)


def test_callbacks_fire_between_calls_or_for_each_step():
    seen = []
    callback = keras.callbacks.LambdaCallback(on_batch_end=lambda step, logs: seen.append((step, logs["loss"])))
    data = tf.data.Dataset.from_tensor_slices((X.astype("d"), Y)).batch(4, drop_remainder=True)
    with on(1).scope():
        model = sequential()
        model.compile(keras.optimizers.SGD(0.0), LOSS, steps_per_execution=8)
        model.fit(data.repeat(), steps_per_epoch=16, callbacks=[callback], verbose=0)
        model.fit(data.take(3), callbacks=[callback], verbose=0)  # It is cut down to the epoch.
        model.set_asynchronous_callbacks(True)
        history = model.fit(data, callbacks=[callback], validation_data=data.take(2), verbose=0).history
    means = np.cumsum(keras.losses.get(LOSS)(Y, model(X)))[3::4] / np.arange(4, 65, 4)
    steps = [7, 15, 2, *range(16)]
    assert seen == [(step, pytest.approx(means[step], abs=1e-5)) for step in steps]
    assert history["val_loss"] == pytest.approx([means[1]], abs=1e-5)


@pytest.mark.parametrize(("esr", "expected"), [(False, 1.0), (True, 1.2)])
def test_keras_has_the_ipus_arithmetic(esr, expected):
    with on(1, esr=esr).scope():
        model = keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="ones", dtype="float16")])
        model.compile(keras.optimizers.SGD(1e-4), lambda _, y: -y, steps_per_execution=2000)
        model.fit(np.ones((2000, 1)), np.ones(2000), batch_size=1, verbose=0)
        assert model.get_weights()[0].item() == pytest.approx(expected, abs=0.05)
        model.set_weights([np.full((1, 1), 60000)])
        assert model.predict_on_batch(np.full((1, 1), 2, "f")) == 65504


def test_mixed_precision_with_batch_norm_dropout_and_loss_scaling_learns(tmp_path):
    with on(2, esr=True).scope():
        half = dict(dtype="mixed_float16")
        hidden = [keras.layers.Dense(8, **half), keras.layers.BatchNormalization(**half), keras.layers.Dropout(0.1)]
        model = keras.Sequential([keras.Input(3), *hidden, dense(1)])
        model.set_gradient_accumulation_options(2)
        optimizer = keras.mixed_precision.LossScaleOptimizer(keras.optimizers.Adam(0.05), initial_scale=128)
        model.compile(optimizer, LOSS, ["accuracy"], steps_per_execution=8)
        assert model.fit(X, Y, epochs=8, **QUIET).history["accuracy"][-1] > 0.7
    assert optimizer.iterations == 32
    with pytest.warns(UserWarning, match="no pipeline stages or accumulation"):
        model.save(tmp_path / "model.h5")
    assert_same_weights(keras.models.load_model(tmp_path / "model.h5"), model)


@pytest.mark.parametrize("optimizer", [keras.optimizers.SGD, keras.optimizers.experimental.SGD])
def test_a_custom_loop_sums_over_replicas(optimizer):
    @tf.function(experimental_compile=True)
    def train(iterator, steps, outfeed, model, optimizer):
        for _ in tf.range(steps):
            x, y = next(iterator)
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(keras.losses.get(LOSS)(y, model(x, training=True)))
            optimizer.apply_gradients(zip(tape.gradient(loss, model.trainable_variables), model.trainable_variables))
            outfeed.enqueue(loss)

    (expected, history), strategy = stock(8, 0.2), on(2)
    with strategy.scope():
        iterator = iter(tf.data.Dataset.from_tensor_slices((X, Y)).batch(4, drop_remainder=True).repeat())
        arguments = [iterator, 8, ipu.ipu_outfeed_queue.IPUOutfeedQueue(), sequential(), optimizer(0.1, momentum=0.5)]
        for loss in history["loss"]:
            strategy.run(train, args=arguments)
            assert np.mean(sum(arguments[2])) / 8 == pytest.approx(loss, abs=1e-5)
    assert_same_weights(arguments[3], expected)


def shared():
    inputs, layer = keras.Input(3), keras.layers.Dense(3)
    with keras.ipu.PipelineStage(0):
        x = layer(inputs)
    with keras.ipu.PipelineStage(1):
        return pipelined(keras.Model(inputs, layer(x)))


def partly_staged():
    model = functional([0])
    return pipelined(keras.Model(model.input, dense(1)(model.output)))


@pytest.mark.parametrize(
    ("ipus", "build", "steps", "data", "message"),
    [
        (1, sequential, 5, (X, Y), "must divide the 16 batches"),
        (1, lambda: accumulating(3), 4, (X, Y), "multiple of gradient_accumulation"),
        (1, sequential, 1, (X[:10], Y[:10]), "static shapes"),
        (1, sequential, 1, (tf.data.Dataset.from_tensor_slices((X, Y)).batch(4),), "drop_remainder"),
        (2, functional, 4, (X, Y), "call set_pipelining_options"),
        (2, lambda: pipelined(functional(), 2), 4, (X, Y), "multiple of 4"),
        (1, lambda: pipelined(functional()), 4, (X, Y), "needs 2 IPUs"),
        (2, lambda: pipelined(functional([0, 2])), 4, (X, Y), "without a gap"),
        (2, lambda: pipelined(functional([1, 0])), 4, (X, Y), "from the later stage"),
        (2, partly_staged, 4, (X, Y), "these have none"),
        (2, shared, 4, (X, Y), "share the variable"),
        (2, lambda: sequential().set_pipeline_stage_assignment([0]), 4, (X, Y), "each of the 2 layers"),
    ],
)
def test_the_rules_of_keras(ipus, build, steps, data, message):
    with on(ipus).scope(), pytest.raises(ValueError, match=message):
        model = build()
        model.compile("sgd", LOSS, steps_per_execution=steps)
        model.fit(*data, batch_size=4 if len(data) > 1 else None, verbose=0)


def test_stages_can_be_read_changed_and_reset():
    lines = []
    with on(2).scope():
        model = functional()
    assignment = model.get_pipeline_stage_assignment()
    assert [each.pipeline_stage for each in assignment] == [0, 1]
    assert assignment[1].inbound_layers == [assignment[0].layer]
    model.reset_pipeline_stage_assignment()
    with pytest.warns(UserWarning, match="last 1 are left out"):  # Now the two IPUs are replicas.
        assert len(model.predict(X[:12], **QUIET)) == 8
    model.set_pipeline_stage_assignment(assignment)
    model.print_pipeline_stage_assignment_summary(print_fn=lines.append)
    assert [line.split()[-1] for line in lines] == ["stage", "0", "1"]
    assert len(model.predict(X[:12], **QUIET)) == 12


def test_without_its_extensions_keras_is_stock():
    on(2)
    with ipu.ipu_strategy.IPUStrategy(enable_keras_extensions=False).scope():
        model = sequential()
        assert len(model.predict(X[:5], **QUIET)) == 5
        with pytest.raises(RuntimeError, match="Create the model inside"):
            model.set_gradient_accumulation_options(2)


def test_a_layer_in_a_loop_may_branch_on_a_tensor():
    class Collatz(keras.layers.Layer):
        def call(self, n):
            return n // 2 if n % 2 == 0 else 3 * n + 1

    layer = Collatz()
    assert on(1).run(tf.function(lambda: ipu.loops.repeat(3, lambda n: layer(n), 6))) == 5


def test_the_names_that_tensorflow_programs_import():
    import tensorflow.keras as other
    from keras.ipu import PipelineStage
    from keras.layers import Dense
    from tensorflow.keras.optimizers import SGD
    from tensorflow.python.ipu.ops import pipelining_ops
    from tensorflow.python.ipu.ops.rand_ops import dropout
    from tensorflow.python.ipu.optimizers.cross_replica_optimizer import CrossReplicaOptimizer
    from tensorflow.python.ipu.scopes import ipu_scope

    from ipu_core.backend.tensorflow import obstacle_to_ipu
    from ipu_core.portable.tensorflow import ipu as ours

    assert tf.python.ipu is ipu is ours and tf.executing_eagerly()
    assert (pipelining_ops, dropout, ipu_scope) == (ipu.pipelining_ops, ipu.rand_ops.dropout, ipu.scopes.ipu_scope)
    assert CrossReplicaOptimizer is ipu.cross_replica_optimizer.CrossReplicaOptimizer
    assert PipelineStage is other.ipu.PipelineStage is v1.keras.ipu.PipelineStage
    assert Dense is other.layers.Dense and keras.__version__.startswith("2.")
    assert SGD is keras.optimizers.SGD is tf.optimizers.SGD is keras.optimizers.legacy.SGD
    assert obstacle_to_ipu(1) == "this TensorFlow is not Graphcore's"
