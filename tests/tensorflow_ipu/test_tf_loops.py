"""Loops, queues, compiling and the configuration."""

import gc
import operator

import numpy as np
import pytest
from tf_helpers import compiled, configure, infeed, infeed_of, ipu, numpy, on_ipu, outfeed, tf

v1 = tf.compat.v1
LAST = ipu.ipu_outfeed_queue.IPUOutfeedMode.LAST


def test_a_body_is_traced_once_and_its_infeed_keeps_its_place():
    queue, results, traces = infeed(np.arange(20.0, dtype="f"), np.arange(20) * 2), outfeed(), []

    def body(total, count, x, y):
        traces.append(x)
        return total + x, count + 1, results.enqueue({"x": x, "y": y})

    program, strategy = tf.function(lambda: ipu.loops.repeat(4, body, [0.0, 0], queue)), ipu.ipu_strategy.IPUStrategy()
    assert [numpy(strategy.run(program)) for _ in range(2)] == [[6, 4], [22, 4]]
    assert len(traces) == 1
    assert {name: each.tolist() for name, each in numpy(results.dequeue()).items()} == {
        "x": list(range(8)),
        "y": list(range(0, 16, 2)),
    }
    assert results.dequeue()["x"].shape == (0,)


def test_a_version_1_graph_trains_and_may_be_configured_afterwards():
    x = np.random.RandomState(0).randn(12, 4, 3).astype("f")
    with tf.Graph().as_default():
        queue, losses, last = infeed(x), outfeed(), outfeed(LAST)

        def body(total, batch):
            weights = v1.get_variable("w", initializer=tf.ones(3))
            loss = tf.reduce_sum((batch * weights) ** 2)
            step = v1.train.MomentumOptimizer(0.01, 0.9).minimize(loss)
            return total + loss, step, losses.enqueue(loss), last.enqueue(batch)

        def epoch():
            return ipu.loops.repeat(3, body, 0.0, queue), tf.constant(60000, tf.half) * 2

        fetches, dequeued, initializer = compiled(epoch), [losses.dequeue(), last.dequeue()], queue.initializer
        with pytest.raises(ValueError, match="already been taken"):
            _ = queue.initializer
        configure(nanoo=True)
        with v1.Session() as session:
            session.run([v1.global_variables_initializer(), initializer])
            totals = [session.run(fetches) for _ in range(2)]
            found, final = session.run(dequeued)
            configure(nanoo=False)
            with pytest.raises(tf.errors.OpError, match="configured anew"):
                session.run(fetches)

    weights, velocity, expected = np.ones(3), 0, []
    for batch in x[:6]:
        expected.append(((batch * weights) ** 2).sum())
        velocity = 0.9 * velocity + (2 * batch**2 * weights).sum(0)
        weights = weights - 0.01 * velocity
    assert found == pytest.approx(expected, rel=1e-5)
    assert totals[1][0] == pytest.approx(sum(expected[3:]), rel=1e-5)
    assert np.isnan(totals[1][1])
    assert (final == x[5]).all()


def test_what_a_loop_and_compile_return():
    with tf.Graph().as_default(), v1.Session() as session:
        counter, given = v1.Variable(0, use_resource=True), v1.placeholder(tf.int32, [])
        nothing = compiled(lambda n: ipu.loops.repeat(n, lambda: counter.assign_add(1, read_value=False)), given)
        one = compiled(lambda: ipu.loops.while_loop(lambda x: x < 100, lambda x: x * 3, [1]))
        bounded = compiled(lambda: ipu.loops.while_loop(lambda x: True, lambda x: x + 2, 0, maximum_iterations=5))
        session.run(counter.initializer)
        assert isinstance(nothing, tf.Operation)
        assert session.run([nothing, one, bounded], {given: 7}) == [None, [243], [10]]
        assert session.run(counter) == 7


def test_a_dict_from_the_infeed_is_passed_as_keywords():
    queue = infeed({"a": [1, 2], "b": [10, 20]})
    assert ipu.loops.repeat(2, lambda total, b, a: total + b - a, 0, queue) == 27
    assert queue.dequeued
    assert queue.number_of_tuple_elements == 2
    with pytest.raises(tf.errors.OutOfRangeError):
        ipu.loops.repeat(1, lambda b, a: None, infeed_queue=queue)


