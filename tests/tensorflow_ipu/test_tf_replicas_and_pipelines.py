"""Replicas, accumulation and pipelines, against NumPy."""

import numpy as np
import pytest
from tf_helpers import compiled, configure, infeed, ipu, numpy, on_ipu, outfeed, tf, variable

v1 = tf.compat.v1
optimizers, pipelining = ipu.optimizers, ipu.pipelining_ops
Schedule = pipelining.PipelineSchedule
X = np.random.RandomState(0).randn(48, 5, 3).astype("f")


def descend(updates, micro_batches, divisor):
    """Two weights in a row, a and b, on the loss mean((x * a * b) ** 2)."""
    a, b = np.full(3, 0.9), np.full(3, 1.1)
    for group in X[: updates * micro_batches].reshape(updates, -1, 3):
        gradient = 2 * (group**2).sum(0) * a * b / 15 / divisor
        a, b = a - 0.05 * gradient * b, b - 0.05 * gradient * a
    return np.stack([a, b])


def weights():
    return variable(np.full(3, 0.9, "f")), variable(np.full(3, 1.1, "f"))


@pytest.mark.parametrize(
    ("replicas", "count", "wrap", "divisor"),
    [
        (4, 1, optimizers.CrossReplicaOptimizer, 4),
        (1, 4, lambda opt: optimizers.GradientAccumulationOptimizerV2(opt, 4), 1),
        (1, 4, lambda opt: optimizers.GradientAccumulationOptimizerV2(opt, 4, reduction_method="running_mean"), 4),
        (2, 3, lambda opt: optimizers.CrossReplicaGradientAccumulationOptimizerV2(opt, 3, reduction_method="mean"), 6),
    ],
)
@pytest.mark.parametrize("inner", [v1.train.GradientDescentOptimizer, tf.keras.optimizers.SGD])
def test_optimizers(inner, replicas, count, wrap, divisor):
    configure(replicas)
    strategy = ipu.ipu_strategy.IPUStrategy()
    with strategy.scope():
        (a, b), queue, optimizer = weights(), infeed(X), wrap(inner(0.05))

    @tf.function(autograph=False)
    def program():
        ipu.loops.repeat(2 * count, lambda x: optimizer.minimize(tf.reduce_mean((x * a * b) ** 2)), infeed_queue=queue)

    strategy.run(program)
    strategy.run(program)
    assert np.stack([a, b]) == pytest.approx(descend(4, replicas * count, divisor), abs=1e-5)


