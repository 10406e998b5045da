"""The SDK's rules that strict mode adds, and what the emulation allows without it."""

import queue
import threading

import numpy as np
import pytest
from helpers import python
from tf_helpers import compiled, configure, infeed, infeed_of, ipu, numpy, on_ipu, outfeed, tf, variable

from ipu_core.portable.tensorflow import _read_ahead

v1 = tf.compat.v1


def total_of(source, count):
    return int(compiled(lambda: ipu.loops.repeat(count, lambda total, x: total + x, np.int64(0), source))[0])


def variable_on_the_host():
    weight = tf.Variable(3)
    return on_ipu(lambda: ipu.loops.repeat(2, lambda total: total + weight, 0))


def variable_on_the_host_as_an_argument():
    return on_ipu(lambda weight: 2 * weight, tf.Variable(3))


def infeed_not_initialised():
    return total_of(ipu.ipu_infeed_queue.IPUInfeedQueue(tf.data.Dataset.range(9)), 4)


def infeed_initialised_twice():
    source = infeed(np.arange(9))
    _ = source.initializer
    return total_of(source, 4)


def six_ipus():
    configure(6)
    return on_ipu(lambda: ipu.cross_replica_ops.cross_replica_sum(tf.constant(1)))


def not_configured():
    ipu.config.reset_ipu_configuration()
    return on_ipu(lambda: tf.constant(6))


def descend_in_a_pipeline(optimizer=v1.train.GradientDescentOptimizer, **options):
    configure(2)
    weight = variable(10.0)
    ipu.pipelining_ops.pipeline(
        [lambda: 1.0 * weight, tf.identity],
        4,
        optimizer_function=lambda loss: ipu.pipelining_ops.OptimizerFunctionOutput(optimizer(1.0), loss),
        **options,
    )
    return weight.numpy()


def annotated_optimiser():
    class Annotated(v1.train.GradientDescentOptimizer):
        def apply_gradients(self, pairs: list, *others):
            return super().apply_gradients(pairs, *others)

    return descend_in_a_pipeline(Annotated)


def sharding_on_the_chip():
    return descend_in_a_pipeline(offload_weight_update_variables=False, replicated_optimizer_state_sharding=True)


BREACHES = [
    (variable_on_the_host, "outside any IPU scope"),
    (variable_on_the_host_as_an_argument, "outside any IPU scope"),
    (infeed_not_initialised, "not been initialised"),
    (infeed_initialised_twice, "already been initialised"),
    (six_ipus, "asks for 6 IPUs"),
    (not_configured, "No IPU has been configured"),
    (annotated_optimiser, "type annotations"),
    (sharding_on_the_chip, "cannot be used with offload"),
]


@pytest.mark.parametrize(("program", "message"), BREACHES)
def test_strict_mode_refuses(program, message):
    with pytest.raises((tf.errors.OpError, RuntimeError, ValueError), match=message):
        program()


@pytest.mark.lax
@pytest.mark.parametrize(("program", "message"), BREACHES)
def test_otherwise_the_program_runs_with_one_warning(program, message, caplog):
    assert [program(), program()] == [6, 6]
    (warning,) = (each.getMessage() for each in caplog.records if each.name.startswith("ipu_core"))
    assert message in warning


def test_variables_may_be_made_in_any_ipu_scope_or_used_on_the_host():
    with ipu.ipu_strategy.IPUStrategy().scope():
        first = tf.Variable(1)
    second, on_host, made_inside = variable(2), tf.Variable(4), []

    def program():
        if not made_inside:
            made_inside.append(tf.Variable(8))
        with ipu.scopes.outside_compilation_scope():
            read = on_host.read_value()
        return first + second + read + made_inside[0]

    assert on_ipu(program) == 15


def test_three_stages_take_four_ipus_in_each_replica():
    configure(8)
    source, results = infeed(np.arange(6)), outfeed()
    on_ipu(
        lambda: ipu.pipelining_ops.pipeline([tf.identity] * 3, 3, infeed_queue=source, outfeed_queue=results) and None
    )
    assert numpy(results.dequeue())[0].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_a_deleted_infeed_starts_again():
    source = infeed(np.arange(9))
    assert [total_of(source, 2), total_of(source, 2)] == [1, 5]
    _ = source.deleter, source.initializer
    assert total_of(source, 9) == 36


@pytest.fixture
def waiting():
    """A queue, and an infeed that waits for its items. None ends it."""
    items = queue.SimpleQueue()
    dataset = tf.data.Dataset.from_generator(
        lambda: iter(items.get, None), output_signature=tf.TensorSpec((), tf.int64)
    )
    source = infeed_of(dataset)
    yield items, source
    items.put(None)  # Or freeing the infeed would wait for its thread.


def test_an_infeed_may_be_slow_and_may_end(waiting):
    items, source = waiting
    items.put(1)
    threading.Timer(0.5, items.put, [None]).start()
    assert total_of(source, 1) == 1


def test_an_infeed_may_not_wait_for_a_later_call(waiting, monkeypatch):
    monkeypatch.setattr(_read_ahead, "PATIENCE_SECONDS", 0.2)
    items, source = waiting
    items.put(1)
    with pytest.raises(tf.errors.OpError, match="never waits for a later call"):
        total_of(source, 1)


@pytest.mark.lax
def test_otherwise_an_infeed_may_wait(waiting):
    items, source = waiting
    for item in (5, 7):
        items.put(item)
        assert total_of(source, 1) == item


def test_a_program_whose_infeed_hangs_still_exits(tmp_path):
    program = """
import threading, tensorflow as tf
from tensorflow.python import ipu
from ipu_core.portable.tensorflow import _read_ahead
_read_ahead.PATIENCE_SECONDS = 0.2
def one_element():
    yield 1
    threading.Event().wait()
dataset = tf.data.Dataset.from_generator(one_element, output_signature=tf.TensorSpec((), tf.int32))
infeed = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset)
infeed.initializer
ipu.loops.repeat(1, lambda x: None, infeed_queue=infeed)
"""
    result = python("-m", "ipu_core", "run", "-c", program, cwd=tmp_path)
    assert result.returncode == 1 and "never waits for a later call" in result.stderr
