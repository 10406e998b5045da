"""What the tests of the portable TensorFlow share."""

import operator

from ipu_core import backend

backend.select("cpu", tensorflow=True)  # Loads TensorFlow quietly, with one thread.

import tensorflow as tf  # noqa: E402

from ipu_core.portable.tensorflow import ipu  # noqa: E402


def configure(ipus=1, seed=0, identical=False, partials="float", stable=False, **floating_point):
    config = ipu.config.IPUConfig()
    config.auto_select_ipus = ipus
    config.matmuls.poplar_options = config.convolutions.poplar_options = {"partialsType": partials}
    config.experimental.enable_prng_stability = stable
    for name, value in floating_point.items():
        setattr(config.floating_point_behaviour, name, value)
    config.configure_ipu_system()
    ipu.utils.reset_ipu_seed(seed, experimental_identical_replicas=identical)


def on_ipu(function, *args):
    return numpy(ipu.ipu_strategy.IPUStrategy().run(tf.function(function, autograph=False), args))


def numpy(tensors):
    return None if tensors is None else tf.nest.map_structure(operator.methodcaller("numpy"), tensors)


def infeed(*arrays):
    dataset = tf.data.Dataset.from_tensor_slices(arrays if len(arrays) > 1 else arrays[0])
    return infeed_of(dataset)


def infeed_of(dataset):
    queue = ipu.ipu_infeed_queue.IPUInfeedQueue(dataset)
    if tf.executing_eagerly():
        _ = queue.initializer
    return queue


def variable(value):
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        return tf.Variable(value)


def outfeed(mode=None):
    return ipu.ipu_outfeed_queue.IPUOutfeedQueue(mode)


def compiled(computation, *inputs):
    with ipu.scopes.ipu_scope("/device:IPU:0"):
        return ipu.ipu_compiler.compile(computation, list(inputs))