def test_each_replica_has_its_own_data_variables_and_path():
    configure(2)
    queue, results, total = infeed(np.arange(100)), outfeed(), variable(np.int64(0))

    def body(x):
        tf.cond(tf.equal(x % 2, 1), lambda: total.assign_add(100 * x), lambda: total.assign_add(x))
        halvings, _ = tf.while_loop(lambda n, y: y > 0, lambda n, y: (n + 1, y // 2), (0, x))
        return results.enqueue((total.read_value(), ipu.cross_replica_ops.cross_replica_sum(x), halvings))

    @tf.function
    def program():
        ipu.loops.repeat(1, body, None, queue)

    strategy = ipu.ipu_strategy.IPUStrategy()
    strategy.run(program)
    strategy.run(program)
    assert total.numpy() == 2
    total.assign(7)  # A write by the host reaches every replica.
    strategy.run(program)
    totals, sums, halvings = (each.tolist() for each in numpy(results.dequeue()))
    assert totals == [[0, 100], [2, 400], [11, 507]]
    assert sums == [[1, 1], [5, 5], [9, 9]]
    assert halvings == [[0, 1], [2, 2], [3, 3]]
    with pytest.raises(ValueError, match="needs all replicas"):
        ipu.loops.repeat(1, lambda x: tf.cond(x > 3, lambda: results.enqueue(x) and None, lambda: None), None, queue)


@pytest.mark.parametrize(
    ("settings", "alike"),
    [
        ({"esr": True}, [False, False]),
        ({"esr": True, "identical": True}, [True, True]),
        ({"esr": True, "stable": True}, [True, False]),
        ({"esr": ipu.config.StochasticRoundingBehaviour.REPLICA_IDENTICAL_ONLY}, [True, False]),
    ],
)
def test_whether_replicas_round_and_draw_alike(settings, alike):
    configure(2, **settings)
    results = outfeed()
    on_ipu(lambda x: results.enqueue([tf.cast(x, tf.half), tf.random.normal([64])]) and None, np.full(64, 0.1, "f"))
    (rounded,), (drawn,) = numpy(results.dequeue())
    assert len(set(rounded[0])) == 2
    assert [(each[0] == each[1]).all() for each in (rounded, drawn)] == alike


def train_pipeline(a, b, queue, results=None, wrap=lambda opt: opt, **settings):
    def optimize(rate, loss):
        return pipelining.OptimizerFunctionOutput(wrap(v1.train.GradientDescentOptimizer(rate)), loss)

    stages = [lambda rate, x: (rate, x * a), lambda rate, y: (rate, tf.reduce_mean((y * b) ** 2))]
    defaults = dict(computational_stages=stages, gradient_accumulation_count=4, optimizer_function=optimize)
    return pipelining.pipeline(inputs=[0.05], infeed_queue=queue, outfeed_queue=results, **{**defaults, **settings})


def test_a_replicated_pipeline():
    configure(4)
    (a, b), queue, results = weights(), infeed(X), outfeed()
    on_ipu(lambda: train_pipeline(a, b, queue, results, optimizers.CrossReplicaOptimizer, repeat_count=3) and None)
    assert np.stack([a, b]) == pytest.approx(descend(3, 8, 2), abs=1e-5)
    losses = results.dequeue()[1].numpy()
    assert losses.shape == (12, 2)
    assert losses[:4].ravel() == pytest.approx(((X[:8] * 0.99) ** 2).mean(axis=(1, 2)), abs=1e-5)


def test_a_pipeline_in_a_version_1_graph():
    with tf.Graph().as_default():
        (a, b), queue = weights(), infeed(X)
        configure(2)
        step = compiled(lambda: train_pipeline(a, b, queue, gradient_accumulation_count=2, pipeline_schedule=1))
        with v1.Session() as session:
            session.run([queue.initializer, v1.global_variables_initializer()])
            session.run(step)
            assert np.stack(session.run([a, b])) == pytest.approx(descend(1, 2, 1), abs=1e-5)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"computational_stages": [abs]}, "at least two stages"),
        ({"gradient_accumulation_count": 6}, "multiple of 4"),
        ({"gradient_accumulation_count": 3, "pipeline_schedule": Schedule.Interleaved}, "multiple of 2"),
        ({"device_mapping": [0, 0], "pipeline_schedule": Schedule.Interleaved}, "two stages on one IPU"),
        ({"device_mapping": [0]}, "each of the 2 stages"),
        ({"device_mapping": [0, 2]}, "needs 3 IPUs"),
        ({"optimizer_function": None}, "no outfeed_queue"),
        ({"wrap": lambda opt: optimizers.GradientAccumulationOptimizerV2(opt, 2)}, "accumulates gradients itself"),
    ],
)
def test_the_rules_of_a_pipeline(settings, message):
    configure(2)
    with pytest.raises(ValueError, match=message):
        train_pipeline(*weights(), infeed(X), **settings)


def test_stages_that_share_a_variable_must_share_an_ipu():
    configure(2)
    a, _ = weights()
    with pytest.raises(ValueError, match="Stages 0 and 1 share a variable"):
        train_pipeline(a, a, infeed(X))
    train_pipeline(a, a, infeed(X), device_mapping=[1, 1], gradient_accumulation_count=1, pipeline_schedule=2)
    assert a.numpy() == pytest.approx(0.9 - 0.05 * 4 * 0.9**3 * (X[0] ** 2).sum(0) / 15)


def test_accumulating_needs_a_loop():
    a, _ = weights()
    optimizer = optimizers.GradientAccumulationOptimizerV2(v1.train.GradientDescentOptimizer(1.0), 2)
    with pytest.raises(ValueError, match="inside a loop"):
        on_ipu(lambda: optimizer.apply_gradients([(a, a)]) and None)
