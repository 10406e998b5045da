"""Keras over the launcher's processes, against stock Keras on the whole of each step's batch."""

import numpy as np
import popdist
import popdist.tensorflow
import tensorflow as tf
from tensorflow import keras
from tensorflow.python import ipu
from tensorflow.python.ipu.distributed.popdist_strategy import PopDistStrategy

config = ipu.config.IPUConfig()
popdist.tensorflow.set_ipu_config(config)
config.configure_ipu_system()
index, replicas = popdist.getInstanceIndex(), popdist.getNumTotalReplicas()
assert ipu.utils.get_num_of_ipus_in_device("/device:IPU:0") == popdist.getNumLocalReplicas() == 2
assert ipu.distributed.popdist_strategy.PopDistStrategy is PopDistStrategy


def build(seed):
    start = keras.initializers.RandomNormal(seed=seed)
    model = keras.Sequential([keras.layers.Dense(1, kernel_initializer=start, kernel_regularizer="l2", input_dim=3)])
    model.compile(keras.optimizers.SGD(0.1, momentum=0.9), "mse")
    return model


random = np.random.default_rng(0)
x, y = (random.normal(size=(3, popdist.getNumInstances(), 4, width)).astype(np.float32) for width in (3, 1))
stock = build(seed=1)
stock.fit(x.reshape(-1, 3), y.reshape(-1, 1), batch_size=2 * replicas, shuffle=False, verbose=0)
strategy = PopDistStrategy()
with strategy.scope():
    ours = build(seed=1 + index)
    ours.fit(x[:, index].reshape(-1, 3), y[:, index].reshape(-1, 1), batch_size=2, shuffle=False, verbose=0)
for expected, found in zip(stock.get_weights(), ours.get_weights()):
    np.testing.assert_allclose(found, expected, atol=1e-6)
assert strategy.reduce("SUM", tf.constant(index + 1.0), axis=None) == 3
assert ipu.distributed.allgather(tf.constant(index)).numpy().tolist() == [0, 1]
popdist.execute_on_instances({1}, print, "alike")
