"""Operations outside a compiled program, the SDK's own operations, and docs/tensorflow.md against the code."""

import inspect
import operator
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from tf_helpers import compiled, configure, infeed, ipu, numpy, on_ipu, outfeed, tf
from torch.nn import functional

from ipu_core.portable.tensorflow._system import system

v1 = tf.compat.v1
X = np.random.RandomState(0).randn(2, 3, 4).astype("f")
PAGE = (Path(__file__).parents[2] / "docs/tensorflow.md").read_text()


def test_placed_operations_need_no_compile():
    configure(esr=True)
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.half, [])
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            saturated, weights = x * 2, v1.get_variable("w", initializer=tf.ones(4000, tf.half))
            update = weights.assign_add(tf.fill([4000], np.float16(1e-4)), read_value=False)
        on_host = saturated * 2
        with ipu.scopes.ipu_scope("/device:IPU:0"):
            back = tf.minimum(on_host, 60000) + 60000
        session.run(weights.initializer)
        assert session.run([saturated, on_host, back], {x: 40000}) == [65504, np.inf, 65504]
        for _ in range(10):
            session.run(update)
        assert session.run(weights).mean(dtype="d") == pytest.approx(1.001, abs=1e-4)


def test_outside_compilation_is_stock():
    def program(x):
        with ipu.scopes.outside_compilation_scope():
            on_host = x * 2
        return [x * 2, on_host]

    assert on_ipu(program, np.float16(40000)) == [65504, np.inf]


def test_the_sdks_operations_match_torch():
    nn, norms, x = ipu.nn_ops, ipu.normalization_ops, torch.from_numpy(X)

    @ipu.outlined_function
    def program(x):
        x = ipu.pipelining_ops.recomputation_checkpoint(ipu.internal_ops.remap(x))
        found = [nn.gelu(x), nn.swish(x), nn.hard_sigmoid(x), nn.softmax(x), nn.stable_softmax(x)]
        found += [norms.group_norm(x, strided_channel_grouping=each) for each in (False, True)]
        return [*found, norms.layer_norm(x), norms.instance_norm(x), ipu.embedding_ops.embedding_lookup(x, [1, 1])]

    def normal(groups, order=(0, 1, 2, 3)):
        return functional.group_norm(x.mT[:, order], groups, eps=1.53e-5)[:, order].mT

    with tf.Graph().as_default(), v1.Session() as session:
        outputs = compiled(program, X)
        session.run(v1.global_variables_initializer())
        found = session.run(outputs)
    expected = [functional.gelu(x, approximate="tanh"), functional.silu(x), (x / 5 + 0.5).clamp(0, 1)]
    expected += [x.softmax(-1), x.softmax(-1), normal(2), normal(2, (0, 2, 1, 3)), normal(1), normal(4), x[[1, 1]]]
    np.testing.assert_allclose(found, torch.stack(expected), atol=1e-4)


def test_replicas_know_their_index_and_drop_out_apart(capfd):
    configure(2)
    results, ones = outfeed(), np.ones(64, "f")

    def program():
        masks = [ipu.rand_ops.dropout(ones, seed=seed) for seed in (None, [1, 2])]
        results.enqueue([ipu.replication_ops.replication_index(), *masks])
        ipu.internal_ops.print_tensor(tf.constant(7), "seven")

    on_ipu(program)
    (indices,), (own,), (seeded,) = numpy(results.dequeue())
    assert indices.tolist() == [0, 1] and set(own[0]) == {0, 2}
    assert (own[0] != own[1]).any() and (seeded[0] == seeded[1]).all()
    assert "seven: 7" in capfd.readouterr().err


def test_a_pipeline_accumulates_its_outfeed_and_records_hardware_options():
    configure(2)
    queue, results, stages = infeed(np.arange(8)), outfeed(), [lambda x: x, lambda x: x * 2]
    settings = dict(infeed_queue=queue, outfeed_queue=results, pipeline_schedule=2, batch_serialization_iterations=2)
    ipu.pipelining_ops.pipeline(stages, 2, repeat_count=2, accumulate_outfeed=True, offload_weights=True, **settings)
    assert results.dequeue()[0].numpy().tolist() == [12, 44]
    assert system.hardware["pipeline.offload_weights"] is True
    with pytest.raises(TypeError, match="no argument 'ofload_weights'"):
        ipu.pipelining_ops.pipeline(stages, 2, ofload_weights=True)


def test_the_older_optimizers():
    weight, opt = tf.Variable(1.0), ipu.optimizers.ShardedOptimizer(v1.train.GradientDescentOptimizer(1.0))
    opt = ipu.optimizers.MapGradientOptimizer(opt, lambda gradient, _: 3 * gradient)
    opt = ipu.optimizers.CrossReplicaGradientAccumulationOptimizer(opt, 2)
    ipu.loops.repeat(3, lambda: opt.minimize(weight * 2))
    assert weight.numpy() == 1 - 2 * 3 * 2


def test_the_configuration_can_be_asked_about(monkeypatch):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus, config.io_tiles.num_io_tiles = [1, 4], 32
    ipu.config.configure_ipu_system(config)
    assert ipu.utils.get_num_of_ipus_in_device("/device:IPU:1") == 4
    assert system.hardware["IPUConfig.io_tiles.num_io_tiles"] == 32
    assert not ipu.utils.running_on_ipu_model()
    monkeypatch.setenv("TF_POPLAR_FLAGS", "--use_ipu_model")
    assert ipu.utils.running_on_ipu_model()


def test_an_iterator_is_an_infeed_only_if_enabled_and_static():
    take, data = tf.function(lambda iterator: next(iterator), autograph=False), tf.data.Dataset.range(4)
    with pytest.raises(ValueError, match="no infeed"):
        ipu.ipu_strategy.IPUStrategy(enable_dataset_iterators=False).run(take, [iter(data)])
    with pytest.raises(ValueError, match="drop_remainder"):
        ipu.ipu_strategy.IPUStrategy().run(take, [iter(data.batch(3))])


def test_the_compatibility_table_is_true():
    statuses = {}
    for names, status, last in re.findall(
        r"^\| (`.*) \| (Emulated|Recorded|Refused|Absent|Not applicable) \| (.*) \|$", PAGE, re.M
    ):
        assert status != "Emulated" or "`test_" in last
        owner = ""
        for name in re.findall(r"`([\w.]+)`", names):
            name = owner + name if name.startswith(".") else name
            statuses[name], owner = status, name.rpartition(".")[0]
    listed = []
    for name, status in statuses.items():
        if status in ("Absent", "Not applicable"):
            with pytest.raises(AttributeError):
                operator.attrgetter(name)(ipu)
        elif status == "Refused":
            with pytest.raises(NotImplementedError, match="Graphcore's SDK"):
                operator.attrgetter(f"{name}.anything")(ipu)
        else:
            listed.append(operator.attrgetter(name)(ipu))
    ours = {
        "check_layout",
        "check_sharding",
        "device_ordinal",
        "device_state",
        "record_hardware_options",
        "require_static_shapes",
    }
    for module in (each for each in map(vars(ipu).get, ipu.__all__) if inspect.ismodule(each)):
        for name, value in vars(module).items():
            if callable(value) and value.__module__ == module.__name__ and name[0] != "_" and name not in ours:
                assert value in listed, name
    sources = "".join(path.read_text() for path in Path(__file__).parents[1].rglob("*.py"))
    assert set(re.findall(r"`(test_\w+)`", PAGE)) - set(re.findall(r"^def (test_\w+)", sources, re.M)) == set()
