"""Graphcore's Keras layers on the IPU, against the stock ones on the host."""

import numpy as np
import tensorflow as tf
from ipu_tensorflow_addons.keras import layers as addons
from keras.optimizer_v2.optimizer_v2 import OptimizerV2
from tensorflow import keras
from tensorflow.python import ipu

assert isinstance(keras.optimizers.SGD(), OptimizerV2)
config = ipu.config.IPUConfig()
config.auto_select_ipus = 1
config.configure_ipu_system()
strategy = ipu.ipu_strategy.IPUStrategy()


def build(layers, with_state, checkpoint):
    ids = keras.Input((5,), batch_size=4, dtype="int32")
    embedded = layers.Dropout(0.0)(layers.Embedding(10, 3)(ids))
    start = [layers.GRU(4)(embedded), layers.LSTM(4)(embedded)]
    sequence, h, c = checkpoint(with_state(embedded, initial_state=checkpoint(start)))
    assert (sequence.shape, h.shape, c.shape) == ((4, 5, 4), (4, 4), (4, 4))
    model = keras.Model(ids, checkpoint(sequence + c[:, None]))
    model.compile(keras.optimizers.SGD(1.0), "mse")
    return model


stock = build(keras.layers, keras.layers.LSTM(4, return_sequences=True, return_state=True), lambda x: x)
with strategy.scope():
    ours = build(addons, addons.PopnnLSTM(4, return_state=True), lambda x: addons.RecomputationCheckpoint()(x))
before = stock.get_weights()
ours.set_weights(before)
random = np.random.default_rng(0)
x, y = random.integers(10, size=(8, 5), dtype=np.int32), random.normal(size=(8, 5, 4)).astype(np.float32)
for model in (stock, ours):
    model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
for first, expected, found in zip(before, stock.get_weights(), ours.get_weights()):
    assert np.abs(expected - first).max() > 1e-5
    np.testing.assert_allclose(found, expected, atol=1e-6)

dropout = addons.Dropout(0.25)
kept, whole = strategy.run(tf.function(lambda x: (dropout(x, training=True), dropout(x))), [tf.ones(4000)])
assert np.allclose(np.unique(kept), [0, 4 / 3]) and abs(np.mean(kept == 0) - 0.25) < 0.03 and np.all(whole == 1)
print("alike")