def test_a_python_for_over_an_iterator_with_branches_and_xla():
    iterator, results = iter(tf.data.Dataset.range(6)), outfeed()

    @tf.function(jit_compile=True)
    def program(iterator, steps):
        for _ in tf.range(steps):
            x = next(iterator)
            y = x * 10 if x % 2 == 0 else -x
            results.enqueue(tf.switch_case(tf.cast(x, tf.int32), [lambda y=y: y + 1, lambda y=y: y]))

    ipu.ipu_strategy.IPUStrategy().run(program, (iterator, 5))
    assert [int(each) for each in results] == [1, -1, 20, -3, 40]


def _twice():
    queue = outfeed()
    return queue.enqueue(1), queue.enqueue(2)


def _set(path, value):
    owner = ipu.config.IPUConfig()
    *categories, name = path.split(".")
    for category in categories:
        owner = getattr(owner, category)
    setattr(owner, name, value)


def _on_shard(index):
    with ipu.scopes.ipu_shard(index):
        return tf.constant(1) + 1


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda: ipu.loops.repeat(1, lambda x: x, 0, infeed([1])), TypeError, "1 inputs and 1 from the infeed"),
        (lambda: ipu.loops.repeat(1, lambda x: (tf.no_op(), x), 0), ValueError, "tensors first"),
        (lambda: ipu.loops.repeat(1, lambda x: (x, x), 0), TypeError, "carries"),
        (lambda: ipu.loops.repeat(1, lambda x: 1.0, 0), TypeError, "float32"),
        (lambda: ipu.loops.repeat(1, _twice), ValueError, "only once"),
        (lambda: ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.range(5).batch(2)), ValueError, "drop_remainder"),
        (lambda: ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.range(5), prefetch_depth=0), ValueError, "255"),
        (lambda: infeed([1]).get_next(), ValueError, "only by a loop"),
        (lambda: compiled(lambda: v1.placeholder(tf.int32) + 1), ValueError, "made inside the program"),
        (lambda: outfeed().dequeue(), ValueError, "Nothing enqueues"),
        (lambda: ipu.ipu_compiler.compile(lambda: 1), Exception, "ipu_scope"),
        (lambda: ipu.ipu_strategy.IPUStrategy().run(lambda: 1), ValueError, "needs a tf.function"),
        (lambda: on_ipu(lambda x: 1, np.zeros(2)), TypeError, "float64"),
        (lambda: on_ipu(lambda: tf.zeros(2, tf.float64)), TypeError, "float64"),
        (lambda: compiled(lambda: _on_shard(1)), ValueError, "needs 2 IPUs"),
        (lambda: _set("floating_point_behaviour.ers", True), ValueError, "Did you mean 'esr'"),
        (lambda: _set("floating_point_behaviour.nanoo", "yes"), TypeError, "must be a bool"),
        (lambda: _set("matmuls.poplar_options", {"availableMemoryProportion": 0.3}), TypeError, "strings"),
        (lambda: _set("matmuls", {}), ValueError, "category"),
        (lambda: configure(partials="double"), ValueError, "partialsType"),
    ],
)
def test_mistakes(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake()


def test_half_arithmetic_outside_a_program_is_pointed_out():
    @tf.function(autograph=False)
    def uncompiled(x):
        with ipu.scopes.ipu_scope("/IPU:0"):
            return x * 2

    with pytest.warns(UserWarning, match="stock float16"):
        uncompiled(tf.ones(2, tf.half))


def test_a_program_keeps_alive_the_python_functions_of_its_infeed():
    @tf.autograph.experimental.do_not_convert
    def doubled(x):
        return tf.ensure_shape(tf.numpy_function(lambda x: 2 * x, [x], x.dtype), [])

    queues = [infeed_of(tf.data.Dataset.range(9).map(doubled))]
    function = tf.function(lambda: ipu.loops.repeat(3, operator.add, np.int64(0), queues.pop()), autograph=False)
    program = function.get_concrete_function()
    gc.collect()
    assert program() == 6
